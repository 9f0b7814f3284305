from libc.stdint cimport uint64_t

# An operation's place in the launch order. Zeroed, it has none.
cdef struct Ticket:
    uint64_t stamp
    uint64_t key  # breaks ties; equal on a group's ranks, and different for each group
    bint is_listed
    Ticket *next

cdef uint64_t propose(Ticket *ticket, uint64_t key) noexcept nogil
cdef void decide(Ticket *ticket, const uint64_t *proposals, int size) noexcept nogil
cdef bint is_first(const Ticket *ticket) noexcept nogil
cdef void withdraw(Ticket *ticket) noexcept nogil
