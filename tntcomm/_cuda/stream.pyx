"""A group's CUDA stream: its marks, its memory and its kernel launches."""

from libc.stdlib cimport free, realloc

from tntcomm._cuda.driver cimport (
    TNT_CU_EVENT_DISABLE_TIMING, TNT_CU_STREAM_NON_BLOCKING, TNT_CUDA_ERROR_NOT_READY,
    TNT_CUDA_ERROR_OUT_OF_MEMORY, cu,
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
        note(stream, cu.MemAllocAsync(&buffer.memory, length, stream.handle))
        buffer[0] = Buffer(NULL, 0) if stream.error else Buffer(buffer.memory, length)
    return buffer.memory


cdef void release(Stream *stream, Buffer *buffer) noexcept nogil:
    if buffer.memory != NULL:
        note(stream, cu.MemFreeAsync(buffer.memory, stream.handle))
    buffer[0] = Buffer(NULL, 0)


cdef bint _reserve_moves(Stream *stream) noexcept nogil:
    cdef size_t capacity = 2 * stream.move_capacity + 64
    cdef void *grown = realloc(stream.moves, capacity * sizeof(tnt_move))
    if grown == NULL:
        note(stream, TNT_CUDA_ERROR_OUT_OF_MEMORY)
        return False
    stream.moves, stream.move_capacity = <tnt_move *>grown, capacity
    return True


cdef void add_move(
    Stream *stream, char *target, tnt_type target_type, const char *source, tnt_type source_type,
    size_t count, float divisor,
) noexcept nogil:
    """Have the next launch convert `count` elements and divide them."""
    cdef bint is_plain = source_type == target_type and divisor == 1
    if not count or (is_plain and source == target):
        return
    if stream.move_count == stream.move_capacity and not _reserve_moves(stream):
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


cdef char *_upload_moves(Stream *stream) noexcept nogil:
    cdef size_t done = 0, length = stream.move_count * sizeof(tnt_move)
    cdef char *table = reserve(stream, &stream.table, stream.move_capacity * sizeof(tnt_move))
    while done < length and not stream.error:
        note(stream, cu.MemcpyHtoDAsync(
            table + done, <char *>stream.moves + done, min(length - done, <size_t>UPLOAD_BYTES),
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
        table = _upload_moves(stream)
        arguments[0], arguments[1] = &table, &count
        _launch(stream, stream.gpu.move_kernel, stream.tiles, arguments)
    stream.move_count = stream.tiles = 0


cdef void launch_reduction(Stream *stream, tnt_pair pair) noexcept nogil:
    cdef void *argument = &pair
    _launch(stream, stream.gpu.reduce_kernel, tnt_divide_up(pair.bytes, TNT_TILE_BYTES), &argument)
