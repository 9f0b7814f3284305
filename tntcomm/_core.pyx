"""Communicators: the one door from Python into the engine."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

from tntcomm._diagnostics.explain cimport (
    explain_failure, explain_stall, format_other_form, format_p2p, format_place,
)
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.detector cimport peer_table_bytes
from tntcomm._engine.matching cimport P2pPeer
from tntcomm._engine.operation cimport is_abandoned, is_left_on_gpu, release_paths
from tntcomm._engine.progress cimport announce_leaving, shut_down, try_inline, wait, wait_device
from tntcomm._engine.timeline cimport Timeline
from tntcomm._engine.work_queue cimport call_on_completion, is_finished, submit
from tntcomm._native cimport (
    TNT_OVERSUBSCRIBED, TNT_OWN_CORE, tnt_best_kernels, tnt_load, tnt_shared_bytes, tnt_store,
    tnt_store_long, tnt_try_lock, tnt_unlock,
)
from tntcomm._transport.control cimport ControlPlane
from tntcomm._transport.leases cimport call_on_release
from tntcomm._transport.link cimport Peer, own_block
from tntcomm._transport.offload cimport Offload
from tntcomm._transport.status cimport (
    CLOSED, INTERRUPTED, MISMATCHED, PEER_LOST, PENDING, SUCCEEDED,
)
from tntcomm._transport.transport cimport allows_any_thread

import collections
import logging
import os

from tntcomm._errors import CommError

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument) nogil

SIMD = tnt_best_kernels.name.decode()

cdef double LONGEST_TIMEOUT = 1e9  # in nanoseconds it still fits 64 bits
cdef Py_ssize_t MOST_OPEN_REQUESTS = 100_000
cdef object log = logging.getLogger("tntcomm")

# Communicators with started requests, whose memory the engine uses though the user may drop both.
cdef set busy = set()
# The arrays of calls that failed half way. MPI may read those in `with_transport` until it has
# drained their lease, which is their key. Nothing tells when a GPU has done with the others.
cdef dict with_transport = {}
cdef list with_gpu = []
cdef int forks = 0
cdef int reaping_is_due = False


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


cdef class RequestBase:
    """What a communicator knows of a request."""

    cdef int await_end(self) except -1:
        raise NotImplementedError

    cdef object _explain(self):
        raise NotImplementedError

    cdef bint _is_cancelled(self) noexcept:
        return False


cdef bint _has_unreported_failure(RequestBase request) noexcept:
    if request.concluded or request.operation.status == SUCCEEDED:
        return False
    return request.is_the_users and not request._is_cancelled()


def reap_all():
    for communicator in list(busy):
        (<Communicator>communicator).reap()
    for control, block, group in list(with_transport):
        if not control.has_buffers(block, group):
            with_transport.pop((control, block, group), None)


cdef int _reap_when_due(void *unused) noexcept:
    tnt_unlock(&reaping_is_due)
    reap_all()
    return 0


cdef void _ask_for_reaping() noexcept nogil:
    """Arrays that a GPU or MPI has done with should not stay held until the next call."""
    if tnt_try_lock(&reaping_is_due) and Py_AddPendingCall(_reap_when_due, NULL):
        tnt_unlock(&reaping_is_due)


call_on_completion(_ask_for_reaping)
call_on_release(_ask_for_reaping)


cdef void _close_offload(Offload *offload) noexcept nogil:
    if offload != NULL:
        offload.close(offload)


def segment_bytes(int size):
    return tnt_shared_bytes(size) + peer_table_bytes(size)


cdef int64_t _nanoseconds(double seconds) noexcept:
    return <int64_t>max(min(seconds, LONGEST_TIMEOUT) * 1e9, seconds > 0)


@cython.final
@cython.no_gc_clear
cdef class Communicator:
    """One rank's end of a group's work queue.

    `ranks` are the members' ranks in the job, and `blocks` has the block of tags on which each
    receives; a setup communicator has None. `segment` is memory that the members on this host map;
    None only if each of several has a host of its own. `offload` serves algorithm="mpi".
    """

    def __init__(
        self, str name, ranks, int rank, blocks, hosts, Mapping segment, uint64_t identity,
        context, offload=None,
    ):
        cdef bint is_setup = blocks is None
        cdef WorkQueue *queue = &self.queue
        queue.has_ended = True  # until it is whole, so that there is nothing to shut down
        self.name = name
        self.forks = forks
        self.ranks = tuple(ranks)
        self.rank = queue.paths.rank = queue.paths.link.rank = rank
        self.size = queue.paths.size = len(self.ranks)
        self.started, self.p2p_requests, self.unreported = collections.deque(), {}, {}
        preferred = "auto" if is_setup else context.settings.algorithm
        self.router = Router(name, rank, hosts, preferred)
        self.segment = segment
        queue.policy = TNT_OVERSUBSCRIBED if context.oversubscribed else TNT_OWN_CORE
        queue.paths.link.peers = <Peer *>calloc(self.size, sizeof(Peer))
        queue.detector.diagnosis.suspected = <char *>calloc(self.size, 1)
        queue.detector.askers = <char *>calloc(self.size, 1)
        queue.matcher.peers = <P2pPeer *>calloc(self.size, sizeof(P2pPeer))
        if not self.router.is_shared:
            queue.detector.table = self.own_table = <PeerTable *>calloc(
                1, peer_table_bytes(self.size)
            )
        else:
            queue.detector.table = <PeerTable *>(segment.memory + tnt_shared_bytes(self.size))
        if not (
            queue.paths.link.peers and queue.detector.diagnosis.suspected and queue.detector.askers
            and queue.detector.table and queue.matcher.peers
        ):
            raise MemoryError
        for member, in_job in enumerate(self.ranks):
            queue.paths.link.peers[member] = Peer(in_job, 0 if is_setup else blocks[member])
        queue.paths.link.group, queue.detector.is_setup = identity, is_setup
        self.offload = offload
        queue.paths.offload = NULL if offload is None else <Offload *><uintptr_t>offload.table
        queue.detector.paths, queue.detector.is_shared = &queue.paths, self.router.is_shared
        queue.detector.link = queue.matcher.link = &queue.paths.link
        queue.detector.rank = queue.matcher.rank = rank
        queue.detector.size = queue.matcher.size = self.size
        queue.matcher.detector = &queue.detector
        self._join(context)
        self.router.connect(
            &queue.paths, NULL if segment is None else segment.memory,
            context.settings.single_copy, context.oversubscribed,
        )
        queue.has_ended = False

    def _join(self, context):
        cdef ControlPlane control = context.control
        self.context = context
        self.timeout = context.settings.timeout
        self.queue.detector.warning_after = _nanoseconds(context.settings.stall_warning)
        if control is not None:
            self.queue.paths.link.control = &control.control
            self.queue.paths.link.transport = control.control.transport

    def record_into(self, Timeline timeline not None):
        """For good, as another thread may be recording at any time."""
        if self.timeline is None:
            self.timeline, self.queue.event.group = timeline, len(timeline.groups)
            timeline.groups.append(self.name)
            self.queue.events = &timeline.events

    def __dealloc__(self):
        if self.forks == forks and not self.has_left:
            shut_down(&self.queue, CLOSED)
            _close_offload(self.queue.paths.offload)
        free(self.own_table)
        free(self.queue.detector.diagnosis.suspected)
        free(self.queue.detector.askers)
        free(self.queue.paths.link.peers)
        free(self.queue.matcher.peers)
        release_paths(&self.queue.paths)

    @property
    def shares_memory(self):
        return self.router.is_shared

    @property
    def has_open_requests(self):
        self.reap()
        self.reap_p2p()
        return any(
            [(<RequestBase>each).is_the_users for each in (*self.started, *self.p2p_requests)]
        )

    @property
    def timeout(self):
        return self.queue.detector.timeout / 1e9

    @timeout.setter
    def timeout(self, double seconds):
        tnt_store_long(&self.queue.detector.timeout, _nanoseconds(seconds))

    def stop(self):
        """Take no more calls, and tell the peers. Follow this with `close`."""
        if self.closed or self.forks != forks:
            return
        self.closed = True
        with nogil:
            announce_leaving(&self.queue)

    def close(self):
        """Finish the requests that were started, then leave the group."""
        cdef RequestBase request
        if self.has_left or self.forks != forks:
            return
        self.stop()
        self.has_left = True
        self.reap_p2p()
        receives = [request for request, sends in self.p2p_requests.items() if not sends]
        unfinished = [*self.started, *self.p2p_requests]
        try:
            for request in receives:
                request.await_end()
            if receives:  # so that no peer goes on waiting to send
                with nogil:
                    announce_leaving(&self.queue)
            for request in unfinished:
                request.await_end()
        finally:
            with nogil:
                shut_down(&self.queue, CLOSED)
                _close_offload(self.queue.paths.offload)
            self.p2p_requests.clear()
            self.reap()
            self.queue.paths.shared.segment = NULL
            self.segment = None
        unraised = None if self.has_raised else self.late_error  # `_explain` would set `has_raised`
        for request in (*self.unreported, *unfinished):
            if _has_unreported_failure(request):
                error = request._explain()
                log.error("tntcomm: a request that nobody waited for failed: %s", error)
                break
        self.unreported.clear()
        if unraised is not None:
            raise unraised

    def abandon(self):
        """End the group, whose peers expect further calls."""
        self.interrupt()

    cdef int check_process(self) except -1:
        if self.forks != forks:
            raise CommError("a forked child is not a rank, and cannot communicate")
        return 0

    cdef int check_usable(self) except -1:
        self.check_process()
        if self.closed:
            raise ValueError(f"{self.name} is closed")
        return 0

    cdef int check_request_limit(self) except -1:
        """For one more request."""
        self.reap()
        if len(self.started) + len(self.p2p_requests) >= MOST_OPEN_REQUESTS:
            self.reap_p2p()
        if len(self.started) + len(self.p2p_requests) >= MOST_OPEN_REQUESTS:
            raise ValueError(
                f"{self.name} has {MOST_OPEN_REQUESTS:,} unfinished requests, which is the limit; "
                "wait for some before starting more"
            )
        return 0

    cdef int check_offload(self) except -1:
        """Below MPI_THREAD_MULTIPLE, ranks could block for good in making two MPI communicators."""
        cdef Communicator other
        cdef RequestBase request
        if self.size > 1 and self.offload is None:
            raise ValueError(
                f'{self.name} cannot use algorithm "mpi", as its members have so many groups open '
                'that they found no MPI tag in common; close some first, or use "auto"'
            )
        if (
            self.offload is None or allows_any_thread(self.queue.paths.link.transport)
            or self.queue.paths.offload.is_open
        ):
            return 0
        for other in list(busy):
            for request in list(other.started) if other is not self else ():
                if request.operation.route.offloaded and not other.queue.paths.offload.is_open:
                    raise ValueError(
                        'below MPI_THREAD_MULTIPLE, one group at a time may begin to use algorithm '
                        f'"mpi"; first wait for the request of {other.name}'
                    )
        return 0

    cdef int reap(self) except -1:
        """Let go of the started requests that the engine has done with."""
        cdef RequestBase oldest
        while self.started:
            oldest = self.started[0]
            if tnt_load(&oldest.operation.status) == PENDING:
                return 0
            if not is_finished(&self.queue, &oldest.operation):
                return 0
            self.started.popleft()
            self.note_failure(oldest)
            if is_abandoned(&oldest.operation):
                self.keep_arrays(&oldest.operation, oldest)
            if oldest.has_returned and oldest.operation.status != SUCCEEDED:
                self.report_late(oldest)
            oldest = None  # here, as freeing its arrays may run Python, which may reap too
        if not self.p2p_requests:
            busy.discard(self)
        return 0

    cdef int run(self, Operation *operation, object buffers, object more_buffers) except -1:
        """Take the group's next sequence number and see it to its end."""
        cdef bint ended
        # Queued under the GIL, so that calls pair in the order Python made them.
        submit(&self.queue, operation)
        if try_inline(&self.queue, operation):
            return 0
        with nogil:
            ended = wait(&self.queue, operation)
        try:
            return 0 if ended else self.block(operation)
        finally:
            if is_abandoned(operation):
                self.keep_arrays(operation, (buffers, more_buffers))

    cdef int keep_arrays(self, const Operation *abandoned, object owner) except -1:
        """Keep `owner` alive for as long as MPI or a GPU may use the operation's leaves."""
        if is_left_on_gpu(abandoned):
            with_gpu.append((self, owner))
            return 0
        link = self.queue.paths.link
        lease = self.context.control, own_block(&link), link.group
        with_transport[lease] = owner
        if not self.context.control.has_buffers(*lease[1:]):
            with_transport.pop(lease, None)
        return 0

    cdef int block(self, Operation *operation) except -1:
        cdef bytes location
        try:
            while tnt_load(&operation.status) == PENDING:
                if tnt_load(&operation.wants_location):
                    location = locate()
                    operation.location = location
                    tnt_store(&operation.wants_location, False)
                PyErr_CheckSignals()
                self.warn_of_stall()
                with nogil:
                    wait(&self.queue, operation)
        except BaseException:
            self.interrupt()
            raise
        return 0

    cdef int block_on_gpu(self, Operation *operation) except -1:
        """As `block`, and then wait for its work on the GPU."""
        self.block(operation)
        while not is_finished(&self.queue, operation):
            PyErr_CheckSignals()
            with nogil:
                wait_device(&self.queue, operation, True)
        return 0

    cdef int hold(self, RequestBase request) except -1:
        """Keep the request's memory alive until `reap` finds that the engine has done with it."""
        self.reap()
        busy.add(self)
        self.started.append(request)
        return 0

    cdef int hold_p2p(self, RequestBase request, bint sends) except -1:
        """These end in any order, and a `wait` lets go of its own."""
        if len(self.p2p_requests) > 2 * self.p2p_count_at_reaping:
            self.reap_p2p()
        busy.add(self)
        self.p2p_requests[request] = sends
        return 0

    cdef int reap_p2p(self) except -1:
        cdef RequestBase request
        for request in list(self.p2p_requests):
            if tnt_load(&request.operation.status) != PENDING:
                self.p2p_requests.pop(request, None)
                self.note_failure(request)
        self.p2p_count_at_reaping = len(self.p2p_requests)
        return 0

    cdef int note_failure(self, RequestBase request) except -1:
        if _has_unreported_failure(request):
            self.unreported[request] = None
        return 0

    cdef int report_late(self, RequestBase request) except -1:
        if self.late_error is None:
            error = explain_failure(&self.queue, &request.operation, self.name, None)
            self.late_error = type(error)(
                f"{error} That call had already returned, and its results are not valid."
            )
            log.error("tntcomm: %s", self.late_error)
        return 0

    cdef void interrupt(self) noexcept:
        """End the group: its peers are in a collective that this rank will never complete."""
        with nogil:
            shut_down(&self.queue, INTERRUPTED)

    cdef int warn_of_stall(self) except -1:
        if tnt_load(&self.queue.detector.warning_is_due):
            tnt_store(&self.queue.detector.warning_is_due, False)
            log.warning("tntcomm: %s", explain_stall(&self.queue, self.name))
        return 0

    cdef str place(self, const Operation *operation):
        return format_place(&self.queue, self.name, operation.sequence)

    cdef object explain(self, const Operation *operation, str p2p=None):
        """Return the error for an operation that did not succeed."""
        if operation.status >= PEER_LOST:
            self.reap()
            self.has_raised |= self.queue.failure != PENDING
        return explain_failure(&self.queue, operation, self.name, p2p)

    cdef object explain_p2p(self, const P2pOp *p2p, object mismatch):
        """As `explain`. `mismatch` is the type of error for a message of another form."""
        if p2p.operation.status == MISMATCHED:
            return mismatch(format_other_form(p2p))
        return self.explain(p2p.operation, format_p2p(self.name, p2p))
