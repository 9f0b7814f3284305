"""Fast collective communication for nested arrays, over any MPI or NCCL."""

import importlib as _importlib
from typing import Any as _Any

from tntcomm._collectives import allgather, allreduce, barrier, broadcast
from tntcomm._core import Request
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
from tntcomm._names import VERSION as _VERSION
from tntcomm._names import ReductionOp
from tntcomm._plans import Barrier, TensorAllgatherer, TensorAllreducer, TensorBroadcaster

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
    "allreduce",
    "barrier",
    "broadcast",
    "finalize",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_size",
    "init",
    "is_master_rank",
]


def __getattr__(name: str) -> _Any:
    if name in ("keras", "testing", "tf"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
