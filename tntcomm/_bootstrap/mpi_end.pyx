"""Once imported, it ends MPI at exit, in the process that has started it.

mpi4py would do so in any process, but a forked child shares its parent's connections.
"""

from libc.stdlib cimport atexit as at_c_exit

from tntcomm._transport.mpi cimport find

import atexit
import os
import sys

from mpi4py import rc

from tntcomm._bootstrap import abort, launch_env, watchdog

cdef int (*is_finalized)(int *) noexcept nogil
cdef int (*finalize)() noexcept nogil
cdef bint is_inherited = False


cdef object _running_mpi():
    mpi = sys.modules.get("mpi4py.MPI")
    # Another thread may still be importing it.
    is_started = hasattr(mpi, "Is_finalized") and mpi.Is_initialized()
    return mpi if is_started and not mpi.Is_finalized() else None


def is_due():
    """It would wait for good for a rank that has stalled, even under ULFM."""
    if not (mpi := _running_mpi()) or is_inherited or abort.is_aborting:
        return False
    return not (launch_env.survives() and mpi.COMM_WORLD.size > 1)


def _note_fork():
    global is_inherited
    is_inherited = _running_mpi() is not None


cdef void _finalize_last() noexcept nogil:
    cdef int has_ended = False
    is_finalized(&has_ended)
    if not has_ended:
        finalize()


cdef _at_exit():
    global is_finalized, finalize
    mpi = _running_mpi()
    if is_due():
        is_finalized = <int (*)(int *) noexcept nogil>find(mpi, "MPI_Finalized")
        finalize = <int (*)() noexcept nogil>find(mpi, "MPI_Finalize")
        at_c_exit(_finalize_last)  # as destructors may use MPI, or end it
    is_mpi4pys = rc.initialize if rc.finalize is None else rc.finalize not in (False, "no")
    if mpi and is_inherited and is_mpi4pys and mpi.COMM_WORLD.size > 1:
        watchdog.fail_at_exit()  # which comes before mpi4py's handler, but cannot learn the status
        sys.stderr.write(
            "tntcomm: a rank's forked child exits with status 1, as mpi4py would otherwise end the "
            "rank's MPI. Import tntcomm before mpi4py.MPI, or end the child with os._exit.\n"
        )


cdef class _LastExitHandler:
    """Python drops its handlers once all have run, and any of them may yet start MPI, or fork."""

    cdef bint has_run

    def __call__(self):
        self.has_run = True

    def __del__(self):
        if self.has_run:
            _at_exit()


if "mpi4py.MPI" not in sys.modules:  # after which its exit handler can no longer be turned off
    rc.finalize = False
atexit.register(_LastExitHandler())
os.register_at_fork(after_in_child=_note_fork)
