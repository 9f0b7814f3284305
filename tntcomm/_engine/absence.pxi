# Finds the sends and receives that will never end, as their peer has left or their time is up.
#
# A member that leaves sends a FIN, which cannot overtake its messages, to those it has dealt with.
# Any other rank that has to wait for it sends a FIN_QUERY, to be told too. A group on one host
# reads the members' states in shared memory, and needs a FIN only after a diverted message.

cdef enum:
    CHECK_NS = 10_000_000
    NS_FOR_EACH = 2000  # open send or receive, so that checks take a small share of the time
    LAST_FRAGMENTS_NS = 1_000_000_000  # for those that a peer sent before it failed

cdef PeerState state_of_dead
state_of_dead.departure = DIED


cdef void _send_control(Matcher *self, int peer, MessageKind kind) noexcept nogil:
    cdef ControlMessage message
    address_message(&message, self.link, peer, kind)
    if kind == FIN:
        message.state = state_of(self.detector, self.rank)[0]
    self.peers[peer].gets_fin = True
    send_control(self.control, self.link.peers[peer].rank, &message)


cdef void send_fins(Matcher *self) noexcept nogil:
    """Call once the detector has this rank's departure."""
    cdef int peer
    if not self.uses_transport:
        return
    for peer in range(self.size):
        if peer != self.rank and (self.peers[peer].gets_fin or self.detector.is_shared):
            _send_control(self, peer, FIN)
    progress_control(self.control)


cdef bint _rules_out(const Matcher *self, const PeerState *state, const P2pOp *p2p) noexcept nogil:
    cdef int departure = tnt_load(&state.departure)
    if departure != CLOSED:
        return departure and (
            p2p.stage != MOVING_DATA
            or self.checked_at - self.peers[p2p.peer].moved_at > LAST_FRAGMENTS_NS
        )
    if p2p.sends:
        return p2p.stage == AWAITING_CTS and not p2p.has_cts and not tnt_load(&state.is_receiving)
    return p2p.stage == POSTED


cdef inline bint _refuses_sends(const Matcher *self, const P2pOp *send) noexcept nogil:
    return _rules_out(self, &self.peers[send.peer].fin, send) or _rules_out(
        self, state_of(self.detector, send.peer), send
    )


cdef const PeerState *_absence(Matcher *self, const P2pOp *p2p, int rank) noexcept nogil:
    """Return the state by which the peer will never do its part, or NULL."""
    cdef P2pPeer *peer = &self.peers[rank]
    cdef const PeerState *state = state_of(self.detector, rank)
    if _rules_out(self, &peer.fin, p2p):
        return &peer.fin
    cdef bint is_ruled_out = _rules_out(self, state, p2p)
    cdef bint is_dead = self.is_quiet and watches_lives(self.control) and is_known_dead(
        self.control, self.link.peers[rank].rank
    )
    if not (is_ruled_out or is_dead):
        return NULL
    # A state may have overtaken what its rank wrote to the channel, or diverted.
    if peer.is_near and _next_frame(self, peer) != NULL:
        return NULL
    if is_dead:
        return state if is_ruled_out else &state_of_dead
    if self.detector.is_shared and rank != self.rank and tnt_load(&state.sends_fin):
        return NULL
    return state


cdef inline bint _awaits(const Matcher *self, const P2pOp *p2p, int peer) noexcept nogil:
    return peer != self.rank or p2p.peer != ANY_SOURCE or self.size == 1


cdef inline bint _is_loss(const PeerState *absence) noexcept nogil:
    return absence.departure != CLOSED or absence.is_failing


cdef bint has_left(const Matcher *self, int rank) noexcept nogil:
    """As far as this rank has heard."""
    return self.peers[rank].fin.departure or tnt_load(&state_of(self.detector, rank).departure)


cdef bint _is_overdue(P2pOp *p2p, int64_t timeout, int64_t now) noexcept nogil:
    """If the whole job was suspended, the peer gets a while to catch up, as in a collective."""
    cdef int64_t notice = notice_before(timeout)
    if not timeout or p2p.stalled_for < timeout - notice:
        p2p.nearly_due_at = 0
        return False
    p2p.nearly_due_at = p2p.nearly_due_at or now
    return p2p.stalled_for > timeout and now - p2p.nearly_due_at >= notice // 2


cdef Status _check(Matcher *self, P2pOp *p2p, int64_t now) noexcept nogil:
    cdef int first = max(p2p.peer, 0), peer
    cdef int end = self.size if p2p.peer == ANY_SOURCE else first + 1
    cdef int64_t since = tnt_load_long(&p2p.awaited_since)
    cdef int64_t timeout = tnt_load_long(&self.detector.timeout)
    cdef bint has_hope = False, has_loss = False
    cdef const PeerState *absence
    if p2p.peer != ANY_SOURCE and p2p.stage != POSTED:
        since = since and max(since, self.peers[first].moved_at)
    tnt_store_long(&p2p.stalled_for, now - since if since else 0)
    for peer in range(first, end):
        if not _awaits(self, p2p, peer):
            continue
        if (absence := _absence(self, p2p, peer)) != NULL:
            has_loss |= _is_loss(absence)  # its message may be the one that is awaited
            continue
        has_hope = True
        if not self.detector.is_shared and peer != self.rank and not self.peers[peer].was_asked:
            self.peers[peer].was_asked = True
            _send_control(self, peer, FIN_QUERY)
    if has_hope and not has_loss and not _is_overdue(p2p, timeout, now):
        return PENDING

    begin_diagnosis(self.detector, NULL)
    self.detector.diagnosis.waited = timeout
    self.detector.diagnosis.has_agreed = p2p.stage in (MATCHED, MOVING_DATA)
    for peer in range(first, end):
        if not _awaits(self, p2p, peer):
            continue
        if (absence := _absence(self, p2p, peer)) == NULL:
            self.detector.diagnosis.suspected[peer] |= not has_loss
        elif _is_loss(absence) or not (has_hope or has_loss):
            suspect_leaver(self.detector, peer, absence)
    return TIMED_OUT if has_hope and not has_loss else PEER_LOST


cdef void _look_for_deaths(Matcher *self, const P2pOp *p2p) noexcept nogil:
    cdef int peer, first = max(p2p.peer, 0)
    for peer in range(first, self.size if p2p.peer == ANY_SOURCE else first + 1):
        if self.peers[peer].life_checked_at != self.checked_at:  # each look is a system call
            self.peers[peer].life_checked_at = self.checked_at
            has_died(self.control, self.link.peers[peer].rank)


cdef Status check_matcher(Matcher *self) noexcept nogil:
    """Return why a send or receive that is watched will never end, or PENDING.

    Others may stay open for as long as they like, as a receive for a message that may never come.
    """
    cdef int64_t now = tnt_now()
    if now < self.next_check:
        return PENDING
    self.checked_at = now
    cdef P2pOp *p2p = self.newest if watches_lives(self.control) else NULL
    while p2p != NULL:
        if tnt_load(&p2p.is_watched):
            _look_for_deaths(self, p2p)
        p2p = p2p.earlier
    read_states(self.detector)
    self.is_quiet = not advance_matcher(self)  # for the messages that came before those states
    cdef Status reason = self.failure
    cdef int64_t checked = 0
    p2p = self.newest
    while p2p != NULL and reason == PENDING:
        if tnt_load(&p2p.is_watched):
            reason = _check(self, p2p, now)
        p2p, checked = p2p.earlier, checked + 1
    self.next_check = now + max(<int64_t>CHECK_NS, checked * NS_FOR_EACH)
    return reason
