"""Starts MPI in ranks that no MPI launcher has started, by answering its PMI-1 from a store."""

import atexit
import ctypes
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from tntcomm._bootstrap import abort, launch_env, mpi_end, startup
from tntcomm._bootstrap.store_session import StoreSession
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._errors import LaunchError
from tntcomm._settings import Settings

_LONGEST_MAPPING = 900  # a line of PMI-1 has 1,024 bytes
_INSTEAD = "Start it with `tntcomm run`, mpiexec or srun"

# The process, its rank, and the random number of the job for which it has started MPI.
_started: tuple[int, int, str] | None = None


def _mapping(hosts: list[str]) -> str:
    """Return runs of (first host, hosts, ranks on each), or "" to have MPI compare host names."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    runs: list[list[int]] = []
    for host, ranks in itertools.groupby(hosts):
        count = len(list(ranks))
        if runs and runs[-1][0] + runs[-1][1] == numbers[host] and runs[-1][2] == count:
            runs[-1][1] += 1
        else:
            runs.append([numbers[host], 1, count])
    text = ",".join(f"({first},{length},{count})" for first, length, count in runs)
    return f"(vector,{text})" if len(text) < _LONGEST_MAPPING else ""


def _node(host: int) -> str:
    """On one node MPI uses both /dev/shm and process numbers, and containers may share only one."""
    found = [path.stat() for path in map(Path, ("/dev/shm", "/proc/self/ns/pid")) if path.exists()]
    return str([host, *((status.st_dev, status.st_ino) for status in found)])


def _agree_on_mapping(session: StoreSession, host: int) -> str:
    """Collective. If it is too long and names would mislead MPI, each rank is a node of its own."""
    places = session.gather([_node(host), os.uname().nodename])
    nodes, names = map(list, zip(*places, strict=True))
    do_names_tell = len(set(nodes)) == len(set(names))  # as no node has two names
    return _mapping(nodes) or ("" if do_names_tell else f"(vector,(0,{session.size},1))")


def _obstacle(rank: int) -> str:
    """Return why this process cannot take part, or ""."""
    try:
        mpi = startup.load_unstarted()
    except (ImportError, RuntimeError):
        return f"no MPI library can be loaded on {{}}. {startup.INSTALL_HINT}"
    if mpi.get_vendor()[0] == "Open MPI":
        return (
            "the library on {} is Open MPI, which only its own launcher and srun can start. "
            f"{_INSTEAD}, or install MPICH or Intel MPI."
        )
    is_reusable = _started is not None and _started[:2] == (os.getpid(), rank)
    if mpi.Is_finalized() or (mpi.Is_initialized() and not is_reusable):
        return (
            "MPI has been started otherwise on {}, and starts only once in a process. Call "
            "tntcomm.init() before anything imports mpi4py.MPI, and use new processes for a job of "
            "other ranks."
        )
    return ""


def _relay(server: socket.socket, session: StoreSession, has_started: threading.Event) -> None:
    """Runs MPI's barriers through the store, for as long as the process lives."""
    with server:
        try:
            for line in server.makefile():
                everyones = session.gather(json.loads(line))
                merged = {key: value for keys in everyones for key, value in keys.items()}
                server.sendall(json.dumps(merged).encode() + b"\n")
        except Exception as error:
            if not has_started.is_set():  # nothing else can make MPI_Init return
                print(f"tntcomm: MPI could not start: {error}", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)


def _start_server(mapping: str, job: str) -> tuple[socket.socket, socket.socket]:
    """Return the sockets that lead to it, for the library and for the relay."""
    own, servers = zip(socket.socketpair(), socket.socketpair(), strict=True)
    descriptors = [each.fileno() for each in servers]
    program = Path(__file__).with_name("pmi_server.py")
    with servers[0], servers[1]:
        server = subprocess.Popen(
            [sys.executable, "-I", "-S", program, *map(str, descriptors), mapping, job],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # so that it outlasts a signal to the rank's group
        )
    atexit.register(server.poll)  # which keeps it from being reported as dropped while it runs
    return own[0], own[1]


def _find_intels_providers() -> None:
    """mpi4py looks for them one folder above where Intel's wheel has them."""
    folder = Path(os.environ.get("FI_PROVIDER_PATH", "/")) / "libfabric"
    if (folder / "libtcp-fi.so").exists():
        os.environ["FI_PROVIDER_PATH"] = str(folder)


def _initialize(mpi: Any, session: StoreSession, mapping: str, job: str) -> None:
    """Unlike mpi4py, ctypes lets go of the GIL, which the relay needs."""
    for_library, for_relay = _start_server(mapping, job)
    has_started, library = threading.Event(), ctypes.CDLL(mpi.__file__)
    threading.Thread(target=_relay, args=(for_relay, session, has_started), daemon=True).start()
    _find_intels_providers()
    with launch_env.posing_as_launcher(
        PMI_FD=str(for_library.detach()),
        PMI_RANK=str(session.rank),
        PMI_SIZE=str(session.size),
    ):
        level, provided = startup.wanted_thread_level(mpi), ctypes.c_int()
        code = library.MPI_Init_thread(None, None, level, ctypes.byref(provided))
    has_started.set()
    for_relay.sendall(b"\n")
    if code or mpi.COMM_WORLD.size != session.size:
        raise LaunchError(f"{mpi.get_vendor()[0]} does not start by PMI-1. {_INSTEAD}.")
    for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
        comm.Set_errhandler(mpi.ERRORS_RETURN)
    abort.at_any_exit(lambda: mpi_end.is_due() and library.MPI_Finalize())  # while the relay runs


def start_mpi(session: StoreSession, host: int, settings: Settings, need: str) -> Any:
    """Collective. Return `mpi4py.MPI`, whose world is the job. `need` says why it needs MPI.

    `host` is the same for the ranks that share memory.
    """
    global _started
    own = _obstacle(session.rank), _started and _started[2], os.urandom(8).hex()
    obstacles, earlier_jobs, numbers = zip(*session.gather(own), strict=True)
    if obstacle := next(filter(None, obstacles), ""):
        ranks = format_ranks(rank for rank, each in enumerate(obstacles) if each == obstacle)
        raise LaunchError(f"the job needs MPI, as {need}, but {obstacle.format(ranks)}")
    mpi = sys.modules["mpi4py.MPI"]
    if not any(earlier_jobs):
        mapping = _agree_on_mapping(session, host)
        with startup.watched(settings):
            _initialize(mpi, session, mapping, numbers[0])
        _started = os.getpid(), session.rank, numbers[0]
    elif len(set(earlier_jobs)) > 1 or mpi.COMM_WORLD.size != session.size:
        raise LaunchError(
            f"the job needs MPI, as {need}, but some of its processes have started MPI with other "
            "peers, and it starts only once in a process. Use new processes for this job."
        )
    return mpi
