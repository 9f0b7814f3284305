"""The collectives, with the arguments that they have in Horovod's Keras module."""

from typing import Any

from tntcomm.compat.horovod import tensorflow as hvd
from tntcomm.compat.horovod.tensorflow._options import ReduceOp


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Any = hvd.Compression.none,
) -> Any:
    """Return the ranks' average, or another reduction, as a tensor."""
    return hvd.allreduce(
        value, average, "", "", compression, op, prescale_factor, postscale_factor, name
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Join the ranks' values on the first axis."""
    return hvd.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value as a tensor."""
    return hvd.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = hvd.Average) -> Any:
    """Return this rank's rows of the ranks' average, or of another reduction."""
    return hvd.reducescatter(value, op=op, name=name)
