# No message that was sent to a lease reaches a later holder of its block.

from tntcomm._native cimport *
from tntcomm._transport.transport cimport Handle, Transport

cdef enum:
    LANES = 16  # of a collective's data; messages on different lanes never mix
    AGREEMENT_LANE = 16
    FIRST_P2P_LANE = 17
    P2P_LANES = 4
    TAGS_PER_BLOCK = 21  # one for each lane

cdef enum LeaseState:
    FREE, OPEN, DRAINING
    RETIRED  # for good, as nothing can tell when the transport has done with it

# While a lease is OPEN, its group's advancer may add to the queues without the owner's lock.
cdef struct Lease:
    tnt_node node
    uint64_t group
    LeaseState state
    int creation_tag  # of the communicator of the group's offload; 0 for none
    bint must_retire
    # The ended group whose memory the transport may still be using, or 0. It is read without the
    # lock, by a pending call that a transport in Python may run while this thread holds that.
    int64_t buffers_of
    tnt_queue requests, memory, senders
    tnt_queue inbox  # messages for its group, always under the lock
    int markers_due[<int>TAGS_PER_BLOCK]

# Their owner's lock guards these, and every call below that takes them.
cdef struct Leases:
    Lease *by_block  # block 0 is no group's
    int blocks, highest_taken
    tnt_queue draining
    int64_t next_drain

# A member that may still send on some of a block's lanes.
cdef struct Sender:
    tnt_node node
    int rank, block  # in the job; on which it receives
    unsigned lanes  # a bit for each

ctypedef void (*Asker)(
    void *context, uint64_t group, int block, const Sender *sender
) noexcept nogil

# Any thread calls this once the transport or a GPU has done with some arrays. The engine sets it.
cdef void (*on_release)() noexcept nogil

cdef int take_block(Leases *leases, uint64_t group) noexcept nogil
cdef bint take_creation_tag(Leases *leases, int block, int tag) noexcept nogil
cdef void end_lease(Leases *leases, int block) noexcept nogil
cdef void drain(Leases *leases, Transport *transport, Asker ask, void *context) noexcept nogil
cdef bint awaits_markers(const Leases *leases) noexcept nogil

# For a group that is about to end its lease.
cdef void leave_request(Lease *lease, Handle handle, bint is_receive) noexcept nogil
cdef void leave_memory(Lease *lease, void *memory) noexcept nogil
cdef void expect_markers(Lease *lease, int rank, int block, unsigned lanes) noexcept nogil

cdef inline int tag_of(int block, int lane) noexcept nogil:
    return block * TAGS_PER_BLOCK + lane

cdef inline bint is_open(const Leases *leases, int block, uint64_t group) noexcept nogil:
    return leases.by_block[block].state == OPEN and leases.by_block[block].group == group
