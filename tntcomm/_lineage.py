"""Tells a rank's child processes, such as a spawned pool's workers, that they are not ranks.

They inherit the launcher's variables, with which MPI would take them for their parent.
"""

import os
from typing import NamedTuple

from tntcomm._transport.startup import launched_size

VARIABLE = "_TNTCOMM_PARENT"


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def bequeath(place: Place) -> None:
    if launched_size() > 1:
        os.environ[VARIABLE] = " ".join(map(str, [os.getpid(), *place]))


def inherited() -> Place | None:
    """Return the place of the rank that this process descends from, if it does."""
    if VARIABLE not in os.environ or launched_size() == 1:
        return None
    process, *place = map(int, os.environ[VARIABLE].split())
    return None if process == os.getpid() else Place(*place)
