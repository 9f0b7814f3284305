"""The job that this process is a rank of: its start, its end, and this rank's place in it."""

import json
import logging
import operator
import os
import threading
import time
from typing import TYPE_CHECKING

import numpy as np

from tntcomm import (
    _abort,
    _engine,
    _exit,
    _leaving,
    _lineage,
    _memory,
    _selection,
    _settings,
    _trace,
)
from tntcomm._channels import Channels, Surroundings
from tntcomm._core import ORDERLY_DEPARTURE
from tntcomm._cuda.disposal import wait_for_disposals
from tntcomm._errors import CommError, LaunchError
from tntcomm._lineage import Place
from tntcomm._messages import name_ranks
from tntcomm._names import VERSION
from tntcomm._timeline import Timeline
from tntcomm._transport import library, mpi, startup
from tntcomm._transport.post import PostOffice

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_log = logging.getLogger("tntcomm")
_IMPORTED_AT = time.time_ns()


def _check_agreement(by_rank: list[dict[str, str]]) -> None:
    for name in by_rank[0]:
        ranks_by_value: dict[str | None, list[int]] = {}
        for rank, values in enumerate(by_rank):
            ranks_by_value.setdefault(values.get(name), []).append(rank)
        if len(ranks_by_value) > 1:
            found = [f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items()]
            raise LaunchError(
                f"{name} must be the same on every rank, but is {' and '.join(found)}. "
                "`tntcomm run -x VAR=VALUE` sets a variable for all."
            )


class Job:
    def __init__(self, comm: "Intracomm | None") -> None:
        self.process = os.getpid()
        self.settings = _settings.read_settings()
        _settings.apply_log_level(self.settings.log_level)
        self.devices_per_node: int | None = None
        self.has_selected = False
        self.mpi = startup.load_mpi(self.settings)
        _exit.hook(self.mpi, _leave_for_good, _write_trace)
        if comm is not None:
            startup.check_communicator(self.mpi, comm)
        self.membership, self._office = startup.ALONE, None
        if self.mpi is not None:
            self.membership = startup.join(self.mpi, comm or self.mpi.COMM_WORLD, self.settings)
            mpi.bind(self.mpi, self.membership.comm)
            library.bind(self.mpi, self.membership.comm)
            self._office = PostOffice(self.membership.comm, ORDERLY_DEPARTURE)
        rank, neighbours = self.membership.rank, self.membership.local_ranks
        self.place = Place(rank, self.membership.size, neighbours.index(rank), len(neighbours))
        _lineage.bequeath(self.place)
        self.is_whole = comm is None or self.ranks_of(self.mpi.COMM_WORLD) == list(
            range(self.mpi.COMM_WORLD.size)
        )
        if self.membership.size > 1:
            _abort.install_hook()
        self._trace = self.settings.trace
        if self._trace and comm and comm.size < self.mpi.COMM_WORLD.size:  # one of several jobs
            first = startup.translate_ranks(comm, self.mpi.COMM_WORLD)[0]
            self._trace = self._trace.with_stem(f"{self._trace.stem}-{first}")
        self._timeline = Timeline() if self._trace else None
        try:
            self._open()
        except BaseException:
            self._leave()
            raise

    def _open(self) -> None:
        surroundings = Surroundings(self.settings, self._office, self._timeline)
        self.channels = Channels(self.membership, surroundings)
        own = json.dumps(
            [{"tntcomm's version": VERSION} | self.settings.to_agree_on(), _IMPORTED_AT]
        )
        gathered = self.channels.gather_at_start(np.frombuffer(f"{own}\n".encode(), np.uint8))
        settings, times = zip(*map(json.loads, gathered.tobytes().splitlines()), strict=True)
        _check_agreement(list(settings))
        self._origin = min(times)
        if self.membership.rank == 0:
            for complaint in _settings.unknown_variables():
                _log.warning("tntcomm: %s", complaint)
        _log.debug("tntcomm: rank %d is process %d", self.membership.rank, self.process)
        self.world = self.channels.open("the world group", range(self.membership.size))

    def ranks_of(self, comm: "Intracomm") -> list[int]:
        """Return the job's rank for each member of `comm`; negative for one outside the job."""
        startup.check_communicator(self.mpi, comm)
        return startup.translate_ranks(comm, self.membership.comm)

    def write_trace(self) -> None:
        if self._timeline and self._trace:
            _trace.write(self._timeline, self._trace, self.membership.rank, self._origin)

    def _leave(self) -> None:
        _engine.stop_progress_thread()
        mpi.unbind()
        _memory.empty_pool()
        if self._office:
            _leaving.leave(self.mpi, self.membership.comm, self._office, self.settings)

    def end(self) -> None:
        try:
            self.channels.close_all()
        finally:
            self._leave()
            self.write_trace()


running: Job | None = None
_last_place: Place | None = None  # so that one rank may ask for it without starting a job again
_starting = threading.RLock()
_importer = os.getpid()

if startup.launched_size() > 1 and not _lineage.inherited():
    _abort.install_hook()


def _leave_for_good() -> None:
    global _last_place
    place = running.place if running else _last_place
    try:
        finalize()
    finally:
        _last_place = place
    _leaving.linger()
    wait_for_disposals()


def _write_trace() -> None:
    if running:
        running.write_trace()


def current(comm: "Intracomm | None" = None) -> Job:
    """Return the running job, starting it if need be."""
    global running
    if running is None:
        with _starting:
            if running is None:
                is_forked = os.getpid() != _importer and startup.launched_size() > 1
                if is_forked or _lineage.inherited():
                    raise CommError("a rank's child process is not a rank, and cannot communicate")
                running = Job(comm)
    return running


def init(devices_per_node: int | None = None, *, comm: "Intracomm | None" = None) -> None:
    """Start the job. Optional: the first call that needs the job starts it.

    Every rank must start it. A repeated call does nothing, or raises ValueError if its arguments
    conflict with the running job.

    Args:
        devices_per_node: How many of each host's GPUs to use; by default, all that are visible.
            CuPy and TensorFlow get number `get_local_rank() % devices_per_node`, unless you have
            chosen one. With 0, they get none.
        comm: An mpi4py communicator whose members make up the job; by default, all processes.
    """
    if devices_per_node is not None and operator.index(devices_per_node) < 0:
        raise ValueError(f"devices_per_node must be 0 or more, not {devices_per_node}")
    if _lineage.inherited():  # a spawned worker runs its parent's top-level code again
        return
    selection = _selection.Selection()  # first, as starting MPI may use a GPU
    job = current(comm)
    if comm is not None and job.ranks_of(comm) != list(range(job.membership.size)):
        raise ValueError("the job already runs on other ranks than comm's; call finalize() first")
    if devices_per_node is not None and job.devices_per_node not in (None, devices_per_node):
        raise ValueError(f"the job already runs with devices_per_node={job.devices_per_node}")
    if not job.has_selected or devices_per_node not in (None, job.devices_per_node):
        selection.make(get_local_rank(), devices_per_node)
        job.devices_per_node, job.has_selected = devices_per_node, True


def finalize() -> None:
    """Finish open requests and close all groups. Optional: it also happens at exit.

    MPI itself ends only at exit, so `init` works again afterwards.
    """
    global running, _last_place
    with _starting:
        if running:  # the next job, unless `init` says otherwise, is of all processes
            _last_place = running.place if running.is_whole else None
        job, running = running, None
        if job is not None and job.process == os.getpid():
            job.end()


def _place() -> Place:
    return running.place if running else _last_place or _lineage.inherited() or current().place


def get_rank() -> int:
    """Return this process's rank in the job, from 0."""
    return _place().rank


def get_size() -> int:
    """Return the number of ranks in the job."""
    return _place().size


def get_local_rank() -> int:
    """Return this process's rank among those on its host, from 0."""
    return _place().local_rank


def get_local_size() -> int:
    """Return the number of ranks on this host."""
    return _place().local_size


def is_master_rank() -> bool:
    """Return whether this is rank 0."""
    return get_rank() == 0
