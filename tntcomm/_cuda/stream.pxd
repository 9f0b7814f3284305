# Call these within the GPU's context. None waits, and an error stays in `Stream.error`.

from tntcomm._cuda.driver cimport Gpu
from tntcomm._native cimport *

cdef extern from "arguments.h" nogil:
    enum:
        TNT_BLOCK_THREADS, TNT_TILE_BYTES, TNT_TILE_ELEMENTS
    ctypedef struct tnt_move:
        const char *source
        char *target
        uint64_t count, first_tile
        float divisor
        uint8_t source_type, target_type
    ctypedef struct tnt_pair:
        const char *first
        const char *second
        char *output
        uint64_t bytes
        float first_weight, second_weight, divisor
        uint8_t type, op

cdef enum:
    # The driver blocks once about a thousand launches are queued, and then nothing could time out.
    MOST_MARKS = 64
    MARKS_PER_STEP = 2

# Device memory that is reused in the stream's order.
cdef struct Buffer:
    char *memory
    size_t bytes

# A group's own CUDA stream. A *mark* is a numbered point in it, which the GPU *passes*.
cdef struct Stream:
    const Gpu *gpu
    void *handle
    int error  # the first CUDA error code; a caller checks it after a batch of calls
    void *events[MOST_MARKS]
    int64_t marked, passed  # any thread may load these
    int64_t moved_at

    tnt_move *moves  # for the next launch
    size_t move_count, move_capacity, tiles
    Buffer table

cdef void open_stream(Stream *stream, const Gpu *gpu) noexcept nogil
cdef void close_stream(Stream *stream) noexcept nogil
cdef int64_t mark(Stream *stream) noexcept nogil
cdef void catch_up(Stream *stream) noexcept nogil
cdef char *reserve(Stream *stream, Buffer *buffer, size_t length) noexcept nogil
cdef void release(Stream *stream, Buffer *buffer) noexcept nogil
cdef void add_move(
    Stream *stream, char *target, tnt_type target_type, const char *source, tnt_type source_type,
    size_t count, float divisor,
) noexcept nogil
cdef void launch_moves(Stream *stream) noexcept nogil
cdef void launch_reduction(Stream *stream, tnt_pair pair) noexcept nogil

cdef inline void note(Stream *stream, int error) noexcept nogil:
    if error and not stream.error:
        stream.error = error

cdef inline bint has_stalled(const Stream *stream, int64_t nanoseconds) noexcept nogil:
    return stream.passed < stream.marked and tnt_now() - stream.moved_at > nanoseconds

cdef inline bint can_mark(const Stream *stream) noexcept nogil:
    return stream.marked - stream.passed + MARKS_PER_STEP <= MOST_MARKS
