# A *transport* moves tagged messages between a job's ranks. Everything above it sends through this
# table. In Python, a transport is an object whose `table` is the table's address.
#
# - No function blocks or needs the GIL. Each returns 0 or the transport's own error code.
# - Messages from one rank with one tag arrive in the order they were sent.
# - A buffer is the transport's until `test` has found its request complete.

from libc.stdint cimport uintptr_t

from tntcomm._native cimport *

ctypedef uintptr_t Handle  # of a request, or of a message that was probed

cdef struct Transport:
    const char *name
    const char *thread_limit  # NULL if threads may call it at once; else why not, as a clause
    pthread_t first_thread  # under that limit, the one that may call it for the sake of others
    bint is_funneled  # no other thread may call it at all
    int rank, size
    # A synchronous send completes only once it has been received.
    int (*send)(
        Transport *, int rank, int tag, const void *data, size_t length, bint is_synchronous,
        Handle *request,
    ) noexcept nogil
    int (*receive)(
        Transport *, int rank, int tag, void *data, size_t length, Handle *
    ) noexcept nogil
    # Takes the next message from any rank, and sets `rank` and `length` if there is one.
    int (*probe)(Transport *, int tag, Handle *probed, int *rank, int *length) noexcept nogil
    int (*receive_probed)(
        Transport *, Handle *probed, void *data, int length, Handle *
    ) noexcept nogil
    int (*cancel)(Transport *, Handle *request) noexcept nogil  # a receive; then `test` it
    int (*test)(Transport *, Handle *request, int *is_complete) noexcept nogil
    # NULL unless the transport outlives a rank. One that has failed may only be out of reach.
    bint (*has_failed)(Transport *, int rank) noexcept nogil

cdef inline bint is_complete(Transport *transport, Handle *request, int *error) noexcept nogil:
    """Return False for good once there is an error."""
    cdef int complete = False
    error[0] = error[0] or transport.test(transport, request, &complete)
    return complete and not error[0]

cdef inline bint allows_any_thread(const Transport *transport) noexcept nogil:
    return transport == NULL or transport.thread_limit == NULL

cdef inline bint may_call(const Transport *transport) noexcept nogil:
    if allows_any_thread(transport):
        return True
    if transport.is_funneled:
        return transport.first_thread == pthread_self()
    return not tnt_is_in_background()
