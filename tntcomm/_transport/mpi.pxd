from libc.stdint cimport uintptr_t

# An MPI request. Handles are ints in some libraries and pointers in others; this holds either.
ctypedef uintptr_t Handle

# `error` keeps the first MPI error code, so that a caller may check it after a batch of calls.
cdef void post_send(
    int *error, uintptr_t comm, int rank, int tag, const void *data, size_t length,
    bint is_synchronous, Handle *handle,
) noexcept nogil
cdef void post_receive(
    int *error, uintptr_t comm, int rank, int tag, void *data, size_t length, Handle *handle
) noexcept nogil
cdef int probe(int *error, uintptr_t comm, int tag, Handle *probed) noexcept nogil
cdef void receive_probed(
    int *error, Handle *probed, void *data, int length, Handle *handle
) noexcept nogil
cdef void cancel(int *error, Handle *handle) noexcept nogil
cdef bint is_complete(int *error, Handle *handle) noexcept nogil
cdef void *find(object module, str name) except NULL
cdef void lock_mpi() noexcept nogil
cdef void unlock_mpi(int *error, int code) noexcept nogil
cdef void enter_background() noexcept nogil
cdef bint may_call_mpi() noexcept nogil
cdef bint may_progress_mpi() noexcept nogil
cdef bint allows_any_thread() noexcept nogil
