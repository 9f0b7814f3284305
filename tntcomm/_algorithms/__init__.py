"""Collective algorithms as pure functions of (rank, size, root), for two ranks or more."""

import sys

from tntcomm._algorithms import ring, tree
from tntcomm._algorithms.schedule import Schedule

_SCHEDULED = {"ring": ring, "tree": tree}

# A ring's latency grows with the rank count and a tree's does not, so the ring pays only once each
# rank's share of the value is this large. Rules of thumb, not measured on a network.
_RING_BYTES_PER_RANK = {"allreduce": 64 << 10, "broadcast": 256 << 10}
_RING_ALLGATHER_BYTES = 4 << 10


def plan(
    collective: str, algorithm: str, rank: int, size: int, root: int
) -> list[tuple[int, Schedule]]:
    """Return schedules, each with the most bytes that a rank may pass to it, in rising order."""
    if algorithm != "auto":
        choices = [(sys.maxsize, algorithm)]
    elif collective == "barrier":
        choices = [(sys.maxsize, "tree")]
    elif collective == "allgather":
        choices = [(_RING_ALLGATHER_BYTES, "tree"), (sys.maxsize, "ring")]
    else:
        choices = [(_RING_BYTES_PER_RANK[collective] * size, "tree"), (sys.maxsize, "ring")]
    return [
        (limit, getattr(_SCHEDULED[name], collective)(rank, size, root)) for limit, name in choices
    ]
