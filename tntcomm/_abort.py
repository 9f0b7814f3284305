"""Ends the whole job when one rank dies of an uncaught exception.

Otherwise that rank would wait in MPI_Finalize, or its peers in MPI_Init or their next collective.
"""

import atexit
import functools
import os
import signal
import sys
from types import TracebackType

is_aborting = False


def _die() -> None:
    """A launcher takes a plain exit before MPI_Init for no news, but a signal for a failure."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def abort_at_exit(error: BaseException) -> bool:
    """Have MPI end the job as a failure when this process exits. Return False if it cannot."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and mpi.Is_initialized()):
        return False
    from mpi4py.run import set_abort_status

    set_abort_status(error)
    return True


@functools.cache
def install_hook() -> None:
    earlier_hook, process = sys.excepthook, os.getpid()

    def abort_job(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        global is_aborting
        earlier_hook(kind, error, trace)
        if os.getpid() != process or hasattr(sys, "ps1") or sys.flags.interactive:
            return
        is_aborting = True
        if not abort_at_exit(error):
            atexit.register(_die)

    sys.excepthook = abort_job
