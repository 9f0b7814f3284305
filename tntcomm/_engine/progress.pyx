"""Decides which thread drives each channel: one that waits for it, or else the progress thread."""

from libc.stdint cimport int64_t, uint32_t

from tntcomm._cuda.device cimport is_flying
from tntcomm._engine.matching cimport has_mail, may_carry
from tntcomm._engine.operation cimport AGREEING, PENDING, awaited_memory
from tntcomm._engine.work_queue cimport (
    advance, carry_mail, condemn, fail, gave_up, head_of, is_settled, rest, say_if_leaving,
    step_down, watch_gpu,
)
from tntcomm._native cimport (
    TNT_BACKGROUND, TNT_DONE, TNT_MANY_POLLS, TNT_MOVED, TNT_OWN_CORE, TNT_WAITING, pthread_create,
    pthread_join, pthread_t, tnt_add, tnt_back_off, tnt_backoff, tnt_bell, tnt_listen, tnt_load,
    tnt_load_long, tnt_lock, tnt_nap, tnt_now, tnt_pause, tnt_progress, tnt_ring, tnt_sleep,
    tnt_store, tnt_store_long, tnt_try_lock, tnt_unlock,
)
from tntcomm._transport.control cimport send_off
from tntcomm._transport.mpi cimport allows_any_thread, enter_background, may_progress_mpi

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
    int lacks_thread  # the system refused to start it, so the threads that wait do its work
    int stopping

cdef Rota rota


cdef inline bint _has_work(Channel *channel) noexcept nogil:
    return head_of(channel) != NULL or is_flying(&channel.wires.device) or has_mail(&channel.mail)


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


cdef inline bint _thread_does_all() noexcept nogil:
    return allows_any_thread() and not tnt_load(&rota.lacks_thread)


cdef bint lacks_progress_thread() noexcept nogil:
    return tnt_load(&rota.lacks_thread)


cdef bint runs_in_background(const Operation *operation) noexcept nogil:
    return allows_any_thread() or (operation.route != NULL and operation.route.shared)


cdef tnt_progress _take_turn(
    Channel *channel, bint in_background, bint is_stalled, int64_t *nap
) noexcept nogil:
    """Return TNT_DONE if there is nothing that this thread may do.

    It takes the `nap`, if any, where a peer can wake it.
    """
    cdef bint moved = carry_mail(channel)
    cdef Operation *head = head_of(channel)
    if head != NULL and in_background and not runs_in_background(head):
        head = NULL
    if head != NULL:
        moved |= advance(channel, head) != TNT_WAITING
    elif not may_carry(&channel.mail):
        if moved or watch_gpu(channel):
            return TNT_MOVED
        return TNT_WAITING if is_flying(&channel.wires.device) else TNT_DONE
    if moved or (is_stalled and gave_up(channel, head)):
        return TNT_MOVED
    if head != NULL and nap != NULL and nap[0]:
        rest(channel, nap[0])
        nap[0] = 0
    return TNT_WAITING


cdef tnt_progress _sweep(bint in_background, int64_t nap) noexcept nogil:
    """Give each listed channel a turn, and nap if all wait. Return TNT_DONE if none needed one."""
    cdef int count = tnt_load(&rota.count)
    cdef tnt_progress progress, swept = TNT_DONE
    cdef Channel *channel
    for _ in range(count):
        channel = _claim_next()
        if channel == NULL:
            continue
        progress = _take_turn(channel, in_background, True, &nap if count == 1 else NULL)
        if progress == TNT_MOVED or swept == TNT_DONE:
            swept = progress
        step_down(channel)
    if swept == TNT_WAITING:
        tnt_nap(nap)
    return swept


cdef void *_progress_thread(void *unused) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap = 0
    cdef uint32_t heard
    cdef tnt_progress swept
    enter_background()
    while not tnt_load(&rota.stopping):
        swept = _sweep(True, nap)
        if swept == TNT_WAITING:
            nap = tnt_back_off(&backoff, TNT_BACKGROUND, False)
            continue
        backoff, nap = tnt_backoff(0, 0), 0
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
        tnt_store(&rota.lacks_thread, not rota.has_thread)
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


cdef bint _help_others(const Channel *channel) noexcept nogil:
    """Return whether that moved anything. Before a peer comes here, it may need an answer to a
    letter, the user's own MPI messages, or a request that no other thread may advance.
    """
    if channel.wires.link.office != NULL and may_progress_mpi():
        send_off(channel.wires.link.office)
    return not _thread_does_all() and _sweep(False, 0) == TNT_MOVED


cdef void _drive(Channel *channel, Operation *awaited) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap, slice_ends = 0
    cdef unsigned moves = 0
    cdef tnt_progress progress
    cdef Operation *head = NULL
    if channel.roll.stalled_since:  # in an earlier slice
        backoff = tnt_backoff(TNT_MANY_POLLS, channel.roll.stalled_since)
    while tnt_load(&awaited.status) == PENDING:
        if head == NULL:
            head = head_of(channel)
        progress = advance(channel, head)
        if progress != TNT_WAITING:
            backoff = tnt_backoff(0, 0)
            moves += 1
            if progress == TNT_DONE and head != awaited:
                tnt_ring(&channel.turn)
                head = NULL
            if moves % MOVES_PER_CLOCK_READ == 0 and _slice_is_over(&slice_ends):
                return
            continue
        if tnt_load(&awaited.wants_location):
            return
        if has_mail(&channel.mail) and carry_mail(channel):
            backoff = tnt_backoff(0, 0)
            if gave_up(channel, head_of(channel)) or _slice_is_over(&slice_ends):
                return
            continue
        nap = tnt_back_off(&backoff, channel.manner, awaited_memory(&channel.wires) != NULL)
        if not nap:
            continue
        if gave_up(channel, head) or _slice_is_over(&slice_ends):
            return
        if not _help_others(channel):
            rest(channel, nap)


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
    cdef tnt_progress progress = TNT_MOVED if head_of(channel) == operation else TNT_DONE
    while progress != TNT_DONE and polls and operation.phase <= AGREEING:
        progress = advance(channel, operation)
        polls -= 1
        if progress == TNT_WAITING:
            tnt_pause()
    step_down(channel)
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
        step_down(channel)
    tnt_add(&channel.waiters, -1)
    return _hand_back(channel, operation)


cdef bint tend(Channel *channel, Parcel *parcel, Care care) noexcept nogil:
    """Return whether the parcel has ended. If it is AWAITED and has not, handle signals and repeat.

    The channel is let go between turns, so that a long receive holds up no other thread.
    """
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap = 0, slice_ends = 0
    cdef tnt_progress progress
    if care != STARTED:
        tnt_store(&parcel.is_watched, True)
    if tnt_load_long(&parcel.stalled_for):  # in an earlier slice
        backoff = tnt_backoff(TNT_MANY_POLLS, tnt_now() - tnt_load_long(&parcel.stalled_for))
    tnt_add(&channel.waiters, 1)
    while tnt_load(&parcel.operation.status) == PENDING:
        progress = TNT_WAITING
        if tnt_try_lock(&channel.driver):
            progress = _take_turn(channel, False, nap or care == POLLED, NULL)
            step_down(channel)
        if care == POLLED:
            _help_others(channel)
        if care != AWAITED or tnt_load(&parcel.operation.status) != PENDING:
            break
        if progress == TNT_MOVED:
            backoff = tnt_backoff(0, 0)
        nap = tnt_back_off(&backoff, channel.manner, False)
        if (nap or progress == TNT_MOVED) and _slice_is_over(&slice_ends):
            break
        if nap and not _help_others(channel):
            tnt_nap(nap)
    if care == AWAITED and not tnt_load_long(&parcel.awaited_since) and slice_ends:
        tnt_store_long(&parcel.awaited_since, slice_ends - WAIT_SLICE_NS)
    tnt_add(&channel.waiters, -1)
    return _hand_back(channel, parcel.operation)


cdef bint poll(Operation *operation) noexcept nogil:
    """Return whether the operation has ended, advancing what the progress thread may not."""
    while tnt_load(&operation.status) == PENDING:
        if _thread_does_all() or _sweep(False, 0) != TNT_MOVED:
            break
    if tnt_load(&rota.count) and not allows_any_thread():
        tnt_ring(&rota.work)
    return tnt_load(&operation.status) != PENDING


cdef bint settle(Channel *channel, Operation *operation, bint waits) noexcept nogil:
    """As `is_settled`, but look at the GPU. With `waits`, False asks for signals to be handled."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t slice_ends = 0
    while not is_settled(channel, operation):
        if tnt_try_lock(&channel.driver):
            watch_gpu(channel)
            step_down(channel)
        if not waits or _slice_is_over(&slice_ends):
            return is_settled(channel, operation)
        tnt_nap(tnt_back_off(&backoff, channel.manner, False))
    return True


cdef void announce_leaving(Channel *channel) noexcept nogil:
    """Tell the peers that no operation follows those in the queue, so that none waits for one."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    tnt_store(&channel.is_leaving, True)
    tnt_add(&channel.waiters, 1)
    while tnt_load(&channel.is_leaving):
        if tnt_try_lock(&channel.driver):
            say_if_leaving(channel)
            step_down(channel)
        else:
            tnt_nap(tnt_back_off(&backoff, TNT_BACKGROUND, False))
    tnt_add(&channel.waiters, -1)


cdef void shut_down(Channel *channel, Status reason) noexcept nogil:
    """Fail all queued and later operations. The progress thread never sees the channel again."""
    cdef Channel *other
    condemn(channel, reason)  # makes a stalled driver step down
    tnt_add(&channel.waiters, 1)
    tnt_lock(&channel.driver)
    fail(channel, reason)
    step_down(channel)
    tnt_add(&channel.waiters, -1)
    tnt_lock(&rota.lock)
    for _ in range(rota.count):
        other = _delist_first()
        if other != channel:
            _enlist(other)
    tnt_unlock(&rota.lock)
