"""Process sets, each of which is a `tntcomm.Group` on its members."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object
from tntcomm._runtime import state
from tntcomm.compat._support import checking

NOT_INITIALIZED = "Horovod has not been initialized; call hvd.init() first"


class ProcessSet:
    """Ranks that take part in collectives together, once given to `init` or `add_process_set`.

    Args:
        ranks_or_comm: Their ranks, or an mpi4py communicator of them.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        self._group: Group | None = None
        if isinstance(ranks_or_comm, Iterable):
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        else:
            self.mpi_comm = ranks_or_comm

    def size(self) -> int | None:
        """Return the number of members; None until the set is added."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def included(self) -> bool | None:
        """Return whether this rank is a member; None until the set is added."""
        return None if self.process_set_id is None else self._group is not None

    def rank(self) -> int | None:
        """Return this member's rank in the set; None until the set is added."""
        return None if self.process_set_id is None else group_of(self).rank

    def __repr__(self) -> str:
        if self is global_process_set:
            return "global_process_set"
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
_added: list[ProcessSet] = []
_ids = itertools.count()


def _check_added(process_set: Any) -> None:
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if global_process_set.process_set_id is None:
        raise ValueError(NOT_INITIALIZED)
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not in use; give it to init() or add_process_set()")


def group_if_member(process_set: ProcessSet) -> Group | None:
    _check_added(process_set)
    return process_set._group


def not_a_member(process_set: ProcessSet) -> str:
    return f"rank {state.get_rank()} is not part of {process_set}; test included()"


def group_of(process_set: ProcessSet) -> Group:
    group = group_if_member(process_set)
    if group is None:
        raise ValueError(not_a_member(process_set))
    return group


def root_within(group: Group, root_rank: int) -> int:
    """Horovod counts a root among all ranks, and tntcomm within the group."""
    if root_rank not in group.ranks:
        raise ValueError(f"root_rank must be one of {list(group.ranks)}, not {root_rank!r}")
    return group.ranks.index(root_rank)


def with_id(process_set_id: int) -> ProcessSet:
    _check_added(global_process_set)
    for process_set in _added:
        if process_set.process_set_id == process_set_id:
            return process_set
    raise ValueError(f"no process set has the id {process_set_id!r}")


def _ranks_of(process_set: ProcessSet) -> list[int]:
    size, comm = state.get_size(), process_set.mpi_comm
    ranks = (
        process_set.ranks or []
        if comm is None
        else sorted(state.current().membership.ranks_of(comm))
    )
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
        raise ValueError(f"a process set needs distinct ranks from 0 to {size - 1}, not {ranks}")
    return ranks


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Add a process set, or make one from a list of ranks, and return it. Every rank calls this."""
    _check_added(global_process_set)
    with checking("allgather"):
        added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
        ranks = _ranks_of(added)
    # A communicator that was split differs by rank, but each one's members must all give it.
    given = allgather_object((ranks, any(other.ranks == ranks for other in _added)))
    for rank, (listed, is_duplicate) in enumerate(given):
        if is_duplicate:
            raise ValueError(f"the ranks {listed} already have a process set")
        if others := [member for member in listed if given[member][0] != listed]:
            raise ValueError(
                f"rank {rank} adds a process set of {listed}, but rank {others[0]} one of "
                f"{given[others[0]][0]}; every rank must add the same sets in the same order"
            )
    added._group = Group(ranks) if state.get_rank() in ranks else None
    added.ranks, added.process_set_id = ranks, next(_ids)
    _added.append(added)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Remove a process set. Return False if it is the global set, or has not been added."""
    if process_set is global_process_set or process_set not in _added:
        return False
    if process_set._group is not None:
        process_set._group.close()
    process_set._group = process_set.process_set_id = None
    _added.remove(process_set)
    return True


def forget_all() -> None:
    for process_set in _added:
        process_set._group = process_set.process_set_id = None
    _added.clear()


def start_over() -> None:
    """For a new job."""
    global _ids
    forget_all()
    _ids, world = itertools.count(1), Group()
    global_process_set._group, global_process_set.ranks = world, list(world.ranks)
    global_process_set.process_set_id = 0
    _added.append(global_process_set)
