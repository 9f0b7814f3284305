"""The core collectives as functions that return JAX arrays, inside its transforms and outside."""

import importlib.util as _util

if _util.find_spec("jax") is None:
    raise ImportError("tntcomm.jax needs JAX 0.10 or later: pip install jax")

from tntcomm.jax._functions import allgather, allreduce, barrier, broadcast

__all__ = ["allgather", "allreduce", "barrier", "broadcast"]
