"""Rings: each rank talks to its two neighbours alone.

    0 --> 1 --> 2 --> 3
    ^-----------------'

Restrictions: none.
Cost: allreduce       2(P-1) a + 2n(P-1)/P b + n(P-1)/P c, the least traffic possible
      reduce_scatter  (P-1) a + n(P-1)/P (b + c)
      allgather       (P-1) a + n(P-1)/P b
      broadcast       (P-1) a + n b, once the pipeline is full; reduce adds n c
      barrier         2(P-1) a
"""

from tntcomm._algorithms.schedule import Action, Schedule, Step

_CHAIN_LANES = 4


def _pass_on(rank: int, size: int, chunk: int, summed: int = 0, aside: bool = False) -> list[Step]:
    """Send `chunk` to the next rank while the chunk before it arrives from the previous one.

    If that holds the inputs of `summed` ranks, this rank's is added.
    """
    arrival, sources = Action.REDUCE if summed else Action.RECEIVE, range(rank - summed, rank)
    return [
        Step(Action.SEND, (rank + 1) % size, chunk % size),
        Step(arrival, (rank - 1) % size, (chunk - 1) % size, 1, sources, aside),
    ]


def allreduce(rank: int, size: int, root: int) -> Schedule:
    """Each chunk goes round once to be reduced, and once more to be shared."""
    hops = range(size - 1)
    reducing = [_pass_on(rank, size, rank - hop, summed=hop + 1) for hop in hops]
    sharing = [_pass_on(rank, size, rank + 1 - hop) for hop in hops]
    return Schedule(size, reducing + sharing, 2 * len(hops))


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    hops = range(1, size)
    rounds = [_pass_on(rank, size, rank - hop, summed=hop, aside=hop != hops[-1]) for hop in hops]
    return Schedule(size, rounds, len(hops))


def allgather(rank: int, size: int, root: int) -> Schedule:
    rounds = [_pass_on(rank, size, rank - hop) for hop in range(size - 1)]
    rounds[0].append(Step(Action.COPY, rank, rank))
    return Schedule(size, rounds, size - 1)


def _relay(rank: int, size: int, start: int, chunks: int) -> list[list[Step]]:
    """Pass one message from `start` along the ring until every rank has had it."""
    position = (rank - start) % size
    rounds = []
    if position > 0:
        rounds.append([Step(Action.RECEIVE, (rank - 1) % size, width=chunks)])
    if position < size - 1:
        rounds.append([Step(Action.SEND, (rank + 1) % size, width=chunks)])
    return rounds


def broadcast(rank: int, size: int, root: int) -> Schedule:
    rounds = _relay(rank, size, root, chunks=1)
    if rank == root:
        rounds[0].append(Step(Action.COPY, rank))
    return Schedule(1, rounds, size - 1, _CHAIN_LANES)


def reduce(rank: int, size: int, root: int) -> Schedule:
    """A chain that ends at the root."""
    rounds, summed = _relay(rank, size, root + 1, chunks=1), (rank - root - 1) % size
    if summed:
        sources = range(rank - summed, rank)
        rounds[0] = [Step(Action.REDUCE, (rank - 1) % size, 0, 1, sources, aside=rank != root)]
    return Schedule(1, rounds, size - 1, _CHAIN_LANES)


def barrier(rank: int, size: int, root: int) -> Schedule:
    """A signal reaches the last rank once all have arrived; a second one, from there, says so."""
    rounds = _relay(rank, size, 0, chunks=0) + _relay(rank, size, size - 1, chunks=0)
    return Schedule(0, rounds, 2 * (size - 1))
