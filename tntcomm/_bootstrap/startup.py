"""Starts MPI through mpi4py, and learns where the job's ranks run."""

import atexit
import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tntcomm._bootstrap import abort, watchdog
from tntcomm._bootstrap.launch_env import launched_size
from tntcomm._errors import CommTimeoutError, LaunchError
from tntcomm._settings import Settings
from tntcomm._transport import mpi_collectives
from tntcomm._transport.mpi import MpiTransport

_SHORTEST_NAP, _LONGEST_NAP = 0.0001, 0.01
_NOT_STARTED = (
    "some rank has not started {} after {{:g}} s. Every rank must call tntcomm.init(), or make a "
    "first call that needs the job, such as get_rank()."
)
_OTHER_COMMUNICATOR = (
    "some member has not passed this communicator to Group.from_mpi after {:g} s. All its members "
    "must pass it, and not another one of the same ranks."
)
_unfinished: list[Any] = []

INSTALL_HINT = (
    "Load your cluster's MPI module, or install one with `pip install mpich` on a machine that has "
    "none."
)


class Membership(NamedTuple):
    """This rank's place in a job. The defaults are those of a lone rank without MPI."""

    rank: int = 0
    size: int = 1
    local_ranks: tuple[int, ...] = (0,)  # on this host
    is_whole: bool = True  # it has all the launched processes, in their order
    suffix: str = ""  # tells it apart from other jobs of the same launch
    transport: object = None
    largest_tag: int = 0
    open_offload: Callable[[int], object] | None = None
    mpi: Any = None
    comm: Any = None  # the job's own duplicate of the user's communicator

    def ranks_of(self, comm: Any) -> list[int]:
        """Return the job's rank for each member of `comm`; negative for one outside the job."""
        _check_communicator(self.mpi, comm)
        return _translate_ranks(comm, self.comm)


@contextlib.contextmanager
def _watched(settings: Settings) -> Iterator[None]:
    """MPI_Init waits for all ranks, and nothing can interrupt it."""
    if launched_size() == 1 or abort.is_aborting:  # in which case the watchdog is taken
        yield
        return
    late = "tntcomm: " + _NOT_STARTED.format("MPI")
    watchdog.arm(
        settings.stall_warning,
        late.format(settings.stall_warning),
        settings.timeout,
        late.format(settings.timeout) + " Ending the job.",
    )
    try:
        yield
    finally:
        watchdog.disarm()


def _end_mpi(mpi: Any) -> None:
    if not (mpi.Is_finalized() or abort.is_aborting):
        mpi.Finalize()


def load_mpi(settings: Settings) -> Any:
    """Return `mpi4py.MPI`, started, or None if there is no library and no need for one."""
    try:
        with _watched(settings):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launched_size() == 1:
            return None
        raise LaunchError(
            f"{launched_size()} ranks were launched, but no MPI library can be loaded. "
            + INSTALL_HINT
        ) from error
    if MPI.Is_finalized():
        raise LaunchError("MPI was finalized and cannot start again; leave MPI.Finalize() out")
    if not MPI.Is_initialized():
        with _watched(settings):
            MPI.Init_thread()
        atexit.register(_end_mpi, MPI)
    if MPI.COMM_WORLD.Get_size() == 1 < launched_size():
        raise LaunchError(
            f"{launched_size()} ranks were launched, but each started as a job of its own: the "
            f"launcher does not belong to the loaded library, {MPI.get_vendor()[0]}. Start the job "
            "with `tntcomm run`, or give srun a --mpi option that this library supports."
        )
    return MPI


def _check_communicator(mpi: Any, comm: object) -> None:
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
    if not comm:
        raise ValueError("comm is null: it was freed, or this rank is not a member of it")


def _translate_ranks(comm: Any, into: Any) -> list[int]:
    """Return the rank in `into` of each member of `comm`; negative for one that is not in it."""
    own, other = comm.Get_group(), into.Get_group()
    try:
        return list(own.Translate_ranks(None, other))
    finally:
        own.Free()
        other.Free()


def _await(request: Any, buffers: Any, rank: int, settings: Settings, late: str) -> None:
    """Nothing can ask which rank is missing from MPI's collective. `late` takes the seconds."""
    started, next_warning = time.monotonic(), settings.stall_warning or math.inf
    try:
        while not request.Test():
            waited = time.monotonic() - started
            if waited > (settings.timeout or math.inf):
                raise CommTimeoutError(late.format(settings.timeout))
            if waited > next_warning:
                text = late.format(next_warning)
                logging.getLogger("tntcomm").warning("tntcomm: rank %d waits: %s", rank, text)
                next_warning *= 2
            time.sleep(min(max(waited / 16, _SHORTEST_NAP), _LONGEST_NAP))
    except BaseException as error:
        _unfinished.append(buffers)  # MPI may yet write to them, and cannot end cleanly
        abort.abort_at_exit(error)
        raise


def _duplicate(comm: Any, settings: Settings) -> Any:
    duplicate, request = comm.Idup()
    _await(request, duplicate, comm.rank, settings, _NOT_STARTED.format("the job"))
    return duplicate


def draw_number(comm: Any, settings: Settings) -> int:
    """Collective over `comm`. Return a random number that is the same on all its members."""
    drawn = bytearray(os.urandom(7))
    _await(comm.Ibcast(drawn), drawn, comm.rank, settings, _OTHER_COMMUNICATOR)
    return int.from_bytes(drawn)


def join(comm: Any, settings: Settings, hook_exit: Callable[[Any], None]) -> Membership:
    """Collective over `comm`, or over all processes. `hook_exit` is given MPI once it runs."""
    mpi = load_mpi(settings)
    hook_exit(mpi)
    if comm is not None:
        _check_communicator(mpi, comm)
    if mpi is None:
        return Membership()
    private = _duplicate(comm or mpi.COMM_WORLD, settings)
    private.Set_errhandler(mpi.ERRORS_RETURN)
    host = private.Split_type(mpi.COMM_TYPE_SHARED)
    local_ranks = tuple(sorted(_translate_ranks(host, private)))
    host.Free()
    in_world = _translate_ranks(private, mpi.COMM_WORLD)
    mpi_collectives.bind(mpi)
    return Membership(
        private.rank,
        private.size,
        local_ranks,
        in_world == list(range(mpi.COMM_WORLD.size)),
        f"-{in_world[0]}" if private.size < mpi.COMM_WORLD.size else "",
        MpiTransport(mpi, private),
        mpi.COMM_WORLD.Get_attr(mpi.TAG_UB),
        functools.partial(mpi_collectives.MpiCollectives, private),
        mpi,
        private,
    )
