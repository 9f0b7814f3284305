"""Orders an operation against its caller's stream. All of this runs in the caller's thread."""

from tntcomm._cuda.driver cimport TNT_CU_EVENT_DISABLE_TIMING, check, cu, enter, leave


cdef int depart(Visit *visit, void *stream) except -1:
    """The operation will start after the work that `stream` has now."""
    cdef int capturing = False
    enter(visit.gpu)
    try:
        check(cu.StreamIsCapturing(stream, &capturing))
        if capturing:
            raise ValueError("a collective cannot be captured in a CUDA graph")
        check(cu.EventCreate(&visit.event, TNT_CU_EVENT_DISABLE_TIMING))
        return check(cu.EventRecord(visit.event, stream))
    finally:
        leave(visit.gpu)


cdef int rejoin(const Visit *visit, void *stream) except -1:
    """Later work on `stream` will start after the operation's."""
    enter(visit.gpu)
    cdef int error = cu.StreamWaitEvent(stream, visit.event, 0)
    leave(visit.gpu)
    return check(error)


cdef int take_result(
    const Gpu *gpu, char *target, char *source, size_t length, void *stream
) noexcept nogil:
    """Copy out a result that the engine allocated, and free it. Return a CUDA error code."""
    enter(gpu)
    cdef int copying = cu.MemcpyAsync(target, source, length, stream) if length else 0
    cdef int freeing = cu.MemFreeAsync(source, stream)
    leave(gpu)
    return copying or freeing


cdef int drain(const Gpu *gpu) noexcept nogil:
    """Wait for all of the GPU's work, for a caller whose stream is unknown."""
    enter(gpu)
    cdef int error = cu.CtxSynchronize()
    leave(gpu)
    return error


cdef void drop_result(const Gpu *gpu, char *memory) noexcept nogil:
    """The work that filled it must have ended."""
    take_result(gpu, NULL, memory, 0, NULL)


cdef void end_visit(Visit *visit) noexcept nogil:
    if visit.event != NULL:
        enter(visit.gpu)
        cu.EventDestroy(visit.event)
        leave(visit.gpu)
        visit.event = NULL
