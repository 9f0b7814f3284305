"""The core collectives for values that JAX traces: inside `jit`, `scan` and `grad`."""

import importlib.util as _util

if _util.find_spec("jax") is None:
    raise ImportError("tntcomm.jax needs JAX 0.10 or later: pip install jax")

from tntcomm.jax._functions import allgather, allreduce, barrier, broadcast

__all__ = ["allgather", "allreduce", "barrier", "broadcast"]
