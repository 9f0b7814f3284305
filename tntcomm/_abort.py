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
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized():
            from mpi4py.run import set_abort_status

            set_abort_status(error)
        else:
            atexit.register(_die)

    sys.excepthook = abort_job
