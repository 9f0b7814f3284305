# The data of a large message, which moves once a receive has taken its RTS.
#
# A receiver takes one message from each sender at a time. It either answers with a CTS (clear to
# send), upon which the sender streams the data, or on one host reads the sender's memory by CMA and
# answers with a READ. Which is faster depends on the caches, so the receiver times each way.

cdef enum:
    SMALLEST_READ_BYTES = 256 * 1024  # by CMA; below this, its system calls cost too much
    READ_BYTES = 8 * 1024 * 1024  # in one step

cdef size_t FRAGMENT_BYTES = MESSAGE_BYTES


cdef ControlMessage *_new_answer(
    Matcher *self, int sender, MessageKind kind, uint64_t number
) noexcept nogil:
    cdef ControlMessage *answer = <ControlMessage *>_allocate(self, sizeof(ControlMessage))
    if answer != NULL:
        address_message(answer, self.link, sender, kind)
        answer.envelope.number = number
    return answer


cdef void _send_answer(Matcher *self, ControlMessage *answer) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[answer.addressee]
    if peer.is_near:
        _write_message(self, peer, answer)
    else:
        send_whole(self.control, self.link.peers[answer.addressee].rank, answer)
        progress_control(self.control)


cdef void _answer(Matcher *self, const P2pOp *receive, MessageKind kind) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[receive.peer]
    cdef Envelope envelope
    memset(&envelope, 0, sizeof(envelope))
    envelope.number, envelope.tag = receive.rts.envelope.number, receive.way
    envelope.data_bytes, envelope.takes_early = receive.moved_bytes, receive.takes_early
    if peer.is_near and _write_brief(self, peer, kind, envelope, NULL):
        return
    cdef ControlMessage *answer = _new_answer(self, receive.peer, kind, envelope.number)
    if answer != NULL:
        answer.envelope = envelope
        _send_answer(self, answer)


cdef P2pOp *_find_posting(const P2pPeer *peer, uint64_t number) noexcept nogil:
    """An answer may come before the transport has said that the RTS is sent."""
    cdef P2pOp *send = NULL
    while (send := <P2pOp *>tnt_after(&peer.posting, send)) != NULL and send.number < number:
        pass
    return send if send != NULL and send.number == number else NULL


cdef void _clear_to_send(Matcher *self, P2pOp *send) noexcept nogil:
    if send.way == BY_DEVICE:
        _queue_on_device(self, send)
    elif send.moved_bytes == send.operation.transfer.layout.bytes:
        _end(self, send, SUCCEEDED)
    else:
        tnt_push(&self.peers[send.peer].sending, send)


cdef void _take_answer(Matcher *self, const ControlMessage *answer) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[answer.member]
    cdef uint64_t number = answer.envelope.number
    cdef P2pOp *send = <P2pOp *>tnt_first_keyed(&self.unanswered, answer.member, number)
    peer.moved_at = tnt_now()
    if send != NULL and peer.is_near:
        _note_answer(peer, send, &answer.envelope)
    if send == NULL:
        if (send := _find_posting(peer, number)) != NULL:
            send.has_cts, send.way = True, <unsigned>answer.envelope.tag
    elif answer.kind == CTS:
        send.has_cts, send.way = True, <unsigned>answer.envelope.tag
        _clear_to_send(self, <P2pOp *>tnt_pop_keyed(&self.unanswered, answer.member, number))
    elif answer.envelope.data_bytes == send.operation.transfer.layout.bytes:
        _end(self, <P2pOp *>tnt_pop_keyed(&self.unanswered, answer.member, number), SUCCEEDED)


cdef void _begin_fragments(Matcher *self, P2pOp *p2p) noexcept nogil:
    """Fragments are sent from copies, so a send that has failed is done with the leaves."""
    cdef Fragments *fragments = <Fragments *>calloc(1, sizeof(Fragments))
    p2p.fragments, p2p.operation.transfer.is_borrowed = fragments, True
    if fragments != NULL:
        fragments.step.action = SEND if p2p.sends else RECEIVE
        fragments.step.peer, fragments.step.width = p2p.peer, 1
        fragments.round = Round(&fragments.step, 1)
        fragments.program = Program(
            &fragments.round, round_count=1, chunks=1, lanes=P2P_LANES, widest=1, most_steps=1,
            most_places=1, fragment_bytes=FRAGMENT_BYTES,
        )
        fragments.run.first_lane, fragments.run.most_lanes = FIRST_P2P_LANE, P2P_LANES
    if fragments == NULL or not begin_run(
        &fragments.run, &fragments.program, &p2p.operation.transfer, 2
    ):
        self.failure = OUT_OF_MEMORY


cdef inline void _free_fragments(P2pOp *p2p) noexcept nogil:
    if p2p.fragments != NULL:
        free(p2p.fragments.run.memory)
        free(p2p.fragments)
        p2p.fragments = NULL


cdef tnt_progress _advance_fragments(Matcher *self, P2pOp *p2p) noexcept nogil:
    cdef tnt_progress progress = advance_run(&p2p.fragments.run, self.link)
    if progress != TNT_WAITING:
        self.peers[p2p.peer].moved_at = tnt_now()
    if progress == TNT_DONE:  # the user may keep the request for long
        _free_fragments(p2p)
    return progress


cdef inline tnt_range _next_range(const P2pOp *p2p, size_t most_bytes) noexcept nogil:
    cdef size_t length = p2p.operation.transfer.layout.bytes
    return tnt_range(p2p.moved_bytes, min(p2p.moved_bytes + most_bytes, length))


cdef bint _advance_sending(Matcher *self, P2pPeer *peer) noexcept nogil:
    cdef P2pOp *send = <P2pOp *>peer.sending.first
    if send.stage != MOVING_DATA and not peer.is_near:
        _begin_fragments(self, send)
    send.stage = MOVING_DATA
    if self.failure:
        return True
    progress = _write_data(self, peer, send) if peer.is_near else _advance_fragments(self, send)
    if progress == TNT_DONE:
        _end(self, <P2pOp *>tnt_pop(&peer.sending), SUCCEEDED)
    return progress != TNT_WAITING


cdef inline const tnt_cma_descriptor *_descriptor(const P2pOp *receive) noexcept nogil:
    return <const tnt_cma_descriptor *>_after_description(receive.rts)


cdef bint _may_read(const Matcher *self, P2pPeer *peer, const P2pOp *receive) noexcept nogil:
    if not self.may_use_cma or not receive.rts.envelope.attached_bytes or peer.is_unreadable:
        return False
    if tnt_is_strided(&receive.operation.transfer.layout, TNT_OUTPUT):
        return False
    peer.is_readable = peer.is_readable or (
        peer.incoming.ring != NULL and tnt_cma_can_read(_descriptor(receive))
    )
    peer.is_unreadable = not peer.is_readable
    return peer.is_readable


cdef void _begin_receiving(Matcher *self, P2pPeer *peer, P2pOp *receive) noexcept nogil:
    cdef size_t length = receive.rts.envelope.data_bytes
    receive.stage = MOVING_DATA
    if peer.is_near:
        receive.ways = tnt_ways_for(length, _may_read(self, peer, receive))
        receive.tuner = &self.tuners[<int>(self.large_sends > 0)][tnt_size_class(length)]
        receive.way, receive.began_at = tnt_next_way(receive.tuner, receive.ways), tnt_now()
        receive.takes_early = (
            receive.way != TNT_BY_CMA and receive.rts.envelope.number > peer.dropped
        )
    else:
        _begin_fragments(self, receive)
    if receive.way != TNT_BY_CMA and not self.failure:
        _answer(self, receive, CTS)


cdef void _finish_receiving(Matcher *self, P2pPeer *peer) noexcept nogil:
    cdef P2pOp *receive = <P2pOp *>tnt_pop(&peer.receiving)
    if receive.tuner != NULL:
        tnt_note_time(
            receive.tuner, receive.ways, receive.way, peer.moved_at - receive.began_at,
            receive.moved_bytes,
        )
    _end_receiving(self, receive)


cdef void _end_receiving(Matcher *self, P2pOp *receive) noexcept nogil:
    cdef ControlMessage *refused = receive.refused
    if refused != NULL:  # its data has come whole, and stays for the next receive
        receive.refused = NULL
        _put_back(self, receive, refused)
    _end(self, receive, SUCCEEDED if refused == NULL else MISMATCHED)


cdef tnt_progress _read_by_cma(Matcher *self, P2pPeer *peer, P2pOp *receive) noexcept nogil:
    """A sender that has given up may have changed its data. The next check then fails this too."""
    cdef const tnt_layout *layout = &receive.operation.transfer.layout
    cdef tnt_range part = _next_range(receive, READ_BYTES)
    if tnt_has_writer_ended(&peer.incoming):
        return TNT_WAITING
    cdef bint has_read = tnt_cma_read(_descriptor(receive), 0, layout, part)
    if tnt_has_writer_ended(&peer.incoming):
        return TNT_WAITING
    receive.moved_bytes, peer.moved_at = part.end if has_read else 0, tnt_now()
    if not has_read:
        peer.is_unreadable, receive.way, receive.tuner = True, TNT_CACHED, NULL
    _answer(self, receive, READ if has_read else CTS)
    return TNT_DONE if receive.moved_bytes == layout.bytes else TNT_MOVED


cdef bint _advance_receiving(Matcher *self, P2pPeer *peer) noexcept nogil:
    cdef P2pOp *receive = <P2pOp *>peer.receiving.first
    cdef tnt_progress progress = TNT_WAITING
    if receive.stage == MATCHED or self.failure:
        if not self.failure:
            _begin_receiving(self, peer, receive)
        return True
    if receive.way == TNT_BY_CMA:
        progress = _read_by_cma(self, peer, receive)
    elif not peer.is_near:
        progress = _advance_fragments(self, receive)
    if progress == TNT_DONE:
        _finish_receiving(self, peer)
    return progress != TNT_WAITING
