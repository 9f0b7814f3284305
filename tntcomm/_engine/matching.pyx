"""Matches point-to-point messages with receives. No collective holds them up.

A send begins with an RTS (ready to send): a control message with the tag and the description of the
value. An *eager* one holds the data too; for the others see rendezvous.pxi. A receive waits among
the *posted* ones and an RTS among the *unexpected* ones, and both match in order.

On one host all this travels through channels in shared memory, and otherwise by the transport.
"""

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from tntcomm._cuda.device cimport (
    add_device, advance_device, ask_for_gpu, begin_on_device, free_device, place_received,
)
from tntcomm._engine.control cimport (
    CTS, FIN, FIN_QUERY, READ, RTS, TAKEN, Envelope, MessageKind, abandon_message, address_message,
    collect_for_matcher, discard_all, has_died, is_known_dead, message_bytes, post_control,
    progress_control, send_control, send_whole, watches_lives,
)
from tntcomm._engine.detector cimport (
    begin_diagnosis, check_votes, may_be_revoked, notice_before, read_states, state_of,
    suspect_leaver,
)
from tntcomm._engine.operation cimport ON_DEVICE
from tntcomm._engine.status cimport (
    DIED, GPU_FAILED, MISMATCHED, OUT_OF_MEMORY, PEER_LOST, PENDING, SUCCEEDED, TIMED_OUT,
    TRANSPORT_FAILED,
)
from tntcomm._transport.executor cimport RECEIVE, SEND, abandon_run, advance_run, begin_run
from tntcomm._transport.leases cimport FIRST_P2P_LANE, P2P_LANES
from tntcomm._transport.link cimport expect_unmatched, own_block
from tntcomm._transport.transport cimport is_complete

from tntcomm._names import MESSAGE_BYTES

include "absence.pxi"
include "allowance.pxi"
include "channels.pxi"
include "gpu_messages.pxi"
include "put_back.pxi"
include "rendezvous.pxi"

cdef enum:
    MOST_KEPT_BYTES = 512  # of a message's data, by a receive that has ended


cdef int open_matcher(Matcher *self, char *mailboxes, neighbours, bint may_use_cma) except -1:
    """`neighbours` are the ranks of this host, whose `mailboxes` may be NULL if it has only one."""
    cdef int place, rank
    self.peers = <P2pPeer *>calloc(self.size, sizeof(P2pPeer))
    self.neighbours = <int *>calloc(len(neighbours), sizeof(int))
    if self.peers == NULL or self.neighbours == NULL:
        raise MemoryError
    self.allowance, self.may_use_cma = _allowance_among(self.size), may_use_cma
    for place, rank in enumerate(neighbours):
        self.neighbours[place], self.peers[rank].place = rank, place
        self.peers[rank].is_near = rank != self.rank
    if len(neighbours) > 1:
        self.mailboxes = tnt_mailboxes(mailboxes, self.peers[self.rank].place, len(neighbours))
    return 0


cdef void free_matcher(Matcher *self) noexcept nogil:
    cdef int rank
    for rank in range(self.size if self.peers != NULL else 0):
        _free_gpu_link(self.peers[rank].gpu_links[0])
        _free_gpu_link(self.peers[rank].gpu_links[1])
    free(self.peers)
    free(self.neighbours)


cdef inline int _rank_of(const Matcher *self, const P2pPeer *peer) noexcept nogil:
    return <int>(peer - self.peers)


cdef inline void _count_open(Matcher *self, int rank, int change) noexcept nogil:
    if rank == ANY_SOURCE:
        self.receives_from_any += change
        return
    cdef P2pPeer *peer = &self.peers[rank]
    peer.open_count += change
    if not peer.is_busy and change > 0:
        peer.is_busy = peer.gets_fin = True
        tnt_push(&self.busy, peer)


cdef inline void _begin(Matcher *self, P2pOp *p2p) noexcept nogil:
    self.count += 1
    p2p.number, p2p.earlier, p2p.later = self.count, self.newest, NULL
    if self.newest != NULL:
        self.newest.later = p2p
    self.newest = p2p
    self.receives += not p2p.sends
    self.uses_transport |= not self.detector.is_shared
    _count_open(self, p2p.peer, 1)


cdef void _end(Matcher *self, P2pOp *p2p, Status status) noexcept nogil:
    """It is in no queue. Another thread may free it at once."""
    if p2p.earlier != NULL:
        p2p.earlier.later = p2p.later
    if p2p.later != NULL:
        p2p.later.earlier = p2p.earlier
    else:
        self.newest = p2p.earlier
    if p2p.sends:
        self.large_sends -= p2p.is_large
    else:
        self.receives -= 1
        self.large_receives -= p2p.is_large
    _count_open(self, p2p.peer, -1)
    tnt_add(&self.open_count, -1)
    tnt_store(&p2p.operation.status, status)


cdef inline void *_allocate(Matcher *self, size_t length) noexcept nogil:
    """After NULL the group fails, which ends all that is open."""
    cdef void *memory = malloc(length)
    if memory == NULL:
        self.failure = OUT_OF_MEMORY
    return memory


cdef bint _file(
    Matcher *self, tnt_keyed_queues *table, int rank, int64_t key, void *item, bint to_front
) noexcept nogil:
    """After False the group fails."""
    if tnt_push_keyed(table, rank, key, item, to_front):
        return True
    self.failure = OUT_OF_MEMORY
    return False


cdef ControlMessage *_copy(
    Matcher *self, const ControlMessage *rts, size_t data_bytes
) noexcept nogil:
    """With its description, and room for data."""
    cdef size_t head = sizeof(ControlMessage) + rts.envelope.description_bytes
    cdef void *copy = _allocate(self, head + data_bytes)
    return <ControlMessage *>memcpy(copy, rts, head) if copy != NULL else NULL


cdef inline char *_after_description(const ControlMessage *rts) noexcept nogil:
    """An eager message has its data here, and another may have a CMA descriptor."""
    return payload_of(rts) + rts.envelope.description_bytes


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
    p2p.rts, p2p.stage = rts, MATCHED
    if rts.envelope.is_eager and operation.sync.gpu != NULL:  # the caller takes it to the GPU
        operation.learns_form = True
    if operation.learns_form:
        packed = operation.received = tnt_allocate_result(length)
        operation.received_bytes = length
    elif operation.header.form != rts.envelope.form:
        p2p.refused = _copy(self, rts, length)
        packed = NULL if p2p.refused == NULL else _after_description(p2p.refused)
    if packed != NULL:
        layout.count = layout.bytes = 0
        tnt_append_span(layout, length, 1).output = packed
    elif operation.header.form != rts.envelope.form:
        self.failure = OUT_OF_MEMORY
        return
    if rts.envelope.is_eager:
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


cdef inline ControlMessage *_describe(
    Matcher *self, const P2pOp *p2p, size_t attached_bytes
) noexcept nogil:
    """Return an RTS for its value, with room for what is attached."""
    cdef const Operation *operation = p2p.operation
    cdef size_t described = operation.description.count * sizeof(uint64_t)
    cdef ControlMessage *rts = <ControlMessage *>_allocate(
        self, sizeof(ControlMessage) + described + attached_bytes
    )
    if rts != NULL:
        address_message(rts, self.link, p2p.peer, RTS)
        rts.envelope = Envelope(
            p2p.tag, p2p.number, operation.header.form, described, operation.transfer.layout.bytes,
            attached_bytes, not p2p.is_large, operation.sync.gpu != NULL, is_held(p2p), 0, 0,
        )
        memcpy(payload_of(rts), operation.description.words, described)
    return rts


cdef ControlMessage *_new_rts(Matcher *self, const P2pOp *p2p) noexcept nogil:
    cdef const tnt_layout *layout = &p2p.operation.transfer.layout
    cdef bint on_gpu = p2p.operation.sync.gpu != NULL
    cdef size_t attached = 0 if p2p.is_large else layout.bytes
    if on_gpu:
        attached = layout.count * sizeof(tnt_span)
    elif p2p.is_large and self.may_use_cma and self.peers[p2p.peer].is_near:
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
    cdef ControlMessage *rts = _new_rts(self, p2p)
    if rts == NULL:
        return
    if to_self:
        _match_arrived(self, rts, False)
    elif peer.is_near:
        _write_message(self, peer, rts)
    else:
        p2p.rts, p2p.stage = rts, SENDING_RTS
        link.error = link.error or post_control(
            self.control, link.peers[p2p.peer].rank, rts, False, &p2p.handle
        )
        tnt_push(&peer.posting, p2p)
        return
    _after_rts(self, p2p)


cdef inline void _start(Matcher *self, P2pOp *p2p) noexcept nogil:
    _begin(self, p2p)
    if p2p.sends:
        _send(self, p2p)
    else:
        _match_posted(self, p2p)


cdef void _handle_message(Matcher *self, ControlMessage *message) noexcept nogil:
    self.peers[message.member].gets_fin |= message.kind != FIN
    if message.kind == RTS:
        _match_arrived(self, message, False)
        return
    if message.kind == FIN:
        self.peers[message.member].fin = message.state
    elif message.kind == TAKEN:
        _take_report(self, message)
    elif message.kind != FIN_QUERY:
        _take_answer(self, message)
    elif state_of(self.detector, self.rank).departure:
        _send_control(self, message.member, FIN)
    free(message)


cdef bint _collect(Matcher *self) noexcept nogil:
    """Return whether the control plane had any messages."""
    cdef tnt_queue messages = collect_for_matcher(self.control, own_block(self.link))
    cdef bint has_any = messages.first != NULL
    cdef ControlMessage *message
    while (message := <ControlMessage *>tnt_pop(&messages)) != NULL:
        if self.peers[message.member].is_near:  # what it wrote to its channel came first
            _read_channel(self, &self.peers[message.member], True)
            self.peers[message.member].arrived_count += message.kind < FIN_QUERY
        _handle_message(self, message)
    return has_any


cdef tnt_queue _take_fresh(Matcher *self) noexcept nogil:
    tnt_lock(&self.lock)
    cdef tnt_queue fresh = self.fresh
    self.fresh.first = NULL
    tnt_store(&self.has_fresh, False)
    tnt_unlock(&self.lock)
    return fresh


cdef bint _advance_peer(Matcher *self, P2pPeer *peer) noexcept nogil:
    cdef bint moved = False
    cdef P2pOp *send
    if peer.backlog.first != NULL:
        moved = _write_backlog(self, peer)
    while (send := <P2pOp *>peer.posting.first) != NULL and is_complete(
        self.link.transport, &send.handle, &self.link.error
    ):
        if not self.link.error:
            free(send.rts)
            send.rts = NULL
        _after_rts(self, <P2pOp *>tnt_pop(&peer.posting))
        moved = True
    if peer.sending.first != NULL:
        moved |= _advance_sending(self, peer)
    if peer.receiving.first != NULL:
        moved |= _advance_receiving(self, peer)
    if has_large_messages(self):
        moved |= _advance_gpu_link(self, peer.gpu_links[0])
        moved |= _advance_gpu_link(self, peer.gpu_links[1])
    if peer.is_near and peer.open_count:
        moved |= _read_channel(self, peer, False)
    return moved


cdef bint advance_matcher(Matcher *self) noexcept nogil:
    """Return whether anything moved. `failure` is set if the group must end."""
    cdef tnt_queue fresh
    cdef P2pPeer *earlier = NULL
    cdef P2pPeer *peer
    cdef P2pOp *p2p
    cdef bint moved = False
    # Within a host only a member that leaves may turn to the control plane.
    if self.size > 1 and (not self.detector.is_shared or tnt_load(&self.detector.table.departures)):
        moved = _collect(self)
        if may_be_revoked(self.detector):  # two members may never have to wait for each other
            self.failure = self.failure or check_votes(self.detector, NULL)
    if tnt_load(&self.has_fresh):
        fresh, moved = _take_fresh(self), True
        while (p2p := <P2pOp *>tnt_pop(&fresh)) != NULL:
            _start(self, p2p)
    while (peer := <P2pPeer *>tnt_after(&self.busy, earlier)) != NULL:
        if peer.open_count or peer.backlog.first != NULL:
            moved |= _advance_peer(self, peer)
            earlier = peer
        else:
            (<P2pPeer *>tnt_take_after(&self.busy, earlier)).is_busy = False
    if self.receives_from_any and self.mailboxes.memory != NULL:
        moved |= _read_for_any(self)
    if self.is_cancelling and self.posted.count:
        _cancel_when_due(self)
    if self.link.error:
        self.failure = TRANSPORT_FAILED
    return moved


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


cdef void abandon_matcher(Matcher *self) noexcept nogil:
    """As `abandon_paths`. After a transport's error a handle may be void, so an RTS is leaked."""
    cdef P2pOp *p2p = self.newest
    while p2p != NULL:
        if p2p.stage == SENDING_RTS:
            if not self.link.error:
                abandon_message(self.control, p2p.rts, p2p.handle)
            p2p.rts = NULL
        elif p2p.segments != NULL:
            abandon_run(&p2p.segments.run, self.link)
            if not p2p.sends:
                expect_unmatched(self.link, p2p.peer, FIRST_P2P_LANE, P2P_LANES)
        p2p = p2p.earlier


cdef void fail_matcher(Matcher *self, Status reason) noexcept nogil:
    cdef tnt_queue fresh = _take_fresh(self), unread
    cdef P2pPeer *peer
    while fresh.first != NULL:
        _begin(self, <P2pOp *>tnt_pop(&fresh))
    tnt_clear_keyed(&self.posted)
    tnt_clear_keyed(&self.unanswered)
    while (peer := <P2pPeer *>tnt_pop(&self.busy)) != NULL:
        peer.posting.first = peer.held.first = peer.sending.first = peer.receiving.first = NULL
    _close_channels(self)
    while self.newest != NULL:
        _end(self, self.newest, reason)
    unread = tnt_clear_keyed(&self.unexpected)
    discard_all(self.control, &unread)


cdef void release_p2p(P2pOp *p2p) noexcept nogil:
    _free_segments(p2p)
    if p2p.rts != NULL:
        free(p2p.refused)
        free(p2p.rts)
