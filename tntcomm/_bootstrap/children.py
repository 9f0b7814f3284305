"""Tells a rank's child processes that they are not ranks.

A child, such as a pool's worker, inherits the launcher's variables and would pass for its parent.
"""

import os
import sys

from tntcomm._bootstrap import launch_env
from tntcomm._bootstrap.launch_env import PARENT_MARK, Place, find_launch


def mark_children(place: Place | None = None) -> None:
    """Before it has joined, a rank knows its place only from a launcher that tells all of it."""
    numbers = " ".join(map(str, [os.getpid(), *(place or launch_env.launched_place() or ())]))
    os.environ[PARENT_MARK] = f"{numbers}|{find_launch()}"


def _read_mark() -> list[int]:
    """Return the process that has marked its children in this launch, and then its place."""
    numbers, _, launch = os.environ.get(PARENT_MARK, "").partition("|")
    return list(map(int, numbers.split())) if launch == str(find_launch()) else []


def parent_rank() -> Place | None:
    """Return the place of the rank that this process descends from, if that is known."""
    process, *place = _read_mark() or [0]
    return Place(*place) if place and process != os.getpid() else None


def is_pool_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    # A spawned worker learns of its parent only after it has run the script's top level again.
    return multiprocessing is not None and (
        multiprocessing.parent_process() is not None
        or getattr(multiprocessing.current_process(), "_inheriting", False)
    )


def _is_lone_fork() -> bool:
    """The workers of a `Pool` or a `DataLoader` are daemons."""
    multiprocessing = sys.modules["multiprocessing"]
    is_forked = multiprocessing.get_start_method(allow_none=True) == "fork"
    return is_forked and not multiprocessing.current_process().daemon


def is_ranks_child() -> bool:
    """Under an MPI launcher, a rank that has not joined may leave that to one child of its own."""
    mark = _read_mark()
    if mark[:1] == [os.getpid()]:
        return False
    if parent_rank():
        return True
    if not is_pool_worker() or launch_env.launched_size() == 1:
        return False
    if not mark and launch_env.is_launched_by_mpi() and _is_lone_fork():
        return False
    return bool(mark) or launch_env.is_launch_inherited()
