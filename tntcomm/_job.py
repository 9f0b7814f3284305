"""The job that this process is a rank of: its start, its end, and this rank's place in it."""

import atexit
import functools
import operator
import os
import threading
from typing import TYPE_CHECKING, Any

from tntcomm import _abort, _core, _engine, _memory, _selection
from tntcomm._channels import Channels
from tntcomm._errors import CommError
from tntcomm._settings import read_settings
from tntcomm._transport import mpi, startup

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Job:
    def __init__(self, comm: "Intracomm | None") -> None:
        self.process = os.getpid()
        self.settings = read_settings()
        self.devices_per_node: int | None = None
        self.has_selected = False
        self.mpi = startup.load_mpi()
        if comm is not None:
            startup.check_communicator(self.mpi, comm)
        self.membership = startup.ALONE
        if self.mpi is not None:
            self.membership = startup.join(self.mpi, self.mpi.COMM_WORLD if comm is None else comm)
            mpi.bind(self.mpi, self.membership.comm)
        self.channels = Channels(self.membership, self.settings)
        self.world = self.channels.open("the world group", range(self.membership.size))

    def ranks_of(self, comm: "Intracomm") -> list[int]:
        """Return the job's rank for each member of `comm`; negative for one outside the job."""
        startup.check_communicator(self.mpi, comm)
        return startup.translate_ranks(comm, self.membership.comm)

    def end(self) -> None:
        try:
            self.channels.close_all()
        finally:
            _engine.stop_progress_thread()
            mpi.unbind()
            _memory.empty_pool()
        if self.mpi is not None and not _core.abandoned:
            self.membership.comm.Free()


running: Job | None = None
_starting = threading.RLock()
_importer = os.getpid()

if startup.launched_size() > 1:
    _abort.install_hook()


def _finalize_at_exit() -> None:
    try:
        if not _abort.is_aborting:
            finalize()
    except CommError as error:
        _abort.abort_at_exit(error)
        raise


@functools.cache
def _hook_exit(mpi: Any) -> None:
    atexit.register(_finalize_at_exit)
    if mpi is not None:
        # MPI_Finalize, should the user call it, first deletes the attributes of COMM_SELF.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: finalize()), None)


def current(comm: "Intracomm | None" = None) -> Job:
    """Return the running job, starting it if need be."""
    global running
    if running is None:
        with _starting:
            if running is None:
                if os.getpid() != _importer and startup.launched_size() > 1:
                    raise CommError("a forked child is not a rank of the job, and cannot start it")
                running = Job(comm)
                _hook_exit(running.mpi)
                if running.membership.size > 1:
                    _abort.install_hook()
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
    global running
    with _starting:
        job, running = running, None
        if job is not None and job.process == os.getpid():
            job.end()


def get_rank() -> int:
    """Return this process's rank in the job, from 0."""
    return current().membership.rank


def get_size() -> int:
    """Return the number of ranks in the job."""
    return current().membership.size


def get_local_rank() -> int:
    """Return this process's rank among those on its host, from 0."""
    membership = current().membership
    return membership.local_ranks.index(membership.rank)


def get_local_size() -> int:
    """Return the number of ranks on this host."""
    return len(current().membership.local_ranks)


def is_master_rank() -> bool:
    """Return whether this is rank 0."""
    return get_rank() == 0
