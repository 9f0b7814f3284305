# Collectives end in the order they were submitted. After a failure, all later ones fail alike.

from tntcomm._diagnostics.timeline cimport Event, Events
from tntcomm._engine.control cimport Control
from tntcomm._engine.detector cimport Detector, state_of
from tntcomm._engine.matching cimport Matcher, P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.paths cimport Paths
from tntcomm._engine.router cimport Router
from tntcomm._engine.status cimport PENDING, Status
from tntcomm._native cimport *
from tntcomm._transport.mapping cimport Mapping
from tntcomm._transport.offload cimport Offload

# A group's collectives in order, and its sends and receives.
cdef struct WorkQueue:
    tnt_node node  # among the queues that have work for the progress thread
    bint listed
    Paths paths  # for the advancer alone
    Control *control  # NULL in a job that has no transport
    tnt_wait_policy policy
    Detector detector  # for the advancer too
    Matcher matcher
    Events *events  # NULL unless the job is traced
    Event event  # of the operation in hand
    uint64_t completed  # the last operation that did not fail the group
    bint has_ended
    int is_leaving  # it takes no more operations, and the advancer is to say so

    int lock  # guards the next three
    tnt_queue operations
    uint64_t submitted
    Status failure  # what ended the group, else PENDING

    int progress_lock  # held by the advancer, the one thread that is advancing the queue
    int waiters  # threads to whom the progress thread leaves the advancing
    int sleepers  # threads that listen at this rank's mailbox, which lies in the segment
    tnt_doorbell doorbell  # rings when an operation ends or the advancer lets go

# For its owner. Once it is open, it must be shut down before it is closed or freed.
cdef int open_queue(
    WorkQueue *queue, Router router, tuple ranks, blocks, uint64_t identity, Mapping segment,
    Offload *offload, context,
) except -1
cdef bint vacate(WorkQueue *queue, char *segment) noexcept nogil
cdef void close_queue(WorkQueue *queue) noexcept nogil
cdef void free_queue(WorkQueue *queue) noexcept nogil
cdef void record_queue(WorkQueue *queue, Events *events, int group) noexcept nogil
cdef void set_timeout(WorkQueue *queue, double seconds) noexcept nogil

# For any thread.
cdef void submit_p2p(WorkQueue *queue, P2pOp *p2p) noexcept nogil
cdef void revoke(WorkQueue *queue, Status reason) noexcept nogil
cdef bint is_finished(WorkQueue *queue, Operation *operation) noexcept nogil
cdef bint has_left_gpu(WorkQueue *queue) noexcept nogil
cdef void follow_failed_work(WorkQueue *queue, void *stream) noexcept

# For the advancer.
cdef tnt_progress advance(WorkQueue *queue, Operation *head) noexcept nogil
cdef bint advance_p2p(WorkQueue *queue) noexcept nogil
cdef bint watch_gpu(WorkQueue *queue) noexcept nogil
cdef void announce_if_leaving(WorkQueue *queue) noexcept nogil
cdef bint has_given_up(WorkQueue *queue, const Operation *head) noexcept nogil
cdef void rest(WorkQueue *queue, int64_t nanoseconds) noexcept nogil
cdef void fail(WorkQueue *queue, Status reason) noexcept nogil

cdef inline void submit(WorkQueue *queue, Operation *operation) noexcept nogil:
    """Queue the operation. Follow this with the engine's `wait` or `run_in_background`."""
    tnt_lock(&queue.lock)
    queue.submitted += 1
    operation.sequence = queue.submitted
    operation.header.call = tnt_mix(operation.header.call, operation.sequence)
    if queue.failure != PENDING:
        operation.status = queue.failure
    else:
        tnt_push(&queue.operations, operation)
    tnt_unlock(&queue.lock)

cdef inline uint64_t count_submitted(const WorkQueue *queue) noexcept nogil:
    return queue.submitted

cdef inline double timeout_of(const WorkQueue *queue) noexcept nogil:
    return queue.detector.timeout / 1e9

cdef inline uint64_t count_direct(const WorkQueue *queue) noexcept nogil:
    return queue.paths.shared.direct_count + queue.paths.hierarchy.hosts.shared.direct_count

cdef inline void mark_failing(WorkQueue *queue) noexcept nogil:
    """Call before it is closed. A receive from any rank then takes its leaving for a loss."""
    tnt_store(&state_of(&queue.detector, queue.detector.rank).is_failing, True)

cdef inline bint has_failed(const WorkQueue *queue) noexcept nogil:
    return queue.failure != PENDING

cdef inline bint is_warning_due(const WorkQueue *queue) noexcept nogil:
    return tnt_load(&queue.detector.warning_is_due)

cdef inline bint wants_gpu(const WorkQueue *queue) noexcept nogil:
    """Whether a thread that waits is to attach the group to a GPU, and then to say so."""
    return tnt_load(&queue.paths.devices.is_wanted)

cdef inline void answer_for_gpu(WorkQueue *queue) noexcept nogil:
    tnt_store(&queue.paths.devices.is_wanted, False)

cdef inline int gpu_of(const WorkQueue *queue) noexcept nogil:
    """Return the number of the group's GPU, or -1 if it has none yet."""
    return -1 if queue.paths.devices.gpu == NULL else queue.paths.devices.gpu.ordinal

cdef inline Operation *head_of(WorkQueue *queue) noexcept nogil:
    tnt_lock(&queue.lock)
    cdef Operation *head = <Operation *>queue.operations.first
    tnt_unlock(&queue.lock)
    return head

cdef inline void stop_advancing(WorkQueue *queue) noexcept nogil:
    # Under the lock, so that `shut_down` cannot let the queue be freed before the ring.
    tnt_lock(&queue.lock)
    tnt_unlock(&queue.progress_lock)
    tnt_ring(&queue.doorbell)
    tnt_unlock(&queue.lock)
