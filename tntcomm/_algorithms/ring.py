"""Rings: each rank talks to its two neighbours alone.

    0 --> 1 --> 2 --> 3
    ^-----------------'

Restrictions: none.
Cost: allreduce  2(P-1) a + 2n(P-1)/P b + n(P-1)/P c, the least traffic possible
      allgather  (P-1) a + n(P-1)/P b
      broadcast  (P-1) a + n b, once the pipeline is full
      barrier    2(P-1) a
"""

from tntcomm._algorithms.schedule import Action, Schedule, Step


def _pass_on(rank: int, size: int, chunk: int, arrival: Action, weight: int = 1) -> list[Step]:
    """Send `chunk` to the next rank while the chunk before it arrives from the previous one."""
    return [
        Step(Action.SEND, (rank + 1) % size, chunk % size),
        Step(arrival, (rank - 1) % size, (chunk - 1) % size, weight=weight),
    ]


def allreduce(rank: int, size: int, root: int) -> Schedule:
    """Each chunk goes round once to be reduced, and once more to be shared."""
    hops = range(size - 1)
    reducing = [_pass_on(rank, size, rank - hop, Action.REDUCE, hop + 1) for hop in hops]
    sharing = [_pass_on(rank, size, rank + 1 - hop, Action.RECEIVE) for hop in hops]
    return Schedule(size, reducing + sharing)


def allgather(rank: int, size: int, root: int) -> Schedule:
    rounds = [_pass_on(rank, size, rank - hop, Action.RECEIVE) for hop in range(size - 1)]
    rounds[0].append(Step(Action.COPY, rank, rank))
    return Schedule(size, rounds)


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
    return Schedule(1, rounds, lanes=4)


def barrier(rank: int, size: int, root: int) -> Schedule:
    """A signal reaches the last rank once all have arrived; a second one, from there, says so."""
    return Schedule(0, _relay(rank, size, 0, chunks=0) + _relay(rank, size, size - 1, chunks=0))
