"""Starts MPI through mpi4py, and learns where the job's ranks run."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import rc

from tntcomm._bootstrap import abort, launch_env, watchdog
from tntcomm._bootstrap.membership import Membership, check_communicator, translate_ranks
from tntcomm._bootstrap.polling import poll
from tntcomm._errors import LaunchError
from tntcomm._settings import Settings
from tntcomm._transport import mpi_collectives
from tntcomm._transport.mpi import MpiTransport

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


@contextlib.contextmanager
def watched(settings: Settings) -> Iterator[None]:
    """MPI_Init waits for all ranks, and nothing can interrupt it."""
    if abort.is_aborting:  # in which case the watchdog is taken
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


def load_unstarted() -> Any:
    """Return `mpi4py.MPI`, without starting MPI if nothing has yet."""
    if "mpi4py.MPI" not in sys.modules:
        rc.initialize = False
    from mpi4py import MPI

    return MPI


def wanted_thread_level(mpi: Any) -> int:
    return int(getattr(mpi, f"THREAD_{rc.thread_level.upper() if rc.threads else 'SINGLE'}"))


def _wrong_launcher(mpi: Any, effect: str) -> LaunchError:
    return LaunchError(
        f"{_format_launched()} were launched, but {effect}: the launcher does not belong to the "
        f"loaded library, {mpi.get_vendor()[0]}. Start the job with `tntcomm run`, or give srun a "
        "--mpi option that this library supports."
    )


def _format_launched() -> str:
    launch = launch_env.find_launch()
    return f"{(launch and launch.size) or 'several'} ranks"


def _start(mpi: Any) -> None:
    # Open MPI's launcher speaks only PMIx, and a library without that would abort as it starts.
    is_open_mpis = "OMPI_COMM_WORLD_SIZE" in os.environ and "PMIX_NAMESPACE" in os.environ
    is_stranger = is_open_mpis and mpi.get_vendor()[0] != "Open MPI"
    if is_stranger and b"libpmix" not in launch_env.read_proc("self/maps"):
        raise _wrong_launcher(mpi, "by Open MPI's mpiexec")
    # The shell's variables would make MPI wait for tasks that have long ended.
    is_alone = launch_env.is_in_slurm_shell()
    with launch_env.posing_as_launcher() if is_alone else contextlib.nullcontext():
        mpi.Init_thread(wanted_thread_level(mpi))


def load_mpi(settings: Settings) -> Any:
    """Return `mpi4py.MPI`, started, or None if there is no library and no need for one."""
    has_peers, loaded = launch_env.is_launched_by_mpi(), sys.modules.get("mpi4py.MPI")
    try:
        if not (loaded and loaded.Is_initialized()):
            launch_env.require_proc()
        with watched(settings) if has_peers else contextlib.nullcontext():
            mpi = load_unstarted()
            if not mpi.Is_initialized():
                _start(mpi)
    except (ImportError, RuntimeError) as error:
        if not has_peers:
            return None
        if isinstance(error, LaunchError):
            raise
        raise LaunchError(
            f"{_format_launched()} were launched, but no MPI library can be loaded. {INSTALL_HINT}"
        ) from error
    if mpi.Is_finalized():
        raise LaunchError("MPI was finalized and cannot start again; leave MPI.Finalize() out")
    if has_peers and mpi.COMM_WORLD.Get_size() == 1:
        raise _wrong_launcher(mpi, "each started as a job of its own")
    return mpi


def _await(request: Any, buffers: Any, rank: int, settings: Settings, late: str) -> None:
    """Nothing can ask which rank is missing from MPI's collective. `late` takes the seconds."""
    try:
        poll(request.Test, rank, settings, late.format)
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
        check_communicator(mpi, comm)
        if comm == mpi.COMM_WORLD and comm.size == 1 < launch_env.launched_size():
            raise LaunchError(
                f"{_format_launched()} were launched without MPI, so each one's COMM_WORLD holds "
                "only itself. Leave comm out, or start the job with `tntcomm run` or mpiexec."
            )
    return Membership() if mpi is None else join_communicator(mpi, comm or mpi.COMM_WORLD, settings)


def join_communicator(mpi: Any, comm: Any, settings: Settings) -> Membership:
    if mpi.Query_thread() < mpi.THREAD_SERIALIZED and not mpi.Is_thread_main():
        raise LaunchError(
            "MPI was started at thread level single or funneled, so only its main thread may start "
            "the job; call tntcomm.init() there first"
        )
    private = _duplicate(comm, settings)
    private.Set_errhandler(mpi.ERRORS_RETURN)
    host = private.Split_type(mpi.COMM_TYPE_SHARED)
    local_ranks = tuple(sorted(translate_ranks(host, private)))
    host.Free()
    in_world = translate_ranks(private, mpi.COMM_WORLD)
    mpi_collectives.bind(mpi)
    return Membership(
        private.rank,
        private.size,
        local_ranks,
        in_world == list(range(mpi.COMM_WORLD.size)),
        f"-{in_world[0]}" if private.size < mpi.COMM_WORLD.size else "",
        MpiTransport(mpi, private, launch_env.survives() and launch_env.is_launched_by_mpi()),
        mpi.COMM_WORLD.Get_attr(mpi.TAG_UB),
        functools.partial(mpi_collectives.MpiCollectives, private),
        mpi,
        private,
    )
