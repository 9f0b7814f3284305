"""Ends a NCCL communicator and frees pinned memory, each time in a thread of its own.

Both can wait for the whole GPU, and so for a kernel that only another group's abort will stop.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from tntcomm._cuda.driver cimport cu, enter, leave
from tntcomm._native cimport (
    pthread_create, pthread_detach, pthread_t, tnt_add, tnt_load, tnt_nap, tnt_now,
)
from tntcomm._transport.nccl cimport disconnect

cdef enum:
    # An abort lets the peers' kernels end on garbage, so the news of it must reach them first.
    NOTICE_NS = 100_000_000
    PATIENCE_NS = 2_000_000_000
    NAP_NS = 1_000_000

cdef struct Remains:
    const Gpu *gpu
    void *comm
    char *pinned
    bint is_orderly

cdef int under_way = 0


cdef void _end(const Remains *remains) noexcept nogil:
    tnt_nap(0 if remains.is_orderly else NOTICE_NS)
    enter(remains.gpu)
    disconnect(remains.comm, remains.is_orderly)
    if remains.pinned != NULL:
        cu.MemFreeHost(remains.pinned)
    leave(remains.gpu)


cdef void *_end_in_thread(void *remains) noexcept nogil:
    _end(<Remains *>remains)
    free(remains)
    tnt_add(&under_way, -1)
    return NULL


cdef void dispose(const Gpu *gpu, void *comm, char *pinned, bint is_orderly) noexcept nogil:
    cdef Remains here = Remains(gpu, comm, pinned, is_orderly)
    cdef Remains *remains = <Remains *>malloc(sizeof(Remains))
    cdef pthread_t thread
    if remains != NULL:
        remains[0] = here
        tnt_add(&under_way, 1)
        if pthread_create(&thread, NULL, _end_in_thread, remains) == 0:
            pthread_detach(thread)
            return
        tnt_add(&under_way, -1)
        free(remains)
    _end(&here)


def wait_for_disposals():
    """For the exit, at which CUDA ends. It does not wait long."""
    cdef int64_t deadline = tnt_now() + PATIENCE_NS
    with nogil:
        while tnt_load(&under_way) and tnt_now() < deadline:
            tnt_nap(NAP_NS)
