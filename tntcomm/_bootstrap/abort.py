"""Ends the whole job when one rank dies of an uncaught exception.

Otherwise that rank would wait in MPI_Finalize, or its peers in MPI_Init or their next collective.
"""

import atexit
import contextlib
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from tntcomm._bootstrap import children, launch_env, watchdog

EXIT_SECONDS = 4  # for threads to end and exit handlers to run

is_aborting = False
has_joined_by_store = False  # so a failing exit is all that its launcher or peers need to see
_has_peers = False
_before_abort: Callable[[], None] | None = None


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _die() -> None:
    """Some launchers overlook a rank that dies before MPI_Init, so this one first starts MPI."""
    flush_output()
    with contextlib.suppress(ImportError, RuntimeError):
        from mpi4py import MPI

        if MPI.Is_initialized() and not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(1)
    os.kill(os.getpid(), signal.SIGKILL)


def abort_at_exit(error: BaseException) -> None:
    """Have the job end as a failure when this process exits."""
    global is_aborting
    is_aborting = True
    mpi = sys.modules.get("mpi4py.MPI")
    launch = launch_env.find_launch()
    is_mpis_affair = not has_joined_by_store and not launch_env.survives()
    if not is_mpis_affair or (launch and launch.kind is not launch_env.Kind.MPI):
        watchdog.fail_at_exit()
    elif mpi and mpi.Is_initialized():
        from mpi4py.run import set_abort_status

        set_abort_status(error if isinstance(error, Exception | KeyboardInterrupt) else 1)
    else:
        atexit.register(_die)


def limit_exit(extra_seconds: float = 0) -> None:
    survives = launch_env.survives()  # its launcher would take a kill for a loss, and excuse it
    text = f"tntcomm: ending {'this rank' if survives else 'the job'} for the error above"
    watchdog.arm(0, "", EXIT_SECONDS + extra_seconds, text, by_exit=survives)


def kill_self() -> None:
    """For a rank whose exception has been caught and reported for it."""
    flush_output()
    try:
        if _before_abort:
            _before_abort()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive or sys.flags.inspect)


def uncaught_error() -> BaseException | None:
    """At exit, return what the program died of. This also serves if its hook has replaced ours."""
    trace = getattr(sys, "last_traceback", None)
    # Tools such as pytest leave errors that they caught here too.
    if _is_interactive() or trace is None or trace.tb_frame.f_back is not None:
        return None
    return sys.last_value


@functools.cache
def install_hook(process: int) -> None:
    global _has_peers
    _has_peers, earlier_hook = True, sys.excepthook

    def abort_job(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            earlier_hook(kind, error, trace)
        finally:
            # A program may call the hook itself, to show an error that it has caught.
            if os.getpid() == process and uncaught_error() is error:
                abort_at_exit(error)
                flush_output()
                limit_exit()

    sys.excepthook = abort_job


def at_any_exit(function: Callable[[], object]) -> None:
    """A pool's worker may end without running Python's exit handlers, or may run both kinds."""
    atexit.register(function)
    if children.is_pool_worker():
        from multiprocessing.util import Finalize

        Finalize(None, function, exitpriority=0)


@functools.cache
def hook_exit(
    process: int, mpi: Any, leave: Callable[[], None], before_abort: Callable[[], None]
) -> None:
    """Leave the job when Python exits or MPI ends, or else end the job as a failure."""
    global _before_abort
    _before_abort = before_abort
    has_peers_in_mpi = mpi is not None and mpi.COMM_WORLD.size > 1

    def leave_or(fail: Callable[[BaseException], object]) -> None:
        try:
            leave()
        except BaseException as error:
            logging.getLogger("tntcomm").error("tntcomm: %s", str(error) or type(error).__name__)
            fail(error)

    def at_exit() -> None:
        if os.getpid() != process:
            return
        if (_has_peers or has_peers_in_mpi) and (uncaught := uncaught_error()):
            abort_at_exit(uncaught)
            before_abort()
        else:
            leave_or(abort_at_exit)

    def at_mpi_finalize(*_: object) -> None:
        leave_or(lambda _: mpi.COMM_WORLD.Abort(1))

    at_any_exit(at_exit)
    if mpi is not None:
        # MPI_Finalize, should the user call it, first deletes the attributes of COMM_SELF.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=at_mpi_finalize), None)
