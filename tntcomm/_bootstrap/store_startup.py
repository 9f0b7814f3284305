"""Starts a job from a store: under torchrun, under our own launcher, or with the user's own.

On one host its transport is shared memory. Across hosts it is MPI, which `pmi.py` starts.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from tntcomm._bootstrap import abort, pmi, processes, startup, stores
from tntcomm._bootstrap.launch_env import Given, Kind, Launch
from tntcomm._bootstrap.membership import Membership
from tntcomm._bootstrap.rendezvous import Rendezvous
from tntcomm._settings import Settings
from tntcomm._transport import local, shm_segment
from tntcomm._transport.mapping import Mapping

_LARGEST_TAG = 2**31 - 1


def _host() -> str:
    """Containers on one machine have names of their own, and two machines may have the same."""
    return f"{os.uname().nodename} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def _open_host_file(
    rendezvous: Rendezvous, neighbours: list[int], sizes: tuple[int, int]
) -> IO[bytes] | None:
    """Collective. Return a file that all ranks of this host have opened, or None."""
    opened = None
    for make_file in (shm_segment.nameless_file, shm_segment.named_file):
        with contextlib.ExitStack() as stack:
            own = b""
            if opened is None and rendezvous.rank == neighbours[0]:
                own = stack.enter_context(shm_segment.export(make_file, *sizes))
            handle = rendezvous.gather(own.decode())[neighbours[0]]
            opened = opened or shm_segment.open_exported(handle.encode())
            have_opened = rendezvous.gather(opened is not None)
        if opened and not all(have_opened[rank] for rank in neighbours):
            opened.close()
            opened = None
        if all(have_opened):
            break
    # Closing any descriptor of a file drops the process's locks, so this comes after the export.
    if opened:
        fcntl.lockf(opened, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rendezvous.rank)
    rendezvous.gather(None)
    return opened


def _join(
    rendezvous: Rendezvous, settings: Settings, hook_exit: Callable[[Any], None]
) -> Membership:
    rank, size, abort.has_joined_by_store = rendezvous.rank, rendezvous.size, True
    hosts = rendezvous.gather(_host())
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    is_one_host = len(neighbours) == size
    sizes = local.file_bytes(size if is_one_host else 1)
    file = _open_host_file(rendezvous, neighbours, sizes)
    if is_one_host and file:
        hook_exit(None)
        transport = local.LocalTransport(Mapping(sizes[1], file.fileno()), rank, size)
        return Membership(
            rank, size, tuple(neighbours), True, "", transport, _LARGEST_TAG, lock_file=file
        )
    need = "its ranks cannot share memory" if is_one_host else f"it spans {len(set(hosts))} hosts"
    mpi = pmi.start_mpi(rendezvous, hosts, settings, need)
    hook_exit(mpi)
    joined = startup.join_communicator(mpi, mpi.COMM_WORLD, settings)
    return joined._replace(lock_file=file if list(joined.local_ranks) == neighbours else None)


def join_launch(launch: Launch, settings: Settings, hook_exit: Callable[[Any], None]) -> Membership:
    if launch.size == 1:
        hook_exit(None)
        return Membership()
    if settings.single_copy:
        processes.let_siblings_read()
    if launch.kind is Kind.TORCHRUN:
        store = stores.of_torchrun(settings.timeout)
    else:
        store = stores.Folder(Path(launch.detail))
    return _join(Rendezvous(store, launch.rank, launch.size, settings), settings, hook_exit)


def join_given(given: Given, settings: Settings, hook_exit: Callable[[Any], None]) -> Membership:
    rendezvous = Rendezvous(stores.of_user(given.store), given.rank, given.size, settings)
    if given.is_store_new:
        rendezvous.claim_rank()
    if given.size == 1:
        hook_exit(None)
        return Membership()
    return _join(rendezvous, settings, hook_exit)._replace(has_launcher=False)
