"""Ends a NCCL communicator and frees pinned memory, each time in a thread of its own.

Both can wait for the whole GPU, and so for a kernel that only another group's abort will stop.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from tntcomm._cuda.driver cimport cu, enter, leave
from tntcomm._cuda.nccl cimport abort, destroy
from tntcomm._cuda.nccl_lock cimport (
    announce_abort, announce_destroy, begin_abort, begin_destroy, end_abort, end_destroy,
)
from tntcomm._native cimport (
    pthread_create, pthread_detach, pthread_t, tnt_add, tnt_load, tnt_nap, tnt_now,
)

from tntcomm._errors import CommTimeoutError

cdef enum:
    # An abort lets the peers' kernels end on garbage, so the news of it must reach them first.
    NOTICE_NS = 100_000_000
    NAP_NS = 1_000_000

cdef struct Remains:
    const Gpu *gpu
    void *comm
    char *pinned
    bint is_orderly
    int number  # among the destroys

cdef int under_way = 0


cdef void _end(const Remains *remains) noexcept nogil:
    cdef int64_t until
    enter(remains.gpu)
    if remains.comm != NULL and remains.is_orderly:
        until = begin_destroy(remains.number)
        destroy(remains.comm)
        end_destroy(until)
    elif remains.comm != NULL:
        tnt_nap(NOTICE_NS)
        begin_abort()
        abort(remains.comm)
        end_abort()
    if remains.pinned != NULL:
        cu.MemFreeHost(remains.pinned)
    leave(remains.gpu)


cdef void *_end_in_thread(void *remains) noexcept nogil:
    _end(<Remains *>remains)
    free(remains)
    tnt_add(&under_way, -1)
    return NULL


cdef void dispose(const Gpu *gpu, void *comm, char *pinned, bint is_orderly) noexcept nogil:
    cdef Remains here = Remains(gpu, comm, pinned, is_orderly, 0)
    cdef Remains *remains = <Remains *>malloc(sizeof(Remains))
    cdef pthread_t thread
    if comm != NULL and is_orderly:
        here.number = announce_destroy()
    elif comm != NULL:
        announce_abort()
    if remains != NULL:
        remains[0] = here
        tnt_add(&under_way, 1)
        if pthread_create(&thread, NULL, _end_in_thread, remains) == 0:
            pthread_detach(thread)
            return
        tnt_add(&under_way, -1)
        free(remains)
    _end(&here)


def wait_for_disposals(double timeout):
    """For the exit, which ends CUDA and would crash a thread that is still inside NCCL."""
    cdef int64_t started = tnt_now()
    while tnt_load(&under_way):
        if timeout and tnt_now() - started > timeout * 1e9:
            raise CommTimeoutError(f"NCCL did not shut down within {timeout:g} s")
        PyErr_CheckSignals()
        with nogil:
            tnt_nap(NAP_NS)
