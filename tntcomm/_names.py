"""Names and numbers that all layers share. A name's position is its code in the engine."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from tntcomm._native import codes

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
    BITAND = "bitand"
    BITOR = "bitor"
    BITXOR = "bitxor"


class Action(enum.IntEnum):
    """What a step of a schedule does."""

    SEND = 0
    RECEIVE = 1  # into the output
    REDUCE = 2  # receive, then combine with this rank's chunks; the lower rank's operand is first
    COPY = 3  # from the input to the output
    FOLD = 4  # a round has one from each other rank; all inputs combine in rank order, in one pass


def having(*traits: str) -> tuple[str, ...]:
    """Return the collectives that have any of these traits of `_native/types.h`."""
    return tuple(name for name, has in codes.TRAITS.items() if any(has[each] for each in traits))


COLLECTIVES, OPS = tuple(codes.TRAITS), codes.OPS
CORE = having("is_core")
# These run as the collective beside them, but pair only with their own kind.
DERIVED = {
    "broadcast_object": "broadcast",
    "allgather_object": "allgather",
    "gather_object": "gather",
    "assert_identical": "allreduce",
    "empty": "allgather",
    "empty_like": "allgather",
    "share": "broadcast",
    "split": "allgather",
}
# These calls go on with further collectives, which no call of a user's may pair with either.
DERIVED |= {f"step_of_{call}": "allgather" for call in DERIVED if call != "split"}
CALLS = (*COLLECTIVES, *DERIVED)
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
NARROW_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
COMPRESSIONS = (None, *NARROW_DTYPES)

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
    dest: int | None = None  # these three are a sendrecv's
    source: int | None = None
    tag: int = 0


def public_name(call: str) -> str:
    """Return the name of the function that users call for it."""
    return call.removeprefix("exclusive_").removeprefix("step_of_")


def one_of(names: Sequence[str | None]) -> str:
    return " or ".join(filter(None, [", ".join(map(repr, names[:-1])), repr(names[-1])]))
