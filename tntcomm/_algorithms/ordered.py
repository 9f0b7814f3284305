"""Reductions in rank order. Each rank owns one chunk, and gets every rank's input for it.

    0 --a--> 1        rank 1 owns the chunk, and computes ((a + b) + c) + d in one pass
    2 --c--> 1
    3 --d--> 1

So the bits depend on nothing but the inputs, and 16-bit floats are rounded once.

Restrictions: reductions alone. Every rank writes to every other, so a host's link carries the
value once for each of its ranks.
Cost: allreduce, reduce  2 a + 2n(P-1)/P b + n(P-1)/P c, in 2(P-1) messages
      reduce_scatter     a + n(P-1)/P b + n(P-1)/P c, in P-1 messages
      scan               as allreduce, but n(P-1)/2 c
"""

from tntcomm._algorithms.schedule import FAN, Action, Schedule, Step

_SHORTEST_FRAGMENTS = 64  # of a message


def _others(rank: int, size: int) -> list[int]:
    return [(rank + distance) % size for distance in range(1, size)]


def _fold(rank: int, size: int, *, aside: bool = False) -> list[Step]:
    sends = [Step(Action.SEND, peer, peer) for peer in _others(rank, size)]
    return sends + [Step(Action.FOLD, peer, rank, aside=aside) for peer in _others(rank, size)]


def _collect(rank: int, size: int) -> list[Step]:
    return [Step(Action.RECEIVE, peer, peer) for peer in _others(rank, size)]


def _schedule(size: int, *rounds: list[Step]) -> Schedule:
    """Shorter fragments bound the memory for a round's many messages."""
    widest = min(-(-size // FAN), _SHORTEST_FRAGMENTS)
    return Schedule(size, list(rounds), hops=len(rounds), widest=widest)


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    return _schedule(size, _fold(rank, size))


def allreduce(rank: int, size: int, root: int) -> Schedule:
    sends = [Step(Action.SEND, peer, rank) for peer in _others(rank, size)]
    return _schedule(size, _fold(rank, size), sends + _collect(rank, size))


def reduce(rank: int, size: int, root: int) -> Schedule:
    last = _collect(rank, size) if rank == root else [Step(Action.SEND, root, rank)]
    return _schedule(size, _fold(rank, size, aside=rank != root), last)


def scan(rank: int, size: int, root: int) -> Schedule:
    """In a scan, a fold leaves each peer's own result in the place of that peer's message.

    A send `aside` takes it from there, so it must have the same place in its round as the fold.
    """
    first = sorted(_fold(rank, size), key=lambda step: step.action != Action.FOLD)
    results = [Step(Action.SEND, peer, rank, aside=True) for peer in _others(rank, size)]
    return _schedule(size, first, results + _collect(rank, size))


def exclusive_scan(rank: int, size: int, root: int) -> Schedule:
    return scan(rank, size, root)
