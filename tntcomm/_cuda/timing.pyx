"""Times the stream's copies by themselves, for `tntcomm bench`."""

from libc.stdint cimport uintptr_t
from libc.string cimport memset

from tntcomm._cuda.driver cimport Gpu, check, cu, enter, leave, open_gpu
from tntcomm._cuda.stream cimport Stream, add_move, close_stream, launch_moves, open_stream
from tntcomm._native cimport TNT_OPAQUE, tnt_now


def time_copies(int ordinal, list copies, int calls):
    """Return the seconds for one launch of the copies: (target, source, bytes) by address.

    A single copy is the driver's own.
    """
    cdef const Gpu *gpu = open_gpu(ordinal)
    cdef Stream stream
    cdef uintptr_t target, source
    cdef size_t length
    memset(&stream, 0, sizeof(stream))
    enter(gpu)
    try:
        open_stream(&stream, gpu)
        check(stream.error or cu.CtxSynchronize())
        started = tnt_now()
        for _ in range(calls):
            for target, source, length in copies:
                add_move(&stream, <char *>target, TNT_OPAQUE, <char *>source, TNT_OPAQUE, length, 1)
            launch_moves(&stream)
        check(stream.error or cu.CtxSynchronize())
        return (tnt_now() - started) / 1e9 / calls
    finally:
        close_stream(&stream)
        leave(gpu)
