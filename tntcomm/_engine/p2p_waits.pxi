# How a thread waits for a send or receive.


cdef bint try_p2p_inline(WorkQueue *queue, P2pOp *p2p, bint waits) noexcept nogil:
    """As `try_inline`. It leaves the data of large messages to `progress_p2p`."""
    cdef int polls = _inline_polls(queue, waits)
    cdef bint is_open = tnt_load(&p2p.operation.status) == PENDING
    if is_open and queue.detector.is_shared and tnt_try_lock(&queue.progress_lock):
        while polls and p2p.operation.status == PENDING and not has_large_messages(&queue.matcher):
            polls -= 1
            if not advance_p2p(queue):
                tnt_pause()
        stop_advancing(queue)
    return _hand_back(queue, p2p.operation)


cdef tnt_progress _step_or_sleep(WorkQueue *queue, const P2pOp *p2p, int64_t nap) noexcept nogil:
    """Sleep without the progress lock, where a rank of this host can wake this one."""
    cdef tnt_progress progress = TNT_WAITING
    cdef tnt_doorbell *doorbell = NULL
    cdef uint32_t heard = 0
    if tnt_try_lock(&queue.progress_lock):
        if queue.matcher.mailboxes.memory != NULL and not queue.has_ended:
            tnt_add(&queue.sleepers, 1)
            doorbell = &tnt_own_mailbox(&queue.matcher.mailboxes).doorbell
            heard = tnt_listen(doorbell)
        progress = _progress_once(queue, True, NULL)
        stop_advancing(queue)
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
        elif tnt_try_lock(&queue.progress_lock):
            progress = _progress_once(queue, mode == POLLED, NULL)
            stop_advancing(queue)
        if mode == POLLED:
            _help_others(queue)
        if mode != AWAITED or tnt_load(&p2p.operation.status) != PENDING or wants_gpu(queue):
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


cdef void return_message(WorkQueue *queue, const P2pOp *receive, const char *data) noexcept nogil:
    """As `put_back`, for any thread."""
    tnt_add(&queue.waiters, 1)
    tnt_lock(&queue.progress_lock)
    if not queue.has_ended:
        put_back(&queue.matcher, receive, data)
    stop_advancing(queue)
    tnt_add(&queue.waiters, -1)


cdef bint deliver_owed(const WorkQueue *queue, int64_t since) noexcept nogil:
    """For a group that has ended, do what the progress thread may not, up to its timeout.

    Return whether that is over; if not, handle signals and call again.
    """
    cdef Control *control = queue.control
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
