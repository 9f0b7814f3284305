"""Horovod 0.28's interface. Import `tntcomm.compat.horovod.tensorflow`, or `.keras` under it."""
