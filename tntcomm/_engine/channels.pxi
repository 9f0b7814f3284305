# Messages to and from the other ranks of this host.
#
# A control message is one frame, or else joins the peer's *backlog* and is written in pieces as
# room appears. So a small send does not wait for room.
# Once either end has closed the group, the backlog is *diverted* to the control plane, which goes
# on delivering after the group has ended.

cdef enum:
    SMALLEST_BUFFERED_BYTES = 4096

cdef enum FrameKind:
    EAGER_FRAME = 1  # the channel keeps 0 for itself
    BRIEF_FRAME, PIECE_FRAME, DATA_FRAME

# The start of an eager frame. The description follows, and then the data unless that has a buffer.
cdef struct EagerHead:
    int64_t tag
    uint64_t form
    uint16_t description_words, data_bytes, serial
    uint8_t order
    signed char buffer

# Stands for a control message that has nothing attached. Its description follows.
cdef struct Brief:
    MessageKind kind
    Envelope envelope


cdef inline size_t _data_offset(size_t head_bytes, size_t data_bytes) noexcept nogil:
    """In a frame's payload. Data that is longer than a cache line starts at one."""
    if data_bytes <= TNT_LINE:
        return head_bytes
    return tnt_round_up(sizeof(tnt_frame) + head_bytes, TNT_LINE) - sizeof(tnt_frame)


cdef inline bint _may_write(Matcher *self, P2pPeer *peer) noexcept nogil:
    """Return False for good once the peer's messages must be diverted."""
    if peer.outgoing.ring == NULL and not peer.is_diverted:
        if not tnt_open_writer(&self.mailboxes, peer.place, &peer.outgoing):
            self.failure, peer.is_diverted = OUT_OF_MEMORY, True
    return not peer.is_diverted and not tnt_load(&peer.outgoing.peer.is_closed)


cdef bint _write_eager(Matcher *self, P2pPeer *peer, const P2pOp *send) noexcept nogil:
    """Return False if the message must join the backlog."""
    cdef const tnt_description *description = send.operation.description
    cdef const tnt_layout *layout = &send.operation.transfer.layout
    cdef size_t described = description.count * sizeof(uint64_t)
    cdef size_t offset = _data_offset(sizeof(EagerHead) + described, layout.bytes)
    if peer.backlog.first != NULL or not _may_write(self, peer):
        return False
    if offset + layout.bytes > tnt_longest_payload(&peer.outgoing):
        return False
    cdef char *payload = tnt_reserve_frame(&peer.outgoing, offset + layout.bytes)
    if payload == NULL:
        return False
    cdef int buffer = TNT_NO_BUFFER
    if SMALLEST_BUFFERED_BYTES <= layout.bytes <= peer.stock.buffer_bytes:
        buffer = tnt_take_buffer(&peer.stock, &peer.outgoing)
    cdef char *data = payload + offset if buffer < 0 else tnt_buffer(&peer.stock, buffer)
    # Stores through the cache are slow to a core that shares none, and their own time shows that.
    cdef tnt_tuner *tuner = NULL
    cdef unsigned way = TNT_CACHED, ways = 0
    cdef int64_t began = 0
    if layout.bytes >= TNT_SMALLEST_TUNED_BYTES:
        tuner, began = &self.eager_tuners[tnt_size_class(layout.bytes)], tnt_now()
        ways = tnt_ways_for(layout.bytes, False)
        way = tnt_next_way(tuner, ways)
    tnt_pack_with(layout, TNT_INPUT, tnt_range(0, layout.bytes), data, <tnt_bypass>way)
    # The reader polls the first line, so that is written last.
    memcpy(payload + sizeof(EagerHead), description.words, described)
    (<EagerHead *>payload)[0] = EagerHead(
        send.tag, send.operation.header.form, <uint16_t>description.count, <uint16_t>layout.bytes,
        <uint16_t>send.number, <uint8_t>send.operation.header.order, <signed char>buffer,
    )
    tnt_commit_frame(&peer.outgoing, EAGER_FRAME, offset + (layout.bytes if buffer < 0 else 0))
    tnt_ring(&peer.outgoing.peer.doorbell)
    if tuner != NULL:
        tnt_note_time(tuner, ways, way, tnt_with_reader(way, tnt_now() - began), layout.bytes)
    return True


cdef bint _write_brief(
    Matcher *self, P2pPeer *peer, MessageKind kind, Envelope envelope, const uint64_t *description
) noexcept nogil:
    """Return False if the message must join the backlog."""
    cdef size_t length = sizeof(Brief) + envelope.description_bytes
    cdef Brief *brief = NULL
    if peer.backlog.first == NULL and _may_write(self, peer):
        if length <= tnt_longest_payload(&peer.outgoing):
            brief = <Brief *>tnt_reserve_frame(&peer.outgoing, length)
    if brief == NULL:
        return False
    if description != NULL:
        memcpy(brief + 1, description, envelope.description_bytes)
    brief.kind, brief.envelope = kind, envelope
    tnt_commit_frame(&peer.outgoing, BRIEF_FRAME, length)
    tnt_ring(&peer.outgoing.peer.doorbell)
    return True


cdef inline void _count_backlogs(Matcher *self, int change) noexcept nogil:
    tnt_add(&self.backlogs, change)
    tnt_add(&self.open_count, change)


cdef ControlMessage *_pop_backlog(Matcher *self, P2pPeer *peer) noexcept nogil:
    cdef ControlMessage *message = <ControlMessage *>tnt_pop(&peer.backlog)
    peer.written_bytes = 0
    if peer.backlog.first == NULL:
        _count_backlogs(self, -1)
    return message


cdef void _divert(Matcher *self, P2pPeer *peer) noexcept nogil:
    """A message that is partly written goes whole, and the reader never completes its pieces."""
    peer.is_diverted = self.uses_transport = True
    while peer.backlog.first != NULL:
        send_whole(
            self.control, self.link.peers[_rank_of(self, peer)].rank, _pop_backlog(self, peer)
        )
    progress_control(self.control)


cdef void divert_backlogs(Matcher *self) noexcept nogil:
    """Call before this rank's departure is announced."""
    cdef P2pPeer *peer = NULL
    while (peer := <P2pPeer *>tnt_after(&self.busy, peer)) != NULL:
        if peer.backlog.first != NULL:
            _write_backlog(self, peer)
        if peer.backlog.first != NULL:
            self.owes_messages = True
            _divert(self, peer)


cdef bint _write_backlog(Matcher *self, P2pPeer *peer) noexcept nogil:
    """Return whether any of it has gone."""
    cdef size_t position = peer.outgoing.position, left, length
    cdef const ControlMessage *message
    cdef char *payload
    if not _may_write(self, peer):
        _divert(self, peer)
        return True
    while (message := <ControlMessage *>peer.backlog.first) != NULL:
        left = message_bytes(message) - peer.written_bytes
        length = min(left, tnt_longest_payload(&peer.outgoing))
        if (payload := tnt_reserve_frame(&peer.outgoing, length)) == NULL:
            break
        memcpy(payload, <const char *>message + peer.written_bytes, length)
        tnt_commit_frame(&peer.outgoing, PIECE_FRAME, length)
        peer.written_bytes += length
        if length == left:
            free(_pop_backlog(self, peer))
    if peer.outgoing.position == position:
        return False
    tnt_ring(&peer.outgoing.peer.doorbell)
    return True


cdef void _write_message(Matcher *self, P2pPeer *peer, ControlMessage *message) noexcept nogil:
    """It takes over the message. The peer is busy."""
    if peer.backlog.first == NULL:
        _count_backlogs(self, 1)
    tnt_push(&peer.backlog, message)
    if _may_write(self, peer):
        tnt_count_queued_message(&peer.outgoing)
    _write_backlog(self, peer)


cdef void _read_eager(Matcher *self, int sender, const EagerHead *head) noexcept nogil:
    cdef size_t described = head.description_words * sizeof(uint64_t)
    cdef const char *data = (
        <const char *>head + _data_offset(sizeof(EagerHead) + described, head.data_bytes)
        if head.buffer < 0 else tnt_buffer(&self.peers[sender].stock, head.buffer)
    )
    cdef P2pOp *p2p = _first_posted(self, sender, head.tag)
    cdef size_t cost = _cost(described, head.data_bytes)
    cdef bint is_awaited = p2p != NULL and _fits(p2p, head.form)
    if is_awaited:
        tnt_pop_keyed(&self.posted, p2p.peer, p2p.tag)
    if is_awaited and not p2p.operation.learns_form and p2p.operation.sync.gpu == NULL:
        _set_source(self, p2p, sender)
        p2p.serial = head.serial
        set_order(p2p.operation, head.order)
        tnt_unpack(&p2p.operation.transfer.layout, tnt_range(0, head.data_bytes), data)
        _count_taken(self, sender, cost, 0)
        _end(self, p2p, SUCCEEDED)
        return
    cdef size_t kept = 0 if is_awaited else head.data_bytes
    cdef ControlMessage *rts = <ControlMessage *>_allocate(
        self, sizeof(ControlMessage) + described + kept
    )
    if rts == NULL:
        return
    rts.kind, rts.member, rts.addressee = RTS, sender, self.rank
    rts.envelope = Envelope(
        head.tag, head.serial, head.form, head.order, described, head.data_bytes, kept, True, False,
        False, cost, 0, False,
    )
    memcpy(payload_of(rts), head + 1, described)
    if is_awaited:
        _accept(self, p2p, rts, data)
    else:
        memcpy(_after_description(rts), data, kept)
        _match_arrived(self, rts, False)


cdef void _read_brief(Matcher *self, int sender, const Brief *brief) noexcept nogil:
    cdef size_t described = brief.envelope.description_bytes
    cdef ControlMessage *message = <ControlMessage *>_allocate(
        self, sizeof(ControlMessage) + described
    )
    if message != NULL:
        # An RTS that is never received is answered with a FIN, which needs its whole address.
        address_message(message, self.link, self.rank, brief.kind)
        message.member, message.sender = sender, self.link.peers[sender].rank
        message.senders_block = self.link.peers[sender].block
        message.envelope = brief.envelope
        memcpy(payload_of(message), brief + 1, described)
        _handle_message(self, message)


cdef void _read_piece(Matcher *self, P2pPeer *peer, const tnt_frame *frame) noexcept nogil:
    """A message's first piece holds its whole envelope."""
    cdef ControlMessage *message = peer.arriving
    if message == NULL:
        message = <ControlMessage *>_allocate(self, message_bytes(<ControlMessage *>(frame + 1)))
        if message == NULL:
            return
        peer.arriving, peer.arrived_bytes = message, 0
    memcpy(<char *>message + peer.arrived_bytes, frame + 1, frame.bytes)
    peer.arrived_bytes += frame.bytes
    if peer.arrived_bytes == message_bytes(message):
        peer.arriving, peer.arrived_count = NULL, peer.arrived_count + 1
        _handle_message(self, message)


cdef inline const tnt_frame *_next_frame(Matcher *self, P2pPeer *peer) noexcept nogil:
    if peer.incoming.ring == NULL:
        if not tnt_open_reader(&self.mailboxes, peer.place, &peer.incoming):
            return NULL
    return tnt_next_frame(&peer.incoming)


cdef bint _read_channel(Matcher *self, P2pPeer *peer, bint reads_all) noexcept nogil:
    """Return whether it had anything. What nothing waits for stays there, unless it `reads_all`."""
    cdef size_t start = peer.incoming.position
    cdef bint may_be_awaited = False
    cdef const tnt_frame *frame
    cdef const EagerHead *head
    while (reads_all or peer.open_count or self.receives_from_any) and not self.failure:
        frame = _next_frame(self, peer)
        if frame == NULL or peer.incoming.position - start > peer.incoming.bytes:
            break
        if frame.kind == EAGER_FRAME:
            head = <const EagerHead *>(frame + 1)
            _read_eager(self, _rank_of(self, peer), head)
            if head.buffer >= 0:
                tnt_keep_buffer(&peer.stock, &peer.incoming, head.buffer)
        elif frame.kind == BRIEF_FRAME:
            _read_brief(self, _rank_of(self, peer), <const Brief *>(frame + 1))
        elif frame.kind == PIECE_FRAME:
            _read_piece(self, peer, frame)
        else:
            _read_data(self, peer, <const DataHead *>(frame + 1))
            may_be_awaited = True
        tnt_consume_frame(&peer.incoming, frame)
        if may_be_awaited and not reads_all:  # so that this rank's own sends get their turn
            break
    if may_be_awaited:  # the room that this has made
        tnt_ring(&peer.incoming.peer.doorbell)
    return peer.incoming.position != start


cdef bint _read_for_any(Matcher *self) noexcept nogil:
    """The writers take turns, so that a quick one does not shut out the others."""
    cdef int first = self.next_place, place, lap
    cdef bint moved = False
    for lap in range(2):
        place = tnt_next_writer(&self.mailboxes, 0 if lap else first)
        while place >= 0 and (place < first or not lap) and self.receives_from_any:
            if _read_channel(self, &self.peers[self.neighbours[place]], False):
                moved, self.next_place = True, place + 1
            place = tnt_next_writer(&self.mailboxes, place + 1)
    return moved


cdef P2pPeer *_next_writer(Matcher *self, const P2pPeer *earlier) noexcept nogil:
    """Among the ranks that have opened a channel to this one. `earlier` is NULL at first."""
    if self.mailboxes.memory == NULL:
        return NULL
    cdef int place = tnt_next_writer(&self.mailboxes, 0 if earlier == NULL else earlier.place + 1)
    return NULL if place < 0 else &self.peers[self.neighbours[place]]


cdef void _read_all_channels(Matcher *self) noexcept nogil:
    cdef P2pPeer *peer = NULL
    while (peer := _next_writer(self, peer)) != NULL:
        _read_channel(self, peer, True)


cdef void _note_backlogs(Matcher *self) noexcept nogil:
    """Note how many messages each peer has queued for this rank so far."""
    cdef P2pPeer *peer = NULL
    while (peer := _next_writer(self, peer)) != NULL:
        _next_frame(self, peer)  # which opens the channel
        peer.due_count = tnt_queued_messages(&peer.incoming)


cdef bint _awaits_backlogs(Matcher *self) noexcept nogil:
    """Whether an open receive may be for one of those messages, and that has not yet come."""
    cdef P2pPeer *peer = NULL
    while (peer := _next_writer(self, peer)) != NULL:
        if peer.arrived_count < peer.due_count and (peer.open_count or self.receives_from_any):
            return True
    return False


cdef void _close_channels(Matcher *self) noexcept nogil:
    """What is unread joins the unexpected messages, to be counted."""
    cdef P2pPeer *peer
    cdef int place
    if self.mailboxes.memory == NULL:
        return
    tnt_add(&tnt_own_mailbox(&self.mailboxes).is_closed, 1)
    for place in range(self.mailboxes.size):
        peer = &self.peers[self.neighbours[place]]
        if peer.outgoing.ring != NULL:
            tnt_end_writing(&peer.outgoing)
        if peer.is_near:
            _read_channel(self, peer, True)
        free(peer.arriving)
        peer.arriving = NULL
