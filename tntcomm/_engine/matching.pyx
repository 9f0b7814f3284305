"""Point-to-point messages. They pass by the group's queue, so no collective holds them up.

A sender writes an *offer*: a control message with the tag and the value's description, and with its
data if that is small. Offers pair with receives in the order of both. For larger data the receiver
answers with a *clearance*, for one message from each sender at a time, and the data packed buffers.

A member that leaves sends a *FIN*, which cannot overtake its offers, to those it has dealt
with. Any other rank that has to wait for it makes an *enquiry*, to be told too.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from tntcomm._engine.detector cimport begin_diagnosis, read_states, state_of, suspect_leaver
from tntcomm._engine.operation cimport (
    CLOSED, MISMATCHED, MPI_FAILED, OUT_OF_MEMORY, PEER_LOST, PENDING, SUCCEEDED, TIMED_OUT,
)
from tntcomm._native cimport (
    TNT_DONE, TNT_INPUT, TNT_WAITING, tnt_add, tnt_after, tnt_allocate_result, tnt_append_span,
    tnt_layout, tnt_load_long, tnt_lock, tnt_now, tnt_pack, tnt_pop, tnt_push, tnt_push_front,
    tnt_range, tnt_store, tnt_store_long, tnt_take_after, tnt_unlock, tnt_unpack,
)
from tntcomm._transport.control cimport (
    CONTROL_TAG, CTS, FIN, FIN_QUERY, RTS, Envelope, MessageKind, abandon_message, collect_p2p,
    discard_all, payload_of, progress_control, send_control,
)
from tntcomm._transport.executor cimport RECEIVE, SEND, abandon_run, advance_run, begin_run
from tntcomm._transport.leases cimport FIRST_P2P_LANE, P2P_LANES
from tntcomm._transport.link cimport address_message, expect_unmatched
from tntcomm._transport.mpi cimport is_complete, post_send

from tntcomm._names import MESSAGE_BYTES

cdef enum:
    EAGER_BYTES = 32 * 1024
    CHECK_NS = 10_000_000
    LAST_SEGMENTS_NS = 1_000_000_000  # for those that a peer sent before it failed

cdef size_t SEGMENT_BYTES = MESSAGE_BYTES


cdef void add_p2p(Matcher *matcher, P2pOp *p2p) noexcept nogil:
    tnt_lock(&matcher.lock)
    tnt_push(&matcher.fresh, p2p)
    tnt_add(&matcher.open_count, 1)
    tnt_unlock(&matcher.lock)


cdef P2pOp *_take_fresh(Matcher *matcher) noexcept nogil:
    tnt_lock(&matcher.lock)
    cdef P2pOp *p2p = <P2pOp *>tnt_pop(&matcher.fresh)
    tnt_unlock(&matcher.lock)
    if p2p != NULL:
        matcher.is_used = True
        matcher.receives += not p2p.sends
    return p2p


cdef void _end(Matcher *matcher, P2pOp *p2p, Status status) noexcept nogil:
    matcher.receives -= not p2p.sends
    tnt_add(&matcher.open_count, -1)
    tnt_store(&p2p.operation.status, status)


cdef void _run_out_of_memory(Matcher *matcher, P2pOp *p2p, Status *failure) noexcept nogil:
    failure[0] = OUT_OF_MEMORY
    _end(matcher, p2p, OUT_OF_MEMORY)


cdef void _send_control(
    Matcher *matcher, Detector *detector, const Paths *paths, int peer, MessageKind kind,
    uint64_t number,
) noexcept nogil:
    cdef ControlMessage message
    address_message(&message, &paths.link, peer, kind)
    message.envelope.number = number
    if kind == FIN:
        message.state = state_of(detector, paths.rank)[0]
    matcher.peers[peer].gets_fin = True
    send_control(paths.link.control, paths.link.peers[peer].rank, &message)


cdef bint _rules_out(
    const Matcher *matcher, const PeerState *state, const P2pOp *p2p
) noexcept nogil:
    cdef int departure = tnt_load(&state.departure)
    if departure != CLOSED:
        return departure and (
            p2p.stage != MOVING_DATA
            or matcher.checked_at - matcher.peers[p2p.peer].moved_at > LAST_SEGMENTS_NS
        )
    if p2p.sends:
        return p2p.stage == AWAITING_CTS and not tnt_load(&state.is_receiving)
    return p2p.stage == POSTED


cdef const PeerState *_absence(
    const Matcher *matcher, const Detector *detector, const Paths *paths, const P2pOp *p2p, int peer
) noexcept nogil:
    """Return the state by which the peer will never do its part, or NULL."""
    cdef const PeerState *state = state_of(detector, peer)
    if _rules_out(matcher, &matcher.peers[peer].fin, p2p):
        return &matcher.peers[peer].fin
    if not _rules_out(matcher, state, p2p):
        return NULL
    # What shared memory says may have overtaken the peer's control messages.
    if paths.shared.segment != NULL and peer != paths.rank and tnt_load(&state.uses_p2p):
        return NULL
    return state


cdef ControlMessage *_copy(const ControlMessage *rts, size_t data_bytes) noexcept nogil:
    """With its description, and room for data."""
    cdef size_t head = sizeof(ControlMessage) + rts.envelope.description_bytes
    cdef void *copy = malloc(head + data_bytes)
    return <ControlMessage *>memcpy(copy, rts, head) if copy != NULL else NULL


cdef bint _accept(
    Matcher *matcher, P2pOp *p2p, ControlMessage *rts, Status *failure
) noexcept nogil:
    """Return whether the receive has taken the offer. If not, it has ended, and the offer stays."""
    cdef Operation *operation = p2p.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef size_t length = rts.envelope.data_bytes
    cdef char *packed = NULL
    p2p.peer = rts.member
    if operation.learns_form:
        packed = operation.received = tnt_allocate_result(length)
    elif operation.header.form == rts.envelope.form:
        pass
    elif p2p.unblocks_sender and not rts.envelope.is_eager:
        p2p.refused = _copy(rts, length)
        if p2p.refused != NULL:
            packed = payload_of(p2p.refused) + rts.envelope.description_bytes
    else:
        p2p.rts = _copy(rts, 0)
        if p2p.rts != NULL:
            _end(matcher, p2p, MISMATCHED)
            return False
    if packed != NULL:
        layout.count = layout.bytes = 0
        tnt_append_span(layout, length, 1).output = packed
    elif operation.header.form != rts.envelope.form:
        _run_out_of_memory(matcher, p2p, failure)
        return False
    p2p.rts, p2p.stage = rts, MATCHED
    tnt_push(&matcher.moving, p2p)
    return True


cdef inline bint _matches(const P2pOp *p2p, const ControlMessage *rts) noexcept nogil:
    return p2p.tag == rts.envelope.tag and (p2p.peer == ANY_SOURCE or p2p.peer == rts.member)


cdef bint _match_arrived(Matcher *matcher, ControlMessage *rts, Status *failure) noexcept nogil:
    """Return whether one has taken the offer."""
    cdef P2pOp *earlier = NULL
    cdef P2pOp *p2p
    while (p2p := <P2pOp *>tnt_after(&matcher.posted, earlier)) != NULL:
        if not _matches(p2p, rts):
            earlier = p2p
        elif _accept(matcher, <P2pOp *>tnt_take_after(&matcher.posted, earlier), rts, failure):
            return True
    return False


cdef void _match_posted(Matcher *matcher, P2pOp *p2p, Status *failure) noexcept nogil:
    cdef ControlMessage *earlier = NULL
    cdef ControlMessage *rts
    while (rts := <ControlMessage *>tnt_after(&matcher.unexpected, earlier)) != NULL:
        if _matches(p2p, rts):
            if _accept(matcher, p2p, rts, failure):
                tnt_take_after(&matcher.unexpected, earlier)
            return
        earlier = rts
    p2p.stage = POSTED
    tnt_push(&matcher.posted, p2p)


cdef void _send_rts(
    Matcher *matcher, Detector *detector, Paths *paths, P2pOp *p2p, Status *failure
) noexcept nogil:
    cdef const Operation *operation = p2p.operation
    cdef const tnt_layout *layout = &operation.transfer.layout
    cdef bint to_self = p2p.peer == paths.rank
    cdef Envelope envelope = Envelope(
        p2p.tag, matcher.sent, operation.header.form,
        operation.description.count * sizeof(uint64_t), layout.bytes,
        to_self or layout.bytes <= EAGER_BYTES,
    )
    cdef size_t length = sizeof(
        ControlMessage
    ) + envelope.description_bytes + envelope.is_eager * layout.bytes
    p2p.stage = AWAITING_CTS
    if not to_self and _absence(matcher, detector, paths, p2p, p2p.peer) != NULL:
        tnt_push(&matcher.moving, p2p)
        return
    cdef ControlMessage *rts = <ControlMessage *>malloc(length)
    if rts == NULL:
        _run_out_of_memory(matcher, p2p, failure)
        return
    address_message(rts, &paths.link, p2p.peer, RTS)
    rts.envelope = envelope
    matcher.sent += 1
    memcpy(payload_of(rts), operation.description.words, envelope.description_bytes)
    if envelope.is_eager:
        tnt_pack(
            layout, TNT_INPUT, tnt_range(0, layout.bytes),
            payload_of(rts) + envelope.description_bytes,
        )
    if to_self:
        if not _match_arrived(matcher, rts, failure):
            tnt_push(&matcher.unexpected, rts)
        _end(matcher, p2p, SUCCEEDED)
        return
    p2p.rts, p2p.stage, matcher.peers[p2p.peer].gets_fin = rts, SENDING_RTS, True
    post_send(
        &paths.link.error, paths.link.control.comm, paths.link.peers[p2p.peer].rank, CONTROL_TAG,
        rts, length, False, &p2p.handle,
    )
    tnt_push(&matcher.moving, p2p)


cdef void _handle_message(
    Matcher *matcher, Detector *detector, const Paths *paths, ControlMessage *message,
    Status *failure,
) noexcept nogil:
    cdef P2pOp *p2p = NULL
    matcher.peers[message.member].gets_fin |= message.kind != FIN
    if message.kind == RTS:
        if not _match_arrived(matcher, message, failure):
            tnt_push(&matcher.unexpected, message)
        return
    if message.kind == FIN:
        matcher.peers[message.member].fin = message.state
    elif message.kind == FIN_QUERY and state_of(detector, paths.rank).departure:
        _send_control(matcher, detector, paths, message.member, FIN, 0)
    elif message.kind == CTS:
        while (p2p := <P2pOp *>tnt_after(&matcher.moving, p2p)) != NULL:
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


cdef Status _move(
    Matcher *matcher, Detector *detector, Paths *paths, P2pOp *p2p, bint *moved
) noexcept nogil:
    cdef P2pPeer *peer = &matcher.peers[p2p.peer]
    cdef const tnt_layout *layout = &p2p.operation.transfer.layout
    cdef const ControlMessage *rts = p2p.rts
    if p2p.stage == SENDING_RTS and is_complete(&paths.link.error, &p2p.handle):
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
        _send_control(matcher, detector, paths, p2p.peer, CTS, rts.envelope.number)
        progress_control(paths.link.control)
    if p2p.has_cts and p2p.stage in (AWAITING_CTS, MATCHED) and not _begin_data(p2p):
        return OUT_OF_MEMORY
    if p2p.stage != MOVING_DATA:
        return PENDING
    progress = advance_run(&p2p.run, &paths.link)
    if progress != TNT_WAITING:
        moved[0], peer.moved_at = True, tnt_now()
    if progress != TNT_DONE:
        return PENDING
    peer.is_moving_data &= p2p.sends
    return SUCCEEDED if p2p.refused == NULL else MISMATCHED


cdef void _put_back(Matcher *matcher, P2pOp *p2p, Status *failure) noexcept nogil:
    p2p.refused.envelope.is_eager = True
    if not _match_arrived(matcher, p2p.refused, failure):
        tnt_push_front(&matcher.unexpected, p2p.refused)
    p2p.refused = NULL


cdef bint advance_matcher(
    Matcher *matcher, Detector *detector, Paths *paths, Status *failure
) noexcept nogil:
    """Return whether anything moved. `failure` is set if the group must end."""
    cdef tnt_queue messages
    cdef P2pOp *earlier = NULL
    cdef P2pOp *p2p
    cdef Status status
    messages.first = NULL
    if paths.size > 1:
        collect_p2p(paths.link.control, paths.link.group, &messages)
    cdef bint moved = messages.first != NULL
    while messages.first != NULL:
        _handle_message(matcher, detector, paths, <ControlMessage *>tnt_pop(&messages), failure)
    while (p2p := _take_fresh(matcher)) != NULL:
        moved = True
        if p2p.sends:
            _send_rts(matcher, detector, paths, p2p, failure)
        else:
            _match_posted(matcher, p2p, failure)
    while (p2p := <P2pOp *>tnt_after(&matcher.moving, earlier)) != NULL:
        status = _move(matcher, detector, paths, p2p, &moved)
        if status == PENDING:
            earlier = p2p
            continue
        if status == MISMATCHED:
            _put_back(matcher, p2p, failure)
        elif status != SUCCEEDED:
            failure[0] = status
        _end(matcher, <P2pOp *>tnt_take_after(&matcher.moving, earlier), status)
        moved = True
    if paths.link.error:
        failure[0] = MPI_FAILED
    return moved


cdef inline bint _awaits(const P2pOp *p2p, const Paths *paths, int peer) noexcept nogil:
    return peer != paths.rank or p2p.peer != ANY_SOURCE or paths.size == 1


cdef Status _check(
    Matcher *matcher, Detector *detector, const Paths *paths, P2pOp *p2p, int64_t now
) noexcept nogil:
    cdef int first = max(p2p.peer, 0), peer
    cdef int end = paths.size if p2p.peer == ANY_SOURCE else first + 1
    cdef int64_t since = tnt_load_long(&p2p.awaited_since)
    cdef int64_t timeout = tnt_load_long(&detector.timeout)
    cdef bint has_hope = False
    cdef const PeerState *absence
    if p2p.peer != ANY_SOURCE and p2p.stage != POSTED:
        since = since and max(since, matcher.peers[first].moved_at)
    tnt_store_long(&p2p.stalled_for, now - since if since else 0)
    for peer in range(first, end):
        if not _awaits(p2p, paths, peer) or _absence(matcher, detector, paths, p2p, peer) != NULL:
            continue
        has_hope = True
        if (
            paths.shared.segment == NULL and peer != paths.rank
            and not matcher.peers[peer].was_asked
        ):
            matcher.peers[peer].was_asked = True
            _send_control(matcher, detector, paths, peer, FIN_QUERY, 0)
    if has_hope and not (timeout and p2p.stalled_for > timeout):
        return PENDING

    begin_diagnosis(detector, paths, NULL)
    detector.diagnosis.waited, detector.diagnosis.has_agreed = timeout, p2p.stage in (
        MATCHED, MOVING_DATA
    )
    for peer in range(first, end):
        absence = _absence(matcher, detector, paths, p2p, peer)
        if _awaits(p2p, paths, peer) and absence == NULL:
            detector.diagnosis.suspected[peer] = True
        elif _awaits(p2p, paths, peer) and not has_hope:
            suspect_leaver(detector, peer, absence)
    return TIMED_OUT if has_hope else PEER_LOST


cdef Status _check_all(Matcher *matcher, Detector *detector, const Paths *paths) noexcept nogil:
    cdef Status reason = PENDING
    cdef P2pOp *p2p
    cdef int moving
    for moving in range(2):
        p2p = <P2pOp *>(matcher.moving if moving else matcher.posted).first
        while p2p != NULL and reason == PENDING:
            if tnt_load(&p2p.is_watched):
                reason = _check(matcher, detector, paths, p2p, matcher.checked_at)
            p2p = <P2pOp *>tnt_after(NULL, p2p)
    return reason


cdef Status check_matcher(Matcher *matcher, Detector *detector, Paths *paths) noexcept nogil:
    """Return why a send or receive that is watched will never end, or PENDING.

    Others may stay open for as long as they like, as a receive for a message that may never come.
    """
    cdef int64_t now = tnt_now()
    cdef Status failure = PENDING
    if now - matcher.checked_at < CHECK_NS:
        return PENDING
    matcher.checked_at = now
    read_states(detector, paths)
    advance_matcher(matcher, detector, paths, &failure)  # for the offers that came before the news
    return failure or _check_all(matcher, detector, paths)


cdef void cancel_posted(Matcher *matcher) noexcept nogil:
    """Cancel the receives that no offer has reached, as one may never come."""
    while matcher.posted.first != NULL:
        _end(matcher, <P2pOp *>tnt_pop(&matcher.posted), CLOSED)


cdef void send_fins(Matcher *matcher, Detector *detector, const Paths *paths) noexcept nogil:
    """Call once the roll has this rank's departure."""
    cdef int peer
    if not matcher.is_used or paths.size == 1:
        return
    for peer in range(paths.size):
        if peer != paths.rank and (matcher.peers[peer].gets_fin or paths.shared.segment != NULL):
            _send_control(matcher, detector, paths, peer, FIN, 0)
    progress_control(paths.link.control)


cdef void abandon_matcher(Matcher *matcher, Paths *paths) noexcept nogil:
    """As `abandon_paths`. After an error of MPI a handle may be void, so an offer is only left."""
    cdef P2pOp *p2p = NULL
    while (p2p := <P2pOp *>tnt_after(&matcher.moving, p2p)) != NULL:
        if p2p.stage == SENDING_RTS:
            if not paths.link.error:
                abandon_message(paths.link.control, p2p.rts, p2p.handle)
            p2p.rts = NULL
        elif p2p.stage == MOVING_DATA:
            abandon_run(&p2p.run, &paths.link)
    cdef int peer
    for peer in range(paths.size if matcher.is_used else 0):
        if matcher.peers[peer].is_moving_data:
            expect_unmatched(&paths.link, peer, FIRST_P2P_LANE, P2P_LANES)


cdef void fail_matcher(Matcher *matcher, const Paths *paths, Status reason) noexcept nogil:
    cdef P2pOp *p2p
    while (p2p := <P2pOp *>(tnt_pop(&matcher.moving) or tnt_pop(&matcher.posted))) != NULL:
        _end(matcher, p2p, reason)
    while (p2p := _take_fresh(matcher)) != NULL:
        _end(matcher, p2p, reason)
    discard_all(paths.link.control, &matcher.unexpected)


cdef void release_p2p(P2pOp *p2p) noexcept nogil:
    free(p2p.refused)
    free(p2p.rts)
    free(p2p.run.memory)
