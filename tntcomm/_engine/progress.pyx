"""Decides which thread advances each queue: one that waits for it, or else the progress thread."""

from libc.string cimport memset

from tntcomm._cuda.device cimport is_in_flight
from tntcomm._engine.control cimport Control, progress_control
from tntcomm._engine.matching cimport has_large_messages, has_p2p, may_advance, put_back
from tntcomm._engine.operation cimport AGREEING
from tntcomm._engine.paths cimport awaited_memory
from tntcomm._engine.status cimport PENDING
from tntcomm._engine.work_queue cimport (
    advance, advance_p2p, announce_if_leaving, fail, has_given_up, head_of, is_finished,
    stop_advancing, rest, revoke, wants_gpu, watch_gpu,
)
from tntcomm._native cimport *
from tntcomm._transport.transport cimport Transport, allows_any_thread, may_call

import os

include "p2p_waits.pxi"
include "progress_thread.pxi"

cdef enum:
    WAIT_SLICE_NS = 50_000_000  # `wait` returns this often, so that Python can handle signals
    MOVES_PER_CLOCK_READ = 256
    INLINE_BYTES = 32 * 1024
    INLINE_POLLS = 64


cdef tnt_progress _progress_once(
    WorkQueue *queue, bint is_stalled, int64_t *nap
) noexcept nogil:
    """Return TNT_DONE if there is nothing that this thread may do.

    It takes the `nap`, if any, where a peer can wake it.
    """
    cdef bint moved = advance_p2p(queue)
    cdef Operation *head = head_of(queue)
    if head != NULL and not (head.route.shared or may_call(queue.paths.link.transport)):
        head = NULL
    if head != NULL:
        moved |= advance(queue, head) != TNT_WAITING
    elif not may_advance(&queue.matcher):
        if moved or watch_gpu(queue):
            return TNT_MOVED
        return TNT_WAITING if is_in_flight(&queue.paths.devices) else TNT_DONE
    if moved or (is_stalled and has_given_up(queue, head)):
        return TNT_MOVED
    if head != NULL and nap != NULL and nap[0]:
        rest(queue, nap[0])
        nap[0] = 0
    return TNT_WAITING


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
        moved = progress_control(queue.control)
    return (not _thread_does_all(queue) and _sweep(0) == TNT_MOVED) or moved


cdef void _advance_until(WorkQueue *queue, Operation *awaited) noexcept nogil:
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap, slice_ends = 0
    cdef unsigned moves = 0
    cdef tnt_progress progress
    cdef Operation *head = NULL
    cdef bint is_helping = False
    if queue.detector.stalled_since:  # in an earlier slice
        backoff = tnt_backoff(TNT_MANY_POLLS, queue.detector.stalled_since)
    while tnt_load(&awaited.status) == PENDING:
        if head == NULL:
            head = head_of(queue)
        progress = advance(queue, head)
        if progress != TNT_WAITING:
            backoff, is_helping = tnt_backoff(0, 0), False
            moves += 1
            if progress == TNT_DONE and head != awaited:
                tnt_ring(&queue.doorbell)
                head = NULL
            if moves % MOVES_PER_CLOCK_READ == 0 and _slice_is_over(&slice_ends):
                return
            continue
        if tnt_load(&awaited.wants_location) or wants_gpu(queue):
            return
        if has_p2p(&queue.matcher) and advance_p2p(queue):
            backoff = tnt_backoff(0, 0)
            if has_given_up(queue, head_of(queue)) or _slice_is_over(&slice_ends):
                return
            continue
        nap = tnt_back_off(&backoff, queue.policy, awaited_memory(&queue.paths) != NULL)
        if not (nap or is_helping):
            continue
        if has_given_up(queue, head) or _slice_is_over(&slice_ends):
            return
        if _help_others(queue):  # More may follow, so every poll now looks, and naps are short.
            backoff.since, is_helping = 0, True
        elif nap:
            rest(queue, nap)


cdef bint _hand_back(WorkQueue *queue, Operation *awaited) noexcept nogil:
    """Once the awaited operation has ended, leave the rest of the queue to the progress thread."""
    cdef const Operation *head
    cdef bint is_urgent
    if tnt_load(&awaited.status) == PENDING:
        return False
    if tnt_load(&queue.matcher.backlogs):
        _list(queue)
        _serve_control_plane(queue)  # to which a failure would divert them
    if tnt_load(&listed.count) and _has_work(queue):
        tnt_lock(&queue.lock)
        head = <const Operation *>queue.operations.first
        is_urgent = head != NULL and _is_urgent(head)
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
    if not tnt_try_lock(&queue.progress_lock):
        return False
    cdef tnt_progress progress = TNT_MOVED if head_of(queue) == operation else TNT_DONE
    while progress != TNT_DONE and polls and operation.phase <= AGREEING:
        progress = advance(queue, operation)
        polls -= 1
        if progress == TNT_WAITING:
            tnt_pause()
    stop_advancing(queue)
    return _hand_back(queue, operation)


cdef bint wait(WorkQueue *queue, Operation *operation) noexcept nogil:
    """Return whether the operation has ended; if not, handle signals and call again."""
    cdef uint32_t heard
    cdef bint is_advancer = False
    tnt_add(&queue.waiters, 1)
    while tnt_load(&operation.status) == PENDING:
        is_advancer = tnt_try_lock(&queue.progress_lock)
        if is_advancer:
            break
        heard = tnt_listen(&queue.doorbell)
        if tnt_load(&operation.status) != PENDING or not tnt_load(&queue.progress_lock):
            tnt_sleep(&queue.doorbell, heard, 0)
        else:
            tnt_sleep(&queue.doorbell, heard, WAIT_SLICE_NS)
            break
    if is_advancer:
        _advance_until(queue, operation)
        stop_advancing(queue)
    tnt_add(&queue.waiters, -1)
    return _hand_back(queue, operation)


cdef bint poll(WorkQueue *queue, Operation *operation) noexcept nogil:
    """Return whether the operation has ended, advancing what the progress thread may not."""
    while tnt_load(&operation.status) == PENDING:
        if _thread_does_all(queue) or _sweep(0) != TNT_MOVED:
            break
    if tnt_load(&listed.count) and not allows_any_thread(queue.paths.link.transport):
        tnt_ring(&listed.work)
    return tnt_load(&operation.status) != PENDING


cdef bint wait_device(WorkQueue *queue, Operation *operation, bint waits) noexcept nogil:
    """As `is_finished`, but look at the GPU. With `waits`, False asks for signals to be handled."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    cdef int64_t nap, slice_ends = 0
    while not is_finished(queue, operation):
        if tnt_try_lock(&queue.progress_lock):
            # Before the peer launches its end of this, it may have to launch another message.
            if not watch_gpu(queue) and advance_p2p(queue):
                backoff = tnt_backoff(0, 0)
            stop_advancing(queue)
        if not waits or _slice_is_over(&slice_ends):
            return is_finished(queue, operation)
        nap = tnt_back_off(&backoff, queue.policy, False)
        if nap and not _help_others(queue):
            tnt_nap(nap)
    return True


cdef void announce_leaving(WorkQueue *queue) noexcept nogil:
    """Tell the peers that no operation follows those in the queue, so that none waits for one."""
    cdef tnt_backoff backoff = tnt_backoff(0, 0)
    tnt_store(&queue.is_leaving, True)
    tnt_add(&queue.waiters, 1)
    while tnt_load(&queue.is_leaving):
        if tnt_try_lock(&queue.progress_lock):
            announce_if_leaving(queue)
            stop_advancing(queue)
        else:
            tnt_nap(tnt_back_off(&backoff, TNT_BACKGROUND, False))
    tnt_add(&queue.waiters, -1)


cdef void shut_down(WorkQueue *queue, Status reason) noexcept nogil:
    """Fail all queued and later operations. The progress thread never sees the queue again."""
    cdef WorkQueue *other
    revoke(queue, reason)  # makes a stalled advancer let go
    tnt_add(&queue.waiters, 1)
    tnt_lock(&queue.progress_lock)
    fail(queue, reason)
    stop_advancing(queue)
    tnt_add(&queue.waiters, -1)
    tnt_lock(&listed.lock)
    for _ in range(listed.count):
        other = _delist_first()
        if other != queue:
            _enlist(other)
    tnt_unlock(&listed.lock)
