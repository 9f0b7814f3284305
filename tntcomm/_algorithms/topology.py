"""Where a group's ranks are, for the hierarchical algorithm."""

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
