"""Keeps the segments of closed groups, so that a later group of the same ranks need map none.

A rank keeps a *spare* only once it will never touch it again, and the last member to get there has
cleared it. So a spare that all members still have is as good as new.
"""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tntcomm._transport.mapping import Mapping

MOST_SPARES = 4


class Spare(NamedTuple):
    identity: int  # of the group that has left it
    members: frozenset[int]
    segment: Mapping


class Spares:
    def __init__(self) -> None:
        self._kept: collections.deque[Spare] = collections.deque(maxlen=MOST_SPARES)

    def keep(self, identity: int, ranks: Sequence[int], segment: Mapping) -> None:
        self._kept.append(Spare(identity, frozenset(ranks), segment))

    def offer(self) -> "Offer":
        """Take all out, so that no other thread's opening can choose the same one."""
        taken: list[Spare] = []
        with contextlib.suppress(IndexError):
            while self._kept and len(taken) < MOST_SPARES:
                taken.append(self._kept.popleft())
        return Offer(taken, self._kept)

    def clear(self) -> None:
        self._kept.clear()


class Offer:
    """One opening's. If that fails before `choose`, its spares are dropped: a peer may use one."""

    def __init__(self, spares: list[Spare], home: collections.deque[Spare]) -> None:
        self._spares, self._home = spares, home
        self.identities = [spare.identity for spare in spares] + [0] * (MOST_SPARES - len(spares))

    def choose(self, ranks: Iterable[int], offers: Sequence[Sequence[int]]) -> Mapping | None:
        """`offers` are the `identities` of each of those ranks, which then all choose alike."""
        members, chosen = frozenset(ranks), None
        for spare in self._spares:
            is_common = spare.members == members and all(spare.identity in each for each in offers)
            if is_common and (chosen is None or spare.identity < chosen.identity):
                chosen = spare
        self._home.extend(spare for spare in self._spares if spare is not chosen)
        return chosen and chosen.segment
