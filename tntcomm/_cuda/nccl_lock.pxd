from libc.stdint cimport int64_t

cdef bint try_lock_nccl() noexcept nogil
cdef void unlock_nccl() noexcept nogil

cdef void announce_abort() noexcept nogil
cdef void begin_abort() noexcept nogil
cdef void end_abort() noexcept nogil

cdef int announce_destroy() noexcept nogil
cdef int64_t begin_destroy(int number) noexcept nogil
cdef void end_destroy(int64_t until) noexcept nogil
