# Keeps a message for the next receive, after one has taken its data and could not use it.


cdef void _put_back(Matcher *self, const P2pOp *receive, ControlMessage *rts) noexcept nogil:
    """It takes over the RTS, which holds all the data.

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
        memcpy(_after_description(rts), data, length)
        _put_back(self, receive, rts)
