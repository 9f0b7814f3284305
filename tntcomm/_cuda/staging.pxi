# The path by the host's transports, through pinned memory. It serves any ranks and any value.
#
# Each part is cut into *windows*, each a transfer of its own. The GPU unpacks the last window and
# packs the next while the host moves this one. Leaves on the host stay where they are, and a rank
# that has no others takes part all the same.

cdef enum:
    PINNED_BYTES = 4 * 1024 * 1024  # measured with benchmarks/gpu_sharing.py


cdef inline int _count_parts(const Device *device) noexcept nogil:
    return tnt_count_parts(device.transfer, device.size)


cdef inline bint _has_own_output(const Device *device) noexcept nogil:
    """Whether the result needs a place apart from the inputs, as not all routes work in place."""
    return device.transfer.collective == TNT_REDUCE_SCATTER


cdef void _clip(Device *device, size_t window) noexcept nogil:
    cdef Staging *staging = &device.staging
    cdef tnt_layout layout
    cdef int part
    for part in range(_count_parts(device)):
        layout = tnt_part(device.transfer, part)
        staging.parts[part].count = staging.parts[part].bytes = 0
        tnt_clip(
            &layout, TNT_INPUT, tnt_piece(tnt_range(0, layout.bytes), staging.window_bytes, window),
            &staging.parts[part],
        )


cdef inline char *_wire(
    const Device *device, size_t window, int part, const tnt_span *span, tnt_side side
) noexcept nogil:
    if side == TNT_OUTPUT and _has_own_output(device):
        part = _count_parts(device)
    cdef size_t offset = part * device.staging.window_bytes + span.offset
    return device.staging.pinned + window % 2 * PINNED_BYTES + offset


cdef void _move_window(Device *device, size_t window, tnt_side side) noexcept nogil:
    cdef const tnt_span *span
    cdef char *wire
    cdef size_t leaf
    cdef int part
    cdef bint is_given, is_taken
    _clip(device, window)
    for part in range(_count_parts(device)):
        is_given = tnt_gives_part(device.transfer, device.rank, device.size, part)
        is_taken = tnt_takes_part(device.transfer, device.rank, device.size, part)
        for leaf in range(device.staging.parts[part].count):
            span = &device.staging.parts[part].spans[leaf]
            wire = _wire(device, window, part, span, side)
            if span.on_gpu and side == TNT_OUTPUT and is_taken:
                unpack_span(&device.stream, device.transfer, span, wire, is_given, 1)
            elif span.on_gpu and side == TNT_INPUT and is_given:
                pack_span(&device.stream, span, wire, 1)
    launch_moves(&device.stream)


cdef void _fill(Device *device, size_t window) noexcept nogil:
    """The mark also says that the buffer's earlier contents have been unpacked."""
    if device.sync.gpu != NULL and window < device.staging.windows:
        _move_window(device, window, TNT_INPUT)
        device.staging.filled[window % 2] = mark(&device.stream)


cdef bint begin_staging(Device *device) noexcept nogil:
    cdef Staging *staging = &device.staging
    cdef int places = _count_parts(device) + _has_own_output(device)
    staging.current, staging.is_open = 0, False
    staging.window_bytes = PINNED_BYTES // places // TNT_LINE * TNT_LINE
    staging.windows = tnt_divide_up(tnt_longest(device.transfer, device.size), staging.window_bytes)
    free(staging.parts)
    staging.parts = tnt_new_parts(_count_parts(device), device.transfer.layout.count)
    if staging.parts == NULL:
        return False
    if device.sync.gpu != NULL and staging.pinned == NULL:
        note(&device.stream, cu.MemHostAlloc(
            &staging.pinned, 2 * PINNED_BYTES, TNT_CU_MEMHOSTALLOC_DEVICEMAP
        ))
    _fill(device, 0)
    _fill(device, 1)
    return True


cdef void _open_window(Device *device) noexcept nogil:
    cdef Staging *staging = &device.staging
    cdef tnt_range longest = tnt_piece(
        tnt_range(0, device.transfer.longest), staging.window_bytes, staging.current
    )
    cdef tnt_span *span
    cdef size_t leaf
    cdef int part
    _clip(device, staging.current)
    for part in range(_count_parts(device)):
        for leaf in range(staging.parts[part].count):
            span = &staging.parts[part].spans[leaf]
            if span.on_gpu:
                span.input = _wire(device, staging.current, part, span, TNT_INPUT)
                span.output = _wire(device, staging.current, part, span, TNT_OUTPUT)
                span.input_type = span.output_type = span.wire_type
    staging.window = with_parts(device.transfer, staging.parts, device.rank)
    staging.window.longest = longest.end - longest.begin
    device.for_host, staging.is_open = &staging.window, True


cdef tnt_progress advance_staging(Device *device) noexcept nogil:
    cdef Staging *staging = &device.staging
    if staging.is_open:
        if device.sync.gpu != NULL:
            _move_window(device, staging.current, TNT_OUTPUT)
        _fill(device, staging.current + 2)
        staging.current, staging.is_open = staging.current + 1, False
        return TNT_MOVED
    if staging.current == staging.windows:
        return TNT_DONE
    cdef int64_t filled = staging.filled[staging.current % 2]
    if device.sync.gpu != NULL and not has_passed(&device.stream, filled):
        return TNT_WAITING
    _open_window(device)
    return TNT_MOVED
