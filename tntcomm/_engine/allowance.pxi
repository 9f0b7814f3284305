# Bounds the memory of the eager messages that no receive has taken yet, wherever they lie.
#
# Each sender has an *allowance* of bytes for each receiver, which reports now and then how many it
# has taken. A message beyond the allowance travels as usual, but its send is *held*. That ends once
# the receiver has taken enough earlier messages, or this very one, so no order of tags deadlocks.

cdef enum:
    UNRECEIVED_BYTES = 256 * 1024 * 1024  # from all senders to one receiver
    LEAST_ALLOWANCE = 4 * 1024 * 1024
    REPORTS_IN_ALLOWANCE = 16


cdef size_t _allowance_among(int size) noexcept nogil:
    return max(<size_t>UNRECEIVED_BYTES // max(size - 1, 1), <size_t>LEAST_ALLOWANCE)


cdef inline size_t _cost(size_t description_bytes, size_t data_bytes) noexcept nogil:
    return sizeof(ControlMessage) + description_bytes + data_bytes


cdef inline size_t _cost_of(const Operation *send) noexcept nogil:
    return _cost(send.description.count * sizeof(uint64_t), send.transfer.layout.bytes)


cdef inline void _charge(const Matcher *self, P2pPeer *peer, P2pOp *send) noexcept nogil:
    """The receiver may have taken more than it has reported, and no send is to wait for that."""
    cdef size_t limit = self.allowance + self.allowance // REPORTS_IN_ALLOWANCE
    peer.sent_bytes += _cost_of(send.operation)
    if peer.sent_bytes > peer.credited_bytes + limit:
        send.needed_credit = peer.sent_bytes - limit


cdef void _report_taken(Matcher *self, int sender, uint64_t held_number) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[sender]
    cdef ControlMessage *report = _new_answer(self, sender, TAKEN, held_number)
    if report != NULL:
        report.envelope.data_bytes = peer.reported_bytes = peer.taken_bytes
        _send_answer(self, report)


cdef inline void _count_taken(
    Matcher *self, int sender, size_t cost, uint64_t held_number
) noexcept nogil:
    """`held_number` is that of the message's send if it is held, and else 0."""
    cdef P2pPeer *peer = &self.peers[sender]
    peer.taken_bytes += cost
    cdef size_t unreported = peer.taken_bytes - peer.reported_bytes
    if held_number or unreported >= self.allowance // REPORTS_IN_ALLOWANCE:
        _report_taken(self, sender, held_number)


cdef inline void _settle(Matcher *self, ControlMessage *rts) noexcept nogil:
    """A message that is put back is not counted again."""
    cdef Envelope *envelope = &rts.envelope
    _count_taken(self, rts.member, envelope.cost, envelope.number if envelope.is_held else 0)
    envelope.cost, envelope.is_held = 0, False


cdef void _take_report(Matcher *self, const ControlMessage *report) noexcept nogil:
    cdef P2pPeer *peer = &self.peers[report.member]
    cdef uint64_t number = report.envelope.number
    cdef P2pOp *earlier = NULL
    cdef P2pOp *send
    peer.credited_bytes, peer.moved_at = report.envelope.data_bytes, tnt_now()
    while (send := <P2pOp *>tnt_after(&peer.held, earlier)) != NULL:
        if send.needed_credit <= peer.credited_bytes or send.number == number:
            _end(self, <P2pOp *>tnt_take_after(&peer.held, earlier), SUCCEEDED)
        elif send.number > number:
            return
        else:
            earlier = send
    if (send := _find_posting(peer, number)) != NULL:
        send.needed_credit = 0
