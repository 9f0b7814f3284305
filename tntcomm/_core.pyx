"""Opens one rank's end of a group, waits in it for Python's calls, and closes it."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uintptr_t

from tntcomm._diagnostics.location cimport locate
from tntcomm._diagnostics.timeline cimport Timeline
from tntcomm._engine.builder cimport attach_gpu, set_location, status_of, wants_location
from tntcomm._engine.explain cimport warn_of_stall
from tntcomm._engine.operation cimport is_abandoned
from tntcomm._engine.progress cimport (
    announce_leaving, answer_in_background, deliver_owed, shut_down, try_inline, wait, wait_device,
)
from tntcomm._engine.requests cimport RequestBase, forks
from tntcomm._engine.returned cimport ReturnedCall
from tntcomm._engine.revocation cimport close_votes, collect_votes, find_absent, send_vote
from tntcomm._engine.status cimport CLOSED, INTERRUPTED, PENDING, RAISED, SHRUNK
from tntcomm._engine.work_queue cimport (
    answer_for_gpu, close_queue, count_direct, count_submitted, free_queue, gpu_of, is_finished,
    mark_failing, open_queue, record_queue, set_timeout, submit, timeout_of, vacate, wants_gpu,
)
from tntcomm._native cimport *

import contextlib

from tntcomm._arrays import gpu
from tntcomm._errors import CommError


@cython.final
@cython.no_gc_clear
cdef class Communicator(RequestKeeper):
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
    def sequence(self):
        """The sequence number of the last collective that has started."""
        return count_submitted(&self.queue)

    @property
    def timeout(self):
        return timeout_of(&self.queue)

    @timeout.setter
    def timeout(self, double seconds):
        set_timeout(&self.queue, seconds)

    def count_split(self):
        """Return a number that no other split of this group has."""
        self.check_usable()
        self.splits += 1
        return self.splits

    cdef int follow_traced_calls(self) except -1:
        try:
            self.await_traced_calls()
        except BaseException as error:
            if not isinstance(error, Exception):  # as when any other wait is interrupted
                self.abandon()
            raise
        return 0

    def finish_traced_calls(self):
        if self.await_traced_calls is not None:
            with contextlib.suppress(RuntimeError):  # the framework reports their errors
                self.follow_traced_calls()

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
        cdef ReturnedCall returned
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
            while self.reap_returned(&returned):
                self.await_gpu(&returned.operation)
        finally:
            with nogil:
                shut_down(&self.queue, CLOSED)
                close_queue(&self.queue)
                answer_in_background(&self.queue)
            self.p2p_requests.clear()
            self.reap()
            segment, self.segment = self.segment, None
            if self.spares is not None and vacate(&self.queue, (<Mapping>segment).memory):
                self.spares.keep(self.identity, self.ranks, segment)
        self.finish_sending()
        unraised = None if self.has_raised else self.late_error  # reporting sets `has_raised`
        self.report_unawaited(unfinished)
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

    cdef int block(self, Operation *operation) except -1:
        cdef bytes location
        try:
            while status_of(operation) == PENDING:
                if wants_location(operation):
                    location = locate()
                    set_location(operation, location)
                self.serve_engine()
                warn_of_stall(&self.queue, self.name)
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

    cpdef void abandon(self) noexcept:
        """End the group: its peers are in a collective that this rank will never complete."""
        with nogil:
            shut_down(&self.queue, INTERRUPTED)

    def fail_with(self, opening_error):
        """Opening a group failed here, but maybe not on other ranks. Act as that group, failed."""
        self.opening_error = opening_error
        with nogil:
            shut_down(&self.queue, SHRUNK)

    def leave_on_exception(self):
        if self.forks == forks and not self.has_left:
            with nogil:
                shut_down(&self.queue, RAISED)
            self.refuse_votes()

    def revoke(self):
        """Fail its calls, to begin a shrink. The methods below serve that."""
        self.check_usable()
        if self.is_shrunk:  # a member that voted again might break what it has promised
            raise ValueError(
                f"this rank has already called shrink() on {self.name}; shrink the group that it "
                "returned. If that call raised or was interrupted, this rank cannot go on."
            )
        self.is_shrunk = self.has_raised = True
        with nogil:
            shut_down(&self.queue, SHRUNK)
        self.finish_traced_calls()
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
