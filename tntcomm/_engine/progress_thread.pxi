# The progress thread, which advances the queues that nobody waits for.

cdef enum:
    IDLE_NS = 1_000_000_000
    # Waking the progress thread costs more than a small request takes. So for a while after one,
    # the thread looks for work at every tick, and is not woken for the next.
    SMALL_REQUEST_BYTES = 1024 * 1024
    TICK_NS = 1_000_000
    TICKS = 20

# The queues that have work which nobody may be waiting for, in the order of their next steps.
cdef struct ProgressList:
    int lock
    tnt_queue queues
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
    return head_of(queue) != NULL or is_in_flight(&queue.paths.devices) or has_p2p(&queue.matcher)


cdef void _enlist(WorkQueue *queue) noexcept nogil:
    queue.listed = True
    tnt_push(&listed.queues, queue)
    tnt_add(&listed.count, 1)


cdef WorkQueue *_delist_first() noexcept nogil:
    cdef WorkQueue *queue = <WorkQueue *>tnt_pop(&listed.queues)
    queue.listed = False
    tnt_add(&listed.count, -1)
    return queue


cdef WorkQueue *_claim_next() noexcept nogil:
    """Become the advancer of the next queue, unless it has one or needs none."""
    cdef WorkQueue *queue = NULL
    tnt_lock(&listed.lock)
    if listed.count:
        queue = _delist_first()
        if _has_work(queue):
            _enlist(queue)
        if not queue.listed or tnt_load(&queue.waiters) or not tnt_try_lock(&queue.progress_lock):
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


cdef tnt_progress _sweep(int64_t nap) noexcept nogil:
    """Give each listed queue a step, and nap if all wait. Return TNT_DONE if none needed one."""
    cdef int count = tnt_load(&listed.count)
    cdef tnt_progress progress, swept = TNT_DONE
    cdef WorkQueue *queue
    for _ in range(count):
        queue = _claim_next()
        if queue == NULL:
            continue
        progress = _progress_once(queue, True, &nap if count == 1 else NULL)
        if progress == TNT_MOVED or swept == TNT_DONE:
            swept = progress
        stop_advancing(queue)
    if swept == TNT_WAITING:
        tnt_nap(nap)
    return swept


cdef void _idle(int *ticks_left) noexcept nogil:
    """Sleep unless there is work after all."""
    ticks_left[0] = TICKS if tnt_load(&listed.was_asked_to_tick) else max(ticks_left[0] - 1, 0)
    tnt_store(&listed.was_asked_to_tick, False)
    tnt_store(&listed.is_ticking, ticks_left[0] > 0)
    cdef uint32_t heard = tnt_listen(&listed.work)
    if _sweep(0) != TNT_DONE or tnt_load(&listed.stopping):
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
        swept = _sweep(nap)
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


cdef void run_in_background(WorkQueue *queue, bint is_urgent) noexcept nogil:
    """Work that is on a GPU's stream is not urgent, as it needs nobody in order to advance."""
    _list(queue)
    _call_thread(is_urgent)


cdef void start_in_background(WorkQueue *queue, const Operation *started) noexcept nogil:
    """A small operation is left for about a millisecond to a thread that may come to wait.

    So is any receive, and any send within a host, whose receiver can read it without this rank.
    """
    cdef bint is_far_send = started.has_input and not queue.detector.is_shared
    cdef bint is_urgent = (started.route != NULL or is_far_send) and _is_urgent(started)
    run_in_background(queue, is_urgent)


cdef void _serve_control_plane(const WorkQueue *queue) noexcept nogil:
    if allows_any_thread(queue.paths.link.transport):
        tnt_lock(&listed.lock)
        listed.control = queue.control
        _start_thread()
        tnt_unlock(&listed.lock)


cdef void answer_in_background(const WorkQueue *queue) noexcept nogil:
    """For a group that has ended. Its members may yet ask about this rank, or be owed messages."""
    if queue.detector.is_setup or (queue.detector.is_shared and not queue.matcher.uses_transport):
        return
    _serve_control_plane(queue)
    tnt_ring(&listed.work)


def _forget_thread():
    """A forked child has none, and may start a job of its own."""
    memset(&listed, 0, sizeof(listed))


os.register_at_fork(after_in_child=_forget_thread)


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
