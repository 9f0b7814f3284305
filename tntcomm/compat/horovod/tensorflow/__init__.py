"""Stands in for `horovod.tensorflow`."""

import importlib as _importlib
from typing import Any as _Any

import tntcomm.tf as _tf  # noqa: F401  # it explains a missing TensorFlow
from tntcomm.compat import _support
from tntcomm.compat.horovod import _basics
from tntcomm.compat.horovod._basics import *  # noqa: F403
from tntcomm.compat.horovod._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from tntcomm.compat.horovod.tensorflow import _lacking
from tntcomm.compat.horovod.tensorflow._layers import SyncBatchNormalization
from tntcomm.compat.horovod.tensorflow._moving import (
    allgather,
    allgather_object,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_object,
    broadcast_variables,
    grouped_allgather,
)
from tntcomm.compat.horovod.tensorflow._optimizer import DistributedOptimizer
from tntcomm.compat.horovod.tensorflow._options import (
    Adasum,
    Average,
    Compression,
    Max,
    Min,
    Product,
    Sum,
)
from tntcomm.compat.horovod.tensorflow._queries import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from tntcomm.compat.horovod.tensorflow._reducing import (
    allreduce,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from tntcomm.compat.horovod.tensorflow._tape import (
    DistributedGradientTape,
    PartialDistributedGradientTape,
)

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedGradientTape",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_variables",
    "global_process_set",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "remove_process_set",
    "size_op",
]
__all__ += _basics.__all__


def __getattr__(name: str) -> _Any:
    if name == "keras":
        return _importlib.import_module(f"{__name__}.keras")
    raise _support.missing(__name__, name, _lacking.ALTERNATIVES)
