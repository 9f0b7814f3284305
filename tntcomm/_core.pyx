"""Communicators and requests: the one door from Python into the engine."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc

from tntcomm._arrays.fusion cimport assemble_result
from tntcomm._arrays.leaf cimport JAX, Leaf, current_stream
from tntcomm._cuda.device cimport free_device
from tntcomm._cuda.visit cimport depart, rejoin
from tntcomm._engine cimport (
    announce_leaving, call_on_landing, hurry, is_settled, poll, run_in_background,
    runs_in_background, settle, shut_down, submit, wait,
)
from tntcomm._failures cimport explain_failure, explain_stall, name_place
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_BARRIER, TNT_CROWDED, TNT_OWN_CORE, tnt_best_kernels, tnt_load,
    tnt_shared_bytes, tnt_shared_open, tnt_store, tnt_store_long, tnt_try_lock, tnt_unlock,
)
from tntcomm._operation cimport (
    CLOSED, INTERRUPTED, PEER_LOST, PENDING, SUCCEEDED, is_abandoned, release_operation,
)
from tntcomm._roll cimport roster_bytes
from tntcomm._timeline cimport Timeline
from tntcomm._transport.mpi cimport Peer
from tntcomm._transport.post cimport PostOffice

import collections
import logging
import os
import threading
import warnings

from tntcomm import _algorithms
from tntcomm._algorithms import recursive_doubling
from tntcomm._errors import CommError
from tntcomm._names import ALGORITHMS, COLLECTIVES

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument) nogil

SIMD = tnt_best_kernels.name.decode()
ORDERLY_DEPARTURE = CLOSED

cdef double LONGEST_TIMEOUT = 1e9  # in nanoseconds it still fits 64 bits
cdef Py_ssize_t MOST_OPEN_REQUESTS = 100_000
cdef object log = logging.getLogger("tntcomm")

cdef Route through_shared_memory
through_shared_memory.shared = True

# Communicators with started requests, whose memory the engine uses though the user may drop both.
cdef set busy = set()
# MPI or a GPU may yet write to the buffers of a request that failed half way, so they stay.
abandoned = []
cdef int forks = 0
cdef int reaping_is_due = False
cdef bint warned_of_thread_level = False
cdef object concluding = threading.RLock()


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


def reap_all():
    for communicator in list(busy):
        (<Communicator>communicator).reap()


cdef int _reap_when_due(void *unused) noexcept:
    tnt_unlock(&reaping_is_due)
    reap_all()
    return 0


cdef void _ask_for_reaping() noexcept nogil:
    """A call's arrays are held until it lands, and should not stay so until the next call."""
    if tnt_try_lock(&reaping_is_due) and Py_AddPendingCall(_reap_when_due, NULL):
        tnt_unlock(&reaping_is_due)


call_on_landing(_ask_for_reaping)


def segment_bytes(int size):
    return tnt_shared_bytes(size) + roster_bytes(size)


cdef int64_t _nanoseconds(double seconds) noexcept:
    return <int64_t>max(min(seconds, LONGEST_TIMEOUT) * 1e9, seconds > 0)


@cython.final
cdef class _ScheduledRoute:
    cdef Route route
    cdef list compiled

    def __cinit__(self, choices, bint may_ride):
        self.route.may_ride = may_ride
        self.compiled = [Compiled(schedule) for _, schedule in choices]
        for index, (limit, _) in enumerate(choices):
            self.route.limits[index] = limit
            self.route.programs[index] = &(<Compiled>self.compiled[index]).program


@cython.final
@cython.no_gc_clear
cdef class Communicator:
    """One rank's end of a group's channel.

    `ranks` are the members' ranks in the job, and `tags` the first tag on which each receives.
    `segment` is memory that all members map, or None; a group of one must have it.
    """

    def __init__(
        self, str name, ranks, int rank, tags, Mapping segment, uint64_t identity, surroundings, *,
        bint is_meeting=False,
    ):
        cdef Channel *channel = &self.channel
        channel.has_ended = True  # until it is whole, so that there is nothing to shut down
        self.name = name
        self.forks = forks
        self.ranks = tuple(ranks)
        self.rank = channel.wires.rank = channel.wires.link.rank = rank
        self.size = channel.wires.size = len(self.ranks)
        self.routes = {}
        self.started = collections.deque()
        self.segment = segment
        channel.manner = TNT_CROWDED if surroundings.crowded else TNT_OWN_CORE
        channel.wires.link.peers = <Peer *>calloc(self.size, sizeof(Peer))
        channel.roll.finding.blamed = <char *>calloc(self.size, 1)
        channel.roll.askers = <char *>calloc(self.size, 1)
        if segment is None:
            channel.roll.roster = self.own_roster = <Roster *>calloc(1, roster_bytes(self.size))
        else:
            channel.roll.roster = <Roster *>(segment.memory + tnt_shared_bytes(self.size))
        if not (
            channel.wires.link.peers and channel.roll.finding.blamed and channel.roll.askers
            and channel.roll.roster
        ):
            raise MemoryError
        for member, tag in enumerate(tags):
            channel.wires.link.peers[member] = Peer(self.ranks[member], tag)
        channel.roll.identity, channel.roll.is_meeting = identity, is_meeting
        self._join(surroundings)

        if segment is not None:
            tnt_shared_open(&channel.wires.shared, segment.memory, rank, self.size)
        else:
            self.agreement_pattern = Compiled(recursive_doubling.allreduce(rank, self.size, 0))
            channel.wires.agreement.pattern = &self.agreement_pattern.program
            channel.wires.agreement.size = self.size
        channel.wires.report_route = self.route(TNT_ALLGATHER, AUTO, 0)
        self.default_algorithm = ALGORITHMS.index(surroundings.settings.algorithm)
        if is_meeting or (self.default_algorithm == SHARED and segment is None):
            self.default_algorithm = AUTO
        channel.has_ended = False

    def _join(self, surroundings):
        cdef PostOffice office = surroundings.office
        cdef Timeline timeline = surroundings.timeline
        self.surroundings = surroundings
        self.timeout = surroundings.settings.timeout
        self.channel.roll.warning_after = _nanoseconds(surroundings.settings.stall_warning)
        if office is not None:
            self.channel.roll.office = &office.office
        if timeline is not None and not self.channel.roll.is_meeting:
            self.channel.events, self.channel.event.group = &timeline.events, len(timeline.groups)
            timeline.groups.append(self.name)

    def __dealloc__(self):
        if self.forks == forks:
            shut_down(&self.channel, CLOSED)
        free(self.own_roster)
        free(self.channel.roll.finding.blamed)
        free(self.channel.roll.askers)
        free(self.channel.wires.link.peers)
        free(self.channel.wires.run.memory)
        free_device(&self.channel.wires.device)

    @property
    def shares_memory(self):
        return self.segment is not None

    @property
    def has_open_requests(self):
        self.reap()
        return any([(<Request>request).is_the_users for request in self.started])

    @property
    def timeout(self):
        return self.channel.roll.timeout / 1e9

    @timeout.setter
    def timeout(self, double seconds):
        tnt_store_long(&self.channel.roll.timeout, _nanoseconds(seconds))

    def stop(self):
        """Take no more calls, and tell the peers. Follow this with `close`."""
        if self.closed or self.forks != forks:
            return
        self.closed = True
        with nogil:
            announce_leaving(&self.channel)

    def close(self):
        """Finish the requests that were started, then leave the group."""
        cdef Request request
        if self.has_left or self.forks != forks:
            return
        self.stop()
        self.has_left = True
        unfinished = list(self.started)
        try:
            for request in unfinished:
                self.land(&request.operation)
        finally:
            with nogil:
                shut_down(&self.channel, CLOSED)
            self.reap()
            self.channel.wires.shared.segment = NULL
            self.segment = None
        for request in unfinished:
            if request.is_the_users and not request.concluded and (
                request.operation.status != SUCCEEDED
            ):
                error = request._explain()
                log.error("tntcomm: a request that nobody waited for failed: %s", error)
                break
        if self.untold is not None:
            raise self.untold

    def abandon(self):
        """End the group, whose peers expect further calls."""
        self.interrupt()

    cdef int resolve(self, int algorithm) except -1:
        if algorithm == SHARED and self.segment is None:
            raise ValueError(
                f'algorithm="shared" needs ranks that share memory, and those of {self.name} do '
                'not; use "auto", "ring" or "tree"'
            )
        return self.default_algorithm if algorithm == AUTO else algorithm

    cdef const Route *route(self, tnt_collective collective, int algorithm, int root) except NULL:
        if algorithm == NCCL:  # which moves nothing that is on the host
            algorithm = AUTO
        # A lone rank sends nothing, whatever the algorithm.
        if self.segment is not None and (algorithm <= SHARED or self.size == 1):
            return &through_shared_memory
        return self.schedules(collective, algorithm, root)

    cdef const Route *schedules(
        self, tnt_collective collective, int algorithm, int root
    ) except NULL:
        key = (<int64_t>root << 16) | (algorithm << 8) | collective
        found = self.routes.get(key)
        if found is None:
            choices = _algorithms.plan(
                COLLECTIVES[collective], ALGORITHMS[algorithm], self.rank, self.size, root
            )
            found = self.routes.setdefault(key, _ScheduledRoute(choices, algorithm == AUTO))
        return &(<_ScheduledRoute>found).route

    cdef int check_usable(self) except -1:
        if self.forks != forks:
            raise CommError("a forked child is not a rank, and cannot communicate")
        if self.closed:
            raise ValueError(f"{self.name} is closed")
        return 0

    cdef int check_room(self) except -1:
        """For one more request."""
        self.reap()
        if len(self.started) >= MOST_OPEN_REQUESTS:
            raise ValueError(
                f"{self.name} has {MOST_OPEN_REQUESTS:,} unfinished requests, which is the limit; "
                "wait for some before starting more"
            )
        return 0

    cdef int reap(self) except -1:
        """Let go of the started requests that the engine has done with."""
        cdef Request oldest
        while self.started:
            oldest = self.started[0]
            if tnt_load(&oldest.operation.status) == PENDING:
                return 0
            if not is_settled(&self.channel, &oldest.operation):
                return 0
            self.started.popleft()
            if is_abandoned(&oldest.operation):
                abandoned.append(oldest)
            if oldest.has_returned and oldest.operation.status != SUCCEEDED:
                oldest.report_late()
            oldest = None  # here, as freeing its arrays may run Python, which may reap too
        busy.discard(self)
        return 0

    cdef int run(self, Operation *operation, object buffers, object more_buffers) except -1:
        """Take the group's next turn and see it to its end."""
        cdef bint ended
        # Queued under the GIL, so that calls pair in the order Python made them.
        submit(&self.channel, operation)
        if hurry(&self.channel, operation):
            return 0
        with nogil:
            ended = wait(&self.channel, operation)
        try:
            return 0 if ended else self.block(operation)
        finally:
            if is_abandoned(operation):
                abandoned.append((self, buffers, more_buffers))

    cdef int block(self, Operation *operation) except -1:
        try:
            while tnt_load(&operation.status) == PENDING:
                PyErr_CheckSignals()
                self.warn_of_stall()
                with nogil:
                    wait(&self.channel, operation)
        except BaseException:
            self.interrupt()
            raise
        return 0

    cdef int land(self, Operation *operation) except -1:
        """As `block`, and then wait for its work on the GPU."""
        self.block(operation)
        while not is_settled(&self.channel, operation):
            PyErr_CheckSignals()
            with nogil:
                settle(&self.channel, operation, True)
        return 0

    cdef int hold(self, Request request) except -1:
        """Keep the request's memory alive until `reap` finds that the engine has done with it."""
        self.reap()
        busy.add(self)
        self.started.append(request)
        return 0

    cdef void interrupt(self) noexcept:
        """End the group: its peers are in a collective that this rank will never complete."""
        with nogil:
            shut_down(&self.channel, INTERRUPTED)

    cdef int warn_of_stall(self) except -1:
        if tnt_load(&self.channel.roll.warning_is_due):
            tnt_store(&self.channel.roll.warning_is_due, False)
            log.warning("tntcomm: %s", explain_stall(&self.channel, self.name))
        return 0

    cdef str place(self, const Operation *operation):
        return name_place(&self.channel, self.name, operation.sequence)

    cdef object explain(self, const Operation *operation):
        """Return the error for an operation that did not succeed."""
        if operation.status >= PEER_LOST:
            self.reap()
            self.untold = None
        return explain_failure(&self.channel, operation, self.name)


@cython.freelist(8)
cdef class Request:
    """A collective that proceeds in the background. A plan's `start` returns one.

    Leave the input and `out` alone until `wait` has returned.
    """

    def __init__(self):
        raise TypeError("a Request comes from a plan's start()")

    def __dealloc__(self):
        release_operation(&self.operation)
        free(self.operation.extents)
        if self.operation.transfer.layout.spans != &self.only_span:
            free(self.operation.transfer.layout.spans)

    def done(self):
        """Return whether `wait` would return or raise at once."""
        cdef bint ended
        with nogil:
            ended = poll(&self.operation) and settle(
                &self.communicator.channel, &self.operation, False
            )
        self.communicator.warn_of_stall()
        return ended

    def wait(self):
        """Block until the collective has ended. Return its result, or raise its error."""
        if not self.concluded:
            if self.communicator.forks != forks:
                self.communicator.check_usable()
            self.communicator.land(&self.operation)
            self.communicator.reap()
            with concluding:  # several threads may wait for one request
                self._conclude_once()
        if self.error is not None:
            raise self.error
        return self.result

    cdef int make_spans(self, size_t count) except -1:
        cdef tnt_span *spans = &self.only_span
        if count > 1:
            spans = <tnt_span *>malloc(count * sizeof(tnt_span))
            if spans == NULL:
                raise MemoryError
        self.operation.transfer.layout.spans = spans
        return 0

    cdef object run(self):
        """Take the group's next turn, and return the result."""
        cdef Communicator communicator = self.communicator
        communicator.run(&self.operation, self, None)
        if not self.operation.visit.mark:
            return self._conclude()
        communicator.hold(self)
        run_in_background(&communicator.channel)
        # JAX refuses to donate an array that is still held here.
        if self.operation.transfer.collective == TNT_BARRIER or any(
            [(<Leaf>leaf).kind == JAX for leaf in self.value.leaves]
        ):
            communicator.land(&self.operation)
            communicator.reap()
        self.has_returned = self.operation.status == SUCCEEDED
        return self._conclude()

    cdef int follow_stream(self) except -1:
        """Have the work on the GPU follow what the caller's stream has now."""
        return depart(&self.operation.visit, current_stream(self.operation.visit.gpu.ordinal))

    cdef int enqueue(self) except -1:
        """Take the group's next turn without waiting for it."""
        cdef Communicator communicator = self.communicator
        communicator.hold(self)
        submit(&communicator.channel, &self.operation)
        run_in_background(&communicator.channel)
        return 0

    cdef Request start(self):
        global warned_of_thread_level
        self.is_the_users = True
        self.enqueue()  # first, as a warning may be an error
        if not (warned_of_thread_level or runs_in_background(&self.operation)):
            warned_of_thread_level = True
            warnings.warn(
                "MPI was started below MPI_THREAD_MULTIPLE, so requests that send MPI messages "
                "advance only inside tntcomm calls",
                RuntimeWarning,
            )
        return self

    cdef int report_late(self) except -1:
        cdef Communicator communicator = self.communicator
        if communicator.untold is None:
            error = explain_failure(&communicator.channel, &self.operation, communicator.name)
            communicator.untold = type(error)(
                f"{error} That call had already returned, and its results are not valid."
            )
            log.error("tntcomm: %s", communicator.untold)
        return 0

    cdef int _conclude_once(self) except -1:
        if self.concluded:
            return 0
        try:
            self.result = self._conclude()
            self.value = self.out = None
        except Exception as error:
            self.error = error
        self.concluded = True
        return 0

    cdef object _conclude(self):
        if self.operation.status != SUCCEEDED:
            raise self._explain()
        if self.operation.visit.gpu != NULL:
            rejoin(&self.operation.visit, current_stream(self.operation.visit.gpu.ordinal))
        return self._collect()

    cdef object _collect(self):
        return assemble_result(self.value, self.out)

    cdef object _explain(self):
        return self.communicator.explain(&self.operation)
