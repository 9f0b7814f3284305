"""Reads the launcher's variables, and tells a rank's child processes that they are not ranks.

A child, such as a pool's worker, inherits those variables, so MPI would take it for its parent.
"""

import os
from typing import NamedTuple

VARIABLE = "_TNTCOMM_PARENT"


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def _from_launcher(variables: tuple[str, ...], default: int) -> int:
    texts = (os.environ.get(variable, "") for variable in variables)
    return next((int(text) for text in texts if text.isdecimal()), default)


def launched_size() -> int:
    """Return how many ranks a launcher says it started; 1 if none did."""
    return _from_launcher(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"), 1)


def launched_rank() -> int:
    return _from_launcher(("OMPI_COMM_WORLD_RANK", "PMI_RANK"), 0)


def export_parent_rank(place: Place) -> None:
    if launched_size() > 1:
        os.environ[VARIABLE] = " ".join(map(str, [os.getpid(), *place]))


def parent_rank() -> Place | None:
    """Return the place of the rank that this process descends from, if it does."""
    if VARIABLE not in os.environ or launched_size() == 1:
        return None
    process, *place = map(int, os.environ[VARIABLE].split())
    return None if process == os.getpid() else Place(*place)
