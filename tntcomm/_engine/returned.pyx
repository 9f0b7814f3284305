"""Lists the calls that have returned early without a request, until the GPU has done with them."""

from libc.stdlib cimport calloc, free

from tntcomm._cuda.stream_sync cimport is_done_on_gpu


cdef ReturnedCall *_drop(ReturnedCalls *returned, bint only_finished) noexcept nogil:
    """Call under the lock. Return the first that is left."""
    cdef ReturnedCall *first
    while (first := <ReturnedCall *>returned.calls.first) != NULL:
        if only_finished and not is_done_on_gpu(&first.operation.sync):
            break
        free(tnt_pop(&returned.calls))
        tnt_add(&returned.count, -1)
    return first


cdef bint note_returned(
    ReturnedCalls *returned, const Operation *operation, const P2pOp *p2p
) noexcept nogil:
    """`p2p` is NULL for a collective. Return False if there is no memory."""
    cdef ReturnedCall *call = <ReturnedCall *>calloc(1, sizeof(ReturnedCall))
    if call == NULL:
        return False
    call.operation, call.is_message = operation[0], p2p != NULL
    if p2p != NULL:
        call.p2p = p2p[0]
    tnt_lock(&returned.lock)
    _drop(returned, only_finished=True)
    tnt_push(&returned.calls, call)
    tnt_add(&returned.count, 1)
    tnt_unlock(&returned.lock)
    return True


cdef bint first_unfinished(ReturnedCalls *returned, ReturnedCall *copy) noexcept nogil:
    """Return whether there is one. It is copied, as another thread may drop it at any time."""
    tnt_lock(&returned.lock)
    cdef const ReturnedCall *first = _drop(returned, only_finished=True)
    if first != NULL:
        copy[0] = first[0]
    tnt_unlock(&returned.lock)
    return first != NULL


cdef void forget_returned(ReturnedCalls *returned) noexcept nogil:
    tnt_lock(&returned.lock)
    _drop(returned, only_finished=False)
    tnt_unlock(&returned.lock)
