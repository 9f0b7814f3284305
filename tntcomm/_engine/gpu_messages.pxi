# A large message that has leaves on a GPU at either end, once a receive has taken its RTS.
#
# It is a broadcast on a device that the sender and the receiver keep for that direction, and so
# takes the same paths as a collective. What the device needs from the host travels in *errands*,
# which are sends and receives with tags that no user has.

cdef enum:
    BY_DEVICE = 255  # in a CTS, in place of a way
    SENDERS_TAG = -1
    RECEIVERS_TAG = -2


cdef inline bint _is_errand(const P2pOp *p2p) noexcept nogil:
    return p2p.tag < 0


cdef void _unpack_for_gpu(const tnt_layout *layout, const char *data, char *packed) noexcept nogil:
    """Put an eager message's leaves in C order, each at its place in a packed buffer."""
    cdef tnt_span span
    cdef tnt_layout one = tnt_layout(&span, 1, layout.bytes, 0)
    cdef size_t leaf
    for leaf in range(layout.count):
        span = layout.spans[leaf]
        span.output = packed + span.offset
        tnt_unpack(&one, tnt_range(span.offset, span.offset + span.bytes), data + span.offset)


cdef void _queue_on_device(Matcher *self, P2pOp *p2p) noexcept nogil:
    cdef GpuLink **link = &self.peers[p2p.peer].gpu_links[<int>p2p.sends]
    cdef int64_t sender = self.rank if p2p.sends else p2p.peer
    cdef int64_t receiver = p2p.peer if p2p.sends else self.rank
    set_order(p2p.operation, TNT_ROWS_FIRST)  # which is the only one that a GPU takes
    if link[0] == NULL:
        link[0] = <GpuLink *>calloc(1, sizeof(GpuLink))
        if link[0] == NULL:
            self.failure = OUT_OF_MEMORY
            return
        add_device(
            self.devices, &link[0].device, not p2p.sends, 2, p2p.peer,
            1 + sender * self.size + receiver,
        )
    tnt_push(&link[0].messages, p2p)


cdef bint _lay_out_received(Matcher *self, GpuLink *link, P2pOp *receive) noexcept nogil:
    """For a receive that has no value. Return False until the group has been given its GPU."""
    cdef Operation *operation = receive.operation
    cdef const Envelope *envelope = &receive.rts.envelope
    cdef tnt_layout layout = tnt_layout(
        <tnt_span *>_after_description(receive.rts), envelope.attached_bytes // sizeof(tnt_span),
        envelope.data_bytes, 0,
    )
    if receive.may_ask_for_gpu:
        receive.may_ask_for_gpu = False
        ask_for_gpu(self.devices, &layout)
    if tnt_load(&self.devices.is_wanted):
        return False
    if not place_received(&link.device, &operation.sync, &layout, operation.received):
        self.failure = GPU_FAILED
    operation.transfer.layout = layout
    return True


cdef bint _begin_on_device(Matcher *self, GpuLink *link, P2pOp *p2p) noexcept nogil:
    """Return whether it has begun."""
    cdef Operation *operation = p2p.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef size_t leaf
    if operation.learns_form and p2p.rts.envelope.on_gpu and not _lay_out_received(self, link, p2p):
        return False
    for leaf in range(layout.count if p2p.sends else 0):  # so that the root has nothing to copy
        layout.spans[leaf].output = <char *>layout.spans[leaf].input
        layout.spans[leaf].views[<int>TNT_OUTPUT] = layout.spans[leaf].views[<int>TNT_INPUT]
    p2p.stage, p2p.way, operation.transfer.root = MOVING_DATA, BY_DEVICE, 0
    if operation.sync.gpu != NULL:
        operation.phase = ON_DEVICE
    # Other groups' launches may queue behind it, so a lost peer must be noticed.
    tnt_store(&p2p.is_watched, True)
    begin_on_device(&link.device, &operation.sync, &operation.transfer, True, False)
    if not p2p.sends:
        _answer(self, p2p, CTS)
    return True


cdef void _start_errand(
    Matcher *self, const P2pOp *message, Errand *errand, bint sends, tnt_layout layout
) noexcept nogil:
    cdef Operation *operation = &errand.operation
    cdef P2pOp *p2p = &errand.p2p
    release_p2p(p2p)
    memset(p2p, 0, sizeof(P2pOp))
    tnt_begin_description(&errand.description)
    operation.description, operation.status = &errand.description, PENDING
    operation.transfer.collective, operation.transfer.layout = TNT_BROADCAST, layout
    p2p.operation, p2p.sends, p2p.peer = operation, sends, message.peer
    p2p.tag = SENDERS_TAG if sends == message.sends else RECEIVERS_TAG
    tnt_add(&self.open_count, 1)
    _start(self, p2p)


cdef void _start_errands(Matcher *self, GpuLink *link, const P2pOp *message) noexcept nogil:
    """The device's transfer is a broadcast from the sender, or an allgather of one item each."""
    cdef const tnt_transfer *transfer = link.device.for_host
    if transfer.collective == TNT_BROADCAST:
        _start_errand(self, message, &link.errands[0], message.sends, transfer.layout)
        return
    link.peers_item = tnt_span_of(transfer, 1 - link.device.rank, 0)
    _start_errand(self, message, &link.errands[0], True, transfer.layout)
    cdef tnt_layout incoming = tnt_layout(&link.peers_item, 1, link.peers_item.bytes, 0)
    _start_errand(self, message, &link.errands[1], False, incoming)


cdef inline bint _is_under_way(const Errand *errand) noexcept nogil:
    return errand.p2p.operation != NULL and errand.operation.status == PENDING


cdef bint _advance_gpu_link(Matcher *self, GpuLink *link) noexcept nogil:
    """Return whether anything moved."""
    cdef P2pOp *p2p = NULL if link == NULL else <P2pOp *>link.messages.first
    if p2p == NULL or self.failure:
        return False
    if _is_under_way(&link.errands[0]) or _is_under_way(&link.errands[1]):
        return False
    if p2p.stage != MOVING_DATA and not _begin_on_device(self, link, p2p):
        return False
    cdef tnt_progress progress = TNT_FAILED if self.failure else advance_device(&link.device)
    if progress == TNT_WAITING:
        return False
    self.peers[p2p.peer].moved_at = tnt_now()
    if progress == TNT_FAILED:
        self.failure = self.failure or GPU_FAILED
    elif link.device.for_host != NULL:
        _start_errands(self, link, p2p)
    elif progress == TNT_DONE and p2p.sends:
        _end(self, <P2pOp *>tnt_pop(&link.messages), SUCCEEDED)
    elif progress == TNT_DONE:
        _end_receiving(self, <P2pOp *>tnt_pop(&link.messages))
    return True


cdef void _free_gpu_link(GpuLink *link) noexcept nogil:
    if link != NULL:
        release_p2p(&link.errands[0].p2p)
        release_p2p(&link.errands[1].p2p)
        free_device(&link.device)
        free(link)
