# Pairs receives with messages. A receive waits among the *posted* ones and an RTS among the
# *unexpected* ones, and both match in order.

cdef enum:
    MOST_KEPT_BYTES = 512  # of a message's data, by a receive that has ended


cdef inline bint _fits(const P2pOp *receive, uint64_t form) noexcept nogil:
    return receive.operation.learns_form or receive.operation.header.form == form


cdef inline bint _takes(const P2pOp *receive, const ControlMessage *rts) noexcept nogil:
    return _fits(receive, rts.envelope.form) or (
        receive.unblocks_sender and not rts.envelope.is_eager
    )


cdef inline void _set_source(Matcher *self, P2pOp *receive, int rank) noexcept nogil:
    if receive.peer == ANY_SOURCE:
        _count_open(self, ANY_SOURCE, -1)
        _count_open(self, rank, 1)
        receive.peer = rank


cdef void _refuse(Matcher *self, P2pOp *receive, ControlMessage *rts) noexcept nogil:
    receive.rts = _copy(self, rts, 0)
    _set_source(self, receive, rts.member)
    if receive.unblocks_sender and rts.envelope.is_held:
        _settle(self, rts)
    _end(self, receive, MISMATCHED if receive.rts != NULL else OUT_OF_MEMORY)


cdef void _accept(Matcher *self, P2pOp *p2p, ControlMessage *rts, const char *data) noexcept nogil:
    """The receive takes over the RTS. `data` is that of an eager message."""
    cdef Operation *operation = p2p.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef size_t length = rts.envelope.data_bytes
    cdef char *packed = NULL
    cdef ControlMessage *head
    _set_source(self, p2p, rts.member)
    p2p.rts, p2p.stage, p2p.serial = rts, MATCHED, <uint16_t>rts.envelope.number
    cdef bint has_gpu = operation.sync.gpu != NULL, uploads = has_gpu and rts.envelope.is_eager
    operation.learns_form |= uploads  # so the caller takes it to the GPU
    if has_gpu and not uploads:
        rts.envelope.order = TNT_ROWS_FIRST  # to which the CTS will turn the sender
    set_order(operation, rts.envelope.order)
    if operation.learns_form:
        packed = operation.received = tnt_allocate_result(length)
        operation.received_bytes = length
    elif operation.header.form != rts.envelope.form:
        p2p.refused = _copy(self, rts, length)
        packed = NULL if p2p.refused == NULL else _after_description(p2p.refused)
    if packed != NULL and uploads:
        _unpack_for_gpu(layout, data, packed)
        set_order(operation, TNT_ROWS_FIRST)
    if packed != NULL:
        layout.count = layout.bytes = 0
        tnt_append_span(layout, length, 1).output = packed
    elif operation.header.form != rts.envelope.form:
        self.failure = OUT_OF_MEMORY
        return
    if rts.envelope.is_eager:
        if not uploads:
            tnt_unpack(layout, tnt_range(0, length), data)
        _settle(self, rts)
        if rts.envelope.attached_bytes > MOST_KEPT_BYTES and (head := _copy(self, rts, 0)) != NULL:
            p2p.rts = head
            free(rts)
        _end(self, p2p, SUCCEEDED)
        return
    p2p.is_large = True
    self.large_receives += 1
    if rts.envelope.on_gpu or operation.sync.gpu != NULL:
        _queue_on_device(self, p2p)
    else:
        tnt_push(&self.peers[p2p.peer].receiving, p2p)


cdef inline P2pOp *_first_posted(const Matcher *self, int sender, int64_t tag) noexcept nogil:
    cdef P2pOp *named = <P2pOp *>tnt_first_keyed(&self.posted, sender, tag)
    cdef P2pOp *from_any = NULL
    if self.receives_from_any:
        from_any = <P2pOp *>tnt_first_keyed(&self.posted, ANY_SOURCE, tag)
    if named == NULL or from_any == NULL:
        return from_any if named == NULL else named
    return named if named.number < from_any.number else from_any


cdef void _match_arrived(Matcher *self, ControlMessage *rts, bint is_back) noexcept nogil:
    """It takes over the RTS. One that `is_back` from a receive that refused it keeps its turn."""
    cdef P2pOp *p2p
    while (p2p := _first_posted(self, rts.member, rts.envelope.tag)) != NULL:
        tnt_pop_keyed(&self.posted, p2p.peer, p2p.tag)
        if _takes(p2p, rts):
            _accept(self, p2p, rts, _after_description(rts))
            return
        _refuse(self, p2p, rts)
    if not is_back:
        self.count += 1
        rts.arrival = self.count
    if _file(self, &self.unexpected, rts.member, rts.envelope.tag, rts, is_back):
        self.peers[rts.member].unexpected_count += 1
    else:
        free(rts)


cdef ControlMessage *_first_unexpected(const Matcher *self, int sender, int64_t tag) noexcept nogil:
    cdef ControlMessage *first = NULL
    cdef ControlMessage *rts
    if sender != ANY_SOURCE:
        return <ControlMessage *>tnt_first_keyed(&self.unexpected, sender, tag)
    for sender in range(self.size):
        rts = _first_unexpected(self, sender, tag) if self.peers[sender].unexpected_count else NULL
        if rts != NULL and (first == NULL or rts.arrival < first.arrival):
            first = rts
    return first


cdef void _end_turn(Matcher *self, int sender, int64_t tag) noexcept nogil:
    """The sender's next message counts as new, so that the other senders' come first."""
    cdef ControlMessage *rts = _first_unexpected(self, sender, tag)
    if rts != NULL:
        self.count += 1
        rts.arrival = self.count


cdef void _match_posted(Matcher *self, P2pOp *p2p) noexcept nogil:
    cdef ControlMessage *rts = NULL
    if self.unexpected.count:
        rts = _first_unexpected(self, p2p.peer, p2p.tag)
    if rts != NULL and p2p.peer == ANY_SOURCE:  # or what waits in a channel might never get a turn
        _read_all_channels(self)
        rts = _first_unexpected(self, p2p.peer, p2p.tag)
    if rts == NULL:
        p2p.stage = POSTED
        _file(self, &self.posted, p2p.peer, p2p.tag, p2p, False)
    elif _takes(p2p, rts):
        tnt_pop_keyed(&self.unexpected, rts.member, p2p.tag)
        self.peers[rts.member].unexpected_count -= 1
        if p2p.peer == ANY_SOURCE:
            _end_turn(self, rts.member, p2p.tag)
        _accept(self, p2p, rts, _after_description(rts))
    else:
        _refuse(self, p2p, rts)


cdef void _cancel_when_due(Matcher *self) noexcept nogil:
    if _awaits_backlogs(self):
        return
    cdef tnt_queue posted = tnt_clear_keyed(&self.posted)
    cdef P2pOp *p2p
    while (p2p := <P2pOp *>tnt_pop(&posted)) != NULL:
        if _is_errand(p2p):  # its message has come
            _file(self, &self.posted, p2p.peer, p2p.tag, p2p, False)
        else:
            _end(self, p2p, CLOSED)


cdef void cancel_posted(Matcher *self) noexcept nogil:
    """Cancel the receives that no message has reached, as one may never come.

    A send that has returned may still lie in its sender's backlog, so that is awaited first.
    """
    if not self.is_cancelling:
        _note_backlogs(self)
    self.is_cancelling = True
    _cancel_when_due(self)


cdef void _put_back(Matcher *self, const P2pOp *receive, ControlMessage *rts) noexcept nogil:
    """For a receive that could not use its message. This takes over the RTS, with all the data.

    Started receives put their messages back in any order, so each returns to its own place.
    """
    cdef Envelope *envelope = &rts.envelope
    cdef tnt_queue earlier = tnt_queue(NULL, NULL)
    cdef ControlMessage *first
    cdef int sender = rts.member
    envelope.is_eager, envelope.on_gpu, envelope.attached_bytes = True, False, envelope.data_bytes
    envelope.first_receive, rts.arrival = envelope.first_receive or receive.number, 0
    while (first := _first_unexpected(self, sender, receive.tag)) != NULL and (
        0 < first.envelope.first_receive < envelope.first_receive
    ):
        tnt_push_front(&earlier, tnt_pop_keyed(&self.unexpected, sender, receive.tag))
    _match_arrived(self, rts, True)
    while (first := <ControlMessage *>tnt_pop(&earlier)) != NULL:
        _file(self, &self.unexpected, sender, receive.tag, first, True)


cdef void put_back(Matcher *self, const P2pOp *receive, const char *data) noexcept nogil:
    """Keep the message of a receive that has succeeded for the next one. `data` is packed."""
    cdef const Operation *operation = receive.operation
    cdef size_t length = operation.transfer.layout.bytes
    # A receive that has filled its arrays straight from a channel has only its own description.
    cdef ControlMessage *rts = (
        _describe(self, receive, length) if receive.rts == NULL
        else _copy(self, receive.rts, length)
    )
    if rts != NULL:
        rts.member, rts.addressee = receive.peer, self.rank
        rts.envelope.order = operation.header.order
        memcpy(_after_description(rts), data, length)
        _put_back(self, receive, rts)
