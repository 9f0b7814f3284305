"""Advances each group's queue of operations, in a waiting thread or in the progress thread.

Whichever thread holds a channel's `driver` lock advances it. An operation's memory belongs to the
engine from `submit` until its status leaves PENDING, or on a GPU until it has landed.
"""

from libc.stdint cimport int64_t, uint32_t

from tntcomm._cuda.device cimport (
    close_device, confirm_landing, has_landed, is_flying, watch, wind_down,
)
from tntcomm._native cimport (
    TNT_BACKGROUND, TNT_DONE, TNT_MANY_POLLS, TNT_MOVED, TNT_OWN_CORE, TNT_WAITING, tnt_add,
    tnt_back_off, tnt_backoff, tnt_listen, tnt_load, tnt_load_long, tnt_lock, tnt_mix, tnt_nap,
    tnt_now, tnt_pause, tnt_progress, tnt_ring, tnt_shared_sleep, tnt_sleep, tnt_store,
    tnt_try_lock, tnt_unlock,
)
from tntcomm._operation cimport (
    AGREEING, BY_SHARED, CLOSED, GPU_FAILED, INTERRUPTED, NEW, PEER_LOST, PENDING,
    SUCCEEDED, advance_operation, has_agreed,
)
from tntcomm._roll cimport (
    blame_gpu, check_stall, close_roll, depart, has_failed_member, hear_departures, hear_failures,
    may_have_news, note_movement, note_success,
)
from tntcomm._timeline cimport record
from tntcomm._transport.mpi cimport allows_any_thread, enter_background, keep_progressing

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, const void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)

cdef enum:
    WAIT_SLICE_NS = 50_000_000  # `wait` returns this often, so that Python can handle signals
    MOVES_PER_CLOCK_READ = 256
    HURRIED_BYTES = 32 * 1024
    HURRIED_POLLS = 64
    IDLE_NS = 1_000_000_000

# The channels with queued work that nobody may be waiting for, in the order of their next turns.
cdef struct Rota:
    int lock
    Channel *first
    Channel *last
    int count
    tnt_bell work
    pthread_t thread
    bint has_thread
    int stopping

cdef Rota rota
cdef Callback on_landing = NULL


cdef void call_on_landing(Callback callback) noexcept nogil:
    """It is called, from any thread, when a group's last work on a GPU has landed or failed."""
    global on_landing
    on_landing = callback


cdef void submit(Channel *channel, Operation *operation) noexcept nogil:
    """Queue the operation. Follow this with `wait` or `run_in_background`."""
    tnt_lock(&channel.queue_lock)
    channel.submitted += 1
    operation.sequence = channel.submitted
    operation.header.call = tnt_mix(operation.header.call, operation.sequence)
    if channel.failure != PENDING:
        operation.status = channel.failure
    elif channel.head == NULL:
        channel.head = channel.tail = operation
    else:
        channel.tail.next = operation
        channel.tail = operation
    tnt_unlock(&channel.queue_lock)


cdef Operation *_head(Channel *channel) noexcept nogil:
    tnt_lock(&channel.queue_lock)
    cdef Operation *head = channel.head
    tnt_unlock(&channel.queue_lock)
    return head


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


cdef void _condemn(Channel *channel, Status reason) noexcept nogil:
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


cdef void _fail(Channel *channel, Status reason) noexcept nogil:
    cdef bint was_flying = is_flying(&channel.wires.device)
    if channel.has_ended:
        return
    channel.has_ended = True
    _condemn(channel, reason)
    reason = channel.failure
    cdef Status departure = INTERRUPTED if reason == CLOSED and _head(channel) != NULL else reason
    if was_flying and (departure == CLOSED or departure == PEER_LOST):
        departure = _let_land(channel, departure)
    depart(&channel.roll, &channel.wires, departure, channel.completed)
    close_roll(&channel.roll, &channel.wires, departure)
    close_device(&channel.wires.device)
    while _head(channel) != NULL:
        _end_head(channel, reason)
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


cdef tnt_progress _advance(Channel *channel, Operation *head) noexcept nogil:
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
        _fail(channel, outcome)
    elif progress == TNT_DONE:
        channel.completed = head.sequence
        note_success(&channel.roll, &channel.wires)
        _end_head(channel, outcome)
    return progress


cdef Status _check_gpu(Channel *channel, int64_t now) noexcept nogil:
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
    elif timeout and now - wires.device.stream.moved_at > timeout:
        return blame_gpu(&channel.roll, wires)
    return PENDING


cdef bint _watch_gpu(Channel *channel) noexcept nogil:
    """Return whether the channel has failed."""
    cdef Status reason = _check_gpu(channel, tnt_now())
    if reason != PENDING:
        _fail(channel, reason)
    return reason != PENDING


cdef void _say_if_leaving(Channel *channel) noexcept nogil:
    if not tnt_load(&channel.is_leaving):
        return
    tnt_lock(&channel.queue_lock)
    cdef uint64_t last = channel.submitted
    cdef bint works = channel.failure == PENDING
    tnt_unlock(&channel.queue_lock)
    if works:
        depart(&channel.roll, &channel.wires, CLOSED, last)
    tnt_store(&channel.is_leaving, False)


cdef bint _gave_up(Channel *channel, const Operation *head) noexcept nogil:
    """Fail a stalled channel if a peer that it awaits has left, or its time is up."""
    _say_if_leaving(channel)
    tnt_lock(&channel.queue_lock)
    cdef Status reason = channel.failure
    tnt_unlock(&channel.queue_lock)
    if reason == PENDING and _watch_gpu(channel):
        return True
    reason = reason or check_stall(&channel.roll, &channel.wires, head)
    if reason != PENDING:
        _fail(channel, reason)
    return reason != PENDING


cdef void _rest(Channel *channel, int64_t nanoseconds) noexcept nogil:
    if channel.wires.mover == BY_SHARED:
        tnt_shared_sleep(&channel.wires.shared, nanoseconds)
    else:
        tnt_nap(nanoseconds)


cdef void _step_down(Channel *channel) noexcept nogil:
    # Under the queue's lock, so that `shut_down` cannot let the channel be freed before the ring.
    tnt_lock(&channel.queue_lock)
    tnt_unlock(&channel.driver)
    tnt_ring(&channel.turn)
    tnt_unlock(&channel.queue_lock)


cdef inline bint _has_work(Channel *channel) noexcept nogil:
    return _head(channel) != NULL or is_flying(&channel.wires.device)


cdef void _enlist(Channel *channel) noexcept nogil:
    channel.listed = True
    channel.next = NULL
    if rota.first == NULL:
        rota.first = channel
    else:
        rota.last.next = channel
    rota.last = channel
    tnt_add(&rota.count, 1)


cdef Channel *_delist_first() noexcept nogil:
    cdef Channel *channel = rota.first
    rota.first = channel.next
    channel.listed = False
    tnt_add(&rota.count, -1)
    return channel


cdef Channel *_claim_next() noexcept nogil:
    """Become the driver of the channel whose turn it is, unless it has one or needs none."""
    cdef Channel *channel = NULL
    tnt_lock(&rota.lock)
    if rota.first != NULL:
        channel = _delist_first()
        if _has_work(channel):
            _enlist(channel)
        if not channel.listed or tnt_load(&channel.waiters) or not tnt_try_lock(&channel.driver):
            channel = NULL
    tnt_unlock(&rota.lock)
    return channel


cdef bint runs_in_background(const Operation *operation) noexcept nogil:
    return operation.route.shared or allows_any_thread()


cdef tnt_progress _sweep(bint in_background, int64_t rest) noexcept nogil:
    """Give each listed channel a turn. Return TNT_DONE if none needed one.

    A lone channel with nothing to do sleeps for `rest`, so that its peers can wake this thread.
    """
    cdef int count = tnt_load(&rota.count)
    cdef tnt_progress swept = TNT_DONE
    cdef Channel *channel
    cdef Operation *head
    for _ in range(count):
        channel = _claim_next()
        if channel == NULL:
            continue
        head = _head(channel)
        if head != NULL and (not in_background or runs_in_background(head)):
            if _advance(channel, head) != TNT_WAITING or _gave_up(channel, head):
                swept = TNT_MOVED
            elif swept == TNT_DONE:
                swept = TNT_WAITING
                if rest and count == 1:
                    _rest(channel, rest)
                    rest = 0
        elif not _watch_gpu(channel) and is_flying(&channel.wires.device) and swept == TNT_DONE:
            swept = TNT_WAITING
        _step_down(channel)
    if swept == TNT_WAITING:
        tnt_nap(rest)
    return swept


cdef void *_progress_thread(void *unused) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t rest = 0
    cdef uint32_t heard
    cdef tnt_progress swept
    enter_background()
    while not tnt_load(&rota.stopping):
        swept = _sweep(True, rest)
        if swept == TNT_WAITING:
            rest = tnt_back_off(&backoff, TNT_BACKGROUND)
            continue
        backoff, rest = tnt_backoff(0, 0), 0
        if swept == TNT_DONE:
            heard = tnt_listen(&rota.work)
            if _sweep(True, 0) == TNT_DONE and not tnt_load(&rota.stopping):
                tnt_sleep(&rota.work, heard, IDLE_NS)
            else:
                tnt_sleep(&rota.work, heard, 0)
    return NULL


cdef void run_in_background(Channel *channel) noexcept nogil:
    tnt_lock(&rota.lock)
    if not channel.listed and _has_work(channel):
        _enlist(channel)
    if not rota.has_thread:
        rota.has_thread = pthread_create(&rota.thread, NULL, _progress_thread, NULL) == 0
    tnt_unlock(&rota.lock)
    tnt_ring(&rota.work)


def stop_progress_thread():
    """Call once every channel is shut down. The thread starts again when it is next needed."""
    if not rota.has_thread:
        return
    tnt_store(&rota.stopping, True)
    tnt_ring(&rota.work)
    with nogil:
        pthread_join(rota.thread, NULL)
    rota.has_thread = rota.stopping = False


cdef bint _slice_is_over(int64_t *ends) noexcept nogil:
    cdef int64_t now = tnt_now()
    if not ends[0]:
        ends[0] = now + WAIT_SLICE_NS
    return now > ends[0]


cdef void _drive(Channel *channel, Operation *awaited) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t rest, slice_ends = 0
    cdef unsigned moves = 0
    cdef tnt_progress progress
    cdef Operation *head = NULL
    if channel.roll.stalled_since:  # in an earlier slice
        backoff = tnt_backoff(TNT_MANY_POLLS, channel.roll.stalled_since)
    while tnt_load(&awaited.status) == PENDING:
        if head == NULL:
            head = _head(channel)
        progress = _advance(channel, head)
        if progress != TNT_WAITING:
            backoff = tnt_backoff(0, 0)
            moves += 1
            if progress == TNT_DONE and head != awaited:
                tnt_ring(&channel.turn)
                head = NULL
            if moves % MOVES_PER_CLOCK_READ == 0 and _slice_is_over(&slice_ends):
                return
            continue
        rest = tnt_back_off(&backoff, channel.manner)
        if not rest:
            continue
        if _gave_up(channel, head) or _slice_is_over(&slice_ends):
            return
        keep_progressing()
        # The peers may first need a request of another group that no other thread may advance.
        if allows_any_thread() or _sweep(False, 0) != TNT_MOVED:
            _rest(channel, rest)


cdef bint _hand_back(Channel *channel, Operation *awaited) noexcept nogil:
    """Once the awaited operation has ended, leave the rest of the queue to the progress thread."""
    if tnt_load(&awaited.status) == PENDING:
        return False
    if tnt_load(&rota.count) and _has_work(channel):
        tnt_ring(&rota.work)
    return True


cdef bint hurry(Channel *channel, Operation *operation) noexcept nogil:
    """Try to end a small operation within microseconds, for a caller who would keep the GIL."""
    cdef int polls = HURRIED_POLLS if channel.manner == TNT_OWN_CORE else 1
    if operation.transfer.layout.bytes > HURRIED_BYTES or not operation.route.shared:
        return False
    if not tnt_try_lock(&channel.driver):
        return False
    cdef tnt_progress progress = TNT_MOVED if _head(channel) == operation else TNT_DONE
    while progress != TNT_DONE and polls and operation.phase <= AGREEING:
        progress = _advance(channel, operation)
        polls -= 1
        if progress == TNT_WAITING:
            tnt_pause()
    _step_down(channel)
    return _hand_back(channel, operation)


cdef bint wait(Channel *channel, Operation *operation) noexcept nogil:
    """Return whether the operation has ended; if not, handle signals and call again."""
    cdef uint32_t heard
    cdef bint driving = False
    tnt_add(&channel.waiters, 1)
    while tnt_load(&operation.status) == PENDING:
        driving = tnt_try_lock(&channel.driver)
        if driving:
            break
        heard = tnt_listen(&channel.turn)
        if tnt_load(&operation.status) != PENDING or not tnt_load(&channel.driver):
            tnt_sleep(&channel.turn, heard, 0)
        else:
            tnt_sleep(&channel.turn, heard, WAIT_SLICE_NS)
            break
    if driving:
        _drive(channel, operation)
        _step_down(channel)
    tnt_add(&channel.waiters, -1)
    return _hand_back(channel, operation)


cdef bint poll(Operation *operation) noexcept nogil:
    """Return whether the operation has ended, advancing what the progress thread may not."""
    while tnt_load(&operation.status) == PENDING:
        if allows_any_thread() or _sweep(False, 0) != TNT_MOVED:
            break
    if tnt_load(&rota.count) and not allows_any_thread():
        tnt_ring(&rota.work)
    return tnt_load(&operation.status) != PENDING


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


cdef bint settle(Channel *channel, Operation *operation, bint waits) noexcept nogil:
    """As `is_settled`, but look at the GPU. With `waits`, False asks for signals to be handled."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t slice_ends = 0
    while not is_settled(channel, operation):
        if tnt_try_lock(&channel.driver):
            _watch_gpu(channel)
            _step_down(channel)
        if not waits or _slice_is_over(&slice_ends):
            return is_settled(channel, operation)
        tnt_nap(tnt_back_off(&backoff, channel.manner))
    return True


cdef void announce_leaving(Channel *channel) noexcept nogil:
    """Tell the peers that no operation follows those in the queue, so that none waits for one."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    tnt_store(&channel.is_leaving, True)
    tnt_add(&channel.waiters, 1)
    while tnt_load(&channel.is_leaving):
        if tnt_try_lock(&channel.driver):
            _say_if_leaving(channel)
            _step_down(channel)
        else:
            tnt_nap(tnt_back_off(&backoff, TNT_BACKGROUND))
    tnt_add(&channel.waiters, -1)


cdef void shut_down(Channel *channel, Status reason) noexcept nogil:
    """Fail all queued and later operations. The progress thread never sees the channel again."""
    cdef Channel *other
    _condemn(channel, reason)  # makes a stalled driver step down
    tnt_add(&channel.waiters, 1)
    tnt_lock(&channel.driver)
    _fail(channel, reason)
    _step_down(channel)
    tnt_add(&channel.waiters, -1)
    tnt_lock(&rota.lock)
    for _ in range(rota.count):
        other = _delist_first()
        if other != channel:
            _enlist(other)
    tnt_unlock(&rota.lock)
