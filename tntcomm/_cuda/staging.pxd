from libc.stdint cimport int64_t

from tntcomm._cuda.stream cimport Stream
from tntcomm._native cimport tnt_layout, tnt_transfer

cdef struct Staging:
    char *pinned  # two buffers, kept from call to call
    const tnt_transfer *whole
    tnt_transfer window  # the one in hand, as the host sees it
    tnt_layout *parts  # of that window, one for each block
    int rank, blocks
    size_t window_bytes, windows, current
    int64_t filled[2]  # the mark after which the host may use each buffer

cdef bint begin_staging(
    Staging *staging, Stream *stream, const tnt_transfer *transfer, int rank, int size
) noexcept nogil
cdef const tnt_transfer *open_window(Staging *staging, Stream *stream) noexcept nogil
cdef void close_window(Staging *staging, Stream *stream) noexcept nogil
