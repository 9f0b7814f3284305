"""Communicators: the one door from Python into the engine."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

from tntcomm._diagnostics.explain cimport (
    explain_failure, explain_stall, name_other_form, name_parcel, name_place,
)
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.detector cimport roster_bytes
from tntcomm._engine.matching cimport Correspondent
from tntcomm._engine.operation cimport (
    CLOSED, INTERRUPTED, MISMATCHED, PEER_LOST, PENDING, SUCCEEDED, is_abandoned, is_left_on_gpu,
    release_wires,
)
from tntcomm._engine.progress cimport announce_leaving, hurry, settle, shut_down, wait
from tntcomm._engine.timeline cimport Timeline
from tntcomm._engine.work_queue cimport call_on_landing, is_settled, submit
from tntcomm._native cimport (
    TNT_CROWDED, TNT_OWN_CORE, tnt_best_kernels, tnt_load, tnt_shared_bytes, tnt_store,
    tnt_store_long, tnt_try_lock, tnt_unlock,
)
from tntcomm._transport.control cimport PostOffice
from tntcomm._transport.leases cimport call_on_release
from tntcomm._transport.link cimport Peer, own_block
from tntcomm._transport.mpi cimport allows_any_thread
from tntcomm._transport.mpi_collectives cimport close_library

import collections
import logging
import os

from tntcomm._errors import CommError

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument) nogil

SIMD = tnt_best_kernels.name.decode()
ORDERLY_DEPARTURE = CLOSED

cdef double LONGEST_TIMEOUT = 1e9  # in nanoseconds it still fits 64 bits
cdef Py_ssize_t MOST_OPEN_REQUESTS = 100_000
cdef object log = logging.getLogger("tntcomm")

# Communicators with started requests, whose memory the engine uses though the user may drop both.
cdef set busy = set()
# The arrays of calls that failed half way. MPI may read those in `with_mpi` until it has drained
# their lease, which is their key. Nothing tells when a GPU has done with the others.
cdef dict with_mpi = {}
cdef list with_gpu = []
cdef int forks = 0
cdef int reaping_is_due = False


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


cdef class Turn:
    """What a communicator knows of a request."""

    cdef int await_end(self) except -1:
        raise NotImplementedError

    cdef object _explain(self):
        raise NotImplementedError

    cdef bint _is_cancelled(self) noexcept:
        return False


cdef bint _has_unheard_failure(Turn request) noexcept:
    if request.concluded or request.operation.status == SUCCEEDED:
        return False
    return request.is_the_users and not request._is_cancelled()


def reap_all():
    for communicator in list(busy):
        (<Communicator>communicator).reap()
    for office, block, group in list(with_mpi):
        if not office.has_buffers(block, group):
            with_mpi.pop((office, block, group), None)


cdef int _reap_when_due(void *unused) noexcept:
    tnt_unlock(&reaping_is_due)
    reap_all()
    return 0


cdef void _ask_for_reaping() noexcept nogil:
    """Arrays that a GPU or MPI has done with should not stay held until the next call."""
    if tnt_try_lock(&reaping_is_due) and Py_AddPendingCall(_reap_when_due, NULL):
        tnt_unlock(&reaping_is_due)


call_on_landing(_ask_for_reaping)
call_on_release(_ask_for_reaping)


def segment_bytes(int size):
    return tnt_shared_bytes(size) + roster_bytes(size)


cdef int64_t _nanoseconds(double seconds) noexcept:
    return <int64_t>max(min(seconds, LONGEST_TIMEOUT) * 1e9, seconds > 0)


@cython.final
@cython.no_gc_clear
cdef class Communicator:
    """One rank's end of a group's channel.

    `ranks` are the members' ranks in the job, and `blocks` has the block of tags on which each
    receives; a meeting has None. `segment` is memory that the members on this host map; None only
    if each of several has a host of its own. All members hold `creation_tag`, unless it is 0.
    """

    def __init__(
        self, str name, ranks, int rank, blocks, hosts, Mapping segment, uint64_t identity,
        surroundings, int creation_tag=0,
    ):
        cdef bint is_meeting = blocks is None
        cdef Channel *channel = &self.channel
        channel.has_ended = True  # until it is whole, so that there is nothing to shut down
        self.name = name
        self.forks = forks
        self.ranks = tuple(ranks)
        self.rank = channel.wires.rank = channel.wires.link.rank = rank
        self.size = channel.wires.size = len(self.ranks)
        self.started, self.parcels, self.unheard = collections.deque(), {}, {}
        preferred = "auto" if is_meeting else surroundings.settings.algorithm
        self.router = Router(name, rank, hosts, preferred)
        self.segment = segment
        channel.manner = TNT_CROWDED if surroundings.crowded else TNT_OWN_CORE
        channel.wires.link.peers = <Peer *>calloc(self.size, sizeof(Peer))
        channel.roll.finding.blamed = <char *>calloc(self.size, 1)
        channel.roll.askers = <char *>calloc(self.size, 1)
        channel.mail.peers = <Correspondent *>calloc(self.size, sizeof(Correspondent))
        if not self.router.is_shared:
            channel.roll.roster = self.own_roster = <Roster *>calloc(1, roster_bytes(self.size))
        else:
            channel.roll.roster = <Roster *>(segment.memory + tnt_shared_bytes(self.size))
        if not (
            channel.wires.link.peers and channel.roll.finding.blamed and channel.roll.askers
            and channel.roll.roster and channel.mail.peers
        ):
            raise MemoryError
        for member, in_job in enumerate(self.ranks):
            channel.wires.link.peers[member] = Peer(in_job, 0 if is_meeting else blocks[member])
        channel.wires.link.group, channel.roll.is_meeting = identity, is_meeting
        channel.wires.library.tag = creation_tag
        self._join(surroundings)
        self.router.connect(
            &channel.wires, NULL if segment is None else segment.memory,
            surroundings.settings.single_copy, surroundings.crowded,
        )
        channel.has_ended = False

    def _join(self, surroundings):
        cdef PostOffice office = surroundings.office
        self.surroundings = surroundings
        self.timeout = surroundings.settings.timeout
        self.channel.roll.warning_after = _nanoseconds(surroundings.settings.stall_warning)
        if office is not None:
            self.channel.wires.link.office = &office.office

    def record_into(self, Timeline timeline not None):
        """For good, as another thread may be recording at any time."""
        if self.timeline is None:
            self.timeline, self.channel.event.group = timeline, len(timeline.groups)
            timeline.groups.append(self.name)
            self.channel.events = &timeline.events

    def __dealloc__(self):
        if self.forks == forks and not self.has_left:
            shut_down(&self.channel, CLOSED)
            close_library(&self.channel.wires.library)
        free(self.own_roster)
        free(self.channel.roll.finding.blamed)
        free(self.channel.roll.askers)
        free(self.channel.wires.link.peers)
        free(self.channel.mail.peers)
        release_wires(&self.channel.wires)

    @property
    def shares_memory(self):
        return self.router.is_shared

    @property
    def has_open_requests(self):
        self.reap()
        self.sort_parcels()
        return any([(<Turn>each).is_the_users for each in (*self.started, *self.parcels)])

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
        cdef Turn request
        if self.has_left or self.forks != forks:
            return
        self.stop()
        self.has_left = True
        self.sort_parcels()
        receives = [request for request, sends in self.parcels.items() if not sends]
        unfinished = [*self.started, *self.parcels]
        try:
            for request in receives:
                request.await_end()
            if receives:  # so that no peer goes on waiting to send
                with nogil:
                    announce_leaving(&self.channel)
            for request in unfinished:
                request.await_end()
        finally:
            with nogil:
                shut_down(&self.channel, CLOSED)
                close_library(&self.channel.wires.library)
            self.parcels.clear()
            self.reap()
            self.channel.wires.shared.segment = NULL
            self.segment = None
        untold = None if self.has_told else self.late_error  # `_explain` would set `has_told`
        for request in (*self.unheard, *unfinished):
            if _has_unheard_failure(request):
                error = request._explain()
                log.error("tntcomm: a request that nobody waited for failed: %s", error)
                break
        self.unheard.clear()
        if untold is not None:
            raise untold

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

    cdef int check_room(self) except -1:
        """For one more request."""
        self.reap()
        if len(self.started) + len(self.parcels) >= MOST_OPEN_REQUESTS:
            self.sort_parcels()
        if len(self.started) + len(self.parcels) >= MOST_OPEN_REQUESTS:
            raise ValueError(
                f"{self.name} has {MOST_OPEN_REQUESTS:,} unfinished requests, which is the limit; "
                "wait for some before starting more"
            )
        return 0

    cdef int check_founding(self) except -1:
        """Below MPI_THREAD_MULTIPLE, ranks could block for good in making two MPI communicators."""
        cdef Communicator other
        cdef Turn request
        if self.size > 1 and not self.channel.wires.library.tag:
            raise ValueError(
                f'{self.name} cannot use algorithm "mpi", as its members have so many groups open '
                'that they found no MPI tag in common; close some first, or use "auto"'
            )
        if allows_any_thread() or self.channel.wires.library.founding != NULL:
            return 0
        for other in list(busy):
            for request in list(other.started) if other is not self else ():
                if request.operation.route.by_library and not other.channel.wires.library.founding:
                    raise ValueError(
                        'below MPI_THREAD_MULTIPLE, one group at a time may begin to use algorithm '
                        f'"mpi"; first wait for the request of {other.name}'
                    )
        return 0

    cdef int reap(self) except -1:
        """Let go of the started requests that the engine has done with."""
        cdef Turn oldest
        while self.started:
            oldest = self.started[0]
            if tnt_load(&oldest.operation.status) == PENDING:
                return 0
            if not is_settled(&self.channel, &oldest.operation):
                return 0
            self.started.popleft()
            self.note_failure(oldest)
            if is_abandoned(&oldest.operation):
                self.keep_arrays(&oldest.operation, oldest)
            if oldest.has_returned and oldest.operation.status != SUCCEEDED:
                self.report_late(oldest)
            oldest = None  # here, as freeing its arrays may run Python, which may reap too
        if not self.parcels:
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
                self.keep_arrays(operation, (buffers, more_buffers))

    cdef int keep_arrays(self, const Operation *abandoned, object owner) except -1:
        """Keep `owner` alive for as long as MPI or a GPU may use the operation's leaves."""
        if is_left_on_gpu(abandoned):
            with_gpu.append((self, owner))
            return 0
        link = self.channel.wires.link
        lease = self.surroundings.office, own_block(&link), link.group
        with_mpi[lease] = owner
        if not self.surroundings.office.has_buffers(*lease[1:]):
            with_mpi.pop(lease, None)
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

    cdef int hold(self, Turn request) except -1:
        """Keep the request's memory alive until `reap` finds that the engine has done with it."""
        self.reap()
        busy.add(self)
        self.started.append(request)
        return 0

    cdef int hold_parcel(self, Turn request, bint sends) except -1:
        """These end in any order, and a `wait` lets go of its own."""
        if len(self.parcels) > 2 * self.parcels_at_sorting:
            self.sort_parcels()
        busy.add(self)
        self.parcels[request] = sends
        return 0

    cdef int sort_parcels(self) except -1:
        cdef Turn request
        for request in list(self.parcels):
            if tnt_load(&request.operation.status) != PENDING:
                self.parcels.pop(request, None)
                self.note_failure(request)
        self.parcels_at_sorting = len(self.parcels)
        return 0

    cdef int note_failure(self, Turn request) except -1:
        if _has_unheard_failure(request):
            self.unheard[request] = None
        return 0

    cdef int report_late(self, Turn request) except -1:
        if self.late_error is None:
            error = explain_failure(&self.channel, &request.operation, self.name, None)
            self.late_error = type(error)(
                f"{error} That call had already returned, and its results are not valid."
            )
            log.error("tntcomm: %s", self.late_error)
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

    cdef object explain(self, const Operation *operation, str parcel=None):
        """Return the error for an operation that did not succeed."""
        if operation.status >= PEER_LOST:
            self.reap()
            self.has_told |= self.channel.failure != PENDING
        return explain_failure(&self.channel, operation, self.name, parcel)

    cdef object explain_parcel(self, const Parcel *parcel, object mismatch):
        """As `explain`. `mismatch` is the type of error for a message of another form."""
        if parcel.operation.status == MISMATCHED:
            return mismatch(name_other_form(parcel))
        return self.explain(parcel.operation, name_parcel(self.name, parcel))
