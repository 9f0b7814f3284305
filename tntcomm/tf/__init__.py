"""The collectives as TensorFlow ops, for eager code, `tf.function` and XLA."""

import importlib.util as _util

if _util.find_spec("tensorflow") is None:
    raise ImportError("tntcomm.tf needs TensorFlow 2.17 or later: pip install tensorflow")

from tntcomm.tf._functions import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    broadcast_variables,
    reduce_scatter,
)
from tntcomm.tf._tape import DistributedGradientTape

__all__ = [
    "DistributedGradientTape",
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_variables",
    "reduce_scatter",
]
