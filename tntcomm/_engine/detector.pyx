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
    MOST_BLAMED, NEWS, Letter, close_box, collect, send_letter, send_off, set_patience,
)
from tntcomm._transport.link cimport address_letter, own_block

cdef int64_t SECOND = 1_000_000_000
cdef int64_t LONGEST_ROLL_CALL = 5 * SECOND
cdef int64_t GRACE_AFTER_TIMEOUT = 5 * SECOND


cdef size_t roster_bytes(int size) noexcept nogil:
    return sizeof(Roster) + (size - 1) * sizeof(Standing)


cdef inline bint _writes_letters(const Wires *wires) noexcept nogil:
    return wires.shared.segment == NULL


cdef inline bint _is_orderly(int departure) noexcept nogil:
    return departure == CLOSED or departure == PEER_LOST


cdef inline bint _has_failed(const Roll *roll, int rank) noexcept nogil:
    cdef int departure = tnt_load(&standing_of(roll, rank).departure)
    return departure and not _is_orderly(departure)


cdef void _write(Roll *roll, const Wires *wires, int rank, bint asks) noexcept nogil:
    cdef Letter letter
    address_letter(&letter, &wires.link, rank, NEWS)
    letter.asks, letter.standing = asks, standing_of(roll, wires.rank)[0]
    if rank != wires.rank:
        send_letter(wires.link.office, wires.link.peers[rank].rank, &letter)


cdef void _read(void *context, const Letter *letter) noexcept nogil:
    cdef Roll *roll = <Roll *>context
    cdef Standing *standing = standing_of(roll, letter.member)
    standing[0] = letter.standing
    standing.heard_at = tnt_now()
    roll.roster.departures += standing.departure != 0
    if letter.asks:
        roll.askers[letter.member] = roll.was_asked = True


cdef void read_news(Roll *roll, const Wires *wires) noexcept nogil:
    if _writes_letters(wires):
        roll.collected_at = tnt_now()
        collect(wires.link.office, wires.link.group, _read, roll)


cdef void begin_finding(Roll *roll, const Wires *wires, const Operation *operation) noexcept nogil:
    cdef char *blamed = <char *>memset(roll.finding.blamed, 0, wires.size)
    roll.finding = Finding(0, 0, 0, True, PENDING, blamed, 0)
    if operation != NULL:
        roll.finding.sequence = operation.sequence
        roll.finding.call = operation.description.words[0]
        roll.finding.has_agreed = has_agreed(wires, operation)


cdef bint _blames(const Standing *standing, int rank) noexcept nogil:
    cdef int index
    for index in range(min(standing.blamed_count, MOST_BLAMED)):
        if standing.blamed[index] == rank:
            return True
    return False


cdef void _adopt(Roll *roll, const Standing *standing) noexcept nogil:
    cdef int index, named = min(standing.blamed_count, MOST_BLAMED)
    for index in range(named):
        roll.finding.blamed[standing.blamed[index]] = True
    roll.finding.unnamed = max(roll.finding.unnamed, standing.blamed_count - named)


cdef void blame_leaver(Roll *roll, int rank, const Standing *standing) noexcept nogil:
    """One that left because it had lost others passes the blame on to them."""
    cdef int departure = tnt_load(&standing.departure)
    roll.finding.cause = <Status>(standing.cause if departure == PEER_LOST else departure)
    if departure == PEER_LOST:
        _adopt(roll, standing)
    else:
        roll.finding.blamed[rank] = True


cdef Status _hear(Roll *roll, const Wires *wires, const Operation *operation) noexcept nogil:
    """Without an operation, any departure counts that was not orderly."""
    cdef const Standing *standing
    cdef Status reason = PENDING
    cdef int rank, departure
    read_news(roll, wires)
    for rank in range(wires.size if tnt_load(&roll.roster.departures) else 0):
        standing = standing_of(roll, rank)
        departure = tnt_load(&standing.departure) if rank != wires.rank else 0
        if not departure or (
            _is_orderly(departure) if operation == NULL
            else tnt_load_long(&standing.last) >= <int64_t>operation.sequence
        ):
            continue
        if departure == TIMED_OUT and standing.blamed_count and not _blames(standing, wires.rank):
            begin_finding(roll, wires, operation)  # it waited for the same ranks as this one
            _adopt(roll, standing)
            roll.finding.waited, roll.follows = standing.waited, True
            return TIMED_OUT
        if reason == PENDING:
            begin_finding(roll, wires, operation)
        reason = PEER_LOST
        blame_leaver(roll, rank, standing)
    return reason


cdef Status hear_departures(
    Roll *roll, const Wires *wires, const Operation *operation
) noexcept nogil:
    """Return PENDING unless some member has left that does not take part in the operation."""
    return _hear(roll, wires, operation)


cdef Status hear_failures(Roll *roll, const Wires *wires) noexcept nogil:
    """Return PENDING unless some member has left that may have dropped its work on a GPU."""
    return _hear(roll, wires, NULL)


cdef bint has_failed_member(Roll *roll, const Wires *wires) noexcept nogil:
    """As `hear_failures`, but leaves the finding alone."""
    cdef int rank
    read_news(roll, wires)
    for rank in range(wires.size):
        if _has_failed(roll, rank):
            return True
    return False


cdef bint _is_missing(const Roll *roll, const Wires *wires, int rank) noexcept nogil:
    cdef const Standing *standing = standing_of(roll, rank)
    cdef int64_t ahead = tnt_load_long(&standing.reached) - roll.finding.sequence
    if wires.mover == BY_SHARED:
        return tnt_shared_is_missing(&wires.shared, rank)
    return ahead < 0 or (ahead == 0 and tnt_load_long(&standing.heard_at) < roll.asked_at)


cdef bint _count_missing(Roll *roll, const Wires *wires, const Operation *operation) noexcept nogil:
    """Return whether this is the first of the ranks that wait, which speaks for them."""
    cdef bint is_first = True
    cdef int rank
    begin_finding(roll, wires, operation)
    for rank in range(wires.size):
        roll.finding.blamed[rank] = _is_missing(roll, wires, rank)
        is_first = is_first and (rank >= wires.rank or roll.finding.blamed[rank])
    return is_first


cdef void _correspond(Roll *roll, const Wires *wires, bint asks) noexcept nogil:
    """Answer the ranks that have asked, or ask all, which answers them too."""
    cdef int rank
    if not _writes_letters(wires) or not (asks or roll.was_asked):
        return
    for rank in range(wires.size):
        if asks or roll.askers[rank]:
            _write(roll, wires, rank, asks)
    memset(roll.askers, 0, wires.size)
    roll.was_asked = False
    read_news(roll, wires)


cdef Status check_stall(Roll *roll, const Wires *wires, const Operation *operation) noexcept nogil:
    """Call now and then while the operation does not move. Return why it never will, or PENDING."""
    cdef int64_t now = tnt_now()
    cdef Standing *own = standing_of(roll, wires.rank)
    if not roll.stalled_since:
        roll.stalled_since, roll.next_warning = now, roll.warning_after
        roll.asked_at = roll.asked_for = 0
    tnt_store_long(&own.reached, operation.sequence)
    tnt_store_long(&own.heard_at, now)
    cdef Status reason = hear_departures(roll, wires, operation)
    if reason != PENDING:
        return reason

    cdef int64_t waited = now - roll.stalled_since, timeout = tnt_load_long(&roll.timeout)
    cdef int64_t due = min(timeout or roll.next_warning, roll.next_warning or timeout)
    cdef int64_t lead = min(due // 2, LONGEST_ROLL_CALL)
    cdef bint asks = due and due != roll.asked_for and waited >= due - lead
    if asks:
        roll.asked_for = due
    asks = asks or (roll.is_meeting and not roll.asked_at and waited > SECOND)
    if asks:
        roll.asked_at = now
    _correspond(roll, wires, asks)
    if not due or waited < due or now - roll.asked_at < lead // 2:
        return PENDING

    cdef bint is_first = _count_missing(roll, wires, operation)
    roll.finding.waited = due
    if due == timeout:
        return TIMED_OUT
    roll.next_warning *= 2
    tnt_store(&roll.warning_is_due, is_first)
    return PENDING


cdef Status blame_gpu(Roll *roll, const Wires *wires) noexcept nogil:
    """For a timeout at which no rank is missing."""
    begin_finding(roll, wires, NULL)
    roll.finding.waited = tnt_load_long(&roll.timeout)
    return TIMED_OUT


cdef void clear_suspects(const Wires *wires) noexcept nogil:
    cdef int rank
    for rank in range(wires.size):
        set_patience(wires.link.office, wires.link.peers[rank].rank, 0)


cdef bint _is_told(const Roll *roll, const Wires *wires, Status reason, int rank) noexcept nogil:
    cdef unsigned ahead = (rank - wires.rank + wires.size) % wires.size, behind = wires.size - ahead
    if _has_failed(roll, rank):  # it may think this rank dead
        return True
    if not _writes_letters(wires) or (roll.is_meeting and reason == CLOSED):
        return False
    if not (_is_orderly(reason) or roll.follows):
        return True
    return not ahead & (ahead - 1) or not behind & (behind - 1)


cdef bint depart(
    Roll *roll, const Wires *wires, Status reason, int64_t last, bint uses_mail, bint is_listening
) noexcept nogil:
    """Tell the members that this rank takes no part beyond collective `last`.

    Return False if they know all that already.
    """
    cdef Standing *own = standing_of(roll, wires.rank)
    cdef bint has_written = False
    cdef int rank
    if own.departure and reason == CLOSED and last == own.last and is_listening == own.is_listening:
        return False
    tnt_store(&own.uses_mail, uses_mail)
    tnt_store(&own.is_listening, is_listening)
    own.waited, own.cause = roll.finding.waited, roll.finding.cause
    for rank in range(wires.size if reason == PEER_LOST or reason == TIMED_OUT else 0):
        if roll.finding.blamed[rank] and own.blamed_count < MOST_BLAMED:
            own.blamed[own.blamed_count] = rank
        own.blamed_count += roll.finding.blamed[rank]
    own.blamed_count += roll.finding.unnamed
    tnt_store_long(&own.last, last)
    tnt_store(&own.departure, reason)
    tnt_add(&roll.roster.departures, 1)
    if not _writes_letters(wires):
        tnt_shared_wake(&wires.shared)
    for rank in range(wires.size):
        if rank != wires.rank and _is_told(roll, wires, reason, rank):
            _write(roll, wires, rank, False)
            has_written = True
    if has_written:
        send_off(wires.link.office)
    return True


cdef void close_roll(Roll *roll, const Wires *wires, Status reason) noexcept nogil:
    """Call once, after the last `depart`."""
    cdef int64_t patience = GRACE_AFTER_TIMEOUT if reason == TIMED_OUT else roll.timeout
    cdef int rank
    if wires.size == 1:
        return
    for rank in range(wires.size):
        if rank != wires.rank and not tnt_load(&standing_of(roll, rank).departure) and (
            reason == INTERRUPTED or (reason == TIMED_OUT and roll.finding.blamed[rank])
        ):
            set_patience(wires.link.office, wires.link.peers[rank].rank, patience)
    close_box(wires.link.office, wires.link.group, own_block(&wires.link), reason != CLOSED)
