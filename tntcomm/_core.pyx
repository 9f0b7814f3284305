"""Communicators: the one door from Python into the engine."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uintptr_t

from tntcomm._diagnostics.location cimport locate
from tntcomm._diagnostics.timeline cimport Timeline
from tntcomm._engine.builder cimport attach_gpu, route_of, set_location, status_of, wants_location
from tntcomm._engine.control cimport ControlPlane
from tntcomm._engine.explain cimport (
    explain_failure, explain_length, explain_overflow, format_other_form, format_place, log_stall,
    peers_departure,
)
from tntcomm._engine.operation cimport is_abandoned, is_left_on_gpu, note_off_gpu
from tntcomm._engine.progress cimport (
    announce_leaving, answer_in_background, deliver_owed, shut_down, try_inline, wait, wait_device,
)
from tntcomm._engine.revocation cimport close_votes, collect_votes, find_absent, send_vote
from tntcomm._engine.status cimport (
    CLOSED, INTERRUPTED, MISMATCHED, OVERFLOWED, PEER_LOST, PENDING, RAISED, SHRUNK, SUCCEEDED,
    WRONG_LENGTH,
)
from tntcomm._engine.work_queue cimport (
    answer_for_gpu, close_queue, count_direct, free_queue, gpu_of, has_failed, has_left_gpu,
    is_finished, is_warning_due, mark_failing, open_queue, record_queue, set_timeout, submit,
    timeout_of, wants_gpu,
)
from tntcomm._native cimport *
from tntcomm._transport cimport leases
from tntcomm._transport.transport cimport allows_any_thread

import contextlib
import copy
import logging
import os

from tntcomm._arrays import gpu
from tntcomm._errors import CommError

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument) nogil

SIMD = tnt_best_kernels.name.decode()

cdef Py_ssize_t MOST_OPEN_REQUESTS = 100_000
cdef Py_ssize_t MOST_UNREPORTED = 100  # each keeps its arrays, and only one is reported
cdef object log = logging.getLogger("tntcomm")

# Communicators with started requests, whose memory the engine uses though the user may drop both.
cdef set busy = set()
# The arrays of calls that failed half way. The transport may read those in `with_transport`
# until it has drained their lease, which is their key. A GPU may use those in `with_gpu` too, which
# has a list for each communicator.
cdef dict with_transport = {}
cdef dict with_gpu = {}
cdef list of_parents = []
cdef int forks = 0
cdef int reaping_is_due = False


def _count_fork():
    """The child may start a job of its own, which must neither reap nor free its parent's."""
    global forks, busy, with_transport, with_gpu
    forks += 1
    of_parents.append((busy, with_transport, with_gpu))
    busy, with_transport, with_gpu = set(), {}, {}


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
    if request.concluded or status_of(&request.operation) == SUCCEEDED:
        return False
    return request.is_the_users and not request._is_cancelled()


cdef int _reap_gpu() except -1:
    cdef Communicator communicator
    for communicator in list(with_gpu):
        control, block, group = communicator.lease
        if control is not None and control.has_buffers(block, group):
            continue
        for owner in with_gpu.pop(communicator, ()) if has_left_gpu(&communicator.queue) else ():
            if isinstance(owner, RequestBase):  # which then frees what the engine has allocated
                note_off_gpu(&(<RequestBase>owner).operation)
    return 0


def reap_all():
    _reap_gpu()
    for communicator in list(busy):
        (<Communicator>communicator).reap()
    for control, block, group in list(with_transport):
        if not control.has_buffers(block, group):
            with_transport.pop((control, block, group), None)


cdef int _reap_when_due(void *unused) noexcept:
    tnt_add(&reaping_is_due, -1)  # also a fence, or an end that finds the flag set could go unseen
    reap_all()
    return 0


cdef void _ask_for_reaping() noexcept nogil:
    """Arrays that a GPU or the transport has done with should not stay held until the next call."""
    if tnt_try_lock(&reaping_is_due) and Py_AddPendingCall(_reap_when_due, NULL):
        tnt_unlock(&reaping_is_due)


leases.on_release = _ask_for_reaping


@cython.final
@cython.no_gc_clear
cdef class Communicator:
    """One rank's end of a group.

    `ranks` are the members' ranks in the job, and `blocks` has the block of tags on which each
    receives; a setup communicator has None. `segment` is memory that the members on this host map;
    None only if each of several has a host of its own. `offload` serves algorithm="mpi".
    """

    def __init__(
        self, str name, ranks, int rank, blocks, hosts, Mapping segment, uint64_t identity,
        context, offload=None,
    ):
        self.name, self.forks, self.ranks, self.identity = name, forks, tuple(ranks), identity
        self.rank, self.size, self.is_setup = rank, len(self.ranks), blocks is None
        self.segment, self.context, self.offload_owner = segment, context, offload
        self.offload = NULL if offload is None else <Offload *><uintptr_t>offload.table
        self.lease = context.control, 0 if self.is_setup else blocks[rank], identity
        self.p2p_requests, self.unreported = {}, {}
        preferred = "auto" if self.is_setup else context.settings.algorithm
        if preferred == "mpi" and context.open_offload is None:
            preferred = "auto"
        self.router = Router(name, rank, hosts, preferred)
        self.has_left = True  # until the queue is open
        open_queue(
            &self.queue, self.router, self.ranks, blocks, identity, segment, self.offload, context
        )
        self.has_left = False

    def record_into(self, Timeline timeline not None):
        """For good, as another thread may be recording at any time."""
        if self.timeline is None:
            self.timeline = timeline
            record_queue(&self.queue, &timeline.events, len(timeline.groups))
            timeline.groups.append(self.name)

    def __dealloc__(self):
        if self.forks == forks and self.router is not None and not self.has_left:
            shut_down(&self.queue, CLOSED)
            self.refuse_votes()
            close_queue(&self.queue)
        free_queue(&self.queue)

    @property
    def hosts(self):
        return self.router.hosts

    @property
    def shares_memory(self):
        return self.router.is_shared

    @property
    def direct_transfers(self):
        """How many have gone straight between arrays in shared memory, which no result shows."""
        return count_direct(&self.queue)

    @property
    def has_open_requests(self):
        self.reap()
        self.reap_p2p()
        return any(
            [(<RequestBase>each).is_the_users for each in (*self.started(), *self.p2p_requests)]
        )

    @property
    def timeout(self):
        return timeout_of(&self.queue)

    @timeout.setter
    def timeout(self, double seconds):
        set_timeout(&self.queue, seconds)

    def finish_traced_calls(self):
        if self.await_traced_calls is not None:
            with contextlib.suppress(RuntimeError):  # the framework reports their errors
                self.await_traced_calls()

    def mark_failing(self):
        if not self.closed and self.forks == forks:
            mark_failing(&self.queue)

    def stop(self):
        """Take no more calls, and tell the peers. Follow this with `close`."""
        if self.closed or self.forks != forks:
            return
        self.finish_traced_calls()
        self.closed = True
        self.refuse_votes()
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
        unfinished = [*self.started(), *self.p2p_requests]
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
                close_queue(&self.queue)
                answer_in_background(&self.queue)
            self.p2p_requests.clear()
            self.reap()
            self.segment = None
        self.finish_sending()
        unraised = None if self.has_raised else self.late_error  # `_explain` would set `has_raised`
        for request in (*self.unreported, *unfinished):
            if _has_unreported_failure(request):
                error = request._explain()
                log.error("tntcomm: a request that nobody waited for failed: %s", error)
                break
        self.unreported.clear()
        if unraised is not None:
            raise unraised

    cdef int finish_sending(self) except -1:
        cdef int64_t since = tnt_now()
        cdef bint is_over
        while True:
            with nogil:
                is_over = deliver_owed(&self.queue, since)
            if is_over:
                return 0
            PyErr_CheckSignals()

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
        if self.started_count + len(self.p2p_requests) >= MOST_OPEN_REQUESTS:
            self.reap_p2p()
        if self.started_count + len(self.p2p_requests) >= MOST_OPEN_REQUESTS:
            raise ValueError(
                f"{self.name} has {MOST_OPEN_REQUESTS:,} unfinished requests, which is the limit; "
                "wait for some before starting more"
            )
        return 0

    cdef int check_offload(self) except -1:
        """Below MPI_THREAD_MULTIPLE, ranks could block for good in making two MPI communicators."""
        cdef Communicator other
        cdef RequestBase request
        if self.size > 1 and self.context.open_offload is None:
            raise ValueError(
                'algorithm "mpi" needs a job that runs on MPI, and this one does not; use "auto", '
                "or install an MPI library and start the job with `tntcomm run`"
            )
        if self.size > 1 and self.offload == NULL:
            raise ValueError(
                f'{self.name} cannot use algorithm "mpi", as its members have so many groups open '
                'that they found no MPI tag in common; close some first, or use "auto"'
            )
        if self.offload == NULL or self.offload.is_open:
            return 0
        if allows_any_thread((<ControlPlane>self.context.control).control.transport):
            return 0
        for other in list(busy):
            for request in other.started() if other is not self else ():
                if route_of(&request.operation).offloaded and not other.offload.is_open:
                    raise ValueError(
                        'below MPI_THREAD_MULTIPLE, one group at a time may begin to use algorithm '
                        f'"mpi"; first wait for the request of {other.name}'
                    )
        return 0

    cdef list started(self):
        cdef list requests = []
        cdef RequestBase request = self.oldest
        while request is not None:
            requests.append(request)
            request = request.later
        return requests

    cdef int reap(self) except -1:
        """Let go of the started requests that the engine has done with."""
        cdef RequestBase oldest
        while (oldest := self.oldest) is not None:
            if status_of(&oldest.operation) == PENDING:
                return 0
            if not is_finished(&self.queue, &oldest.operation):
                return 0
            self.oldest, self.started_count = oldest.later, self.started_count - 1
            oldest.later = None
            if self.oldest is None:
                self.newest = None
            self.note_failure(oldest)
            if is_abandoned(&oldest.operation):
                self.keep_arrays(&oldest.operation, oldest)
            if oldest.has_returned and status_of(&oldest.operation) != SUCCEEDED:
                self.report_late(oldest)
            oldest = None  # here, as freeing its arrays may run Python, which may reap too
        if self.is_busy and not self.p2p_requests:
            self.is_busy = False
            busy.discard(self)
        return 0

    cdef int run(self, Operation *operation, object buffers, object more_buffers) except -1:
        """Take the group's next sequence number and see it to its end."""
        cdef bint ended
        # Queued under the GIL, so that calls pair in the order Python made them.
        submit(&self.queue, operation)
        if try_inline(&self.queue, operation, True):
            return 0
        with nogil:
            ended = wait(&self.queue, operation)
        try:
            return 0 if ended else self.block(operation)
        finally:
            if is_abandoned(operation):
                owner = buffers if more_buffers is None else (buffers, more_buffers)
                self.keep_arrays(operation, owner)

    cdef int keep_arrays(self, const Operation *abandoned, object owner) except -1:
        """Keep `owner` alive while the transport or a GPU may use the operation's leaves."""
        if is_left_on_gpu(abandoned):
            with_gpu.setdefault(self, []).append(owner)
            return 0
        with_transport[self.lease] = owner
        if not self.context.control.has_buffers(*self.lease[1:]):
            with_transport.pop(self.lease, None)
        return 0

    cdef int block(self, Operation *operation) except -1:
        cdef bytes location
        try:
            while status_of(operation) == PENDING:
                if wants_location(operation):
                    location = locate()
                    set_location(operation, location)
                self.serve_engine()
                self.warn_of_stall()
                with nogil:
                    wait(&self.queue, operation)
        except BaseException:
            self.abandon()
            raise
        return 0

    cpdef int find_gpu(self, bint attaches) except -2:
        """Return the GPU for arrays that arrive with no place given, or -1 if the rank has none."""
        cdef int ordinal = gpu_of(&self.queue)
        if ordinal >= 0 or not gpu.is_available():
            return ordinal
        ordinal = gpu.home()
        if attaches:
            with contextlib.suppress(CommError):  # without our kernels, CuPy can still upload
                attach_gpu(&self.queue, self.router, ordinal)
        return ordinal

    cdef int serve_engine(self) except -1:
        """Do what needs Python, between two slices of a wait."""
        PyErr_CheckSignals()
        if wants_gpu(&self.queue):
            self.find_gpu(attaches=True)
            answer_for_gpu(&self.queue)
        return 0

    cdef int block_on_gpu(self, Operation *operation) except -1:
        return self.block(operation) or self.await_gpu(operation)

    cdef int await_gpu(self, Operation *operation) except -1:
        """For an operation that has ended, wait for its work on the GPU."""
        while not is_finished(&self.queue, operation):
            PyErr_CheckSignals()
            with nogil:
                wait_device(&self.queue, operation, True)
        return 0

    cdef int hold(self, RequestBase request) except -1:
        """Keep the request's memory alive until `reap` finds that the engine has done with it."""
        self.reap()
        if with_gpu:
            _reap_gpu()
        busy.add(self)
        if self.newest is None:
            self.oldest = request
        else:
            self.newest.later = request
        self.newest, self.started_count, self.is_busy = request, self.started_count + 1, True
        return 0

    cdef int hold_p2p(self, RequestBase request, bint sends) except -1:
        """These end in any order, and a `wait` lets go of its own."""
        if len(self.p2p_requests) > 2 * self.p2p_count_at_reaping + 1:
            self.reap_p2p()
        busy.add(self)
        self.p2p_requests[request], self.is_busy = sends, True
        return 0

    cdef int reap_p2p(self) except -1:
        cdef RequestBase request
        cdef Operation *operation
        for request in list(self.p2p_requests):
            operation = &request.operation
            if status_of(operation) != PENDING and is_finished(&self.queue, operation):
                self.p2p_requests.pop(request, None)
                self.note_failure(request)
                if is_left_on_gpu(operation):
                    self.keep_arrays(operation, request)
        self.p2p_count_at_reaping = len(self.p2p_requests)
        return 0

    cdef int note_failure(self, RequestBase request) except -1:
        if _has_unreported_failure(request) and len(self.unreported) < MOST_UNREPORTED:
            self.unreported[request] = None
        return 0

    cdef int report_late(self, RequestBase request) except -1:
        if self.late_error is None:
            error = explain_failure(&self.queue, &request.operation, self.name, NULL)
            self.late_error = type(error)(
                f"{error} That call had already returned, and its results are not valid."
            )
            log.error("tntcomm: %s", self.late_error)
        return 0

    cpdef void abandon(self) noexcept:
        """End the group: its peers are in a collective that this rank will never complete."""
        with nogil:
            shut_down(&self.queue, INTERRUPTED)

    def fail_with(self, opening_error):
        """Have a setup communicator stand for a group that other members may have opened."""
        self.opening_error = opening_error
        with nogil:
            shut_down(&self.queue, SHRUNK)

    def leave_on_exception(self):
        if self.forks == forks and not self.has_left:
            with nogil:
                shut_down(&self.queue, RAISED)
            self.refuse_votes()

    def revoke(self):
        """Fail its calls, to begin a shrink. The next four methods serve that."""
        self.check_usable()
        if self.is_shrunk:  # a member that voted again might break what it has promised
            raise ValueError(
                f"this rank has already called shrink() on {self.name}; shrink the group that it "
                "returned. If that call raised or was interrupted, this rank cannot go on."
            )
        self.is_shrunk = self.has_raised = True
        with nogil:
            shut_down(&self.queue, SHRUNK)
        self.reap_p2p()
        self.reap()
        self.unreported.clear()

    def send_vote(self, bytes vote):
        self.check_usable()
        send_vote(&self.queue, vote)

    def collect_votes(self):
        return collect_votes(&self.queue)

    def find_absent(self, bint reads_states):
        self.check_usable()  # another thread may have closed it, and unmapped its segment
        return find_absent(&self.queue, reads_states)

    cpdef void refuse_votes(self) noexcept:
        if not self.has_left and (not self.is_setup or self.opening_error is not None):
            with nogil:
                close_votes(&self.queue)

    cdef int warn_of_stall(self) except -1:
        return log_stall(&self.queue, self.name) if is_warning_due(&self.queue) else 0

    cdef str place(self, const Operation *operation):
        return format_place(&self.queue, self.name, operation)

    cdef object explain(self, const Operation *operation, Nest value, const P2pOp *p2p=NULL):
        """Return the error for an operation that did not succeed. `value` may be None."""
        if status_of(operation) == WRONG_LENGTH:
            return explain_length(operation, self.place(operation), value, self.ranks)
        if status_of(operation) == OVERFLOWED:
            return explain_overflow(operation, self.place(operation), value)
        if status_of(operation) < PEER_LOST:
            return explain_failure(&self.queue, operation, self.name, p2p)
        self.reap()
        self.has_raised |= has_failed(&self.queue)
        # After an interrupt no Python code may run here: it would take an op's pending exception.
        if self.opening_error is None:
            error = explain_failure(&self.queue, operation, self.name, p2p)
        else:
            error = copy.copy(self.opening_error)
        if self.is_shrunk:
            return self.add_shrink_hint(error)
        if error.ranks:
            self.context.control.noticed.update(error.ranks)
        departure = peers_departure(&self.queue)
        if departure == RAISED:
            self.context.control.announce_saving(None)
        elif departure in (CLOSED, INTERRUPTED):  # its exception may be passing a `with` block
            self.context.control.announce_saving(error.ranks)
        return error

    cdef object add_shrink_hint(self, error):
        """A retry loop that has left out `group=` would catch this error for ever, so warn too."""
        hint = f"Pass the group that shrink returned as group=, in place of {self.name}."
        if not self.has_warned_of_shrink:
            self.has_warned_of_shrink = True
            log.warning("tntcomm: a call was made on a group that has been shrunk. %s", hint)
        error.args = (f"{error} {hint}",)
        return error

    cdef object explain_p2p(self, const Operation *operation, const P2pOp *p2p, object mismatch):
        """As `explain`. `mismatch` is the type of error for a message of another form."""
        if status_of(operation) == MISMATCHED:
            return mismatch(format_other_form(p2p))
        return self.explain(operation, None, p2p)
