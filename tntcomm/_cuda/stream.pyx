"""The engine's CUDA stream: its marks, its memory and its kernel launches."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free
from libc.string cimport memset

from tntcomm._cuda.driver cimport (
    TNT_CUDA_ERROR_NOT_READY, TNT_CUDA_ERROR_OUT_OF_MEMORY, TNT_CU_EVENT_DISABLE_TIMING,
    TNT_CU_STREAM_NON_BLOCKING, cu,
)

cdef enum:
    HIGHEST_PRIORITY = -1000  # the driver clamps it
    # Up to this size a copy from pageable memory does not wait for the stream.
    UPLOAD_BYTES = 64 * 1024


cdef void open_stream(Stream *stream, const Gpu *gpu) noexcept nogil:
    stream.gpu = gpu
    stream.error = cu.StreamCreateWithPriority(
        &stream.handle, TNT_CU_STREAM_NON_BLOCKING, HIGHEST_PRIORITY
    )


cdef void close_stream(Stream *stream) noexcept nogil:
    """The driver keeps what pending work still needs."""
    cdef int index
    release(stream, &stream.table)
    for index in range(MOST_MARKS):
        if stream.events[index] != NULL:
            cu.EventDestroy(stream.events[index])
    cu.StreamDestroy(stream.handle)
    free(stream.moves)


cdef int64_t mark(Stream *stream) noexcept nogil:
    """Mark the end of the work so far. Ask `can_mark` first."""
    cdef void **event = &stream.events[stream.marked % MOST_MARKS]
    if event[0] == NULL:
        note(stream, cu.EventCreate(event, TNT_CU_EVENT_DISABLE_TIMING))
    if not stream.error:
        note(stream, cu.EventRecord(event[0], stream.handle))
    if stream.passed == stream.marked:
        stream.moved_at = tnt_now()
    tnt_store_long(&stream.marked, stream.marked + 1)
    return stream.marked


cdef void catch_up(Stream *stream) noexcept nogil:
    """Learn which marks the GPU has passed."""
    cdef int state
    while stream.passed < stream.marked and not stream.error:
        state = cu.EventQuery(stream.events[stream.passed % MOST_MARKS])
        if state == TNT_CUDA_ERROR_NOT_READY:
            return
        note(stream, state)
        if not state:
            stream.moved_at = tnt_now()
            tnt_store_long(&stream.passed, stream.passed + 1)


cdef char *reserve(Stream *stream, Buffer *buffer, size_t length) noexcept nogil:
    """Growing the buffer loses its contents."""
    if length > buffer.bytes:
        release(stream, buffer)
        note(stream, cu.MemAllocFromPoolAsync(
            &buffer.memory, length, stream.gpu.pool, stream.handle
        ))
        buffer[0] = Buffer(NULL, 0) if stream.error else Buffer(buffer.memory, length)
    return buffer.memory


cdef void release(Stream *stream, Buffer *buffer) noexcept nogil:
    if buffer.memory != NULL:
        note(stream, cu.MemFreeAsync(buffer.memory, stream.handle))
    buffer[0] = Buffer(NULL, 0)


cdef void add_move(
    Stream *stream, char *target, tnt_type target_type, const char *source, tnt_type source_type,
    size_t count, float divisor,
) noexcept nogil:
    """Have the next launch convert `count` elements and divide them."""
    cdef bint is_plain = source_type == target_type and divisor == 1
    if not count or (is_plain and source == target):
        return
    stream.moves = <tnt_move *>tnt_grow(
        stream.moves, &stream.move_capacity, stream.move_count, sizeof(tnt_move)
    )
    if stream.move_count == stream.move_capacity:
        note(stream, TNT_CUDA_ERROR_OUT_OF_MEMORY)
        return
    count *= tnt_type_bytes(source_type)
    source_type = TNT_OPAQUE if is_plain else tnt_part_type(source_type)
    target_type = TNT_OPAQUE if is_plain else tnt_part_type(target_type)
    count //= tnt_type_bytes(source_type)
    stream.moves[stream.move_count] = tnt_move(
        source, target, count, stream.tiles, divisor, source_type, target_type
    )
    stream.move_count += 1
    stream.tiles += tnt_divide_up(count, TNT_TILE_BYTES if is_plain else TNT_TILE_ELEMENTS)


cdef void _launch(Stream *stream, void *kernel, size_t tiles, void **arguments) noexcept nogil:
    if tiles and not stream.error:
        note(stream, cu.LaunchKernel(
            kernel, <unsigned>tiles, 1, 1, TNT_BLOCK_THREADS, 1, 1, 0, stream.handle, arguments,
            NULL,
        ))


cdef char *_upload(Stream *stream, const void *items, size_t length) noexcept nogil:
    """The copy lasts until the next upload."""
    cdef size_t done = 0
    cdef char *table = reserve(stream, &stream.table, tnt_round_up(length, UPLOAD_BYTES))
    while done < length and not stream.error:
        note(stream, cu.MemcpyHtoDAsync(
            table + done, <const char *>items + done, min(length - done, <size_t>UPLOAD_BYTES),
            stream.handle,
        ))
        done += UPLOAD_BYTES
    return table


cdef void launch_moves(Stream *stream) noexcept nogil:
    cdef unsigned count = <unsigned>stream.move_count
    cdef const tnt_move *only = stream.moves
    cdef char *table
    cdef void *arguments[2]
    if count == 1 and only.source_type == TNT_OPAQUE and not stream.error:
        note(stream, cu.MemcpyAsync(only.target, only.source, only.count, stream.handle))
    elif count:
        table = _upload(stream, stream.moves, count * sizeof(tnt_move))
        arguments[0], arguments[1] = &table, &count
        _launch(stream, stream.gpu.move_kernel, stream.tiles, arguments)
    stream.move_count = stream.tiles = 0


cdef void launch_reduction(Stream *stream, Reduction reduction) noexcept nogil:
    cdef int index, summed = reduction.first_weight + (reduction.count - 1) * reduction.other_weight
    cdef uintptr_t addresses = <uintptr_t>reduction.output
    cdef size_t at, item_bytes = tnt_type_bytes(reduction.type)
    cdef tnt_fold fold
    cdef void *argument = memset(&fold, 0, sizeof(fold))
    if not reduction.bytes:
        return
    fold.output, fold.bytes, fold.count = reduction.output, reduction.bytes, reduction.count
    fold.first_weight, fold.other_weight = reduction.first_weight, reduction.other_weight
    fold.divisor, fold.type = summed, reduction.type
    fold.op = tnt_step_op(reduction.op, reduction.type, summed, reduction.size)
    if fold.op == TNT_SUM or fold.op == TNT_MEAN:
        fold.type = tnt_part_type(reduction.type)
    for index in range(reduction.count):
        addresses |= <uintptr_t>reduction.operands[index]
        fold.operands[index % TNT_INLINE_OPERANDS] = reduction.operands[index]
    fold.is_aligned = addresses % 16 == 0
    if reduction.count > TNT_INLINE_OPERANDS:
        fold.table = <const char **>_upload(
            stream, reduction.operands, reduction.count * sizeof(char *)
        )
    for at in range(0 if reduction.count else sizeof(fold.identity) // item_bytes):
        tnt_write_identity(fold.identity + at * item_bytes, reduction.type, reduction.op)
    _launch(stream, stream.gpu.fold_kernel, tnt_divide_up(fold.bytes, TNT_TILE_BYTES), &argument)


cdef void add_spoiled(Stream *stream, char *start, size_t length) noexcept nogil:
    """Have that memory overwritten if `results.has_failed` is set when the GPU gets here."""
    cdef tnt_results *results = &stream.results
    cdef int last = <int>results.count - 1
    if last >= 0 and results.starts[last] + results.bytes[last] == start:
        results.bytes[last] += length
    elif length:
        if results.count == TNT_MOST_RESULTS:
            launch_spoiler(stream)
        results.starts[results.count], results.bytes[results.count] = start, length
        results.count += 1


cdef void launch_spoiler(Stream *stream) noexcept nogil:
    cdef void *argument = &stream.results
    _launch(stream, stream.gpu.spoil_kernel, stream.results.count > 0, &argument)
    stream.results.count = 0
