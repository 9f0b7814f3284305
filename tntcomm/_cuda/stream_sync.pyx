"""Orders an operation against its caller's stream."""

from tntcomm._cuda.driver cimport TNT_CU_EVENT_DISABLE_TIMING, check, cu, pop_context, push_context


cdef int record_ready_event(StreamSync *sync, void *stream) except -1:
    """The operation will start after the work that `stream` has now."""
    cdef int capturing = False
    cdef int mode = push_context(sync.gpu)
    try:
        check(cu.StreamIsCapturing(stream, &capturing))
        if capturing:
            raise ValueError("a call of tntcomm cannot be captured in a CUDA graph")
        check(cu.EventCreate(&sync.event, TNT_CU_EVENT_DISABLE_TIMING))
        return check(cu.EventRecord(sync.event, stream))
    finally:
        pop_context(sync.gpu, mode)


cdef int wait_done_event(const StreamSync *sync, void *stream) except -1:
    """Later work on `stream` will start after the operation's."""
    cdef int mode = push_context(sync.gpu)
    cdef int error = cu.StreamWaitEvent(stream, sync.event, 0)
    pop_context(sync.gpu, mode)
    return check(error)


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
