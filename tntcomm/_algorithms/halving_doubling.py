"""Recursive halving, then doubling (Rabenseifner's algorithm): a ring's traffic in few rounds.

Ranks pair up as in recursive doubling. In each round a rank gives away half of the chunks that it
still has, and reduces the other half. Then the rounds run backwards to share the results.

    rank      0     1     2     3
    reduces   ab    cd    ab    cd     with its neighbour
              a     c     b     d      with the rank two away
    has       ab    cd    ab    cd
              abcd  abcd  abcd  abcd

Restrictions: allreduce alone.
Cost: 2 log2(P) a + 2n(P-1)/P b + n(P-1)/P c, and 2 a + 2n b + n c more where P is no power of two
"""

from tntcomm._algorithms.recursive_doubling import Seating
from tntcomm._algorithms.schedule import Action, Schedule, Step


def allreduce(rank: int, size: int, root: int) -> Schedule:
    seating = Seating(rank, size)
    chunks = width = 1 << seating.doublings
    kept, halving, doubling = 0, [], []
    for peer, _, theirs in seating.exchanges():
        width //= 2
        kept, given = (kept, kept + width) if rank < peer else (kept + width, kept)
        halving.append(
            [Step(Action.SEND, peer, given, width), Step(Action.REDUCE, peer, kept, width, theirs)]
        )
        doubling.append(
            [Step(Action.SEND, peer, kept, width), Step(Action.RECEIVE, peer, given, width)]
        )
    rounds = seating.with_pair(halving + doubling[::-1], chunks)
    hops = seating.hops + seating.doublings
    return Schedule(chunks, rounds, hops, widest=chunks if seating.pairs else chunks // 2)
