"""Names of collectives, ops and algorithms. A name's position is its code in the engine."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

VERSION = "0.1.0"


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


def one_of(names: Sequence[str | None]) -> str:
    return " or ".join(filter(None, [", ".join(map(repr, names[:-1])), repr(names[-1])]))
