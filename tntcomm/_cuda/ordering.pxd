from libc.stdint cimport uint64_t

# An operation's place in the launch order. Zeroed, it has none.
cdef struct LaunchStamp:
    uint64_t stamp
    uint64_t key  # breaks ties; equal on a group's ranks, and different for each group
    bint is_listed
    LaunchStamp *next

cdef uint64_t propose(LaunchStamp *launch, uint64_t key) noexcept nogil
cdef void decide(LaunchStamp *launch, const uint64_t *proposals, int size) noexcept nogil
cdef bint is_first(const LaunchStamp *launch) noexcept nogil
cdef void withdraw(LaunchStamp *launch) noexcept nogil
