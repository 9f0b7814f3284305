"""Groups and their master ranks."""

import tntcomm as tnt


class Group(tnt.Group):
    """A `tntcomm.Group`, with Tarantella's name for its members."""

    @property
    def group(self) -> list[int]:
        """The members' ranks in the job."""
        return list(self.ranks)

    def to_group_rank(self, rank: int) -> int:
        """Return the rank in the group of the member that has `rank` in the job."""
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not among the group's {self.group}")
        return self.ranks.index(rank)


def get_master_rank() -> int:
    """Return 0."""
    return 0


def get_group_master_rank(group: tnt.Group) -> int:
    """Return the rank in the job of the group's first member."""
    return group.to_global_rank(get_master_rank())


def is_group_master_rank(group: tnt.Group) -> bool:
    """Return whether this rank is the group's first member."""
    return group.rank == get_master_rank()
