"""What an algorithm returns: one rank's part in a collective, as data.

The value is cut into *chunks*. A schedule is a list of *rounds*, each a set of *steps* on chunks.
All sends and receives of a round are in flight together, and sends carry the chunks as they were
when the round began. Once all are complete, the round's reductions apply in the order listed.

The engine cuts each chunk into *segments* and runs the whole schedule once for each segment, on
several *lanes* at a time. That is what pipelines an algorithm; it need do nothing for it.

Costs in this package use P for ranks, n for the bytes of a result, a for the latency of a message,
b for the time to move a byte, and c for the time to reduce one.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple


class Action(IntEnum):
    SEND = 0
    RECEIVE = 1  # into the output
    REDUCE = 2  # receive, then combine with this rank's chunks; the lower rank's operand is first
    COPY = 3  # from the input to the output


class Step(NamedTuple):
    """An action on `width` chunks from `first`. A message of no chunks is a bare signal."""

    action: Action
    peer: int
    first: int = 0
    width: int = 1
    weight: int = 1  # REDUCE: how many ranks' inputs the message sums up


class Schedule(NamedTuple):
    chunks: int  # in an allgather, chunk r is rank r's value
    rounds: list[list[Step]]
    lanes: int = 2
    widest: int = 1  # the most chunks in any rank's step; all must size their segments by it


def by_round(timed_steps: Iterable[tuple[int, Step]]) -> list[list[Step]]:
    """Group steps by their time on a clock that all ranks share.

    If each send has the same time as its receive, the schedule cannot deadlock.
    """
    rounds: dict[int, list[Step]] = {}
    for time, step in timed_steps:
        rounds.setdefault(time, []).append(step)
    return [rounds[time] for time in sorted(rounds)]
