"""The control plane carries the messages that belong to no collective's data.

All groups share one tag, so one rank's control messages to another keep their order. A message
waits in an inbox until its group, which may not yet be open here, collects it. Nothing waits for
its delivery, and one that cannot be sent is lost: the timeout then ends the peer's wait.
"""

cimport cython
from libc.errno cimport ENOMEM
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.stdio cimport SEEK_SET
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_GETLK, F_UNLCK, F_WRLCK, fcntl, flock

from tntcomm._engine.status cimport CLOSED, DIED, RAISED
from tntcomm._transport.leases cimport (
    TAGS_PER_BLOCK, Lease, Sender, awaits_markers, drain, end_lease, is_open, tag_of, take_block,
    take_creation_tag,
)
from tntcomm._transport.link cimport LinkRequest, own_block
from tntcomm._transport.transport cimport is_complete, may_call

cdef enum:
    MOST_AT_ONCE = 256  # so that a flood of messages does not hold up the caller
    MOST_BLOCKS = 4096
    WINDOW_MESSAGES = 64


cdef void _fill_window(Control *control, Window *window) noexcept nogil:
    cdef Outgoing *outgoing
    while window.users_messages < WINDOW_MESSAGES and window.waiting.first != NULL:
        outgoing = <Outgoing *>tnt_pop(&window.waiting)
        window.users_messages += outgoing.is_the_users
        tnt_push(&control.outbox, outgoing)


cdef void _drop_after(Control *control, Outgoing *earlier) noexcept nogil:
    cdef Outgoing *outgoing = <Outgoing *>tnt_take_after(&control.outbox, earlier)
    cdef Window *window = &control.windows[outgoing.rank]
    tnt_add(&control.undelivered, -outgoing.is_the_users)
    window.users_messages -= outgoing.is_the_users
    free(outgoing)
    _fill_window(control, window)


cdef void _send_outbox(Control *control) noexcept nogil:
    cdef Transport *transport = control.transport
    cdef Outgoing *earlier = NULL
    cdef Outgoing *outgoing
    cdef int error
    while (outgoing := <Outgoing *>tnt_after(&control.outbox, earlier)) != NULL:
        error = 0
        if is_known_dead(control, outgoing.rank):  # its message is leaked if the transport has it
            free(NULL if outgoing.is_posted else outgoing.message)
            _drop_after(control, earlier)
            continue
        if not outgoing.is_posted and outgoing.message == NULL:
            error = transport.send(
                transport, outgoing.rank, outgoing.tag, NULL, 0, True, &outgoing.handle
            )
        elif not outgoing.is_posted:
            error = post_control(
                control, outgoing.rank, outgoing.message, not outgoing.is_the_users,
                &outgoing.handle,
            )
        outgoing.is_posted = True
        if is_complete(transport, &outgoing.handle, &error) or error:
            free(outgoing.message)
            _drop_after(control, earlier)
        else:
            earlier = outgoing


cdef Outgoing *_new_outgoing(
    Control *control, int rank, int tag, ControlMessage *message
) noexcept nogil:
    """It takes over the message, unless it returns NULL."""
    cdef Outgoing *outgoing = <Outgoing *>calloc(1, sizeof(Outgoing))
    cdef int own_rank = control.transport.rank  # which stands for none in an abandoned message
    if outgoing != NULL:
        outgoing.rank, outgoing.tag, outgoing.message = rank, tag, message
        outgoing.is_the_users = message != NULL and message.kind == RTS and rank != own_rank
        tnt_add(&control.undelivered, outgoing.is_the_users)
        tnt_push(&control.windows[rank].waiting, outgoing)
        _fill_window(control, &control.windows[rank])
    return outgoing


cdef void _queue(Control *control, int rank, const ControlMessage *message) noexcept nogil:
    if is_known_dead(control, rank):  # some MPI libraries crash on a message to it
        return
    cdef ControlMessage *copy = <ControlMessage *>malloc(sizeof(ControlMessage))
    if copy == NULL:
        return
    copy[0] = message[0]
    copy.sender = control.transport.rank
    if _new_outgoing(control, rank, CONTROL_TAG, copy) == NULL:
        free(copy)


cdef void _answer(Control *control, const ControlMessage *message, MessageKind kind) noexcept nogil:
    """For a member that has left the message's group."""
    cdef ControlMessage answer
    memset(&answer, 0, sizeof(answer))
    answer.group, answer.member, answer.kind = message.group, message.addressee, kind
    answer.block = message.senders_block
    answer.state.departure = answer.state.cause = tnt_load(&control.leaves_as)
    _queue(control, message.sender, &answer)


cdef void _ask_to_flush(
    void *control, uint64_t group, int block, const Sender *sender
) noexcept nogil:
    cdef ControlMessage message
    memset(&message, 0, sizeof(message))
    message.group, message.kind, message.envelope.tag = group, FLUSH, sender.lanes
    message.block, message.senders_block = sender.block, block
    _queue(<Control *>control, sender.rank, &message)


cdef void _discard(Control *control, ControlMessage *message) noexcept nogil:
    """For a message whose group has ended here."""
    cdef int lane
    cdef bint sender_waits = message.envelope.is_held or not message.envelope.is_eager
    if message.kind == FIN_QUERY or (message.kind == RTS and sender_waits):
        _answer(control, message, FIN)
    elif message.kind == VOTE and message.asks:
        _answer(control, message, VOTE)
    for lane in range(TAGS_PER_BLOCK if message.kind == FLUSH else 0):
        if message.envelope.tag >> lane & 1:
            _new_outgoing(control, message.sender, tag_of(message.senders_block, lane), NULL)
    control.unreceived += message.kind == RTS
    free(message)


cdef void _set_grace(Control *control, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_add(&control.suspects, (nanoseconds > 0) - (control.grace_ns[rank] > 0))
    control.grace_ns[rank] = nanoseconds


cdef bint _has_ended(const Control *control, const ControlMessage *message) noexcept nogil:
    """A rank leases a group's block before any peer learns of it, but a setup may yet begin."""
    cdef size_t index
    if message.block:
        return not is_open(&control.leases, message.block, message.group)
    for index in range(min(control.closings, <size_t>REMEMBERED_SETUPS)):
        if control.closed[index] == message.group:
            return True
    return False


cdef inline void _note_votes(Control *control) noexcept nogil:
    tnt_store(&control.has_votes, control.inboxes[<int>VOTE].first != NULL)


cdef inline tnt_queue *_inbox(Control *control, int block, MessageKind kind) noexcept nogil:
    return &control.leases.by_block[block].inbox if kind >= RTS else &control.inboxes[<int>kind]


cdef void _keep(Control *control, ControlMessage *message) noexcept nogil:
    control.received += 1
    if message.state.cause == DIED:
        tnt_store(&control.knows_of_death, True)
    if message.state.departure:  # a sign of life
        _set_grace(control, message.sender, 0)
    if _has_ended(control, message):
        _discard(control, message)
    else:
        tnt_push(_inbox(control, message.block, message.kind), message)
        _note_votes(control)


cdef bint _begin_receiving(Control *control) noexcept nogil:
    """Return whether there was another message."""
    cdef Transport *transport = control.transport
    if not control.probed_bytes:
        transport.probe(
            transport, CONTROL_TAG, &control.probed, &control.probed_sender, &control.probed_bytes
        )
    cdef int length = control.probed_bytes
    if not length:
        return False
    cdef Incoming *incoming = <Incoming *>calloc(1, sizeof(Incoming))
    cdef ControlMessage *message = <ControlMessage *>malloc(length)
    if incoming == NULL or message == NULL:
        free(incoming)
        free(message)
        return False
    incoming.sender, incoming.message, control.probed_bytes = control.probed_sender, message, 0
    if transport.receive_probed(transport, &control.probed, message, length, &incoming.handle):
        free(incoming)
        return False
    tnt_push(&control.incoming, incoming)
    return True


cdef void _finish_receiving(Control *control) noexcept nogil:
    """A sender that stops holds up only its own messages."""
    cdef Incoming *earlier = NULL
    cdef Incoming *incoming
    cdef int error
    while (incoming := <Incoming *>tnt_after(&control.incoming, earlier)) != NULL:
        error = 0
        if not control.is_held_up[incoming.sender] and is_complete(
            control.transport, &incoming.handle, &error
        ):
            _keep(control, incoming.message)
        elif not error:
            control.is_held_up[incoming.sender], earlier = True, incoming
            continue
        free(tnt_take_after(&control.incoming, earlier))
    while (incoming := <Incoming *>tnt_after(&control.incoming, incoming)) != NULL:
        control.is_held_up[incoming.sender] = False


cdef void _exchange(Control *control) noexcept nogil:
    if not may_call(control.transport):
        return
    for _ in range(MOST_AT_ONCE):
        if not _begin_receiving(control):
            break
    _finish_receiving(control)
    drain(&control.leases, control.transport, _ask_to_flush, control)
    _send_outbox(control)


cdef void address_message(
    ControlMessage *message, const Link *link, int peer, MessageKind kind
) noexcept nogil:
    memset(message, 0, sizeof(ControlMessage))
    message.group, message.member, message.addressee = link.group, link.rank, peer
    message.sender, message.kind = link.peers[link.rank].rank, kind
    message.block, message.senders_block = link.peers[peer].block, own_block(link)


cdef ControlMessage *enclose(
    const Link *link, int peer, MessageKind kind, const void *data, size_t length
) noexcept nogil:
    """Return a message with a copy of the data as its payload, or NULL if there is no memory."""
    cdef ControlMessage *message = <ControlMessage *>malloc(sizeof(ControlMessage) + length)
    if message != NULL:
        address_message(message, link, peer, kind)
        message.envelope.attached_bytes = length
        memcpy(payload_of(message), data, length)
    return message


cdef void send_control(Control *control, int rank, const ControlMessage *message) noexcept nogil:
    """It leaves with the next `collect` or `progress_control`."""
    tnt_lock(&control.lock)
    _queue(control, rank, message)
    tnt_unlock(&control.lock)


cdef void send_whole(Control *control, int rank, ControlMessage *message) noexcept nogil:
    """As `send_control`, but it takes over a message that may have a payload."""
    tnt_lock(&control.lock)
    if _new_outgoing(control, rank, CONTROL_TAG, message) == NULL:
        free(message)
    tnt_unlock(&control.lock)


cdef void _pick(tnt_queue *inbox, uint64_t group, tnt_queue *into) noexcept nogil:
    cdef ControlMessage *earlier = NULL
    cdef ControlMessage *message
    while (message := <ControlMessage *>tnt_after(inbox, earlier)) != NULL:
        if message.group == group:
            tnt_push(into, tnt_take_after(inbox, earlier))
        else:
            earlier = message


cdef tnt_queue collect(
    Control *control, uint64_t group, int block, MessageKind kind
) noexcept nogil:
    """Send and receive. Return the group's messages in that inbox, which the caller frees."""
    cdef tnt_queue picked = tnt_queue(NULL, NULL)
    tnt_lock(&control.lock)
    _exchange(control)
    _pick(_inbox(control, block, kind), group, &picked)
    tnt_unlock(&control.lock)
    return picked


cdef void abandon_message(Control *control, ControlMessage *message, Handle handle) noexcept nogil:
    """Take over a message that its sender has posted itself, and free it once it is sent."""
    tnt_lock(&control.lock)
    cdef Outgoing *outgoing = _new_outgoing(control, control.transport.rank, CONTROL_TAG, message)
    if outgoing != NULL:
        outgoing.handle, outgoing.is_posted = handle, True
    tnt_unlock(&control.lock)


cdef bint progress_control(Control *control) noexcept nogil:
    """Return whether a message has come since the last call, even if `collect` received it."""
    tnt_lock(&control.lock)
    _exchange(control)
    cdef bint has_any = control.received != control.reported
    control.reported = control.received
    tnt_unlock(&control.lock)
    return has_any


cdef void discard_all(Control *control, tnt_queue *unread) noexcept nogil:
    """Drop the messages of a group that has ended. A job without a transport has no `control`."""
    if control == NULL or unread.first == NULL:
        while unread.first != NULL:
            free(tnt_pop(unread))
        return
    tnt_lock(&control.lock)
    while unread.first != NULL:
        _discard(control, <ControlMessage *>tnt_pop(unread))
    if may_call(control.transport):
        _send_outbox(control)
    tnt_unlock(&control.lock)


cdef void close_inbox(Control *control, uint64_t group, int block, bint failed) noexcept nogil:
    """Call once this rank has posted the last of a group's messages. A setup has no `block`."""
    cdef tnt_queue unread = tnt_queue(NULL, NULL)
    cdef int kind
    tnt_lock(&control.lock)
    if block:
        _pick(_inbox(control, block, RTS), group, &unread)
        end_lease(&control.leases, block)
    else:
        control.closed[control.closings % REMEMBERED_SETUPS] = group
        control.closings += 1
    control.has_failure = control.has_failure or failed
    for kind in range(INBOXES):
        _pick(&control.inboxes[kind], group, &unread)
    _note_votes(control)
    while unread.first != NULL:
        _discard(control, <ControlMessage *>tnt_pop(&unread))
    _exchange(control)
    tnt_unlock(&control.lock)


cdef void set_grace(Control *control, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_lock(&control.lock)
    _set_grace(control, rank, nanoseconds)
    tnt_unlock(&control.lock)


cdef bint is_suspect(Control *control, int rank) noexcept nogil:
    """Whether it has been given a grace, and not been heard from since."""
    tnt_lock(&control.lock)
    cdef bint has_grace = control.grace_ns[rank] > 0
    tnt_unlock(&control.lock)
    return has_grace


cdef bint find_vote(Control *control, uint64_t address, PeerState *state) noexcept nogil:
    """Return whether one is waiting, and copy its sender's state."""
    cdef ControlMessage *message = NULL
    tnt_lock(&control.lock)
    while (message := <ControlMessage *>tnt_after(&control.inboxes[<int>VOTE], message)) != NULL:
        if message.group == address:
            state[0] = message.state
            break
    tnt_unlock(&control.lock)
    return message != NULL


cdef bint has_died(Control *control, int rank) noexcept nogil:
    """The kernel drops a process's locks however it ends, and its children do not inherit them."""
    cdef flock asked
    if control.transport.has_failed != NULL and control.transport.has_failed(
        control.transport, rank
    ):
        note_death(control, rank)
    if control.lock_file >= 0 and tnt_load(&control.lives[rank]) == WATCHED:
        memset(&asked, 0, sizeof(asked))
        asked.l_type, asked.l_whence, asked.l_start, asked.l_len = F_WRLCK, SEEK_SET, rank, 1
        if fcntl(control.lock_file, F_GETLK, &asked) == 0 and asked.l_type == F_UNLCK:
            note_death(control, rank)
    return is_known_dead(control, rank)


include "control_plane.pxi"
include "tunnel.pxi"
