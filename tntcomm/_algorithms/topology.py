"""Shared memory within each host, and any other algorithm between the hosts.

The first ranks of each host are its *rails*: as many as the smallest host has ranks. The value is
cut into *windows*, and each window into a slice for each rail. For allreduce:

    host A   0  1  2          1. each rail reduces its slice of its host's inputs
             |  |             2. it runs the schedule with the same rail of the other hosts
    host B   3  4             3. it hands the result to all ranks of its host

While one window is between the hosts, the next is in step 1 and the last in step 3. Broadcast and
allgather take the same three steps. `_hierarchy.pyx` runs them.

Restrictions: none. On one host only shared memory is left, and with a rank on each host only the
schedule.
Cost: that of the schedule on H ranks, for H hosts; and two copies of a window.
"""

import itertools
from collections.abc import Hashable, Iterable


class Hosts:
    """Which ranks of a group share memory. Hosts are numbered by their lowest ranks."""

    def __init__(self, labels: Iterable[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self.of = [numbers.setdefault(label, len(numbers)) for label in labels]
        self.members: list[list[int]] = [[] for _ in numbers]
        for rank, host in enumerate(self.of):
            self.members[host].append(rank)
        self.count, self.rails = len(self.members), min(map(len, self.members))
        self.ranks = list(itertools.chain.from_iterable(self.members))
        self.starts = [0, *itertools.accumulate(map(len, self.members))]  # in `ranks`

    def weigh(self, hosts: range) -> int:
        """Count the ranks of a run of hosts, which may wrap around."""
        start, stop = (
            end // self.count * len(self.ranks) + self.starts[end % self.count]
            for end in (hosts.start, hosts.stop)
        )
        return stop - start
