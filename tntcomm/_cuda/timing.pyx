"""Times the stream's copies by themselves, for `tntcomm bench`."""

from libc.stdint cimport uintptr_t
from libc.string cimport memset

from tntcomm._cuda.driver cimport Gpu, check, cu, open_gpu, pop_context, push_context
from tntcomm._cuda.stream cimport Stream, add_move, close_stream, launch_moves, open_stream
from tntcomm._native cimport *


cdef int _run(Stream *stream, list copies, int launches) except -1:
    cdef uintptr_t target, source
    cdef size_t length
    for _ in range(launches):
        for target, source, length in copies:
            add_move(stream, <char *>target, TNT_OPAQUE, <char *>source, TNT_OPAQUE, length, 1)
        launch_moves(stream)
    return check(stream.error or cu.CtxSynchronize())


def time_copies(int ordinal, list copies, int calls):
    """Return the seconds for one launch of the copies: (target, source, bytes) by address.

    A single copy is the driver's own.
    """
    cdef const Gpu *gpu = open_gpu(ordinal)
    cdef Stream stream
    memset(&stream, 0, sizeof(stream))
    cdef int mode = push_context(gpu)
    try:
        open_stream(&stream, gpu)
        check(stream.error or cu.CtxSynchronize())
        _run(&stream, copies, 1)  # which allocates the stream's table
        started = tnt_now()
        _run(&stream, copies, calls)
        return (tnt_now() - started) / 1e9 / calls
    finally:
        close_stream(&stream)
        pop_context(gpu, mode)
