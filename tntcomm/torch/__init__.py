"""Importing this registers the backend "tntcomm" with `torch.distributed`."""

import importlib.util as _util

if _util.find_spec("torch") is None:
    raise ImportError("tntcomm.torch needs PyTorch 2.14 or later: pip install torch")

from tntcomm.torch import _starting

_starting.register()
