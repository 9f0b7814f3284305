# The data of a large message within a host, as frames that each name a buffer.
#
# Waiting for the CTS would take as long as copying the first 64 KiB. So a sender writes that much
# and more *early*, straight after its RTS. A receiver that is not ready for early data drops it,
# and its CTS then has the sender start again.

cdef enum:
    EARLY_BYTES = 128 * 1024
    SHORTEST_FRAME_BYTES = 16 * 1024

cdef struct DataHead:
    uint64_t early_for  # the number of its send, if it is early; else 0
    uint32_t bytes
    uint8_t buffer, way


cdef inline void _allow_early(P2pPeer *peer, P2pOp *send) noexcept nogil:
    """Call once its RTS is on its way."""
    cdef const Operation *operation = send.operation
    if send.is_large and peer.early == NULL and peer.backlog.first == NULL and not peer.is_diverted:
        send.way = peer.ways[tnt_size_class(operation.transfer.layout.bytes)]
        if send.way < TNT_BY_CMA and operation.sync.gpu == NULL:
            peer.early = send


cdef inline void _end_early(P2pPeer *peer, const P2pOp *send) noexcept nogil:
    if peer.early == send:
        peer.early = NULL


cdef void _note_answer(P2pPeer *peer, P2pOp *send, const Envelope *answer) noexcept nogil:
    _end_early(peer, send)
    peer.ways[tnt_size_class(send.operation.transfer.layout.bytes)] = <uint8_t>answer.tag
    if not answer.takes_early:
        send.moved_bytes = 0


cdef tnt_progress _write_data(Matcher *self, P2pPeer *peer, P2pOp *send) noexcept nogil:
    """One frame at a time, so that in an exchange both directions move."""
    cdef const tnt_layout *layout = &send.operation.transfer.layout
    cdef size_t most_bytes = peer.stock.buffer_bytes
    if peer.open_count == 1:  # Outside an exchange, the ranks overlap only between two frames.
        most_bytes = min(most_bytes, SHORTEST_FRAME_BYTES + layout.bytes // 8 & ~63)
    cdef tnt_range part = _next_range(send, most_bytes)
    cdef DataHead *head = <DataHead *>tnt_reserve_frame(&peer.outgoing, sizeof(DataHead))
    if head == NULL:
        return TNT_WAITING
    cdef int buffer = tnt_take_buffer(&peer.stock, &peer.outgoing)
    if buffer == TNT_NO_MEMORY:
        self.failure = OUT_OF_MEMORY
    if buffer < 0:
        return TNT_WAITING
    tnt_pack_with(layout, TNT_INPUT, part, tnt_buffer(&peer.stock, buffer), <tnt_bypass>send.way)
    head[0] = DataHead(
        0 if send.has_cts else send.number, <uint32_t>(part.end - part.begin), <uint8_t>buffer,
        <uint8_t>send.way,
    )
    tnt_commit_frame(&peer.outgoing, DATA_FRAME, sizeof(DataHead))
    tnt_ring(&peer.outgoing.peer.doorbell)
    send.moved_bytes, peer.moved_at = part.end, tnt_now()
    if part.end >= min(<size_t>EARLY_BYTES, layout.bytes):
        _end_early(peer, send)
    return TNT_DONE if part.end == layout.bytes else TNT_MOVED


cdef P2pOp *_receive_for(Matcher *self, P2pPeer *peer, const DataHead *head) noexcept nogil:
    """Return NULL if the data is to be dropped."""
    cdef P2pOp *receive = <P2pOp *>peer.receiving.first
    if not head.early_for:
        return receive  # which is NULL once the group has ended
    if receive != NULL and receive.rts.envelope.number == head.early_for:
        if receive.stage == MATCHED:
            _begin_receiving(self, peer, receive)
        if receive.takes_early:
            return receive
    peer.dropped = head.early_for
    return NULL


cdef void _read_data(Matcher *self, P2pPeer *peer, const DataHead *head) noexcept nogil:
    cdef P2pOp *receive = _receive_for(self, peer, head)
    cdef tnt_range part
    if receive != NULL:
        part = _next_range(receive, head.bytes)
        tnt_unpack_with(
            &receive.operation.transfer.layout, part, tnt_buffer(&peer.stock, head.buffer),
            <tnt_bypass>receive.way,
        )
        if (head.way ^ receive.way) & TNT_BYPASS_WIRE:  # so its time says nothing of either way
            receive.tuner = NULL
        receive.moved_bytes, peer.moved_at = part.end, tnt_now()
        if part.end == receive.operation.transfer.layout.bytes:
            _finish_receiving(self, peer)
    tnt_keep_buffer(&peer.stock, &peer.incoming, head.buffer)
