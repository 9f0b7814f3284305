"""Recursive doubling: the fewest rounds. It is also the pattern of the agreement between hosts.

In round k, ranks whose numbers differ in bit k exchange all they have. Where P is no power of two,
the lowest ranks first pair up, and one of each pair sits out until the end. For six ranks:

    0 -> 1    2 -> 3    4    5
         1 <---> 3      4 <-> 5
         1 <-> 4        3 <-> 5
    0 <- 1    2 <- 3

Restrictions: no broadcast.
Cost: allreduce  log2(P) (a + n b + n c)
      allgather  log2(P) a + n(P-1)/P b
      barrier    log2(P) a
      and two more rounds where P is no power of two
"""

from collections.abc import Iterator
from typing import NamedTuple

from tntcomm._algorithms.schedule import Action, Schedule, Step


class Exchange(NamedTuple):
    peer: int
    ours: range  # the ranks that this one has heard from so far
    theirs: range


class Seating:
    """A power of two of seats, of which the lowest stand for a pair of ranks each."""

    def __init__(self, rank: int, size: int) -> None:
        self.doublings = size.bit_length() - 1
        self.pairs = size - (1 << self.doublings)
        self.hops = self.doublings + 2 * bool(self.pairs)
        self.rank, self.is_paired = rank, rank < 2 * self.pairs
        self.sits_out = self.is_paired and rank % 2 == 0
        self._seat = rank // 2 if self.is_paired else rank - self.pairs

    def _ranks(self, seat: int, bit: int) -> range:
        first = seat >> bit << bit
        start, stop = (each + min(each, self.pairs) for each in (first, first + (1 << bit)))
        return range(start, stop)

    def exchanges(self) -> Iterator[Exchange]:
        for bit in range(self.doublings):
            other = self._seat ^ (1 << bit)
            peer = self._ranks(other, 0)[-1]
            yield Exchange(peer, self._ranks(self._seat, bit), self._ranks(other, bit))

    def with_pair(self, rounds: list[list[Step]], chunks: int) -> list[list[Step]]:
        """Put the pairs' own rounds around those of an allreduce among the seats."""
        partner = self.rank ^ 1
        send = Step(Action.SEND, partner, 0, chunks)
        if self.sits_out:
            return [[send], [Step(Action.RECEIVE, partner, 0, chunks)]]
        take = Step(Action.REDUCE, partner, 0, chunks, range(partner, partner + 1))
        return [[take], *rounds, [send]] if self.is_paired else rounds


def _merge(rank: int, size: int, chunks: int) -> Schedule:
    seating = Seating(rank, size)
    rounds = [
        [Step(Action.SEND, peer, 0, chunks), Step(Action.REDUCE, peer, 0, chunks, theirs)]
        for peer, _, theirs in seating.exchanges()
    ]
    return Schedule(chunks, seating.with_pair(rounds, chunks), seating.hops)


def allreduce(rank: int, size: int, root: int) -> Schedule:
    return _merge(rank, size, chunks=1)


def barrier(rank: int, size: int, root: int) -> Schedule:
    return _merge(rank, size, chunks=0)


def allgather(rank: int, size: int, root: int) -> Schedule:
    seating, partner = Seating(rank, size), rank ^ 1

    def move(action: Action, peer: int, *runs: range) -> list[Step]:
        return [Step(action, peer, run.start, len(run)) for run in runs if run]

    rounds = [
        move(Action.SEND, peer, ours) + move(Action.RECEIVE, peer, theirs)
        for peer, ours, theirs in seating.exchanges()
    ]
    idle = min(rank, partner)
    others = range(idle), range(idle + 1, size)
    if seating.sits_out:
        rounds = [[Step(Action.SEND, partner, rank)], move(Action.RECEIVE, partner, *others)]
    elif seating.is_paired:
        first = [Step(Action.RECEIVE, partner, partner)]
        rounds = [first, *rounds, move(Action.SEND, partner, *others)]
    rounds[0].append(Step(Action.COPY, rank, rank))
    return Schedule(size, rounds, seating.hops, widest=size - 1 if seating.pairs else size // 2)
