"""The groups in which a model's steps communicate.

They are not the user's. So a rank whose step fails can leave them, which ends the others' waits,
and all can then meet in the user's group and raise.
"""

import weakref
from typing import Any

from tntcomm._api.group import Group


class StepGroups:
    whole: Group
    pipeline: Group  # this replica's ranks, one for each partition
    peers: Group  # the ranks that have this partition, one for each replica

    def __init__(self, group: Group, partitions: int) -> None:
        self.partitions = partitions
        self.open(group)

    def open(self, group: Group) -> None:
        replica, partition = divmod(group.rank, self.partitions)
        opened: list[Any] = [group.split(color) for color in (0, replica, partition)]
        self.whole, self.pipeline, self.peers = self._all = opened
        self.follow_timeout(group)

    def follow_timeout(self, group: Group) -> None:
        for each in self._all:
            each.timeout = group.timeout

    def leave(self) -> None:
        for each in self._all:
            each._communicator.abandon()
        for each in self._all:
            each.close()


# They take memory and last as long as the job, so the models of one group share them.
_known: weakref.WeakKeyDictionary[Any, dict[int, StepGroups]] = weakref.WeakKeyDictionary()


def step_groups_of(group: Group, partitions: int) -> StepGroups:
    known = _known.setdefault(group._communicator, {})
    if partitions not in known:
        known[partitions] = StepGroups(group, partitions)
    return known[partitions]
