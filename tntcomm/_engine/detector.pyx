"""The failure detector: which members have left, and which are missing from a stalled collective.

A member that leaves says which collective is its last, so that only later ones fail. Without shared
memory it tells the members at a distance of a power of two, who fail in turn and tell theirs. One
that fails half way tells all.

Before a warning or a timeout, a waiting rank probes the others. Only members that wait too answer.
In a job that no MPI launcher has started, it also looks whether the others on its host still live,
and under ULFM it asks MPI which have failed.
"""

from libc.stdlib cimport free
from libc.string cimport memset

from tntcomm._engine.control cimport (
    MOST_SUSPECTED, STATE, ControlMessage, address_message, close_inbox, collect, find_vote,
    has_died, is_suspect, note_death, progress_control, send_control, set_grace, watches_lives,
)
from tntcomm._engine.paths cimport BY_SHARED, has_agreed
from tntcomm._engine.status cimport (
    CLOSED, DIED, GPU_FAILED, INTERRUPTED, PEER_LOST, PENDING, SHRUNK, TIMED_OUT,
)
from tntcomm._transport.link cimport own_block

cdef int64_t SECOND = 1_000_000_000
cdef int64_t GRACE_AFTER_TIMEOUT = 5 * SECOND


cdef inline bint _is_orderly(int departure) noexcept nogil:
    return departure == CLOSED or departure == PEER_LOST


cdef inline bint _has_lost_others(int departure, int cause) noexcept nogil:
    """One that had to drop its work on a GPU leaves with GPU_FAILED, also for a death."""
    return departure == PEER_LOST or (departure == GPU_FAILED and cause == DIED)


cdef inline bint _has_failed(const Detector *self, int rank) noexcept nogil:
    cdef int departure = tnt_load(&state_of(self, rank).departure)
    return departure and not _is_orderly(departure)


cdef void _send_state(Detector *self, int rank, bint asks) noexcept nogil:
    cdef ControlMessage message
    address_message(&message, self.link, rank, STATE)
    message.asks, message.state = asks, state_of(self, self.rank)[0]
    if rank != self.rank:
        send_control(self.control, self.link.peers[rank].rank, &message)


cdef void read_states(Detector *self) noexcept nogil:
    cdef ControlMessage *message
    if self.is_shared:
        return
    self.collected_at = tnt_now()
    cdef tnt_queue messages = collect(self.control, self.link.group, 0, STATE)
    while (message := <ControlMessage *>tnt_pop(&messages)) != NULL:
        message.state.heard_at = tnt_now()
        state_of(self, message.member)[0] = message.state
        self.table.departures += message.state.departure != 0
        if message.asks:
            self.askers[message.member] = self.was_asked = True
        free(message)


cdef void begin_diagnosis(Detector *self, const Operation *operation) noexcept nogil:
    cdef char *suspected = <char *>memset(self.diagnosis.suspected, 0, self.size)
    self.diagnosis = Diagnosis(0, 0, 0, True, PENDING, suspected, 0)
    if operation != NULL:
        self.diagnosis.sequence = operation.sequence
        self.diagnosis.call = operation.description.words[0]
        self.diagnosis.has_agreed = has_agreed(self.paths, operation)


cdef bint _suspects(const PeerState *state, int rank) noexcept nogil:
    cdef int index
    for index in range(min(state.suspected_count, MOST_SUSPECTED)):
        if state.suspected[index] == rank:
            return True
    return False


cdef void _adopt(Detector *self, const PeerState *state) noexcept nogil:
    cdef int index, named = min(state.suspected_count, MOST_SUSPECTED)
    for index in range(named):
        self.diagnosis.suspected[state.suspected[index]] = True
        if state.cause == DIED:
            note_death(self.control, self.link.peers[state.suspected[index]].rank)
    self.diagnosis.unnamed = max(self.diagnosis.unnamed, state.suspected_count - named)


cdef void suspect_leaver(Detector *self, int rank, const PeerState *state) noexcept nogil:
    """One that left because it had lost others passes the suspicion on to them."""
    cdef int departure = tnt_load(&state.departure)
    cdef bint passes_on = _has_lost_others(departure, state.cause)
    cdef Status cause = <Status>(state.cause if passes_on else departure)
    if cause != SHRUNK or not self.diagnosis.cause:  # any other cause says more
        self.diagnosis.cause = cause
    if passes_on:
        _adopt(self, state)
    elif departure != SHRUNK:
        self.diagnosis.suspected[rank] = True


cdef Status check_departures(Detector *self, const Operation *operation) noexcept nogil:
    """Return PENDING unless some member has left that does not take part in the operation.

    Without one, a departure counts if that member may have dropped its work on a GPU.
    """
    cdef const PeerState *state
    cdef Status reason = PENDING
    cdef int rank, departure
    read_states(self)
    for rank in range(self.size if tnt_load(&self.table.departures) else 0):
        state = state_of(self, rank)
        departure = tnt_load(&state.departure) if rank != self.rank else 0
        if not departure or (
            _is_orderly(departure) if operation == NULL
            else tnt_load_long(&state.last) >= <int64_t>operation.sequence
        ):
            continue
        if departure == TIMED_OUT and state.suspected_count and not _suspects(state, self.rank):
            begin_diagnosis(self, operation)  # it waited for the same ranks as this one
            _adopt(self, state)
            self.diagnosis.waited, self.follows = state.waited, True
            return TIMED_OUT
        if reason == PENDING:
            begin_diagnosis(self, operation)
        reason = PEER_LOST
        suspect_leaver(self, rank, state)
    return reason


cdef bint has_failed_member(Detector *self, int peer) noexcept nogil:
    """`peer` is -1 for any. Unlike `check_departures`, this leaves the diagnosis alone."""
    cdef int rank
    read_states(self)
    for rank in range(max(peer, 0), self.size if peer < 0 else peer + 1):
        if _has_failed(self, rank):
            return True
    return False


cdef bint is_dead(Detector *self, int rank) noexcept nogil:
    return watches_lives(self.control) and has_died(self.control, self.link.peers[rank].rank)


cdef bint has_vanished(Detector *self, int rank) noexcept nogil:
    """Whether it has died without leaving the group."""
    if not is_dead(self, rank):
        return False
    read_states(self)  # it may have left just before it ended
    return not tnt_load(&state_of(self, rank).departure)


cdef bint has_lost_member(Detector *self) noexcept nogil:
    """Whether a member, which may be this rank, has failed, died, or stalled in any group."""
    cdef int rank
    for rank in range(self.size):
        if has_vanished(self, rank) or is_suspect(self.control, self.link.peers[rank].rank):
            return True
    return has_failed_member(self, -1)


cdef bint _is_missing(const Detector *self, int rank) noexcept nogil:
    cdef const PeerState *state = state_of(self, rank)
    cdef int64_t ahead = tnt_load_long(&state.reached) - self.diagnosis.sequence
    if self.paths.active == BY_SHARED:
        return tnt_shared_is_missing(&self.paths.shared, rank)
    return ahead < 0 or (ahead == 0 and tnt_load_long(&state.heard_at) < self.probed_at)


cdef bint _count_missing(Detector *self, const Operation *operation) noexcept nogil:
    """Return whether this is the first of the ranks that wait, which speaks for them."""
    cdef bint is_first = True
    cdef int rank
    begin_diagnosis(self, operation)
    for rank in range(self.size):
        self.diagnosis.suspected[rank] = _is_missing(self, rank)
        is_first = is_first and (rank >= self.rank or self.diagnosis.suspected[rank])
    return is_first


cdef void _exchange_states(Detector *self, bint asks) noexcept nogil:
    """Answer the ranks that have asked, or ask all, which answers them too."""
    cdef int rank
    if self.is_shared or not (asks or self.was_asked):
        return
    for rank in range(self.size):
        if asks or self.askers[rank]:
            _send_state(self, rank, asks)
    memset(self.askers, 0, self.size)
    self.was_asked = False
    read_states(self)


cdef bint _awaits_dead(Detector *self, int rank) noexcept nogil:
    """A member that has done its part may end without harm."""
    if self.paths.active == BY_SHARED:
        return _is_missing(self, rank) and is_dead(self, rank)
    return not tnt_load(&state_of(self, rank).departure) and is_dead(self, rank)


cdef Status suspect_dead(Detector *self, const Operation *operation, DeathTest test) noexcept nogil:
    """Return PEER_LOST if the test finds any member dead, and else PENDING."""
    cdef Status reason = PENDING
    cdef int rank
    for rank in range(self.size):
        if test(self, rank):
            if reason == PENDING:
                begin_diagnosis(self, operation)
            reason, self.diagnosis.cause, self.diagnosis.suspected[rank] = PEER_LOST, DIED, True
    return reason


cdef Status _check_lives(Detector *self, const Operation *operation, int64_t now) noexcept nogil:
    cdef bint is_any_dead = False
    cdef int rank
    if now - max(self.stalled_since, self.lives_checked_at) < LIFE_CHECK_NS:
        return PENDING
    self.lives_checked_at = now
    for rank in range(self.size):
        is_any_dead |= _awaits_dead(self, rank)
    if not is_any_dead:
        return PENDING
    # It may have left, or done its part, just before it ended.
    return check_departures(self, operation) or suspect_dead(self, operation, _awaits_dead)


cdef Status check_stall(Detector *self, const Operation *operation) noexcept nogil:
    """Call now and then while the operation does not move. Return why it never will, or PENDING."""
    cdef int64_t now = tnt_now()
    cdef PeerState *own = state_of(self, self.rank)
    if not self.stalled_since:
        self.stalled_since, self.next_warning = now, self.warning_after
        self.probed_at = self.probed_for = 0
    tnt_store_long(&own.reached, operation.sequence)
    tnt_store_long(&own.heard_at, now)
    cdef Status reason = check_departures(self, operation)
    if reason == PENDING and watches_lives(self.control):
        reason = _check_lives(self, operation, now)
    if reason != PENDING:
        return reason

    cdef int64_t waited = now - self.stalled_since, timeout = tnt_load_long(&self.timeout)
    cdef int64_t due = min(timeout or self.next_warning, self.next_warning or timeout)
    cdef int64_t lead = notice_before(due)
    cdef bint asks = due and due != self.probed_for and waited >= due - lead
    if asks:
        self.probed_for = due
    asks = asks or (self.is_setup and not self.probed_at and waited > SECOND)
    if asks:
        self.probed_at = now
    _exchange_states(self, asks)
    if not due or waited < due or now - self.probed_at < lead // 2:
        return PENDING

    cdef bint is_first = _count_missing(self, operation)
    self.diagnosis.waited = due
    if due == timeout:
        return TIMED_OUT
    self.next_warning *= 2
    tnt_store(&self.warning_is_due, is_first)
    return PENDING


cdef Status check_votes(Detector *self, const Operation *operation) noexcept nogil:
    """Return PEER_LOST if a member has begun to shrink the group, and else PENDING."""
    cdef PeerState state
    if not find_vote(self.control, votes_address(self.link), &state):
        return PENDING
    begin_diagnosis(self, operation)
    _adopt(self, &state)
    self.diagnosis.cause = <Status>state.cause if state.departure == PEER_LOST else SHRUNK
    return PEER_LOST


cdef Status check_vanished(Detector *self, int peer, int64_t *checked_at) noexcept nogil:
    """As `suspect_dead`, for a caller that asks again and again. `peer` is -1 for any."""
    cdef int64_t now = tnt_now()
    if now - checked_at[0] < LIFE_CHECK_NS:
        return PENDING
    checked_at[0] = now
    cdef bint may_be_lost = peer < 0 or has_vanished(self, peer)
    return suspect_dead(self, NULL, has_vanished) if may_be_lost else PENDING


cdef Status suspect_gpu(Detector *self) noexcept nogil:
    """For a timeout at which no rank is missing."""
    begin_diagnosis(self, NULL)
    self.diagnosis.waited = tnt_load_long(&self.timeout)
    return TIMED_OUT


cdef void clear_suspects(const Detector *self) noexcept nogil:
    cdef int rank
    for rank in range(self.size):
        set_grace(self.control, self.link.peers[rank].rank, 0)


cdef bint _is_told(const Detector *self, Status reason, int rank) noexcept nogil:
    cdef unsigned ahead = (rank - self.rank + self.size) % self.size, behind = self.size - ahead
    if _has_failed(self, rank):  # it may think this rank dead
        return True
    if self.is_shared:
        return False
    if self.control.does_not_linger:  # so no member takes its end for a death
        return True
    if self.is_setup and reason == CLOSED:
        return False
    if not (_is_orderly(reason) or self.follows):
        return True
    return not ahead & (ahead - 1) or not behind & (behind - 1)


cdef bint announce_departure(
    Detector *self, Status reason, int64_t last, bint sends_fin,
    bint is_receiving,
) noexcept nogil:
    """Tell the members that this rank takes no part beyond collective `last`.

    Return False if they know all that already.
    """
    cdef PeerState *own = state_of(self, self.rank)
    cdef bint has_written = False
    cdef int rank
    if own.departure and reason == CLOSED and last == own.last and is_receiving == own.is_receiving:
        return False
    tnt_store(&own.sends_fin, sends_fin)
    tnt_store(&own.is_receiving, is_receiving)
    own.waited, own.cause = self.diagnosis.waited, self.diagnosis.cause
    cdef bint has_suspects = reason == TIMED_OUT or _has_lost_others(reason, own.cause)
    for rank in range(self.size if has_suspects else 0):
        if self.diagnosis.suspected[rank] and own.suspected_count < MOST_SUSPECTED:
            own.suspected[own.suspected_count] = rank
        own.suspected_count += self.diagnosis.suspected[rank]
    own.suspected_count += self.diagnosis.unnamed
    tnt_store_long(&own.last, last)
    tnt_store(&own.departure, reason)
    tnt_add(&self.table.departures, 1)
    if self.is_shared:
        tnt_shared_wake(&self.paths.shared)
    for rank in range(self.size):
        if rank != self.rank and _is_told(self, reason, rank):
            _send_state(self, rank, False)
            has_written = True
    if has_written:
        progress_control(self.control)
    return True


cdef void close_detector(Detector *self, Status reason) noexcept nogil:
    """Call once, after the last `announce_departure`."""
    cdef int64_t grace_ns = GRACE_AFTER_TIMEOUT if reason == TIMED_OUT else self.timeout
    cdef int rank
    if self.size == 1:
        return
    for rank in range(self.size):
        if rank != self.rank and not tnt_load(&state_of(self, rank).departure) and (
            reason == INTERRUPTED or (reason == TIMED_OUT and self.diagnosis.suspected[rank])
        ):
            set_grace(self.control, self.link.peers[rank].rank, grace_ns)
    close_inbox(self.control, self.link.group, own_block(self.link), reason != CLOSED)
