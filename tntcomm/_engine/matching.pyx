"""Advances a group's sends and receives, until they end or fail. No collective holds them up.

A send begins with an RTS (ready to send): a control message with the tag and the description of the
value. An *eager* one holds the data too; for the others see rendezvous.pxi.

On one host all this travels through channels in shared memory, and otherwise by the transport.
"""

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from tntcomm._cuda.device cimport (
    add_device, advance_device, ask_for_gpu, begin_on_device, free_device, place_received,
)
from tntcomm._engine.control cimport (
    CTS, FIN, FIN_QUERY, READ, RTS, TAKEN, Envelope, MessageKind, abandon_message, address_message,
    collect, discard_all, has_died, is_known_dead, message_bytes, post_control, progress_control,
    send_control, send_whole, watches_lives,
)
from tntcomm._engine.detector cimport (
    begin_diagnosis, check_votes, may_be_revoked, notice_before, read_states, state_of,
    suspect_leaver,
)
from tntcomm._engine.operation cimport ON_DEVICE, set_order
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
include "receives.pxi"
include "rendezvous.pxi"
include "sends.pxi"
include "streams.pxi"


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
    for place, rank in enumerate(neighbours):
        if rank != self.rank:
            tnt_open_stock(&self.mailboxes, place, &self.peers[rank].stock)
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
        _end_early(&self.peers[p2p.peer], p2p)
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
    cdef tnt_queue messages = collect(self.control, self.link.group, own_block(self.link), RTS)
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
    elif peer.early != NULL:
        moved |= _write_data(self, peer, peer.early) != TNT_WAITING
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


cdef void abandon_matcher(Matcher *self) noexcept nogil:
    """As `abandon_paths`. After a transport's error a handle may be void, so an RTS is leaked."""
    cdef P2pOp *p2p = self.newest
    while p2p != NULL:
        if p2p.stage == SENDING_RTS:
            if not self.link.error:
                abandon_message(self.control, p2p.rts, p2p.handle)
            p2p.rts = NULL
        elif p2p.fragments != NULL:
            abandon_run(&p2p.fragments.run, self.link)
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
    _free_fragments(p2p)
    if p2p.rts != NULL:
        free(p2p.refused)
        free(p2p.rts)
