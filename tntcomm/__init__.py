"""Fast collective communication for nested arrays, over any MPI or NCCL.

A *job* is a set of processes, its *ranks*, that run the same program. A *collective* is a call that
all ranks make together, in the same order. What a call sends is a *value*: an array, tensor or
number, or any nesting of them in dicts, lists, tuples and dataclasses. Each array or number in it
is a *leaf*. The value's *form* is its nesting, with each leaf's dtype and shape.
"""

import importlib as _importlib
from typing import Any as _Any

from tntcomm import _frameworks
from tntcomm._api.collectives import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scan,
    scatter,
    start,
)
from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object, assert_identical, broadcast_object, gather_object
from tntcomm._api.p2p import recv, recv_any, send, sendrecv, start_recv, start_send
from tntcomm._api.plans import Barrier, TensorAllgatherer, TensorAllreducer, TensorBroadcaster
from tntcomm._api.shared_arrays import empty, empty_like, share
from tntcomm._api.spawn import spawn
from tntcomm._calls.request import Request
from tntcomm._errors import CommError, CommTimeoutError, LaunchError, MismatchError, PeerLostError
from tntcomm._names import VERSION as _VERSION
from tntcomm._names import ReductionOp
from tntcomm._runtime.state import (
    finalize,
    get_local_rank,
    get_local_size,
    get_rank,
    get_size,
    init,
    is_master_rank,
)

_frameworks.register_all(
    tensorflow_ops="tntcomm.tf._collectives",
    jax_ops="tntcomm.jax._values",
    torch_autograd="tntcomm.torch._autograd",
    torch_ops="tntcomm.torch._compiler",
)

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
    "empty",
    "empty_like",
    "finalize",
    "gather",
    "gather_object",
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
    "scan",
    "scatter",
    "send",
    "sendrecv",
    "share",
    "spawn",
    "start",
    "start_recv",
    "start_send",
]


def __getattr__(name: str) -> _Any:
    if name in ("compat", "jax", "keras", "testing", "tf", "torch"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name in ("Model", "ParallelStrategy"):
        return getattr(__getattr__("keras"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
