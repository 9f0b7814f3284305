"""Names and numbers that all layers share. A name's position is its code in the engine."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

VERSION = "0.1.0"


class ReductionOp(enum.StrEnum):
    """How a reduction combines the ranks' values. Each member equals its name in lower case."""

    SUM = "sum"
    MEAN = "mean"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"


CORE = ("allreduce", "broadcast", "allgather", "barrier")
COLLECTIVES = (*CORE, "reduce", "gather", "reduce_scatter", "scatter", "alltoall")
# These run as the collective beside them, but pair only with their own kind.
DERIVED = {
    "broadcast_object": "broadcast",
    "allgather_object": "allgather",
    "assert_identical": "allreduce",
}
CALLS = (*COLLECTIVES, *DERIVED)
OPS = tuple(op.value for op in ReductionOp)
SERVED_BY = {
    "auto": COLLECTIVES,
    "shared": CORE,
    "ring": (*CORE, "reduce", "reduce_scatter"),
    "tree": (*CORE, "reduce"),
    "nccl": CORE,
    "hierarchical": CORE,
    "recursive_doubling": ("allreduce", "allgather", "barrier"),
    "halving_doubling": ("allreduce",),
    "ordered": ("allreduce", "reduce", "reduce_scatter"),
    "mpi": CORE,
}
ALGORITHMS = tuple(SERVED_BY)
COMPRESSIONS = (None, "fp16", "bf16")

# The longest message. Measured with `tntcomm bench --algorithm ring`.
MESSAGE_BYTES = 256 << 10


class Call(NamedTuple):
    """A collective's arguments other than its values, not yet checked."""

    collective: str
    group: Any = None
    algorithm: str = "auto"
    op: str = "sum"
    compression: str | None = None
    root: int = 0
    axis: int | None = 0
    name: str | None = None


def one_of(names: Sequence[str | None]) -> str:
    return " or ".join(filter(None, [", ".join(map(repr, names[:-1])), repr(names[-1])]))
