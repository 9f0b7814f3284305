"""One turn of a group's channel: at the head of its queue, at its mail, or at its GPU.

Whichever thread holds the `driver` lock takes the turns. An operation's memory belongs to the
engine from `submit` until its status leaves PENDING, or on a GPU until it has landed.
"""

from tntcomm._cuda.device cimport (
    close_device, confirm_landing, has_landed, is_flying, watch, wind_down,
)
from tntcomm._cuda.stream cimport has_stalled
from tntcomm._engine.detector cimport (
    blame_gpu, check_stall, close_roll, depart, has_failed_member, hear_departures, hear_failures,
    may_have_news, note_movement, note_success,
)
from tntcomm._engine.matching cimport (
    abandon_mail, advance_mail, check_mail, drop_mail, hand_in, has_mail, may_carry, say_farewell,
    stop_listening,
)
from tntcomm._engine.operation cimport (
    CLOSED, GPU_FAILED, INTERRUPTED, NEW, PEER_LOST, SUCCEEDED, abandon_wires, advance_operation,
    awaited_memory, has_agreed,
)
from tntcomm._engine.timeline cimport record
from tntcomm._native cimport (
    TNT_DONE, TNT_WAITING, tnt_load, tnt_load_long, tnt_nap, tnt_now, tnt_shared, tnt_shared_sleep,
    tnt_store,
)
from tntcomm._transport.mpi cimport may_call_mpi

cdef Callback on_landing = NULL


cdef void call_on_landing(Callback callback) noexcept nogil:
    """It is called, from any thread, when a group's last work on a GPU has landed or failed."""
    global on_landing
    on_landing = callback


cdef void submit_parcel(Channel *channel, Parcel *parcel) noexcept nogil:
    """Follow this with the engine's `tend`."""
    tnt_lock(&channel.queue_lock)
    if channel.failure != PENDING:
        parcel.operation.status = channel.failure
    else:
        hand_in(&channel.mail, parcel)
    tnt_unlock(&channel.queue_lock)


cdef void _record(Channel *channel, const Operation *ended, Status status) noexcept nogil:
    cdef Event *event = &channel.event
    event.sequence, event.call = ended.sequence, ended.description.words[0]
    event.bytes, event.failed = ended.transfer.layout.bytes, status != SUCCEEDED
    event.ended = tnt_now()
    event.agreed = event.agreed or event.ended
    record(channel.events, event)


cdef void _end_head(Channel *channel, Status status) noexcept nogil:
    tnt_lock(&channel.queue_lock)
    cdef Operation *ended = channel.head
    channel.head = ended.next
    tnt_unlock(&channel.queue_lock)
    if channel.events != NULL and ended.phase != NEW:
        _record(channel, ended, status)
    tnt_store(&ended.status, status)


cdef void condemn(Channel *channel, Status reason) noexcept nogil:
    tnt_lock(&channel.queue_lock)
    if channel.failure == PENDING:
        channel.failure = reason
    tnt_unlock(&channel.queue_lock)


cdef Status _let_land(Channel *channel, Status departure) noexcept nogil:
    """Return the departure that the peers must hear of, who need to know if NCCL is aborted."""
    cdef bint has_ended = wind_down(&channel.wires.device)
    if has_failed_member(&channel.roll, &channel.wires):
        return departure
    if has_ended:
        confirm_landing(&channel.wires.device)
    return departure if has_ended else GPU_FAILED


cdef void _depart(Channel *channel, Status reason, int64_t last, bint is_listening) noexcept nogil:
    if depart(&channel.roll, &channel.wires, reason, last, channel.mail.is_used, is_listening):
        say_farewell(&channel.mail, &channel.roll, &channel.wires)


cdef void fail(Channel *channel, Status reason) noexcept nogil:
    cdef bint was_flying = is_flying(&channel.wires.device)
    if channel.has_ended:
        return
    channel.has_ended = True
    condemn(channel, reason)
    reason = channel.failure
    cdef bint is_busy = head_of(channel) != NULL or has_mail(&channel.mail)
    cdef Status departure = INTERRUPTED if reason == CLOSED and is_busy else reason
    if was_flying and (departure == CLOSED or departure == PEER_LOST):
        departure = _let_land(channel, departure)
    _depart(channel, departure, channel.completed, False)
    abandon_wires(&channel.wires, head_of(channel))
    abandon_mail(&channel.mail, &channel.wires)
    close_roll(&channel.roll, &channel.wires, departure)
    close_device(&channel.wires.device)
    while head_of(channel) != NULL:
        _end_head(channel, reason)
    drop_mail(&channel.mail, &channel.wires, reason)
    if was_flying:
        on_landing()


cdef tnt_progress _advance_timing(
    Channel *channel, Operation *head, Status *outcome
) noexcept nogil:
    cdef int64_t now = tnt_now()
    if head.phase == NEW:
        channel.event.began, channel.event.agreed = now, 0
    cdef tnt_progress progress = advance_operation(&channel.wires, head, outcome)
    if not channel.event.agreed and (outcome[0] != PENDING or has_agreed(&channel.wires, head)):
        channel.event.agreed = now
    return progress


cdef tnt_progress advance(Channel *channel, Operation *head) noexcept nogil:
    cdef Status outcome = PENDING
    cdef tnt_progress progress
    if channel.events == NULL:
        progress = advance_operation(&channel.wires, head, &outcome)
    else:
        progress = _advance_timing(channel, head, &outcome)
    if progress != TNT_WAITING:
        note_movement(&channel.roll)
    if outcome == SUCCEEDED and may_have_news(&channel.roll, &channel.wires):
        outcome = hear_departures(&channel.roll, &channel.wires, head) or SUCCEEDED
    if outcome >= PEER_LOST:
        fail(channel, outcome)
    elif progress == TNT_DONE:
        channel.completed = head.sequence
        note_success(&channel.wires)
        _end_head(channel, outcome)
    return progress


cdef bint carry_mail(Channel *channel) noexcept nogil:
    """Return whether anything moved."""
    cdef Status failure = PENDING
    if not may_carry(&channel.mail):
        return False
    cdef bint moved = advance_mail(&channel.mail, &channel.roll, &channel.wires, &failure)
    if failure != PENDING:
        fail(channel, failure)
    return moved


cdef Status _check_gpu(Channel *channel) noexcept nogil:
    """Return why the GPU's work will never land, or PENDING."""
    cdef Wires *wires = &channel.wires
    cdef int64_t timeout = tnt_load_long(&channel.roll.timeout)
    if not is_flying(&wires.device):
        return PENDING
    if not watch(&wires.device):
        return GPU_FAILED
    # Only now, because a peer that aborts NCCL lets this rank's kernels end on garbage.
    cdef Status reason = hear_failures(&channel.roll, wires)
    if reason != PENDING:
        return reason
    confirm_landing(&wires.device)
    if not is_flying(&wires.device):
        on_landing()
    elif timeout and has_stalled(&wires.device.stream, timeout):
        return blame_gpu(&channel.roll, wires)
    return PENDING


cdef bint watch_gpu(Channel *channel) noexcept nogil:
    """Return whether the channel has failed."""
    cdef Status reason = _check_gpu(channel)
    if reason != PENDING:
        fail(channel, reason)
    return reason != PENDING


cdef void say_if_leaving(Channel *channel) noexcept nogil:
    if not tnt_load(&channel.is_leaving) or (has_mail(&channel.mail) and not may_call_mpi()):
        return
    carry_mail(channel)  # the last offers go first
    stop_listening(&channel.mail)
    tnt_lock(&channel.queue_lock)
    cdef uint64_t last = channel.submitted
    cdef bint works = channel.failure == PENDING
    tnt_unlock(&channel.queue_lock)
    if works:
        _depart(channel, CLOSED, last, channel.mail.receives > 0)
    tnt_store(&channel.is_leaving, False)


cdef bint gave_up(Channel *channel, const Operation *head) noexcept nogil:
    """Fail a stalled channel if a peer that it awaits has left, or its time is up.

    `head` is NULL if only its mail is stalled.
    """
    say_if_leaving(channel)
    tnt_lock(&channel.queue_lock)
    cdef Status reason = channel.failure
    tnt_unlock(&channel.queue_lock)
    if reason == PENDING and watch_gpu(channel):
        return True
    if reason == PENDING and head != NULL:
        reason = check_stall(&channel.roll, &channel.wires, head)
    if reason == PENDING and may_carry(&channel.mail):
        reason = check_mail(&channel.mail, &channel.roll, &channel.wires)
    if reason != PENDING:
        fail(channel, reason)
    return reason != PENDING


cdef void rest(Channel *channel, int64_t nanoseconds) noexcept nogil:
    cdef tnt_shared *shared = awaited_memory(&channel.wires)
    if shared != NULL:
        tnt_shared_sleep(shared, nanoseconds)
    else:
        tnt_nap(nanoseconds)


cdef bint is_settled(Channel *channel, Operation *operation) noexcept nogil:
    """Return whether an operation that has ended is over on the GPU too.

    If the group failed before it landed, the operation fails after all.
    """
    cdef bint is_open = tnt_load(&channel.wires.device.attached)  # first: it may yet land
    if operation.status != SUCCEEDED or has_landed(&channel.wires.device, &operation.visit):
        return True
    if not is_open:
        tnt_store(&operation.status, channel.failure)
    return not is_open
