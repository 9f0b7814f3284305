"""Each chunk goes straight to the rank that needs it. A rank serves eight peers at a time.

    gather   1, 2, 3 --> 0        alltoall   r --> r+1, r+2, ...
    scatter  0 --> 1, 2, 3                   r <-- r-1, r-2, ...

Restrictions: none. No rank holds another's data, so the chunks may have any lengths.
Cost: (P-1)/8 a + n(P-1)/P b, in P-1 messages
"""

from collections.abc import Iterable

from tntcomm._algorithms.schedule import FAN, Action, Schedule, Step, by_round


def _schedule(size: int, chunks: int, by_distance: Iterable[tuple[int, Step]]) -> Schedule:
    rounds = by_round((max(distance - 1, 0) // FAN, step) for distance, step in by_distance)
    return Schedule(chunks, rounds, hops=-(-(size - 1) // FAN))


def _star(rank: int, size: int, root: int, at_root: Action, elsewhere: Action) -> Schedule:
    if rank != root:
        return _schedule(size, size, [(0, Step(elsewhere, root, rank))])
    peers = [(root + distance) % size for distance in range(size)]
    steps = [Step(Action.COPY if peer == root else at_root, peer, peer) for peer in peers]
    return _schedule(size, size, enumerate(steps))


def gather(rank: int, size: int, root: int) -> Schedule:
    return _star(rank, size, root, Action.RECEIVE, Action.SEND)


def scatter(rank: int, size: int, root: int) -> Schedule:
    return _star(rank, size, root, Action.SEND, Action.RECEIVE)


def alltoall(rank: int, size: int, root: int) -> Schedule:
    steps = [(0, Step(Action.COPY, rank, rank))]
    for distance in range(1, size):
        target, source = (rank + distance) % size, (rank - distance) % size
        steps.append((distance, Step(Action.SEND, target, target)))
        steps.append((distance, Step(Action.RECEIVE, source, size + source)))
    return _schedule(size, 2 * size, steps)
