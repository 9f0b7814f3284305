"""The job that this process is a rank of: its start, its end, and this rank's place in it."""

import contextlib
import operator
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from tntcomm._arrays import kinds
from tntcomm._bootstrap import abort, children, mpi_end  # noqa: F401  # before MPI can be loaded
from tntcomm._bootstrap.launch_env import Given, Place, launched_size
from tntcomm._errors import CommError, LaunchError
from tntcomm._runtime import gpu_selection

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from tntcomm._runtime.job import Job

_IMPORTED_AT = time.time_ns()

running: "Job | None" = None
_last_place: Place | None = None  # so that one rank may ask for it without starting a job again
_last_timeout = 0.0  # for the exit, which may come after `finalize`
_needs_store = False  # the last job had one, so a call after `finalize` must not start a lone one
_starting = threading.RLock()
_importer = os.getpid()

if launched_size() > 1 and not children.is_ranks_child():
    children.mark_children()
    abort.install_hook(_importer)
    # Under a launcher the output is a pipe, whose lines would wait and be lost if the job fails.
    # Unbuffered, each piece of a line would be written apart, and the ranks' lines would mix.
    with contextlib.suppress(AttributeError, ValueError):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def _renew_lock() -> None:
    """The thread that may have held it at the fork does not exist in the child."""
    global _starting
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _leave_for_good() -> None:
    from tntcomm._bootstrap import shutdown
    from tntcomm._cuda.device import wait_for_teardowns

    global _last_place
    place = running.place if running else _last_place
    try:
        finalize()
    finally:
        _last_place = place
    shutdown.linger()
    wait_for_teardowns(_last_timeout)


def leave_on_exception() -> None:
    from tntcomm._bootstrap import shutdown

    if running and running.process == os.getpid():
        running.leave_on_exception()
    else:
        shutdown.await_savers_of_left_job()


def _hook_exit(mpi: Any) -> None:
    abort.hook_exit(os.getpid(), mpi, _leave_for_good, leave_on_exception)


def is_ranks_child() -> bool:
    return children.is_ranks_child() or (os.getpid() != _importer and launched_size() > 1)


def is_running() -> bool:
    """A forked child has its parent's job in memory, but is no rank of it."""
    return running is not None and running.process == os.getpid()


def current(
    given: "Intracomm | Given | None" = None, arrival_timeout: float | None = None
) -> "Job":
    """Return the running job, starting it if need be."""
    global running, _last_place, _last_timeout, _needs_store
    if running is None:
        with _starting:
            if running is None:
                if not isinstance(given, Given) and is_ranks_child():
                    raise CommError("a rank's child process is not a rank, and cannot communicate")
                if given is None and _needs_store:
                    raise LaunchError(
                        "the job that was started with a store has ended or failed to start; call "
                        "tntcomm.init(rank=, size=, store=) again, with a new store"
                    )
                from tntcomm._runtime.job import Job

                _needs_store, _last_place = isinstance(given, Given), None
                running = Job(given, _IMPORTED_AT, _hook_exit, arrival_timeout)
                _last_timeout = running.settings.timeout
    return running


def start_with_store(given: Given, arrival_timeout: float | None = None) -> "Job":
    global running
    if running and running.process != os.getpid():
        running = None
    job = current(given, arrival_timeout)
    if job.given != given:
        raise ValueError(
            f"this process is rank {job.place.rank} of {job.place.size} in a job that was started "
            "otherwise; call init() before any call that needs the job, or finalize() first"
        )
    return job


def start(comm: "Intracomm | None" = None) -> "Job | None":
    """As `init`, but select no GPU. Return None in a rank's child process."""
    if children.is_ranks_child():  # a spawned worker runs its parent's top-level code again
        return None
    job = current(comm)
    if comm is not None and job.membership.ranks_of(comm) != list(range(job.membership.size)):
        raise ValueError("the job already runs on other ranks than comm's; call finalize() first")
    return job


def _check_given(rank: Any, size: Any, store: object, comm: object) -> Given:
    if rank is None or size is None or store is None or comm is not None:
        raise ValueError("give rank, size and store all together, and then no comm")
    try:
        rank, size = operator.index(rank), operator.index(size)
    except TypeError:
        raise TypeError(f"rank and size must be integers, not {rank!r} and {size!r}") from None
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to size - 1, not {rank} with size={size}")
    is_folder = isinstance(store, str | os.PathLike)
    return Given(rank, size, os.fspath(store) if is_folder else store)  # type: ignore[call-overload]


def init(
    devices_per_node: int | None = None,
    *,
    comm: "Intracomm | None" = None,
    rank: int | None = None,
    size: int | None = None,
    store: object = None,
) -> None:
    """Connect this rank to the others. If you leave this out, the first call that needs them does.

    Every rank must connect. A repeated call does nothing, or raises ValueError if its arguments
    conflict with the running job.

    Args:
        devices_per_node: How many of each host's GPUs to use; by default, all that are visible.
            CuPy and TensorFlow get the GPU `get_local_rank() % devices_per_node`, unless you have
            chosen one. With 0, they get none.
        comm: An mpi4py communicator whose members make up the job; by default, all processes.
        rank: This process's rank, if no launcher has started it, as in a pool of processes.
        size: The number of ranks.
        store: Where those ranks find each other: a folder that all see, or an object with the
            `set`, `get`, `add` and `check` of PyTorch's stores. Each job needs a new one.
    """
    if devices_per_node is not None and operator.index(devices_per_node) < 0:
        raise ValueError(f"devices_per_node must be 0 or more, not {devices_per_node}")
    selection = gpu_selection.Selection()  # first, as starting MPI may use a GPU
    if rank is None and size is None and store is None:
        job = start(comm)
    else:
        job = start_with_store(_check_given(rank, size, store, comm))
    if job is None:
        return
    if devices_per_node is not None and job.devices_per_node not in (None, devices_per_node):
        raise ValueError(f"the job already runs with devices_per_node={job.devices_per_node}")
    if not job.has_selected or devices_per_node not in (None, job.devices_per_node):
        selection.make(get_local_rank(), devices_per_node)
        job.devices_per_node, job.has_selected = devices_per_node, True


def finalize() -> None:
    """Finish open requests and close all groups. If you leave this out, it happens at exit.

    MPI itself ends only at exit, so `init` works again afterwards.
    """
    global running, _last_place
    if running and is_running():
        running.factory.finish_traced_calls()
        for kind in kinds.REGISTERED.values():
            kind.forget_traces()
    with _starting:
        if running:  # the next job, unless `init` says otherwise, is of all processes
            _last_place = running.place if running.membership.is_whole else None
        job, running = running, None
        if job is not None and job.process == os.getpid():
            job.end()


def _place() -> Place:
    return running.place if running else _last_place or children.parent_rank() or current().place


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
    """Return whether this is rank 0, or after a `shrink` without it the first rank that is left."""
    place = _place()
    return place.rank == place.master
