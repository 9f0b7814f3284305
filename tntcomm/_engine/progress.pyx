"""Decides which thread drives each queue: one that waits for it, or else the progress thread."""

from tntcomm._cuda.device cimport is_in_flight
from tntcomm._engine.matching cimport has_large_messages, has_p2p, may_advance
from tntcomm._engine.operation cimport AGREEING
from tntcomm._engine.paths cimport awaited_memory
from tntcomm._engine.work_queue cimport (
    advance, advance_p2p, announce_if_leaving, fail, has_given_up, head_of, is_finished,
    release_driver, rest, revoke, watch_gpu,
)
from tntcomm._native cimport *
from tntcomm._transport.control cimport Control, progress_control
from tntcomm._transport.status cimport PENDING
from tntcomm._transport.transport cimport Transport, allows_any_thread

cdef enum:
    WAIT_SLICE_NS = 50_000_000  # `wait` returns this often, so that Python can handle signals
    MOVES_PER_CLOCK_READ = 256
    INLINE_BYTES = 32 * 1024
    INLINE_POLLS = 64
    IDLE_NS = 1_000_000_000
    # Waking the progress thread costs more than a small request takes. So for a while after one,
    # the thread looks for work at every tick, and is not woken for the next.
    SMALL_REQUEST_BYTES = 1024 * 1024
    TICK_NS = 1_000_000
    TICKS = 20

# The queues that have work which nobody may be waiting for, in the order of their next steps.
cdef struct ProgressList:
    int lock
    WorkQueue *first
    WorkQueue *last
    int count
    tnt_doorbell work
    pthread_t thread
    bint has_thread
    int lacks_thread  # the system refused to start it, so the threads that wait do its work
    int stopping
    int is_ticking, was_asked_to_tick
    Control *control  # on which it answers for the groups that this rank has closed; or NULL

cdef ProgressList listed


cdef inline bint _has_work(WorkQueue *queue) noexcept nogil:
    return head_of(queue) != NULL or is_in_flight(&queue.paths.device) or has_p2p(&queue.matcher)


cdef void _enlist(WorkQueue *queue) noexcept nogil:
    queue.listed = True
    queue.next = NULL
    if listed.first == NULL:
        listed.first = queue
    else:
        listed.last.next = queue
    listed.last = queue
    tnt_add(&listed.count, 1)


cdef WorkQueue *_delist_first() noexcept nogil:
    cdef WorkQueue *queue = listed.first
    listed.first = queue.next
    queue.listed = False
    tnt_add(&listed.count, -1)
    return queue


cdef WorkQueue *_claim_next() noexcept nogil:
    """Become the driver of the next queue, unless it has one or needs none."""
    cdef WorkQueue *queue = NULL
    tnt_lock(&listed.lock)
    if listed.first != NULL:
        queue = _delist_first()
        if _has_work(queue):
            _enlist(queue)
        if not queue.listed or tnt_load(&queue.waiters) or not tnt_try_lock(&queue.driver):
            queue = NULL
    tnt_unlock(&listed.lock)
    return queue


cdef inline bint _thread_does_all(const WorkQueue *queue) noexcept nogil:
    return allows_any_thread(queue.paths.link.transport) and not tnt_load(&listed.lacks_thread)


cdef bint _runs_in_background(const WorkQueue *queue, const Operation *operation) noexcept nogil:
    cdef bint is_shared = (
        queue.detector.is_shared if operation.route == NULL else operation.route.shared
    )
    return is_shared or allows_any_thread(queue.paths.link.transport)


cdef str explain_background(const WorkQueue *queue, const Operation *operation):
    """Return None if the progress thread will advance the operation, or else why it will not."""
    cdef const Transport *transport = queue.paths.link.transport
    if tnt_load(&listed.lacks_thread):
        return "the system refused to start tntcomm's progress thread, so requests"
    if _runs_in_background(queue, operation):
        return None
    limit, name = transport.thread_limit.decode(), transport.name.decode()
    return f"{limit}, so requests that send {name} messages"


cdef tnt_progress _progress_once(
    WorkQueue *queue, bint in_background, bint is_stalled, int64_t *nap
) noexcept nogil:
    """Return TNT_DONE if there is nothing that this thread may do.

    It takes the `nap`, if any, where a peer can wake it.
    """
    cdef bint moved = advance_p2p(queue)
    cdef Operation *head = head_of(queue)
    if head != NULL and in_background and not _runs_in_background(queue, head):
        head = NULL
    if head != NULL:
        moved |= advance(queue, head) != TNT_WAITING
    elif not may_advance(&queue.matcher):
        if moved or watch_gpu(queue):
            return TNT_MOVED
        return TNT_WAITING if is_in_flight(&queue.paths.device) else TNT_DONE
    if moved or (is_stalled and has_given_up(queue, head)):
        return TNT_MOVED
    if head != NULL and nap != NULL and nap[0]:
        rest(queue, nap[0])
        nap[0] = 0
    return TNT_WAITING


cdef tnt_progress _sweep(bint in_background, int64_t nap) noexcept nogil:
    """Give each listed queue a step, and nap if all wait. Return TNT_DONE if none needed one."""
    cdef int count = tnt_load(&listed.count)
    cdef tnt_progress progress, swept = TNT_DONE
    cdef WorkQueue *queue
    for _ in range(count):
        queue = _claim_next()
        if queue == NULL:
            continue
        progress = _progress_once(queue, in_background, True, &nap if count == 1 else NULL)
        if progress == TNT_MOVED or swept == TNT_DONE:
            swept = progress
        release_driver(queue)
    if swept == TNT_WAITING:
        tnt_nap(nap)
    return swept


cdef void _idle(int *ticks_left) noexcept nogil:
    """Sleep unless there is work after all."""
    ticks_left[0] = TICKS if tnt_load(&listed.was_asked_to_tick) else max(ticks_left[0] - 1, 0)
    tnt_store(&listed.was_asked_to_tick, False)
    tnt_store(&listed.is_ticking, ticks_left[0] > 0)
    cdef uint32_t heard = tnt_listen(&listed.work)
    if _sweep(True, 0) != TNT_DONE or tnt_load(&listed.stopping):
        tnt_sleep(&listed.work, heard, 0)
        return
    tnt_lock(&listed.lock)
    cdef Control *control = listed.control
    tnt_unlock(&listed.lock)
    cdef bint delivers = control != NULL and tnt_load(&control.undelivered)
    if delivers or (control != NULL and not ticks_left[0]):
        progress_control(control)
    tnt_sleep(&listed.work, heard, TICK_NS if delivers or ticks_left[0] else IDLE_NS)


cdef void *_progress_thread(void *unused) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap = 0
    cdef int ticks_left = 0
    cdef tnt_progress swept
    tnt_enter_background()
    while not tnt_load(&listed.stopping):
        swept = _sweep(True, nap)
        if swept == TNT_WAITING:
            nap = tnt_back_off(&backoff, TNT_BACKGROUND, False)
            continue
        backoff, nap = tnt_backoff(0, 0), 0
        if swept == TNT_DONE:
            _idle(&ticks_left)
    return NULL


cdef inline void _start_thread() noexcept nogil:
    if not listed.has_thread:
        listed.has_thread = pthread_create(&listed.thread, NULL, _progress_thread, NULL) == 0
        tnt_store(&listed.lacks_thread, not listed.has_thread)


cdef void _list(WorkQueue *queue) noexcept nogil:
    tnt_lock(&listed.lock)
    if not queue.listed and _has_work(queue):
        _enlist(queue)
    _start_thread()
    tnt_unlock(&listed.lock)


cdef inline bint _is_urgent(const Operation *operation) noexcept nogil:
    return operation.transfer.layout.bytes > SMALL_REQUEST_BYTES or operation.sync.gpu != NULL


cdef void _call_thread(bint is_urgent) noexcept nogil:
    tnt_add(&listed.was_asked_to_tick, not is_urgent)  # which is also a fence
    if is_urgent or not tnt_load(&listed.is_ticking):
        tnt_ring(&listed.work)


cdef void run_in_background(WorkQueue *queue) noexcept nogil:
    _list(queue)
    _call_thread(True)


cdef void start_in_background(WorkQueue *queue, const Operation *started) noexcept nogil:
    """A small operation is left for about a millisecond to a thread that may come to wait.

    So is any message within a host, as its receiver can read it without this rank's help.
    """
    _list(queue)
    _call_thread(_is_urgent(started) and (started.route != NULL or not queue.detector.is_shared))


cdef void _serve_control_plane(const WorkQueue *queue) noexcept nogil:
    if allows_any_thread(queue.paths.link.transport):
        tnt_lock(&listed.lock)
        listed.control = queue.paths.link.control
        _start_thread()
        tnt_unlock(&listed.lock)


cdef void answer_in_background(const WorkQueue *queue) noexcept nogil:
    """For a group that has ended. Its members may yet ask about this rank, or be owed messages."""
    if queue.detector.is_setup or (queue.detector.is_shared and not queue.matcher.uses_transport):
        return
    _serve_control_plane(queue)
    tnt_ring(&listed.work)


cdef bint deliver_owed(const WorkQueue *queue, int64_t since) noexcept nogil:
    """For a group that has ended, do what the progress thread may not, up to its timeout.

    Return whether that is over; if not, handle signals and call again.
    """
    cdef Control *control = queue.paths.link.control
    cdef tnt_backoff backoff = tnt_backoff(TNT_MANY_POLLS, since)
    cdef int64_t slice_ends = 0, timeout = tnt_load_long(&queue.detector.timeout)
    if not queue.matcher.owes_messages or _thread_does_all(queue):
        return True
    while tnt_load(&control.undelivered) and not (timeout and tnt_now() - since > timeout):
        if _slice_is_over(&slice_ends):
            return False
        progress_control(control)
        tnt_nap(min(tnt_back_off(&backoff, queue.policy, False), <int64_t>TICK_NS))
    return True


def stop_progress_thread():
    """Call once every queue is shut down. The thread starts again when it is next needed."""
    if not listed.has_thread:
        listed.control = NULL
        return
    tnt_store(&listed.stopping, True)
    tnt_ring(&listed.work)
    with nogil:
        pthread_join(listed.thread, NULL)
    listed.has_thread = listed.stopping = listed.is_ticking = False
    listed.control = NULL


cdef bint _slice_is_over(int64_t *ends) noexcept nogil:
    cdef int64_t now = tnt_now()
    if not ends[0]:
        ends[0] = now + WAIT_SLICE_NS
    return now > ends[0]


cdef bint _help_others(const WorkQueue *queue) noexcept nogil:
    """Return whether that moved anything. Before a peer comes here, it may need an answer to a
    control message, the user's own messages, or a request that no other thread may advance.
    """
    cdef const Transport *transport = queue.paths.link.transport
    cdef bint moved = False
    if transport != NULL and (
        allows_any_thread(transport) or transport.first_thread == pthread_self()
    ):
        moved = progress_control(queue.paths.link.control)
    return (not _thread_does_all(queue) and _sweep(False, 0) == TNT_MOVED) or moved


cdef void _drive(WorkQueue *queue, Operation *awaited) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap, slice_ends = 0
    cdef unsigned moves = 0
    cdef tnt_progress progress
    cdef Operation *head = NULL
    if queue.detector.stalled_since:  # in an earlier slice
        backoff = tnt_backoff(TNT_MANY_POLLS, queue.detector.stalled_since)
    while tnt_load(&awaited.status) == PENDING:
        if head == NULL:
            head = head_of(queue)
        progress = advance(queue, head)
        if progress != TNT_WAITING:
            backoff = tnt_backoff(0, 0)
            moves += 1
            if progress == TNT_DONE and head != awaited:
                tnt_ring(&queue.doorbell)
                head = NULL
            if moves % MOVES_PER_CLOCK_READ == 0 and _slice_is_over(&slice_ends):
                return
            continue
        if tnt_load(&awaited.wants_location):
            return
        if has_p2p(&queue.matcher) and advance_p2p(queue):
            backoff = tnt_backoff(0, 0)
            if has_given_up(queue, head_of(queue)) or _slice_is_over(&slice_ends):
                return
            continue
        nap = tnt_back_off(&backoff, queue.policy, awaited_memory(&queue.paths) != NULL)
        if not nap:
            continue
        if has_given_up(queue, head) or _slice_is_over(&slice_ends):
            return
        if _help_others(queue):
            backoff.since = 0  # more may follow, so the next naps are short
        else:
            rest(queue, nap)


cdef bint _hand_back(WorkQueue *queue, Operation *awaited) noexcept nogil:
    """Once the awaited operation has ended, leave the rest of the queue to the progress thread."""
    cdef bint is_urgent
    if tnt_load(&awaited.status) == PENDING:
        return False
    if tnt_load(&queue.matcher.backlogs):
        _list(queue)
        _serve_control_plane(queue)  # to which a failure would divert them
    if tnt_load(&listed.count) and _has_work(queue):
        tnt_lock(&queue.lock)
        is_urgent = queue.head != NULL and _is_urgent(queue.head)
        tnt_unlock(&queue.lock)
        _call_thread(is_urgent)
    return True


cdef inline int _inline_polls(const WorkQueue *queue, bint waits) noexcept nogil:
    return INLINE_POLLS if waits and queue.policy == TNT_OWN_CORE else 1


cdef bint try_inline(WorkQueue *queue, Operation *operation, bint waits) noexcept nogil:
    """Try to end a small operation within microseconds, for a caller who would keep the GIL."""
    cdef int polls = _inline_polls(queue, waits)
    if operation.transfer.layout.bytes > INLINE_BYTES or not operation.route.shared:
        return False
    if not tnt_try_lock(&queue.driver):
        return False
    cdef tnt_progress progress = TNT_MOVED if head_of(queue) == operation else TNT_DONE
    while progress != TNT_DONE and polls and operation.phase <= AGREEING:
        progress = advance(queue, operation)
        polls -= 1
        if progress == TNT_WAITING:
            tnt_pause()
    release_driver(queue)
    return _hand_back(queue, operation)


cdef bint try_p2p_inline(WorkQueue *queue, P2pOp *p2p, bint waits) noexcept nogil:
    """As `try_inline`. It leaves the data of large messages to `progress_p2p`."""
    cdef int polls = _inline_polls(queue, waits)
    cdef bint is_open = tnt_load(&p2p.operation.status) == PENDING
    if is_open and queue.detector.is_shared and tnt_try_lock(&queue.driver):
        while polls and p2p.operation.status == PENDING and not has_large_messages(&queue.matcher):
            polls -= 1
            if not advance_p2p(queue):
                tnt_pause()
        release_driver(queue)
    return _hand_back(queue, p2p.operation)


cdef bint wait(WorkQueue *queue, Operation *operation) noexcept nogil:
    """Return whether the operation has ended; if not, handle signals and call again."""
    cdef uint32_t heard
    cdef bint driving = False
    tnt_add(&queue.waiters, 1)
    while tnt_load(&operation.status) == PENDING:
        driving = tnt_try_lock(&queue.driver)
        if driving:
            break
        heard = tnt_listen(&queue.doorbell)
        if tnt_load(&operation.status) != PENDING or not tnt_load(&queue.driver):
            tnt_sleep(&queue.doorbell, heard, 0)
        else:
            tnt_sleep(&queue.doorbell, heard, WAIT_SLICE_NS)
            break
    if driving:
        _drive(queue, operation)
        release_driver(queue)
    tnt_add(&queue.waiters, -1)
    return _hand_back(queue, operation)


cdef tnt_progress _step_or_sleep(WorkQueue *queue, const P2pOp *p2p, int64_t nap) noexcept nogil:
    """Sleep without the driver's lock, where a rank of this host can wake this one."""
    cdef tnt_progress progress = TNT_WAITING
    cdef tnt_doorbell *doorbell = NULL
    cdef uint32_t heard = 0
    if tnt_try_lock(&queue.driver):
        if queue.matcher.mailboxes.memory != NULL and not queue.has_ended:
            tnt_add(&queue.sleepers, 1)
            doorbell = &tnt_own_mailbox(&queue.matcher.mailboxes).doorbell
            heard = tnt_listen(doorbell)
        progress = _progress_once(queue, False, True, NULL)
        release_driver(queue)
    if progress == TNT_MOVED or tnt_load(&p2p.operation.status) != PENDING or _help_others(queue):
        progress, nap = TNT_MOVED, 0
    if doorbell == NULL:
        tnt_nap(nap)
    else:
        tnt_sleep(doorbell, heard, nap)
        tnt_add(&queue.sleepers, -1)
    return progress


cdef bint progress_p2p(WorkQueue *queue, P2pOp *p2p, P2pMode mode) noexcept nogil:
    """Return whether it has ended. If it is AWAITED and has not, handle signals and repeat.

    The queue is let go between steps, so that a long receive holds up no other thread.
    """
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap = 0, slice_ends = 0
    cdef tnt_progress progress
    if mode != STARTED:
        tnt_store(&p2p.is_watched, True)
    if tnt_load_long(&p2p.stalled_for):  # in an earlier slice
        backoff = tnt_backoff(TNT_MANY_POLLS, tnt_now() - tnt_load_long(&p2p.stalled_for))
    tnt_add(&queue.waiters, 1)
    while tnt_load(&p2p.operation.status) == PENDING:
        progress = TNT_WAITING
        if nap:
            progress = _step_or_sleep(queue, p2p, nap)
        elif tnt_try_lock(&queue.driver):
            progress = _progress_once(queue, False, mode == POLLED, NULL)
            release_driver(queue)
        if mode == POLLED:
            _help_others(queue)
        if mode != AWAITED or tnt_load(&p2p.operation.status) != PENDING:
            break
        if (nap or progress == TNT_MOVED) and _slice_is_over(&slice_ends):
            break
        if progress == TNT_MOVED:
            backoff, nap = tnt_backoff(0, 0), 0
        else:
            nap = tnt_back_off(&backoff, queue.policy, queue.detector.is_shared)
    if mode == AWAITED and not tnt_load_long(&p2p.awaited_since) and slice_ends:
        tnt_store_long(&p2p.awaited_since, slice_ends - WAIT_SLICE_NS)
    tnt_add(&queue.waiters, -1)
    if mode == POLLED and tnt_load(&listed.count):  # the thread may have left the queue to this one
        _call_thread(False)
    return _hand_back(queue, p2p.operation)


cdef bint poll(WorkQueue *queue, Operation *operation) noexcept nogil:
    """Return whether the operation has ended, advancing what the progress thread may not."""
    while tnt_load(&operation.status) == PENDING:
        if _thread_does_all(queue) or _sweep(False, 0) != TNT_MOVED:
            break
    if tnt_load(&listed.count) and not allows_any_thread(queue.paths.link.transport):
        tnt_ring(&listed.work)
    return tnt_load(&operation.status) != PENDING


cdef bint wait_device(WorkQueue *queue, Operation *operation, bint waits) noexcept nogil:
    """As `is_finished`, but look at the GPU. With `waits`, False asks for signals to be handled."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t slice_ends = 0
    while not is_finished(queue, operation):
        if tnt_try_lock(&queue.driver):
            watch_gpu(queue)
            release_driver(queue)
        if not waits or _slice_is_over(&slice_ends):
            return is_finished(queue, operation)
        tnt_nap(tnt_back_off(&backoff, queue.policy, False))
    return True


cdef void announce_leaving(WorkQueue *queue) noexcept nogil:
    """Tell the peers that no operation follows those in the queue, so that none waits for one."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    tnt_store(&queue.is_leaving, True)
    tnt_add(&queue.waiters, 1)
    while tnt_load(&queue.is_leaving):
        if tnt_try_lock(&queue.driver):
            announce_if_leaving(queue)
            release_driver(queue)
        else:
            tnt_nap(tnt_back_off(&backoff, TNT_BACKGROUND, False))
    tnt_add(&queue.waiters, -1)


cdef void shut_down(WorkQueue *queue, Status reason) noexcept nogil:
    """Fail all queued and later operations. The progress thread never sees the queue again."""
    cdef WorkQueue *other
    revoke(queue, reason)  # makes a stalled driver let go
    tnt_add(&queue.waiters, 1)
    tnt_lock(&queue.driver)
    fail(queue, reason)
    release_driver(queue)
    tnt_add(&queue.waiters, -1)
    tnt_lock(&listed.lock)
    for _ in range(listed.count):
        other = _delist_first()
        if other != queue:
            _enlist(other)
    tnt_unlock(&listed.lock)
