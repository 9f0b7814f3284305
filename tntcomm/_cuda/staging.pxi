# Sends leaves that are on a GPU by the host's transports, through pinned memory.
#
# The packed buffer is cut into *windows*, each a transfer of its own. The GPU unpacks the last
# window and packs the next while the host moves this one. Leaves on the host stay where they are,
# and a rank with no others, whose `stream` is NULL, takes part all the same.

cdef enum:
    PINNED_BYTES = 4 * 1024 * 1024  # measured with benchmarks/gpu_staging.py


cdef void _clip(Staging *staging, size_t window) noexcept nogil:
    cdef tnt_layout part
    cdef int block
    for block in range(staging.blocks):
        part = tnt_part(staging.whole, block)
        staging.parts[block].count = staging.parts[block].bytes = 0
        tnt_clip(
            &part, TNT_INPUT, tnt_piece(tnt_range(0, part.bytes), staging.window_bytes, window),
            &staging.parts[block],
        )


cdef inline char *_wire(
    const Staging *staging, size_t window, int block, const tnt_span *span
) noexcept nogil:
    return staging.pinned + window % 2 * PINNED_BYTES + block * staging.window_bytes + span.offset


cdef void _move_window(
    Staging *staging, Stream *stream, size_t window, bint packing
) noexcept nogil:
    cdef const tnt_span *span
    cdef size_t leaf
    cdef int block
    cdef bint is_own
    _clip(staging, window)
    for block in range(staging.blocks):
        is_own = tnt_contributes(staging.whole, staging.rank, block)
        for leaf in range(staging.parts[block].count):
            span = &staging.parts[block].spans[leaf]
            if span.on_gpu and not packing:
                unpack_span(
                    stream, staging.whole, span, _wire(staging, window, block, span), is_own, 1
                )
            elif span.on_gpu and is_own:
                pack_span(stream, span, _wire(staging, window, block, span), 1)
    launch_moves(stream)


cdef void _fill(Staging *staging, Stream *stream, size_t window) noexcept nogil:
    """The mark also says that the buffer's earlier contents have been unpacked."""
    if stream != NULL and window < staging.windows:
        _move_window(staging, stream, window, True)
        staging.filled[window % 2] = mark(stream)


cdef bint begin_staging(
    Staging *staging, Stream *stream, const tnt_transfer *transfer, int rank, int size
) noexcept nogil:
    """Return False if there is no memory for it."""
    staging.whole, staging.rank, staging.current = transfer, rank, 0
    staging.blocks = tnt_blocks(transfer, size)
    staging.window_bytes = PINNED_BYTES // staging.blocks // TNT_LINE * TNT_LINE
    staging.windows = tnt_divide_up(tnt_longest(transfer, size), staging.window_bytes)
    free(staging.parts)
    staging.parts = tnt_new_parts(staging.blocks, transfer.layout.count)
    if staging.parts == NULL:
        return False
    if stream != NULL and staging.pinned == NULL:
        note(stream, cu.MemHostAlloc(
            &staging.pinned, 2 * PINNED_BYTES, TNT_CU_MEMHOSTALLOC_DEVICEMAP
        ))
    _fill(staging, stream, 0)
    _fill(staging, stream, 1)
    return True


cdef const tnt_transfer *open_window(Staging *staging, Stream *stream) noexcept nogil:
    """Return the current window for the host to move, or NULL while the GPU has its buffer."""
    cdef tnt_span *span
    cdef size_t leaf
    cdef int block
    if stream != NULL and stream.passed < staging.filled[staging.current % 2]:
        return NULL
    _clip(staging, staging.current)
    for block in range(staging.blocks):
        for leaf in range(staging.parts[block].count):
            span = &staging.parts[block].spans[leaf]
            if span.on_gpu:
                span.input = span.output = _wire(staging, staging.current, block, span)
                span.input_type = span.output_type = span.wire_type
    cdef bint gathers = staging.whole.collective == TNT_ALLGATHER
    staging.window = staging.whole[0]
    staging.window.layout = staging.parts[staging.rank if gathers else 0]
    staging.window.parts = staging.parts if gathers else NULL
    return &staging.window


cdef void close_window(Staging *staging, Stream *stream) noexcept nogil:
    if stream != NULL:
        _move_window(staging, stream, staging.current, False)
    _fill(staging, stream, staging.current + 2)
    staging.current += 1
