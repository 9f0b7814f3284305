"""Matches point-to-point messages with receives. No collective holds them up.

A send begins with an RTS (ready to send): a control message with the tag and the description of the
value. An *eager* one holds the data too. Otherwise the data follows once the receiver has answered
with a CTS (clear to send), which it does for one message from each sender at a time. A receive
waits in the *posted* queue and an RTS in the *unexpected* queue, and both match in order.

A member that leaves sends a FIN, which cannot overtake its messages, to those it has dealt with.
Any other rank that has to wait for it sends a FIN_QUERY, to be told too.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from tntcomm._engine.detector cimport begin_diagnosis, read_states, state_of, suspect_leaver
from tntcomm._transport.control cimport (
    CONTROL_TAG, CTS, FIN, FIN_QUERY, RTS, Envelope, MessageKind, abandon_message, collect,
    discard_all, payload_of, progress_control, send_control,
)
from tntcomm._transport.executor cimport RECEIVE, SEND, abandon_run, advance_run, begin_run
from tntcomm._transport.leases cimport FIRST_P2P_LANE, P2P_LANES
from tntcomm._transport.link cimport address_message, expect_unmatched
from tntcomm._transport.status cimport (
    MISMATCHED, OUT_OF_MEMORY, PEER_LOST, PENDING, SUCCEEDED, TIMED_OUT, TRANSPORT_FAILED,
)
from tntcomm._transport.transport cimport is_complete

from tntcomm._names import MESSAGE_BYTES

cdef enum:
    EAGER_BYTES = 32 * 1024
    CHECK_NS = 10_000_000
    LAST_SEGMENTS_NS = 1_000_000_000  # for those that a peer sent before it failed

cdef size_t SEGMENT_BYTES = MESSAGE_BYTES


cdef void add_p2p(Matcher *self, P2pOp *p2p) noexcept nogil:
    tnt_lock(&self.lock)
    tnt_push(&self.fresh, p2p)
    tnt_add(&self.open_count, 1)
    tnt_unlock(&self.lock)


cdef P2pOp *_take_fresh(Matcher *self) noexcept nogil:
    tnt_lock(&self.lock)
    cdef P2pOp *p2p = <P2pOp *>tnt_pop(&self.fresh)
    tnt_unlock(&self.lock)
    if p2p != NULL:
        self.is_used = True
        self.receives += not p2p.sends
    return p2p


cdef void _end(Matcher *self, P2pOp *p2p, Status status) noexcept nogil:
    self.receives -= not p2p.sends
    tnt_add(&self.open_count, -1)
    tnt_store(&p2p.operation.status, status)


cdef void _run_out_of_memory(Matcher *self, P2pOp *p2p) noexcept nogil:
    self.failure = OUT_OF_MEMORY
    _end(self, p2p, OUT_OF_MEMORY)


cdef void _send_control(Matcher *self, int peer, MessageKind kind, uint64_t number) noexcept nogil:
    cdef ControlMessage message
    address_message(&message, self.link, peer, kind)
    message.envelope.number = number
    if kind == FIN:
        message.state = state_of(self.detector, self.rank)[0]
    self.peers[peer].gets_fin = True
    send_control(self.link.control, self.link.peers[peer].rank, &message)


cdef bint _rules_out(const Matcher *self, const PeerState *state, const P2pOp *p2p) noexcept nogil:
    cdef int departure = tnt_load(&state.departure)
    if departure != CLOSED:
        return departure and (
            p2p.stage != MOVING_DATA
            or self.checked_at - self.peers[p2p.peer].moved_at > LAST_SEGMENTS_NS
        )
    if p2p.sends:
        return p2p.stage == AWAITING_CTS and not tnt_load(&state.is_receiving)
    return p2p.stage == POSTED


cdef const PeerState *_absence(const Matcher *self, const P2pOp *p2p, int peer) noexcept nogil:
    """Return the state by which the peer will never do its part, or NULL."""
    cdef const PeerState *state = state_of(self.detector, peer)
    if _rules_out(self, &self.peers[peer].fin, p2p):
        return &self.peers[peer].fin
    if not _rules_out(self, state, p2p):
        return NULL
    # What shared memory says may have overtaken the peer's control messages.
    if self.detector.is_shared and peer != self.rank and tnt_load(&state.uses_p2p):
        return NULL
    return state


cdef ControlMessage *_copy(const ControlMessage *rts, size_t data_bytes) noexcept nogil:
    """With its description, and room for data."""
    cdef size_t head = sizeof(ControlMessage) + rts.envelope.description_bytes
    cdef void *copy = malloc(head + data_bytes)
    return <ControlMessage *>memcpy(copy, rts, head) if copy != NULL else NULL


cdef bint _accept(Matcher *self, P2pOp *p2p, ControlMessage *rts) noexcept nogil:
    """Return whether the receive has taken the message. If not, it has ended."""
    cdef Operation *operation = p2p.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef size_t length = rts.envelope.data_bytes
    cdef char *packed = NULL
    p2p.peer = rts.member
    if operation.learns_form:
        packed = operation.received = tnt_allocate_result(length)
        operation.received_bytes = length
    elif operation.header.form == rts.envelope.form:
        pass
    elif p2p.unblocks_sender and not rts.envelope.is_eager:
        p2p.refused = _copy(rts, length)
        if p2p.refused != NULL:
            packed = payload_of(p2p.refused) + rts.envelope.description_bytes
    else:
        p2p.rts = _copy(rts, 0)
        if p2p.rts != NULL:
            _end(self, p2p, MISMATCHED)
            return False
    if packed != NULL:
        layout.count = layout.bytes = 0
        tnt_append_span(layout, length, 1).output = packed
    elif operation.header.form != rts.envelope.form:
        _run_out_of_memory(self, p2p)
        return False
    p2p.rts, p2p.stage = rts, MATCHED
    tnt_push(&self.moving, p2p)
    return True


cdef inline bint _matches(const P2pOp *p2p, const ControlMessage *rts) noexcept nogil:
    return p2p.tag == rts.envelope.tag and (p2p.peer == ANY_SOURCE or p2p.peer == rts.member)


cdef bint _match_arrived(Matcher *self, ControlMessage *rts) noexcept nogil:
    """Return whether a receive has taken the message."""
    cdef P2pOp *earlier = NULL
    cdef P2pOp *p2p
    while (p2p := <P2pOp *>tnt_after(&self.posted, earlier)) != NULL:
        if not _matches(p2p, rts):
            earlier = p2p
        elif _accept(self, <P2pOp *>tnt_take_after(&self.posted, earlier), rts):
            return True
    return False


cdef void _match_posted(Matcher *self, P2pOp *p2p) noexcept nogil:
    cdef ControlMessage *earlier = NULL
    cdef ControlMessage *rts
    while (rts := <ControlMessage *>tnt_after(&self.unexpected, earlier)) != NULL:
        if _matches(p2p, rts):
            if _accept(self, p2p, rts):
                tnt_take_after(&self.unexpected, earlier)
            return
        earlier = rts
    p2p.stage = POSTED
    tnt_push(&self.posted, p2p)


cdef void _send_rts(Matcher *self, P2pOp *p2p) noexcept nogil:
    cdef const Operation *operation = p2p.operation
    cdef const tnt_layout *layout = &operation.transfer.layout
    cdef Link *link = self.link
    cdef bint to_self = p2p.peer == self.rank
    cdef Envelope envelope = Envelope(
        p2p.tag, self.sent, operation.header.form,
        operation.description.count * sizeof(uint64_t), layout.bytes,
        to_self or layout.bytes <= EAGER_BYTES,
    )
    cdef size_t head = sizeof(ControlMessage) + envelope.description_bytes
    cdef size_t length = head + envelope.is_eager * layout.bytes
    p2p.stage = AWAITING_CTS
    if not to_self and _absence(self, p2p, p2p.peer) != NULL:
        tnt_push(&self.moving, p2p)
        return
    cdef ControlMessage *rts = <ControlMessage *>malloc(length)
    if rts == NULL:
        _run_out_of_memory(self, p2p)
        return
    address_message(rts, self.link, p2p.peer, RTS)
    rts.envelope = envelope
    self.sent += 1
    memcpy(payload_of(rts), operation.description.words, envelope.description_bytes)
    if envelope.is_eager:
        tnt_pack(layout, TNT_INPUT, tnt_range(0, layout.bytes), <char *>rts + head)
    if to_self:
        if not _match_arrived(self, rts):
            tnt_push(&self.unexpected, rts)
        _end(self, p2p, SUCCEEDED)
        return
    p2p.rts, p2p.stage, self.peers[p2p.peer].gets_fin = rts, SENDING_RTS, True
    link.error = link.error or link.transport.send(
        link.transport, link.peers[p2p.peer].rank, CONTROL_TAG, rts, length, False, &p2p.handle
    )
    tnt_push(&self.moving, p2p)


cdef void _handle_message(Matcher *self, ControlMessage *message) noexcept nogil:
    cdef P2pOp *p2p = NULL
    self.peers[message.member].gets_fin |= message.kind != FIN
    if message.kind == RTS:
        if not _match_arrived(self, message):
            tnt_push(&self.unexpected, message)
        return
    if message.kind == FIN:
        self.peers[message.member].fin = message.state
    elif message.kind == FIN_QUERY and state_of(self.detector, self.rank).departure:
        _send_control(self, message.member, FIN, 0)
    elif message.kind == CTS:
        while (p2p := <P2pOp *>tnt_after(&self.moving, p2p)) != NULL:
            if p2p.sends and p2p.rts and p2p.rts.envelope.number == message.envelope.number:
                p2p.has_cts = True
                break
    free(message)


cdef bint _begin_data(P2pOp *p2p) noexcept nogil:
    """Segments are sent from copies, so a send that has failed is done with the leaves."""
    p2p.step.action = SEND if p2p.sends else RECEIVE
    p2p.step.peer, p2p.step.width = p2p.peer, 1
    p2p.round = Round(&p2p.step, 1)
    p2p.program = Program(
        &p2p.round, round_count=1, chunks=1, lanes=P2P_LANES, widest=1, most_steps=1,
        most_places=1, segment_bytes=SEGMENT_BYTES,
    )
    p2p.run.first_lane, p2p.run.most_lanes = FIRST_P2P_LANE, P2P_LANES
    p2p.stage, p2p.operation.transfer.is_borrowed = MOVING_DATA, True
    return begin_run(&p2p.run, &p2p.program, &p2p.operation.transfer, 2)


cdef Status _move(Matcher *self, P2pOp *p2p, bint *moved) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[p2p.peer]
    cdef const tnt_layout *layout = &p2p.operation.transfer.layout
    cdef const ControlMessage *rts = p2p.rts
    if p2p.stage == SENDING_RTS and is_complete(self.link.transport, &p2p.handle, &self.link.error):
        if rts.envelope.is_eager:
            return SUCCEEDED
        p2p.stage = AWAITING_CTS
    if p2p.stage == MATCHED and rts.envelope.is_eager:
        tnt_unpack(
            layout, tnt_range(0, layout.bytes), payload_of(rts) + rts.envelope.description_bytes
        )
        return SUCCEEDED
    if p2p.stage == MATCHED and not peer.is_moving_data:
        peer.is_moving_data = p2p.has_cts = True
        _send_control(self, p2p.peer, CTS, rts.envelope.number)
        progress_control(self.link.control)
    if p2p.has_cts and p2p.stage in (AWAITING_CTS, MATCHED) and not _begin_data(p2p):
        return OUT_OF_MEMORY
    if p2p.stage != MOVING_DATA:
        return PENDING
    progress = advance_run(&p2p.run, self.link)
    if progress != TNT_WAITING:
        moved[0], peer.moved_at = True, tnt_now()
    if progress != TNT_DONE:
        return PENDING
    peer.is_moving_data &= p2p.sends
    return SUCCEEDED if p2p.refused == NULL else MISMATCHED


cdef bint advance_matcher(Matcher *self) noexcept nogil:
    """Return whether anything moved. `failure` is set if the group must end."""
    cdef tnt_queue messages = tnt_queue(NULL, NULL)
    cdef P2pOp *earlier = NULL
    cdef P2pOp *p2p
    cdef Status status
    if self.size > 1:
        messages = collect(self.link.control, self.link.group, RTS)
    cdef bint moved = messages.first != NULL
    while messages.first != NULL:
        _handle_message(self, <ControlMessage *>tnt_pop(&messages))
    while (p2p := _take_fresh(self)) != NULL:
        moved = True
        if p2p.sends:
            _send_rts(self, p2p)
        else:
            _match_posted(self, p2p)
    while (p2p := <P2pOp *>tnt_after(&self.moving, earlier)) != NULL:
        status = _move(self, p2p, &moved)
        if status == PENDING:
            earlier = p2p
            continue
        if status == MISMATCHED:  # its data has come whole, and stays for the next receive
            p2p.refused.envelope.is_eager = True
            if not _match_arrived(self, p2p.refused):
                tnt_push_front(&self.unexpected, p2p.refused)
            p2p.refused = NULL
        elif status != SUCCEEDED:
            self.failure = status
        _end(self, <P2pOp *>tnt_take_after(&self.moving, earlier), status)
        moved = True
    if self.link.error:
        self.failure = TRANSPORT_FAILED
    return moved


cdef inline bint _awaits(const Matcher *self, const P2pOp *p2p, int peer) noexcept nogil:
    return peer != self.rank or p2p.peer != ANY_SOURCE or self.size == 1


cdef Status _check(Matcher *self, P2pOp *p2p, int64_t now) noexcept nogil:
    cdef int first = max(p2p.peer, 0), peer
    cdef int end = self.size if p2p.peer == ANY_SOURCE else first + 1
    cdef int64_t since = tnt_load_long(&p2p.awaited_since)
    cdef int64_t timeout = tnt_load_long(&self.detector.timeout)
    cdef bint has_hope = False
    cdef const PeerState *absence
    if p2p.peer != ANY_SOURCE and p2p.stage != POSTED:
        since = since and max(since, self.peers[first].moved_at)
    tnt_store_long(&p2p.stalled_for, now - since if since else 0)
    for peer in range(first, end):
        if not _awaits(self, p2p, peer) or _absence(self, p2p, peer) != NULL:
            continue
        has_hope = True
        if not self.detector.is_shared and peer != self.rank and not self.peers[peer].was_asked:
            self.peers[peer].was_asked = True
            _send_control(self, peer, FIN_QUERY, 0)
    if has_hope and not (timeout and p2p.stalled_for > timeout):
        return PENDING

    begin_diagnosis(self.detector, NULL)
    self.detector.diagnosis.waited = timeout
    self.detector.diagnosis.has_agreed = p2p.stage in (MATCHED, MOVING_DATA)
    for peer in range(first, end):
        absence = _absence(self, p2p, peer)
        if _awaits(self, p2p, peer) and absence == NULL:
            self.detector.diagnosis.suspected[peer] = True
        elif _awaits(self, p2p, peer) and not has_hope:
            suspect_leaver(self.detector, peer, absence)
    return TIMED_OUT if has_hope else PEER_LOST


cdef Status _check_all(Matcher *self) noexcept nogil:
    cdef Status reason = PENDING
    cdef P2pOp *p2p
    cdef int moving
    for moving in range(2):
        p2p = <P2pOp *>(self.moving if moving else self.posted).first
        while p2p != NULL and reason == PENDING:
            if tnt_load(&p2p.is_watched):
                reason = _check(self, p2p, self.checked_at)
            p2p = <P2pOp *>tnt_after(NULL, p2p)
    return reason


cdef Status check_matcher(Matcher *self) noexcept nogil:
    """Return why a send or receive that is watched will never end, or PENDING.

    Others may stay open for as long as they like, as a receive for a message that may never come.
    """
    cdef int64_t now = tnt_now()
    if now - self.checked_at < CHECK_NS:
        return PENDING
    self.checked_at = now
    read_states(self.detector)
    advance_matcher(self)  # for the messages that came before those states
    return self.failure or _check_all(self)


cdef void cancel_posted(Matcher *self) noexcept nogil:
    """Cancel the receives that no message has reached, as one may never come."""
    while self.posted.first != NULL:
        _end(self, <P2pOp *>tnt_pop(&self.posted), CLOSED)


cdef void send_fins(Matcher *self) noexcept nogil:
    """Call once the detector has this rank's departure."""
    cdef int peer
    if not self.is_used or self.size == 1:
        return
    for peer in range(self.size):
        if peer != self.rank and (self.peers[peer].gets_fin or self.detector.is_shared):
            _send_control(self, peer, FIN, 0)
    progress_control(self.link.control)


cdef void abandon_matcher(Matcher *self) noexcept nogil:
    """As `abandon_paths`. After a transport's error a handle may be void, so an RTS is leaked."""
    cdef P2pOp *p2p = NULL
    while (p2p := <P2pOp *>tnt_after(&self.moving, p2p)) != NULL:
        if p2p.stage == SENDING_RTS:
            if not self.link.error:
                abandon_message(self.link.control, p2p.rts, p2p.handle)
            p2p.rts = NULL
        elif p2p.stage == MOVING_DATA:
            abandon_run(&p2p.run, self.link)
    cdef int peer
    for peer in range(self.size if self.is_used else 0):
        if self.peers[peer].is_moving_data:
            expect_unmatched(self.link, peer, FIRST_P2P_LANE, P2P_LANES)


cdef void fail_matcher(Matcher *self, Status reason) noexcept nogil:
    cdef P2pOp *p2p
    while (p2p := <P2pOp *>(tnt_pop(&self.moving) or tnt_pop(&self.posted))) != NULL:
        _end(self, p2p, reason)
    while (p2p := _take_fresh(self)) != NULL:
        _end(self, p2p, reason)
    discard_all(self.link.control, &self.unexpected)


cdef void release_p2p(P2pOp *p2p) noexcept nogil:
    free(p2p.refused)
    free(p2p.rts)
    free(p2p.run.memory)
