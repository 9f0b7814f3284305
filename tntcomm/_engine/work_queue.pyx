"""One step of a group's work: its first queued operation, its sends and receives, or its GPU.

Only the *advancer*, the thread that holds the queue's `progress_lock`, takes steps.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memset

from tntcomm._cuda.device cimport (
    WHOLE_GROUP, Device, Devices, add_device, any_waits_for_peers, await_last_launches,
    close_devices, confirm_completion, follow_remains, has_stalled, has_work_in_flight,
    is_in_flight, may_spoil_peers, release_remains, waits_for_peers, watch, wind_down,
)
from tntcomm._cuda.stream_sync cimport drain, is_done_on_gpu
from tntcomm._diagnostics.timeline cimport record
from tntcomm._engine.control cimport ControlPlane
from tntcomm._engine.detector cimport (
    LIFE_CHECK_NS, PeerTable, announce_departure, check_departures, check_stall, check_vanished,
    check_votes, close_detector, has_failed_member, has_lost_member, has_vanished, is_dead,
    may_be_revoked, may_have_departures, note_movement, note_success, peer_table_bytes,
    state_of, suspect_dead, suspect_gpu,
)
from tntcomm._engine.matching cimport (
    abandon_matcher, add_p2p, advance_matcher, cancel_posted, check_matcher, divert_backlogs,
    fail_matcher, free_matcher, has_p2p, may_advance, open_matcher, send_fins,
)
from tntcomm._engine.operation cimport NEW
from tntcomm._engine.paths cimport awaited_memory, has_agreed
from tntcomm._engine.phases cimport abandon_paths, advance_operation, release_paths
from tntcomm._engine.status cimport (
    CLOSED, GPU_FAILED, INTERRUPTED, PEER_LOST, SUCCEEDED, TRANSPORT_FAILED, WRONG_THREAD,
)
from tntcomm._transport.leases cimport on_release
from tntcomm._transport.link cimport Link, Peer, own_block
from tntcomm._transport.transport cimport may_call

cdef double LONGEST_TIMEOUT = 1e9  # in nanoseconds it still fits 64 bits


cdef int64_t _nanoseconds(double seconds) noexcept nogil:
    return <int64_t>max(min(seconds, LONGEST_TIMEOUT) * 1e9, 1.0) if seconds > 0 else 0


cdef size_t _mailboxes_at(int size) noexcept:
    return tnt_round_up(tnt_shared_bytes(size) + peer_table_bytes(size), 2 * TNT_LINE)


def segment_bytes(int size):
    """Return how much of a host's segment must be reserved, and the length of all of it.

    It holds the slots of the collectives, the members' states, the mailboxes and the channels.
    """
    cdef size_t reserved = _mailboxes_at(size) + tnt_mailboxes_bytes(size)
    return reserved, reserved + tnt_channels_bytes(size)


cdef int open_queue(
    WorkQueue *queue, Router router, tuple ranks, blocks, uint64_t identity, Mapping segment,
    Offload *offload, context,
) except -1:
    cdef ControlPlane plane = context.control
    cdef Detector *detector = &queue.detector
    cdef Link *link = &queue.paths.link
    cdef int size = router.size
    queue.paths.rank = link.rank = detector.rank = queue.matcher.rank = router.rank
    queue.paths.size = detector.size = queue.matcher.size = size
    detector.paths, queue.matcher.detector = &queue.paths, detector
    detector.link = queue.matcher.link = link
    detector.is_shared, detector.is_setup = router.is_shared, blocks is None
    link.peers = <Peer *>calloc(size, sizeof(Peer))
    detector.diagnosis.suspected, detector.askers = <char *>calloc(size, 1), <char *>calloc(size, 1)
    if router.is_shared:
        detector.table = <PeerTable *>(segment.memory + tnt_shared_bytes(size))
    else:
        detector.table = <PeerTable *>calloc(1, peer_table_bytes(size))
    if not (link.peers and detector.diagnosis.suspected and detector.askers and detector.table):
        raise MemoryError
    for member, in_job in enumerate(ranks):
        link.peers[member] = Peer(in_job, 0 if blocks is None else blocks[member])
    neighbours = router.hosts.members[router.hosts.of[router.rank]]
    mailboxes = <char *>NULL if segment is None else segment.memory + _mailboxes_at(len(neighbours))
    open_matcher(&queue.matcher, mailboxes, neighbours, context.settings.single_copy)
    link.group, queue.paths.offload = identity, offload
    if plane is not None:
        queue.control = detector.control = queue.matcher.control = &plane.control
        link.transport, link.tunnel = plane.control.transport, &plane.control.tunnel
        link.lease = &plane.control.leases.by_block[own_block(link)]
    queue.policy = TNT_OVERSUBSCRIBED if context.oversubscribed else TNT_OWN_CORE
    queue.matcher.devices = &queue.paths.devices
    queue.paths.devices.survives, queue.paths.devices.timeout = context.survives, &detector.timeout
    queue.paths.devices.job_rank = ranks[router.rank]
    add_device(&queue.paths.devices, &queue.paths.device, router.rank, size, WHOLE_GROUP, 0)
    set_timeout(queue, context.settings.timeout)
    detector.warning_after = _nanoseconds(context.settings.stall_warning)
    router.connect(
        &queue.paths, NULL if segment is None else segment.memory, context.settings.single_copy,
        context.oversubscribed,
    )
    return 0


cdef void close_queue(WorkQueue *queue) noexcept nogil:
    """Its segment may then be unmapped."""
    while tnt_load(&queue.sleepers):
        tnt_ring(&tnt_own_mailbox(&queue.matcher.mailboxes).doorbell)
        tnt_nap(10_000)
    if queue.paths.offload != NULL:
        queue.paths.offload.close(queue.paths.offload)
    queue.paths.shared.segment = NULL


cdef bint vacate(WorkQueue *queue, char *segment) noexcept nogil:
    """Call after `close_queue`. If this returns True on all members, the segment is as new."""
    cdef Detector *detector = &queue.detector
    if not detector.is_shared or detector.size == 1:
        return False
    if state_of(detector, detector.rank).departure != CLOSED:
        return False
    if tnt_add(&detector.table.vacated, 1) == detector.size:
        tnt_shared_clear(segment, detector.size)
        tnt_clear_mailboxes(&queue.matcher.mailboxes)
        memset(detector.table, 0, peer_table_bytes(detector.size))
    return True


cdef void free_queue(WorkQueue *queue) noexcept nogil:
    free(NULL if queue.detector.is_shared else queue.detector.table)
    free(queue.detector.diagnosis.suspected)
    free(queue.detector.askers)
    free(queue.paths.link.peers)
    free_matcher(&queue.matcher)
    release_paths(&queue.paths)


cdef void record_queue(WorkQueue *queue, Events *events, int group) noexcept nogil:
    queue.event.group, queue.events = group, events


cdef void set_timeout(WorkQueue *queue, double seconds) noexcept nogil:
    tnt_store_long(&queue.detector.timeout, _nanoseconds(seconds))


cdef void submit_p2p(WorkQueue *queue, P2pOp *p2p) noexcept nogil:
    """Follow this with `progress_p2p`."""
    p2p.next_warning = queue.detector.warning_after
    if not (queue.detector.is_shared or may_call(queue.paths.link.transport)):
        revoke(queue, WRONG_THREAD)
    tnt_lock(&queue.lock)
    if queue.failure != PENDING:
        p2p.operation.status = queue.failure
    else:
        add_p2p(&queue.matcher, p2p)
    tnt_unlock(&queue.lock)


cdef void _record(WorkQueue *queue, const Operation *ended, Status status) noexcept nogil:
    cdef Event *event = &queue.event
    event.sequence, event.call = ended.sequence, ended.description.words[0]
    event.bytes, event.failed = ended.transfer.layout.bytes, status != SUCCEEDED
    event.ended = tnt_now()
    event.agreed = event.agreed or event.ended
    record(queue.events, event)


cdef void _end_head(WorkQueue *queue, Status status) noexcept nogil:
    tnt_lock(&queue.lock)
    cdef Operation *ended = <Operation *>tnt_pop(&queue.operations)
    tnt_unlock(&queue.lock)
    if queue.events != NULL and ended.phase != NEW:
        _record(queue, ended, status)
    tnt_store(&ended.status, status)


cdef void revoke(WorkQueue *queue, Status reason) noexcept nogil:
    tnt_lock(&queue.lock)
    if queue.failure == PENDING:
        queue.failure = reason
    tnt_unlock(&queue.lock)


cdef Status _let_gpu_finish(WorkQueue *queue, Status departure) noexcept nogil:
    """Return the departure that the peers must hear of, who need to know of aborted kernels."""
    cdef Device *device = queue.paths.devices.first
    cdef bint is_done = wind_down(&queue.paths.devices)
    if has_failed_member(&queue.detector, WHOLE_GROUP):
        return departure
    while is_done and device != NULL:
        confirm_completion(device)
        device = device.next
    return departure if is_done else GPU_FAILED


cdef void _depart(WorkQueue *queue, Status reason, int64_t last, bint is_receiving) noexcept nogil:
    cdef bint sends_fin = queue.matcher.uses_transport
    if announce_departure(&queue.detector, reason, last, sends_fin, is_receiving):
        send_fins(&queue.matcher)


cdef void fail(WorkQueue *queue, Status reason) noexcept nogil:
    cdef bint was_in_flight = is_in_flight(&queue.paths.devices)
    if queue.has_ended:
        return
    queue.has_ended = True
    if reason == TRANSPORT_FAILED:
        reason = suspect_dead(&queue.detector, head_of(queue), is_dead) or reason
    elif reason == GPU_FAILED and any_waits_for_peers(&queue.paths.devices):
        reason = suspect_dead(&queue.detector, head_of(queue), has_vanished) or reason
    revoke(queue, reason)
    reason = queue.failure
    divert_backlogs(&queue.matcher)
    cdef bint is_busy = head_of(queue) != NULL or has_p2p(&queue.matcher)
    cdef Status departure = INTERRUPTED if reason == CLOSED and is_busy else reason
    if was_in_flight and (departure == CLOSED or departure == PEER_LOST):
        departure = _let_gpu_finish(queue, departure)
    if departure == PEER_LOST and may_spoil_peers(&queue.paths.devices):
        departure = GPU_FAILED  # the abort may spoil the peers' results
    _depart(queue, departure, queue.completed, False)
    abandon_paths(&queue.paths, head_of(queue))
    abandon_matcher(&queue.matcher)
    cdef bint is_lost = any_waits_for_peers(&queue.paths.devices) and has_lost_member(
        &queue.detector
    )
    close_detector(&queue.detector, departure)
    close_devices(&queue.paths.devices, is_lost)
    while head_of(queue) != NULL:
        _end_head(queue, reason)
    fail_matcher(&queue.matcher, reason)
    if was_in_flight:
        on_release()


cdef tnt_progress _advance_timing(
    WorkQueue *queue, Operation *head, Status *outcome
) noexcept nogil:
    cdef int64_t now = tnt_now()
    if head.phase == NEW:
        queue.event.began, queue.event.agreed = now, 0
    cdef tnt_progress progress = advance_operation(&queue.paths, head, outcome)
    if not queue.event.agreed and (outcome[0] != PENDING or has_agreed(&queue.paths, head)):
        queue.event.agreed = now
    return progress


cdef tnt_progress advance(WorkQueue *queue, Operation *head) noexcept nogil:
    cdef Status outcome = PENDING
    cdef tnt_progress progress
    if not (head.route.shared or may_call(queue.paths.link.transport)):
        outcome, progress = WRONG_THREAD, TNT_DONE
    elif queue.events == NULL:
        progress = advance_operation(&queue.paths, head, &outcome)
    else:
        progress = _advance_timing(queue, head, &outcome)
    if progress != TNT_WAITING:
        note_movement(&queue.detector)
    if outcome == SUCCEEDED and may_have_departures(&queue.detector):
        outcome = check_departures(&queue.detector, head) or SUCCEEDED
    if outcome >= PEER_LOST:
        fail(queue, outcome)
    elif progress == TNT_DONE:
        queue.completed = head.sequence
        note_success(&queue.detector)
        _end_head(queue, outcome)
    return progress


cdef bint advance_p2p(WorkQueue *queue) noexcept nogil:
    """Return whether anything moved."""
    if not may_advance(&queue.matcher):
        return False
    cdef bint moved = advance_matcher(&queue.matcher)
    if queue.matcher.failure != PENDING:
        fail(queue, queue.matcher.failure)
    return moved


cdef Status _check_device(WorkQueue *queue, Device *device) noexcept nogil:
    """Confirm its work that has ended, unless a peer's failure may have spoiled that."""
    cdef Detector *detector = &queue.detector
    cdef int64_t timeout = tnt_load_long(&detector.timeout)
    cdef bint needs_peers = waits_for_peers(device)
    cdef Status reason = PENDING
    if needs_peers and (device.peer == WHOLE_GROUP or has_failed_member(detector, device.peer)):
        reason = check_departures(detector, NULL)
    if reason != PENDING:
        return reason
    confirm_completion(device)
    if timeout and has_stalled(device, timeout):
        return suspect_gpu(detector)
    if needs_peers and has_stalled(device, LIFE_CHECK_NS):
        # Within a host, kernels wait for a dead peer without an error.
        return check_vanished(detector, device.peer, &device.lives_checked_at)
    return PENDING


cdef Status _check_gpu(WorkQueue *queue) noexcept nogil:
    """Return why the GPU's work will never complete, or PENDING."""
    cdef Devices *devices = &queue.paths.devices
    cdef Device *device = devices.first
    cdef Status reason = PENDING
    if not is_in_flight(devices):
        return PENDING
    # This comes first, because a peer that aborts its kernels lets this rank's end on garbage.
    if not watch(devices):
        return GPU_FAILED
    while device != NULL and reason == PENDING:
        reason = _check_device(queue, device) if has_work_in_flight(device) else PENDING
        device = device.next
    if not is_in_flight(devices):
        on_release()
    return reason


cdef bint watch_gpu(WorkQueue *queue) noexcept nogil:
    """Return whether the queue has failed."""
    cdef Status reason = _check_gpu(queue)
    if reason != PENDING:
        fail(queue, reason)
    return reason != PENDING


cdef void announce_if_leaving(WorkQueue *queue) noexcept nogil:
    if not tnt_load(&queue.is_leaving) or (
        has_p2p(&queue.matcher) and not may_advance(&queue.matcher)
    ):
        return
    advance_p2p(queue)  # the last messages go first
    cancel_posted(&queue.matcher)
    divert_backlogs(&queue.matcher)
    tnt_lock(&queue.lock)
    cdef uint64_t last = queue.submitted
    cdef bint works = queue.failure == PENDING
    tnt_unlock(&queue.lock)
    if works:
        _depart(queue, CLOSED, last, queue.matcher.receives > 0)
    tnt_store(&queue.is_leaving, False)


cdef bint has_given_up(WorkQueue *queue, const Operation *head) noexcept nogil:
    """Fail a stalled queue if a peer that it awaits has left, or its time is up.

    `head` is NULL if only sends or receives are stalled.
    """
    announce_if_leaving(queue)
    tnt_lock(&queue.lock)
    cdef Status reason = queue.failure
    tnt_unlock(&queue.lock)
    if reason == PENDING and watch_gpu(queue):
        return True
    if reason == PENDING and head != NULL:
        reason = check_stall(&queue.detector, head)
    if reason == PENDING and may_advance(&queue.matcher):
        reason = check_matcher(&queue.matcher)
    if reason == PENDING and may_be_revoked(&queue.detector):
        reason = check_votes(&queue.detector, head)
    if reason != PENDING:
        fail(queue, reason)
    return reason != PENDING


cdef void rest(WorkQueue *queue, int64_t nanoseconds) noexcept nogil:
    cdef tnt_shared *shared = awaited_memory(&queue.paths)
    if shared != NULL:
        tnt_shared_sleep(shared, nanoseconds)
    else:
        tnt_nap(nanoseconds)


cdef bint has_left_gpu(WorkQueue *queue) noexcept nogil:
    """For a queue that has failed. Return whether the GPU has done with its operations' memory."""
    return release_remains(&queue.paths.devices)


cdef void follow_failed_work(WorkQueue *queue, void *stream) noexcept:
    """For a queue that has failed. Later work on `stream` may then reuse its operations' leaves."""
    cdef Devices *devices = &queue.paths.devices
    with nogil:
        await_last_launches(devices)
    if follow_remains(devices, stream):  # the GIL keeps `has_left_gpu` out
        with nogil:
            drain(devices.gpu)  # which fails only if the GPU runs nothing any more


cdef bint is_finished(WorkQueue *queue, Operation *operation) noexcept nogil:
    """Return whether an operation that has ended is over on the GPU too.

    If the group failed before that, the operation fails after all.
    """
    cdef bint is_open = tnt_load(&queue.paths.devices.attached)  # first: it may yet complete
    if operation.status != SUCCEEDED or is_done_on_gpu(&operation.sync):
        return True
    if not is_open:
        tnt_store(&operation.status, queue.failure)
    return not is_open
