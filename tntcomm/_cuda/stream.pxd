# Call these within the GPU's context. None waits, and an error stays in `Stream.error`.

from tntcomm._cuda.driver cimport Gpu
from tntcomm._native cimport *

cdef extern from "arguments.h" nogil:
    enum:
        TNT_BLOCK_THREADS, TNT_TILE_BYTES, TNT_TILE_ELEMENTS, TNT_INLINE_OPERANDS, TNT_MOST_RESULTS
    ctypedef struct tnt_move:
        const char *source
        char *target
        uint64_t count, first_tile
        float divisor
        uint8_t source_type, target_type
    ctypedef struct tnt_fold:
        const char *operands[1]
        const char **table
        char *output
        uint64_t bytes
        unsigned count
        float first_weight, other_weight, divisor
        char identity[16]
        uint8_t type, op, is_aligned
    ctypedef struct tnt_results:
        const uint64_t *has_failed
        char *starts[1]
        uint64_t bytes[1]
        unsigned count

# output = operands[0] op operands[1] op ..., with the weights and the size of `tnt_operands`.
cdef struct Reduction:
    const char **operands
    int count
    char *output
    size_t bytes
    tnt_type type
    tnt_op op
    int first_weight, other_weight, size

cdef enum:
    # The driver blocks once about a thousand launches are queued, and then nothing could time out.
    MOST_MARKS = 64
    MARKS_PER_STEP = 3

# Device memory that is reused in the stream's order.
cdef struct Buffer:
    char *memory
    size_t bytes

# A CUDA stream of the engine's own. A *mark* is a numbered point in it, which the GPU *passes*.
cdef struct Stream:
    const Gpu *gpu
    void *handle
    int error  # the first CUDA error code; a caller checks it after a batch of calls
    void *events[MOST_MARKS]
    int64_t marked, passed  # any thread may load these
    int64_t moved_at

    tnt_move *moves  # for the next launch
    size_t move_count, move_capacity, tiles
    tnt_results results  # likewise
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
cdef void launch_reduction(Stream *stream, Reduction reduction) noexcept nogil
cdef void add_spoiled(Stream *stream, char *start, size_t length) noexcept nogil
cdef void launch_spoiler(Stream *stream) noexcept nogil

cdef inline void add_copy(
    Stream *stream, char *target, const char *source, size_t length
) noexcept nogil:
    add_move(stream, target, TNT_OPAQUE, source, TNT_OPAQUE, length, 1)

cdef inline void note(Stream *stream, int error) noexcept nogil:
    if error and not stream.error:
        stream.error = error

cdef inline bint has_passed(Stream *stream, int64_t mark) noexcept nogil:
    if stream.passed < mark:
        catch_up(stream)
    return stream.passed >= mark

cdef inline bint can_mark(const Stream *stream) noexcept nogil:
    return stream.marked - stream.passed + MARKS_PER_STEP <= MOST_MARKS
