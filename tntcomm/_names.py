"""Names of collectives, ops and algorithms. A name's position is its code in the engine."""

import enum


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
ALGORITHMS = ("auto", "shared", "ring", "tree")


def one_of(names: tuple[str, ...]) -> str:
    return f"{', '.join(map(repr, names[:-1]))} or {names[-1]!r}"
