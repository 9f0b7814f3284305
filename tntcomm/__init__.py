"""Fast collective communication for nested arrays, over any MPI or NCCL."""

import importlib as _importlib
from typing import Any as _Any

from tntcomm._collectives import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from tntcomm._errors import CommError, CommTimeoutError, LaunchError, MismatchError, PeerLostError
from tntcomm._group import Group
from tntcomm._job import (
    finalize,
    get_local_rank,
    get_local_size,
    get_rank,
    get_size,
    init,
    is_master_rank,
)
from tntcomm._messaging import recv, recv_any, send, sendrecv, start_recv, start_send
from tntcomm._names import VERSION as _VERSION
from tntcomm._names import ReductionOp
from tntcomm._objects import allgather_object, assert_identical, broadcast_object
from tntcomm._plans import Barrier, TensorAllgatherer, TensorAllreducer, TensorBroadcaster
from tntcomm._requests import Request

__version__ = _VERSION

__all__ = [
    "Barrier",
    "CommError",
    "CommTimeoutError",
    "Group",
    "LaunchError",
    "MismatchError",
    "PeerLostError",
    "ReductionOp",
    "Request",
    "TensorAllgatherer",
    "TensorAllreducer",
    "TensorBroadcaster",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "assert_identical",
    "barrier",
    "broadcast",
    "broadcast_object",
    "finalize",
    "gather",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_size",
    "init",
    "is_master_rank",
    "recv",
    "recv_any",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "sendrecv",
    "start_recv",
    "start_send",
]


def __getattr__(name: str) -> _Any:
    if name in ("compat", "keras", "testing", "tf"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name in ("Model", "ParallelStrategy"):
        return getattr(__getattr__("keras"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
