"""What an algorithm returns: one rank's part in a collective, as data.

The value is cut into *chunks*. A schedule is a list of *rounds*, each a set of *steps* on chunks.
All sends and receives of a round are in flight together, and sends carry the chunks as they were
when the round began. Once all are complete, the round's reductions apply in the order listed.

Where the data belongs to ranks, chunk r is rank r's: what it gives to a gather, or gets from a
scatter. In an alltoall chunk r goes to rank r, and chunk P + r comes from there.

The engine cuts each chunk into *fragments* and runs the whole schedule once for each fragment, on
several *lanes* at a time. That is what pipelines an algorithm; it need do nothing for it.

Costs in this package use P for ranks, n for the bytes of the whole value, a for the latency of a
message, b for the time to move a byte, and c for the time to reduce one.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tntcomm._names import Action as Action
from tntcomm._names import having

# How many peers a rank serves at once, where it has to serve them all.
FAN = 8
CUT_BY_RANK = having("gathers", "cuts")


class Step(NamedTuple):
    """An action on `width` chunks from `first`. A message of no chunks is a bare signal."""

    action: Action
    peer: int
    first: int = 0
    width: int = 1
    sources: range = range(0)  # REDUCE: the ranks, modulo P, whose inputs the message sums up
    aside: bool = False  # the result is not this rank's to keep, and lasts until the next such one


class Schedule(NamedTuple):
    chunks: int
    rounds: list[list[Step]]
    hops: int = 0  # the longest chain of messages in the collective
    lanes: int = 2
    widest: int = 1  # fragments are this many times shorter than a message; no step is wider


def by_round(timed_steps: Iterable[tuple[int, Step]]) -> list[list[Step]]:
    """Group steps by their time on a clock that all ranks share.

    If each send has the same time as its receive, the schedule cannot deadlock.
    """
    rounds: dict[int, list[Step]] = {}
    for time, step in timed_steps:
        rounds.setdefault(time, []).append(step)
    return [rounds[time] for time in sorted(rounds)]


def reseat(schedule: Schedule, ranks: Sequence[int], *, chunks_too: bool) -> Schedule:
    """Let `ranks[i]` play the part of rank i. Steps must be one chunk wide."""

    def moved(step: Step) -> Step:
        return step._replace(
            peer=ranks[step.peer], first=ranks[step.first] if chunks_too else step.first
        )

    return schedule._replace(rounds=[list(map(moved, steps)) for steps in schedule.rounds])
