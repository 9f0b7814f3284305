# A group's use of the transport, for its driver. Messages on one lane keep their order.

from libc.stdint cimport uint64_t

from tntcomm._transport.control cimport Control, ControlMessage, MessageKind
from tntcomm._transport.leases cimport Lease
from tntcomm._transport.transport cimport Handle, Transport

cdef struct Peer:
    int rank  # in the job
    int block  # of tags, on which it receives the group's messages; 0 in a setup communicator

cdef struct Link:
    Transport *transport  # NULL in a job that has none, and then so is `control`
    Control *control
    uint64_t group  # the same on every member, and in no other group or opening
    Peer *peers  # by rank in the group
    int rank
    int error  # the transport's first error code; a caller checks it after a batch of calls

# A send or receive in flight. Zeroed, it is complete.
cdef struct LinkRequest:
    Handle handle
    bint is_pending, is_receive
    char filler  # stands for no data, as an empty message is a marker
    # The rest is for a setup communicator.
    ControlMessage *message  # of a send
    void *target
    size_t capacity
    int sender, lane

cdef void address_message(ControlMessage *, const Link *, int peer, MessageKind) noexcept nogil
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

cdef inline Lease *lease_of(const Link *link) noexcept nogil:
    return &link.control.leases.by_block[own_block(link)]
