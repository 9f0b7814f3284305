# Any thread may call these. They never block, and use the transport only where it `may_call`.

from tntcomm._native cimport *
from tntcomm._transport.leases cimport Leases
from tntcomm._transport.link cimport Link, Tunnel
from tntcomm._transport.transport cimport Handle, Transport

cdef enum:
    MOST_SUSPECTED = 8
    REMEMBERED_SETUPS = 4096
    INBOXES = 4  # by kind; all the matcher's kinds share one, in their group's lease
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
    int sends_fin, is_receiving  # after its point-to-point messages; it is still receiving some
    int is_failing  # it closes the group because an exception ends its `with` block
    int refuses_votes  # it has closed the group, or has ended its shrink

cdef enum MessageKind:
    STATE = 0  # for the failure detector
    SETUP  # holds a message of a setup communicator; the envelope's tag is its lane
    FLUSH  # asks for markers; the envelope's tag has a bit for each lane
    VOTE  # of a member that shrinks the group
    RTS  # this and the rest are for the matcher
    CTS  # the envelope's tag is the way in which to write the data
    READ  # by CMA; the envelope's `data_bytes` are those so far
    TAKEN  # the envelope's `data_bytes` are the cost of all eager messages taken so far
    FIN_QUERY
    FIN

# Of a point-to-point message. Its description follows, and then what is attached: its data if
# `is_eager`, the spans of its leaves if it is `on_gpu`, and otherwise a CMA descriptor or nothing.
cdef struct Envelope:
    int64_t tag
    uint64_t number  # among its sender's
    uint64_t form
    unsigned order
    size_t description_bytes, data_bytes, attached_bytes
    bint is_eager, on_gpu
    bint is_held  # its send waits to hear that it has been taken
    size_t cost  # what it still takes of its sender's allowance
    uint64_t first_receive  # the number of the first that took it, if it has been put back; or 0
    bint takes_early  # of a CTS; see streams.pxi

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
    uint64_t arrival  # the matcher numbers those that it keeps

cdef struct Outgoing:
    tnt_node node
    int rank, tag
    ControlMessage *message  # NULL for a marker
    bint is_posted
    bint is_the_users  # it needs no receive to complete, if the transport can buffer it
    Handle handle

# So that neither the outbox nor the transport's own queues grow long, which makes both slow.
cdef struct Window:
    int users_messages  # to one rank, in the outbox
    tnt_queue waiting  # Outgoings for that rank that follow once those are fewer

cdef struct Incoming:
    tnt_node node
    int sender
    ControlMessage *message
    Handle handle

cdef enum Life:
    UNWATCHED = 0, WATCHED, DEAD

cdef struct Control:
    Tunnel tunnel  # first, so that a link's tunnel is also its control plane
    int lock  # guards what follows
    Transport *transport
    bint has_failure  # so that messages may be left over
    size_t unreceived  # messages whose groups were closed
    Leases leases
    tnt_queue outbox
    Window *windows  # by rank
    int undelivered  # the users' messages in either; loaded without the lock
    tnt_queue inboxes[<int>INBOXES]
    Handle probed
    int probed_bytes, probed_sender  # of a message that is not yet being received; else 0 bytes
    tnt_queue incoming  # those that are being received, or wait for such a one of their sender's
    char *is_held_up  # by rank, while `incoming` is gone through
    uint64_t closed[REMEMBERED_SETUPS]  # control messages to these are dropped
    size_t closings
    # For each rank that this one gave up on and has not heard from since: how many nanoseconds to
    # wait for it at exit.
    int64_t *grace_ns
    int suspects  # how many such ranks there are; loaded without the lock
    int sent, received  # control messages, modulo 2**32
    int reported  # how many had been received when `progress_control` last returned
    int has_votes  # in its inbox; loaded without the lock
    # The rest need no lock.
    int leaves_as  # the Status with which it answers for the groups that it has left
    int lock_file  # in which each watched rank locks a byte while it lives; or -1
    int *lives  # by rank
    int knows_of_death  # of any rank, on any host
    bint does_not_linger  # at exit, to answer for groups that it has left

cdef void address_message(ControlMessage *, const Link *, int peer, MessageKind) noexcept nogil
cdef ControlMessage *enclose(const Link *, int, MessageKind, const void *, size_t) noexcept nogil
cdef void send_control(Control *control, int rank, const ControlMessage *message) noexcept nogil
cdef void send_whole(Control *control, int rank, ControlMessage *message) noexcept nogil
cdef tnt_queue collect(Control *control, uint64_t group, int block, MessageKind kind) noexcept nogil
cdef void abandon_message(Control *control, ControlMessage *message, Handle handle) noexcept nogil
cdef void discard_all(Control *control, tnt_queue *unread) noexcept nogil
cdef bint progress_control(Control *control) noexcept nogil
cdef void close_inbox(Control *control, uint64_t group, int block, bint failed) noexcept nogil
cdef void set_grace(Control *control, int rank, int64_t nanoseconds) noexcept nogil
cdef bint is_suspect(Control *control, int rank) noexcept nogil
cdef bint find_vote(Control *control, uint64_t address, PeerState *state) noexcept nogil
cdef bint has_died(Control *control, int rank) noexcept nogil

cdef inline int post_control(
    Control *control, int rank, const ControlMessage *message, bint is_synchronous, Handle *handle
) noexcept nogil:
    """Every control message leaves through this, so that the count is whole at exit."""
    tnt_add(&control.sent, 1)
    return control.transport.send(
        control.transport, rank, CONTROL_TAG, message, message_bytes(message), is_synchronous,
        handle,
    )

cdef inline bint watches_lives(const Control *control) noexcept nogil:
    return control != NULL and (control.lock_file >= 0 or control.transport.has_failed != NULL)

cdef inline void note_death(Control *control, int rank) noexcept nogil:
    tnt_store(&control.lives[rank], DEAD)
    tnt_store(&control.knows_of_death, True)

cdef inline bint is_known_dead(const Control *control, int rank) noexcept nogil:
    return tnt_load(&control.lives[rank]) == DEAD

cdef inline char *payload_of(const ControlMessage *message) noexcept nogil:
    return <char *>(message + 1)

cdef inline size_t message_bytes(const ControlMessage *message) noexcept nogil:
    cdef const Envelope *envelope = &message.envelope
    return sizeof(ControlMessage) + envelope.description_bytes + envelope.attached_bytes


cdef class ControlPlane:
    cdef Control control
    cdef object transport, lock_file
    cdef int rank, size
    cdef readonly object blocks, creation_tags
    cdef set told_of_saving
    cdef readonly set leavers, savers, noticed
    cdef readonly dict others_suspects
