# A group's use of the transport, for its advancer. Messages on one lane keep their order.

from libc.stdint cimport uint64_t

from tntcomm._transport.leases cimport Lease
from tntcomm._transport.transport cimport Handle, Transport

cdef struct Peer:
    int rank  # in the job
    int block  # of tags, on which it receives the group's messages; 0 in a tunnel

cdef struct Link:
    Transport *transport  # NULL in a job that has none, and then so are the next two
    Tunnel *tunnel
    Lease *lease  # of this rank's block
    uint64_t group  # the same on every member, and in no other group or opening
    Peer *peers  # by rank in the group
    int rank
    int error  # the transport's first error code; a caller checks it after a batch of calls

# A send or receive in flight. Zeroed, it is complete.
cdef struct LinkRequest:
    Handle handle
    bint is_pending, is_receive
    char filler  # stands for no data, as an empty message is a marker
    # The rest is for a tunnel.
    void *message  # what a send has allocated
    void *target
    size_t capacity
    int sender, lane

# Carries the messages of a link that has no tags. A send ends once the transport has completed it.
cdef struct Tunnel:
    int (*send)(const Link *, int to, int lane, const void *, size_t, LinkRequest *) noexcept nogil
    bint (*receive)(const Link *, const LinkRequest *) noexcept nogil  # False if nothing has come
    void (*abandon)(const Link *, const LinkRequest *) noexcept nogil  # a send that is pending

cdef void start_send(
    Link *link, int peer, int lane, const void *data, size_t length, LinkRequest *request
) noexcept nogil
cdef void start_receive(
    Link *link, int peer, int lane, void *data, size_t length, LinkRequest *request
) noexcept nogil
cdef bint has_ended(Link *link, LinkRequest *request) noexcept nogil

# For a group that is ending.
cdef void abandon_request(Link *link, LinkRequest *request) noexcept nogil
cdef void abandon_memory(Link *link, void *memory) noexcept nogil
cdef void expect_unmatched(Link *link, int peer, int first_lane, int lanes) noexcept nogil

cdef inline int own_block(const Link *link) noexcept nogil:
    return link.peers[link.rank].block
