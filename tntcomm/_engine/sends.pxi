# Begins a send: writes its RTS, and hands that to a channel, the transport or this rank itself.


cdef inline Envelope _envelope_of(const P2pOp *p2p, size_t attached_bytes) noexcept nogil:
    cdef const Operation *operation = p2p.operation
    return Envelope(
        p2p.tag, p2p.number, operation.header.form, operation.header.order,
        operation.description.count * sizeof(uint64_t), operation.transfer.layout.bytes,
        attached_bytes, not p2p.is_large, operation.sync.gpu != NULL, is_held(p2p), 0, 0, False,
    )


cdef inline ControlMessage *_describe(
    Matcher *self, const P2pOp *p2p, size_t attached_bytes
) noexcept nogil:
    """Return an RTS for its value, with room for what is attached."""
    cdef Envelope envelope = _envelope_of(p2p, attached_bytes)
    cdef ControlMessage *rts = <ControlMessage *>_allocate(
        self, sizeof(ControlMessage) + envelope.description_bytes + attached_bytes
    )
    if rts != NULL:
        address_message(rts, self.link, p2p.peer, RTS)
        rts.envelope = envelope
        memcpy(payload_of(rts), p2p.operation.description.words, envelope.description_bytes)
    return rts


cdef inline bint _offers_cma(const Matcher *self, const P2pOp *send) noexcept nogil:
    return self.may_use_cma and self.peers[send.peer].is_near and (
        send.operation.transfer.layout.bytes >= SMALLEST_READ_BYTES
    )


cdef ControlMessage *_new_rts(Matcher *self, const P2pOp *p2p) noexcept nogil:
    cdef const tnt_layout *layout = &p2p.operation.transfer.layout
    cdef bint on_gpu = p2p.operation.sync.gpu != NULL
    cdef size_t attached = 0 if p2p.is_large else layout.bytes
    if on_gpu:
        attached = layout.count * sizeof(tnt_span)
    elif p2p.is_large and _offers_cma(self, p2p):
        attached = tnt_cma_descriptor_bytes(layout)
    cdef ControlMessage *rts = _describe(self, p2p, attached)
    if rts == NULL:
        return NULL
    if not p2p.is_large:
        rts.envelope.cost = 0 if p2p.peer == self.rank else _cost_of(p2p.operation)
        tnt_pack(layout, TNT_INPUT, tnt_range(0, layout.bytes), _after_description(rts))
    elif on_gpu:
        memcpy(_after_description(rts), layout.spans, attached)
    elif attached:
        tnt_cma_describe(
            <tnt_cma_descriptor *>_after_description(rts), attached, layout,
            tnt_range(0, layout.bytes),
        )
    return rts


cdef void _after_rts(Matcher *self, P2pOp *send) noexcept nogil:
    send.stage = AWAITING_CTS
    if send.needed_credit > self.peers[send.peer].credited_bytes:
        tnt_push(&self.peers[send.peer].held, send)
    elif not send.is_large:
        _end(self, send, self.failure or SUCCEEDED)
    elif send.has_cts:
        _clear_to_send(self, send)
    else:
        _file(self, &self.unanswered, send.peer, send.number, send, False)


cdef void _send(Matcher *self, P2pOp *p2p) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[p2p.peer]
    cdef Link *link = self.link
    cdef bint to_self = p2p.peer == self.rank
    p2p.stage = AWAITING_CTS
    if not (to_self or _is_errand(p2p)) and _refuses_sends(self, p2p):
        return  # it fails at the next check
    p2p.is_large = not to_self and p2p.operation.transfer.layout.bytes > EAGER_BYTES
    self.large_sends += p2p.is_large
    if not (to_self or p2p.is_large):
        _charge(self, peer, p2p)
        if peer.is_near and not is_held(p2p) and _write_eager(self, peer, p2p):
            _end(self, p2p, SUCCEEDED)
            return
    elif peer.is_near and p2p.operation.sync.gpu == NULL and not _offers_cma(self, p2p):
        if _write_brief(self, peer, RTS, _envelope_of(p2p, 0), p2p.operation.description.words):
            _allow_early(peer, p2p)
            _after_rts(self, p2p)
            return
    cdef ControlMessage *rts = _new_rts(self, p2p)
    if rts == NULL:
        return
    if to_self:
        _match_arrived(self, rts, False)
    elif peer.is_near:
        _write_message(self, peer, rts)
        _allow_early(peer, p2p)
    else:
        p2p.rts, p2p.stage = rts, SENDING_RTS
        link.error = link.error or post_control(
            self.control, link.peers[p2p.peer].rank, rts, False, &p2p.handle
        )
        tnt_push(&peer.posting, p2p)
        return
    _after_rts(self, p2p)
