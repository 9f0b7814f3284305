"""Starts a job from a store: under torchrun, under our own launcher, or with the user's own.

On one host its transport is shared memory. Across hosts it is MPI, which `pmi.py` starts.
"""

import ctypes
import fcntl
import os
from pathlib import Path
from typing import IO, Any

from tntcomm._bootstrap import abort, launch_env, pmi, startup, stores
from tntcomm._bootstrap.file_offer import offer
from tntcomm._bootstrap.launch_env import Given, Kind, Launch
from tntcomm._bootstrap.membership import Membership
from tntcomm._bootstrap.store_session import StoreSession
from tntcomm._errors import LaunchError
from tntcomm._settings import Settings
from tntcomm._transport import local, shm_segment
from tntcomm._transport.mapping import Mapping
from tntcomm._transport.shm_segment import open_exported

_LARGEST_TAG = 2**31 - 1
_PR_SET_PTRACER = 0x59616D61


def _host() -> str:
    """Containers on one machine have names of their own, and two machines may have the same."""
    return f"{os.uname().nodename} {launch_env.boot_id()}"


def _open_widest_file(
    session: StoreSession, seekers: list[int], sizes: tuple[int, int]
) -> IO[bytes] | None:
    """Collective. Return the first seeker's file that most seekers can open, if this one can."""

    def gather(own: bytes) -> list[bytes]:
        return [text.encode() for text in session.gather(own.decode())]

    widest, most = None, 0
    for make_file in (shm_segment.nameless_file, shm_segment.named_file):
        lacking = seekers if most < len(seekers) else []
        opened, failed = offer(gather, session.rank, lacking, make_file, sizes, open_exported)
        if (count := len(set(lacking) - failed)) > most and lacking[0] not in failed:
            widest, opened, most = opened, widest, count
        if opened:
            opened.close()
        if not failed:
            break
    return widest


def _find_hosts(
    session: StoreSession, names: list[str], sizes: tuple[int, int]
) -> tuple[list[Any], IO[bytes] | None]:
    """Collective. Return the first rank of each rank's host, and a file that this host shares.

    Containers may have one name and yet share no memory, so each round finds one host of each name.
    """
    rank, file = session.rank, None
    namesakes = [other for other, name in enumerate(names) if name == names[rank]]
    hosts: list[int | None] = [None] * session.size
    while None in hosts:
        host = hosts[rank]
        seekers = [other for other in namesakes if host is None and hosts[other] is None]
        # Closing any descriptor of a file drops the process's locks, so this follows the export.
        if opened := _open_widest_file(session, seekers, sizes):
            file = opened
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        hosts = session.gather(seekers[0] if opened or seekers[:1] == [rank] else host)
    return hosts, file


def _join(session: StoreSession, settings: Settings) -> Membership:
    rank, size, abort.has_joined_by_store = session.rank, session.size, True
    try:
        name = _host()
    except LaunchError as error:
        session.refuse(f"rank {rank} cannot start: {error}")
    names = session.gather(name)
    has_one_name = len(set(names)) == 1
    sizes = local.file_bytes(size if has_one_name else 1)
    hosts, file = _find_hosts(session, names, sizes)
    neighbours = tuple(other for other, host in enumerate(hosts) if host == hosts[rank])
    if len(neighbours) == size and file:
        transport = local.LocalTransport(Mapping(sizes[1], file.fileno()), rank, size)
        return Membership(rank, size, neighbours, True, "", transport, _LARGEST_TAG, lock_file=file)
    need = "its ranks cannot share memory" if has_one_name else f"it spans {len(set(hosts))} hosts"
    mpi = pmi.start_mpi(session, hosts[rank], settings, need)
    joined = startup.join_communicator(mpi, mpi.COMM_WORLD, settings)
    return joined._replace(local_ranks=neighbours, lock_file=file)


def join_launch(launch: Launch, settings: Settings) -> Membership:
    if launch.size == 1:
        return Membership()
    if settings.single_copy:
        # Under Yama's default, only the descendants of a process that is named may read this one.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()))
    if launch.kind is Kind.TORCHRUN:
        store = stores.of_torchrun(settings.timeout)
    else:
        store = stores.Folder(Path(launch.detail))
    return _join(StoreSession(store, launch.rank, launch.size, settings), settings)


def join_given(given: Given, settings: Settings) -> Membership:
    session = StoreSession(stores.of_user(given.store), given.rank, given.size, settings)
    if given.is_store_new:
        session.claim_rank()
    if given.size == 1:
        return Membership()
    return _join(session, settings)._replace(has_launcher=False)
