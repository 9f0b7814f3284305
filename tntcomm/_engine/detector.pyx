"""Keeps a group's *roll*: which members have left, and which are missing from a stalled collective.

A member that leaves says which collective is its last, so that only later ones fail. Without shared
memory it tells the members at a distance of a power of two, who fail in turn and tell theirs. One
that fails half way tells all.

Before a warning or a timeout, a waiting rank calls the roll. Only members that wait too answer.
"""

from libc.string cimport memset

from tntcomm._engine.operation cimport (
    BY_SHARED, CLOSED, INTERRUPTED, PEER_LOST, PENDING, TIMED_OUT, has_agreed,
)
from tntcomm._native cimport (
    tnt_add, tnt_load_long, tnt_shared_is_missing, tnt_shared_wake, tnt_store_long,
)
from tntcomm._transport.control cimport (
    MOST_SUSPECTED, STATE, ControlMessage, close_inbox, collect_states, progress_control,
    send_control, set_grace,
)
from tntcomm._transport.link cimport address_message, own_block

cdef int64_t SECOND = 1_000_000_000
cdef int64_t LONGEST_PROBE = 5 * SECOND
cdef int64_t GRACE_AFTER_TIMEOUT = 5 * SECOND


cdef size_t peer_table_bytes(int size) noexcept nogil:
    return sizeof(PeerTable) + (size - 1) * sizeof(PeerState)


cdef inline bint _sends_messages(const Paths *paths) noexcept nogil:
    return paths.shared.segment == NULL


cdef inline bint _is_orderly(int departure) noexcept nogil:
    return departure == CLOSED or departure == PEER_LOST


cdef inline bint _has_failed(const Detector *detector, int rank) noexcept nogil:
    cdef int departure = tnt_load(&state_of(detector, rank).departure)
    return departure and not _is_orderly(departure)


cdef void _send_state(Detector *detector, const Paths *paths, int rank, bint asks) noexcept nogil:
    cdef ControlMessage message
    address_message(&message, &paths.link, rank, STATE)
    message.asks, message.state = asks, state_of(detector, paths.rank)[0]
    if rank != paths.rank:
        send_control(paths.link.control, paths.link.peers[rank].rank, &message)


cdef void _store_state(void *context, const ControlMessage *message) noexcept nogil:
    cdef Detector *detector = <Detector *>context
    cdef PeerState *state = state_of(detector, message.member)
    state[0] = message.state
    state.heard_at = tnt_now()
    detector.table.departures += state.departure != 0
    if message.asks:
        detector.askers[message.member] = detector.was_asked = True


cdef void read_states(Detector *detector, const Paths *paths) noexcept nogil:
    if _sends_messages(paths):
        detector.collected_at = tnt_now()
        collect_states(paths.link.control, paths.link.group, _store_state, detector)


cdef void begin_diagnosis(
    Detector *detector, const Paths *paths, const Operation *operation
) noexcept nogil:
    cdef char *suspected = <char *>memset(detector.diagnosis.suspected, 0, paths.size)
    detector.diagnosis = Diagnosis(0, 0, 0, True, PENDING, suspected, 0)
    if operation != NULL:
        detector.diagnosis.sequence = operation.sequence
        detector.diagnosis.call = operation.description.words[0]
        detector.diagnosis.has_agreed = has_agreed(paths, operation)


cdef bint _suspects(const PeerState *state, int rank) noexcept nogil:
    cdef int index
    for index in range(min(state.suspected_count, MOST_SUSPECTED)):
        if state.suspected[index] == rank:
            return True
    return False


cdef void _adopt(Detector *detector, const PeerState *state) noexcept nogil:
    cdef int index, named = min(state.suspected_count, MOST_SUSPECTED)
    for index in range(named):
        detector.diagnosis.suspected[state.suspected[index]] = True
    detector.diagnosis.unnamed = max(detector.diagnosis.unnamed, state.suspected_count - named)


cdef void suspect_leaver(Detector *detector, int rank, const PeerState *state) noexcept nogil:
    """One that left because it had lost others passes the blame on to them."""
    cdef int departure = tnt_load(&state.departure)
    detector.diagnosis.cause = <Status>(state.cause if departure == PEER_LOST else departure)
    if departure == PEER_LOST:
        _adopt(detector, state)
    else:
        detector.diagnosis.suspected[rank] = True


cdef Status _find_departures(
    Detector *detector, const Paths *paths, const Operation *operation
) noexcept nogil:
    """Without an operation, any departure counts that was not orderly."""
    cdef const PeerState *state
    cdef Status reason = PENDING
    cdef int rank, departure
    read_states(detector, paths)
    for rank in range(paths.size if tnt_load(&detector.table.departures) else 0):
        state = state_of(detector, rank)
        departure = tnt_load(&state.departure) if rank != paths.rank else 0
        if not departure or (
            _is_orderly(departure) if operation == NULL
            else tnt_load_long(&state.last) >= <int64_t>operation.sequence
        ):
            continue
        if departure == TIMED_OUT and state.suspected_count and not _suspects(state, paths.rank):
            begin_diagnosis(detector, paths, operation)  # it waited for the same ranks as this one
            _adopt(detector, state)
            detector.diagnosis.waited, detector.follows = state.waited, True
            return TIMED_OUT
        if reason == PENDING:
            begin_diagnosis(detector, paths, operation)
        reason = PEER_LOST
        suspect_leaver(detector, rank, state)
    return reason


cdef Status check_departures(
    Detector *detector, const Paths *paths, const Operation *operation
) noexcept nogil:
    """Return PENDING unless some member has left that does not take part in the operation."""
    return _find_departures(detector, paths, operation)


cdef Status check_failures(Detector *detector, const Paths *paths) noexcept nogil:
    """Return PENDING unless some member has left that may have dropped its work on a GPU."""
    return _find_departures(detector, paths, NULL)


cdef bint has_failed_member(Detector *detector, const Paths *paths) noexcept nogil:
    """As `check_failures`, but leaves the diagnosis alone."""
    cdef int rank
    read_states(detector, paths)
    for rank in range(paths.size):
        if _has_failed(detector, rank):
            return True
    return False


cdef bint _is_missing(const Detector *detector, const Paths *paths, int rank) noexcept nogil:
    cdef const PeerState *state = state_of(detector, rank)
    cdef int64_t ahead = tnt_load_long(&state.reached) - detector.diagnosis.sequence
    if paths.active == BY_SHARED:
        return tnt_shared_is_missing(&paths.shared, rank)
    return ahead < 0 or (ahead == 0 and tnt_load_long(&state.heard_at) < detector.probed_at)


cdef bint _count_missing(
    Detector *detector, const Paths *paths, const Operation *operation
) noexcept nogil:
    """Return whether this is the first of the ranks that wait, which speaks for them."""
    cdef bint is_first = True
    cdef int rank
    begin_diagnosis(detector, paths, operation)
    for rank in range(paths.size):
        detector.diagnosis.suspected[rank] = _is_missing(detector, paths, rank)
        is_first = is_first and (rank >= paths.rank or detector.diagnosis.suspected[rank])
    return is_first


cdef void _exchange_states(Detector *detector, const Paths *paths, bint asks) noexcept nogil:
    """Answer the ranks that have asked, or ask all, which answers them too."""
    cdef int rank
    if not _sends_messages(paths) or not (asks or detector.was_asked):
        return
    for rank in range(paths.size):
        if asks or detector.askers[rank]:
            _send_state(detector, paths, rank, asks)
    memset(detector.askers, 0, paths.size)
    detector.was_asked = False
    read_states(detector, paths)


cdef Status check_stall(
    Detector *detector, const Paths *paths, const Operation *operation
) noexcept nogil:
    """Call now and then while the operation does not move. Return why it never will, or PENDING."""
    cdef int64_t now = tnt_now()
    cdef PeerState *own = state_of(detector, paths.rank)
    if not detector.stalled_since:
        detector.stalled_since, detector.next_warning = now, detector.warning_after
        detector.probed_at = detector.probed_for = 0
    tnt_store_long(&own.reached, operation.sequence)
    tnt_store_long(&own.heard_at, now)
    cdef Status reason = check_departures(detector, paths, operation)
    if reason != PENDING:
        return reason

    cdef int64_t waited = now - detector.stalled_since, timeout = tnt_load_long(&detector.timeout)
    cdef int64_t due = min(timeout or detector.next_warning, detector.next_warning or timeout)
    cdef int64_t lead = min(due // 2, LONGEST_PROBE)
    cdef bint asks = due and due != detector.probed_for and waited >= due - lead
    if asks:
        detector.probed_for = due
    asks = asks or (detector.is_setup and not detector.probed_at and waited > SECOND)
    if asks:
        detector.probed_at = now
    _exchange_states(detector, paths, asks)
    if not due or waited < due or now - detector.probed_at < lead // 2:
        return PENDING

    cdef bint is_first = _count_missing(detector, paths, operation)
    detector.diagnosis.waited = due
    if due == timeout:
        return TIMED_OUT
    detector.next_warning *= 2
    tnt_store(&detector.warning_is_due, is_first)
    return PENDING


cdef Status suspect_gpu(Detector *detector, const Paths *paths) noexcept nogil:
    """For a timeout at which no rank is missing."""
    begin_diagnosis(detector, paths, NULL)
    detector.diagnosis.waited = tnt_load_long(&detector.timeout)
    return TIMED_OUT


cdef void clear_suspects(const Paths *paths) noexcept nogil:
    cdef int rank
    for rank in range(paths.size):
        set_grace(paths.link.control, paths.link.peers[rank].rank, 0)


cdef bint _is_told(
    const Detector *detector, const Paths *paths, Status reason, int rank
) noexcept nogil:
    cdef unsigned ahead = (rank - paths.rank + paths.size) % paths.size, behind = paths.size - ahead
    if _has_failed(detector, rank):  # it may think this rank dead
        return True
    if not _sends_messages(paths) or (detector.is_setup and reason == CLOSED):
        return False
    if not (_is_orderly(reason) or detector.follows):
        return True
    return not ahead & (ahead - 1) or not behind & (behind - 1)


cdef bint announce_departure(
    Detector *detector, const Paths *paths, Status reason, int64_t last, bint uses_p2p,
    bint is_receiving,
) noexcept nogil:
    """Tell the members that this rank takes no part beyond collective `last`.

    Return False if they know all that already.
    """
    cdef PeerState *own = state_of(detector, paths.rank)
    cdef bint has_written = False
    cdef int rank
    if own.departure and reason == CLOSED and last == own.last and is_receiving == own.is_receiving:
        return False
    tnt_store(&own.uses_p2p, uses_p2p)
    tnt_store(&own.is_receiving, is_receiving)
    own.waited, own.cause = detector.diagnosis.waited, detector.diagnosis.cause
    for rank in range(paths.size if reason == PEER_LOST or reason == TIMED_OUT else 0):
        if detector.diagnosis.suspected[rank] and own.suspected_count < MOST_SUSPECTED:
            own.suspected[own.suspected_count] = rank
        own.suspected_count += detector.diagnosis.suspected[rank]
    own.suspected_count += detector.diagnosis.unnamed
    tnt_store_long(&own.last, last)
    tnt_store(&own.departure, reason)
    tnt_add(&detector.table.departures, 1)
    if not _sends_messages(paths):
        tnt_shared_wake(&paths.shared)
    for rank in range(paths.size):
        if rank != paths.rank and _is_told(detector, paths, reason, rank):
            _send_state(detector, paths, rank, False)
            has_written = True
    if has_written:
        progress_control(paths.link.control)
    return True


cdef void close_detector(Detector *detector, const Paths *paths, Status reason) noexcept nogil:
    """Call once, after the last `announce_departure`."""
    cdef int64_t grace_ns = GRACE_AFTER_TIMEOUT if reason == TIMED_OUT else detector.timeout
    cdef int rank
    if paths.size == 1:
        return
    for rank in range(paths.size):
        if rank != paths.rank and not tnt_load(&state_of(detector, rank).departure) and (
            reason == INTERRUPTED or (reason == TIMED_OUT and detector.diagnosis.suspected[rank])
        ):
            set_grace(paths.link.control, paths.link.peers[rank].rank, grace_ns)
    close_inbox(paths.link.control, paths.link.group, own_block(&paths.link), reason != CLOSED)
