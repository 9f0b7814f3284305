"""Opens one file of shared memory on each host, for a group's members there."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from tntcomm._algorithms.topology import Hosts
from tntcomm._bootstrap.file_offer import Opened, offer
from tntcomm._calls.prepare import run_own
from tntcomm._core import Communicator
from tntcomm._names import Call
from tntcomm._transport import shm_segment

_log = logging.getLogger("tntcomm")


def open_together(
    communicator: Communicator,
    hosts: Hosts,
    sizes: tuple[int, int],
    attach: Callable[[bytes], Opened | None],
    fallback: str | None,
    step_of: str | None = None,
) -> tuple[Opened | None, Hosts]:
    """Collective. Return what `attach` has made of this host's file, and who shares one.

    `sizes` are the reserved and the whole bytes of this host's file. A rank that is alone on its
    host gets none. A host on which any rank gets none falls apart, and warns of any `fallback`.
    """

    def gather(own: bytes) -> Any:
        row = np.array([own], f"S{shm_segment.HANDLE_BYTES}")
        return run_own(communicator, Call("allgather"), row, step_of=step_of)

    own_host = hosts.of[communicator.rank]
    neighbours = hosts.members[own_host]
    lacking = {host for host, members in enumerate(hosts.members) if len(members) > 1}
    opened = None
    for make_file in shm_segment.FILE_MAKERS:
        if lacking:
            seekers = neighbours if own_host in lacking else []
            found, failed = offer(gather, communicator.rank, seekers, make_file, sizes, attach)
            lacking = {hosts.of[rank] for rank in failed}
            opened = None if own_host in lacking else opened or found
    if fallback and own_host in lacking and communicator.rank == neighbours[0]:
        _log.warning(
            "tntcomm: no shared memory was to be had at %s; %s", communicator.name, fallback
        )
    return opened, Hosts(~rank if host in lacking else host for rank, host in enumerate(hosts.of))
