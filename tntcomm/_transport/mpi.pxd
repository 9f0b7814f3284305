from libc.stdint cimport uintptr_t

# An MPI request. Handles are ints in some libraries and pointers in others; this holds either.
ctypedef uintptr_t Ticket

# `error` keeps the first MPI error code, so that a caller may check it after a batch of calls.
cdef void post_send(
    int *error, uintptr_t comm, int rank, int tag, const void *data, size_t length,
    bint is_synchronous, Ticket *ticket,
) noexcept nogil
cdef void post_receive(
    int *error, uintptr_t comm, int rank, int tag, void *data, size_t length, Ticket *ticket
) noexcept nogil
cdef int claim(int *error, uintptr_t comm, int tag, Ticket *message) noexcept nogil
cdef void fetch(int *error, Ticket *message, void *data, int length, Ticket *ticket) noexcept nogil
cdef void cancel(int *error, Ticket *ticket) noexcept nogil
cdef bint is_complete(int *error, Ticket *ticket) noexcept nogil
cdef void *find(object module, str name) except NULL
cdef void enter() noexcept nogil
cdef void leave(int *error, int code) noexcept nogil
cdef void enter_background() noexcept nogil
cdef bint may_call_mpi() noexcept nogil
cdef bint may_progress_mpi() noexcept nogil
cdef bint allows_any_thread() noexcept nogil
