# Any thread may call these. They never block, and use the transport only where it `may_call`.

from tntcomm._native cimport *
from tntcomm._transport.leases cimport Leases
from tntcomm._transport.transport cimport Handle, Transport

cdef enum:
    MOST_SUSPECTED = 8
    REMEMBERED_SETUPS = 4096
    INBOXES = 4  # by kind; RTS's serves the later ones too
    CONTROL_TAG = 0  # in block 0

# What a member says of itself.
cdef struct PeerState:
    int64_t reached  # the collective that it last waited in
    int64_t heard_at
    int64_t last  # once it has left: the last collective that it takes part in
    int64_t waited  # before a timeout
    int departure  # why it left, as a Status; 0 while it has not
    int cause  # the departure that set off its own
    int suspected_count
    int suspected[MOST_SUSPECTED]  # the first of those for whom it left
    int uses_p2p, is_receiving  # it has had a point-to-point call; it is still receiving

cdef enum MessageKind:
    STATE = 0  # for the failure detector
    SETUP  # holds a message of a setup communicator; the envelope's tag is its lane
    FLUSH  # asks for markers; the envelope's tag has a bit for each lane
    RTS  # this and the rest are for the matcher
    CTS
    FIN_QUERY
    FIN

# Of a point-to-point message. Its description follows, and then its data if `is_eager`.
cdef struct Envelope:
    int64_t tag
    uint64_t number  # among its sender's
    uint64_t form
    size_t description_bytes, data_bytes
    bint is_eager

cdef struct ControlMessage:
    tnt_node node
    uint64_t group  # 0 for the job itself
    int sender  # in the job
    int member, addressee  # in the group
    int block, senders_block  # of the group's tags; 0 for a setup and for the job
    MessageKind kind
    bint asks
    PeerState state
    Envelope envelope

cdef struct Outgoing:
    tnt_node node
    int rank, tag
    ControlMessage *message  # NULL for a marker
    bint is_posted
    Handle handle

cdef struct Control:
    int lock  # guards all of it
    Transport *transport
    bint has_failure  # so that messages may be left over
    size_t unreceived  # messages whose groups were closed
    Leases leases
    tnt_queue outbox
    tnt_queue inboxes[<int>INBOXES]
    Handle probed, handle
    int probed_bytes  # the length of a message that is not yet being received, or 0
    ControlMessage *incoming
    uint64_t closed[REMEMBERED_SETUPS]  # control messages to these are dropped
    size_t closings
    # For each rank that this one gave up on and has not heard from since: how many nanoseconds to
    # wait for it at exit.
    int64_t *grace_ns
    int suspects  # how many such ranks there are; loaded without the lock

cdef void send_control(Control *control, int rank, const ControlMessage *message) noexcept nogil
cdef tnt_queue collect(Control *control, uint64_t group, MessageKind kind) noexcept nogil
cdef ControlMessage *collect_for_setup(
    Control *control, uint64_t setup, int sender, int lane
) noexcept nogil
cdef void abandon_message(Control *control, ControlMessage *message, Handle handle) noexcept nogil
cdef void discard_all(Control *control, tnt_queue *unread) noexcept nogil
cdef void progress_control(Control *control) noexcept nogil
cdef void close_inbox(Control *control, uint64_t group, int block, bint failed) noexcept nogil
cdef void set_grace(Control *control, int rank, int64_t nanoseconds) noexcept nogil

cdef inline char *payload_of(const ControlMessage *message) noexcept nogil:
    return <char *>(message + 1)


cdef class ControlPlane:
    cdef Control control
    cdef object transport
    cdef int rank, size
    cdef readonly object blocks, creation_tags
    cdef readonly set leavers
    cdef readonly dict others_suspects
