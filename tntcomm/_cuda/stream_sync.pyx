"""Orders an operation against its caller's stream."""

from tntcomm._cuda.driver cimport TNT_CU_EVENT_DISABLE_TIMING, check, cu, pop_context, push_context

cdef enum:
    CAPTURING = -1  # in place of a CUDA error code


cdef int try_ready_event(StreamSync *sync, void *stream) noexcept nogil:
    """The operation will start after the work that `stream` has now. Return 0 for success."""
    cdef int capturing = False
    cdef int mode = push_context(sync.gpu)
    cdef int error = (
        cu.StreamIsCapturing(stream, &capturing) or (CAPTURING if capturing else 0)
        or cu.EventCreate(&sync.event, TNT_CU_EVENT_DISABLE_TIMING)
        or cu.EventRecord(sync.event, stream)
    )
    pop_context(sync.gpu, mode)
    return error


cdef int check_ready_event(int error) except -1:
    if error == CAPTURING:
        raise ValueError("a call of tntcomm cannot be captured in a CUDA graph")
    return check(error)


cdef int record_ready_event(StreamSync *sync, void *stream) except -1:
    return check_ready_event(try_ready_event(sync, stream))


cdef int wait_done_event(const StreamSync *sync, void *stream) noexcept nogil:
    """Later work on `stream` will start after the operation's. Return a CUDA error code."""
    cdef int mode = push_context(sync.gpu)
    cdef int error = cu.StreamWaitEvent(stream, sync.event, 0)
    pop_context(sync.gpu, mode)
    return error


cdef int download(
    const Gpu *gpu, const tnt_layout *layout, char *packed, void *stream
) noexcept nogil:
    """Pack the inputs into host memory, and wait for that. Return a CUDA error code."""
    cdef int error = 0, mode = push_context(gpu)
    cdef const tnt_span *span
    cdef size_t leaf
    for leaf in range(layout.count):
        span = &layout.spans[leaf]
        if span.bytes and not error:
            error = cu.MemcpyAsync(packed + span.offset, span.input, span.bytes, stream)
    cdef int waiting = cu.StreamSynchronize(stream)  # after an error too, as `packed` is then freed
    pop_context(gpu, mode)
    return error or waiting


cdef int upload(
    const Gpu *gpu, const tnt_layout *layout, const char *packed, void *stream
) noexcept nogil:
    """Fill the outputs from pageable memory, which may then be freed. Return a CUDA error code."""
    cdef int error = 0, mode = push_context(gpu)
    cdef const tnt_span *span
    cdef size_t leaf
    for leaf in range(layout.count):
        span = &layout.spans[leaf]
        if span.bytes and not error:
            error = cu.MemcpyHtoDAsync(span.output, packed + span.offset, span.bytes, stream)
    pop_context(gpu, mode)
    return error


cdef int take_result(
    const Gpu *gpu, char *target, char *source, size_t length, void *stream
) noexcept nogil:
    """Copy out a result that the engine allocated, and free it. Return a CUDA error code."""
    cdef int mode = push_context(gpu)
    cdef int copying = cu.MemcpyAsync(target, source, length, stream) if length else 0
    cdef int freeing = cu.MemFreeAsync(source, stream)
    pop_context(gpu, mode)
    return copying or freeing


cdef int drain(const Gpu *gpu) noexcept nogil:
    """Wait for all of the GPU's work, for a caller whose stream is unknown."""
    cdef int mode = push_context(gpu)
    cdef int error = cu.CtxSynchronize()
    pop_context(gpu, mode)
    return error


cdef void drop_result(const Gpu *gpu, char *memory) noexcept nogil:
    """The work that filled it must have ended."""
    take_result(gpu, NULL, memory, 0, gpu.spare_stream)


cdef void end_sync(StreamSync *sync) noexcept nogil:
    """For one that has an event."""
    cdef int mode = push_context(sync.gpu)
    cu.EventDestroy(sync.event)
    pop_context(sync.gpu, mode)
    sync.event = NULL
