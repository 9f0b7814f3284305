"""Recursive doubling: the pattern of the agreement round where ranks share no memory.

In round k, ranks whose numbers differ in bit k exchange all they have. Where P is no power of two,
the lowest ranks first pair up, and one of each pair sits out until the end. For six ranks:

    0 -> 1    2 -> 3    4    5
         1 <---> 3      4 <-> 5
         1 <-> 4        3 <-> 5
    0 <- 1    2 <- 3

Restrictions: small values alone, as every round moves the whole value.
Cost: log2(P) (a + n b + n c), and two more rounds where P is no power of two.
"""

from tntcomm._algorithms.schedule import Action, Schedule, Step


def allreduce(rank: int, size: int, root: int) -> Schedule:
    doublings = size.bit_length() - 1
    pairs = size - (1 << doublings)
    paired = rank < 2 * pairs
    if paired and rank % 2 == 0:
        return Schedule(1, [[Step(Action.SEND, rank + 1)], [Step(Action.RECEIVE, rank + 1)]])

    def ranks_before(seat: int) -> int:
        return seat + min(seat, pairs)

    seat = rank // 2 if paired else rank - pairs
    rounds = []
    for bit in range(doublings):
        other = seat ^ (1 << bit)
        peer = ranks_before(other + 1) - 1
        block = other >> bit << bit
        weight = ranks_before(block + (1 << bit)) - ranks_before(block)
        rounds.append([Step(Action.SEND, peer), Step(Action.REDUCE, peer, weight=weight)])
    if paired:
        rounds = [[Step(Action.REDUCE, rank - 1)], *rounds, [Step(Action.SEND, rank - 1)]]
    return Schedule(1, rounds)
