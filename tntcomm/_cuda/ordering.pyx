"""Puts the NCCL launches of all groups in one order, which every rank follows.

NCCL deadlocks if two ranks launch the work of two communicators in different orders. This is
Skeen's algorithm: each of an operation's ranks proposes a stamp from its logical clock, the largest
proposal wins, and a process launches its operations in the order of their stamps.
"""

from tntcomm._native cimport tnt_lock, tnt_unlock

cdef int lock = 0
cdef uint64_t clock = 0
cdef Ticket *listed = NULL


cdef uint64_t propose(Ticket *ticket, uint64_t key) noexcept nogil:
    """List the ticket, and return this rank's proposal."""
    global clock, listed
    tnt_lock(&lock)
    clock += 1
    ticket[0] = Ticket(clock, key, True, listed)
    listed = ticket
    tnt_unlock(&lock)
    return ticket.stamp


cdef void decide(Ticket *ticket, const uint64_t *proposals, int size) noexcept nogil:
    global clock
    cdef int rank
    tnt_lock(&lock)
    for rank in range(size):
        ticket.stamp = max(ticket.stamp, proposals[rank])
    clock = max(clock, ticket.stamp)
    tnt_unlock(&lock)


cdef inline bint _precedes(const Ticket *one, const Ticket *other) noexcept nogil:
    return one.stamp < other.stamp or (one.stamp == other.stamp and one.key < other.key)


cdef bint is_first(const Ticket *ticket) noexcept nogil:
    """Ask after `decide`. The ticket then stays first, because other stamps can only grow."""
    tnt_lock(&lock)
    cdef const Ticket *other = listed
    while other != NULL and not _precedes(other, ticket):
        other = other.next
    tnt_unlock(&lock)
    return other == NULL


cdef void withdraw(Ticket *ticket) noexcept nogil:
    """Let the next operation launch."""
    cdef Ticket **link = &listed
    if not ticket.is_listed:
        return
    tnt_lock(&lock)
    while link[0] != ticket:
        link = &link[0].next
    link[0], ticket.is_listed = ticket.next, False
    tnt_unlock(&lock)
