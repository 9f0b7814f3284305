"""Names of collectives, ops and algorithms. A name's position is its code in the engine."""

import enum
from typing import Any, NamedTuple


class ReductionOp(enum.StrEnum):
    """How `allreduce` combines the ranks' values. Each member equals its name in lower case."""

    SUM = "sum"
    MEAN = "mean"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"


COLLECTIVES = ("allreduce", "broadcast", "allgather", "barrier")
OPS = tuple(op.value for op in ReductionOp)
ALGORITHMS = ("auto", "shared", "ring", "tree", "nccl")
COMPRESSIONS = (None, "fp16", "bf16")


class Call(NamedTuple):
    """A collective's arguments other than its values, not yet checked."""

    collective: str
    group: Any = None
    algorithm: str = "auto"
    op: str = "sum"
    compression: str | None = None
    root: int = 0
    axis: int | None = 0


def one_of(names: tuple[str | None, ...]) -> str:
    return f"{', '.join(map(repr, names[:-1]))} or {names[-1]!r}"
