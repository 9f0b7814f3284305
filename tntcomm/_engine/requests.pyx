"""Keeps a call's memory alive for as long as the engine, the transport or a GPU may use it."""

cimport cython

from tntcomm._engine.builder cimport status_of
from tntcomm._engine.explain cimport explain_failure
from tntcomm._engine.operation cimport is_abandoned, is_left_on_gpu, note_off_gpu
from tntcomm._engine.returned cimport first_unfinished, forget_returned, has_returned_calls
from tntcomm._engine.status cimport PENDING, SUCCEEDED
from tntcomm._engine.work_queue cimport has_left_gpu, is_finished
from tntcomm._native cimport *
from tntcomm._transport cimport leases

import logging
import os

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) noexcept, void *argument) nogil

cdef Py_ssize_t MOST_OPEN_REQUESTS = 100_000
cdef Py_ssize_t MOST_UNREPORTED = 100  # each keeps its arrays, and only one is reported
cdef object log = logging.getLogger("tntcomm")

# Keepers with started requests, whose memory the engine uses though the user may drop both.
cdef set busy = set()
# The arrays of calls that failed half way. The transport may read those in `with_transport`
# until it has drained their lease, which is their key. A GPU may use those in `with_gpu` too, which
# has a list for each keeper.
cdef dict with_transport = {}
cdef dict with_gpu = {}
cdef list of_parents = []
cdef int reaping_is_due = False


def _count_fork():
    """The child may start a job of its own, which must neither reap nor free its parent's."""
    global forks, busy, with_transport, with_gpu
    forks += 1
    of_parents.append((busy, with_transport, with_gpu))
    busy, with_transport, with_gpu = set(), {}, {}


os.register_at_fork(after_in_child=_count_fork)


cdef class RequestBase:
    """What a keeper knows of a request."""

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
    cdef RequestKeeper keeper
    for keeper in list(with_gpu):
        control, block, group = keeper.lease
        if control is not None and control.has_buffers(block, group):
            continue
        for owner in with_gpu.pop(keeper, ()) if has_left_gpu(&keeper.queue) else ():
            if isinstance(owner, RequestBase):  # which then frees what the engine has allocated
                note_off_gpu(&(<RequestBase>owner).operation)
    return 0


def reap_all():
    _reap_gpu()
    for keeper in list(busy):
        (<RequestKeeper>keeper).reap()
    for control, block, group in list(with_transport):
        if not control.has_buffers(block, group):
            with_transport.pop((control, block, group), None)


cdef list started_in_any_group():
    return [request for keeper in list(busy) for request in (<RequestKeeper>keeper).started()]


cdef int _reap_when_due(void *unused) noexcept:
    tnt_add(&reaping_is_due, -1)  # also a fence, or an end that finds the flag set could go unseen
    reap_all()
    return 0


cdef void _ask_for_reaping() noexcept nogil:
    """Arrays that a GPU or the transport has done with should not stay held until the next call."""
    if tnt_try_lock(&reaping_is_due) and Py_AddPendingCall(_reap_when_due, NULL):
        tnt_unlock(&reaping_is_due)


leases.on_release = _ask_for_reaping


@cython.no_gc_clear
cdef class RequestKeeper:
    """A group's work queue, with the requests whose operations lie in it."""

    @property
    def has_open_requests(self):
        self.reap()
        self.reap_p2p()
        return any(
            [(<RequestBase>each).is_the_users for each in (*self.started(), *self.p2p_requests)]
        )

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
        cdef ReturnedCall unfinished
        cdef bint is_on_gpu = has_returned_calls(&self.returned) and self.reap_returned(&unfinished)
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
                self.report_late(&oldest.operation, NULL)
            oldest = None  # here, as freeing its arrays may run Python, which may reap too
        if self.is_busy and not (self.p2p_requests or self.gpu_sites or is_on_gpu):
            self.is_busy = False
            busy.discard(self)
        return 0

    cdef bint reap_returned(self, ReturnedCall *unfinished) except -1:
        """Return whether the GPU is still at work on a native op's call, and if so fill that in."""
        while first_unfinished(&self.returned, unfinished):
            if not is_finished(&self.queue, &unfinished.operation):
                return True
            if status_of(&unfinished.operation) != SUCCEEDED:
                forget_returned(&self.returned)
                self.report_late(
                    &unfinished.operation, &unfinished.p2p if unfinished.is_message else NULL
                )
        return False

    cdef int count_gpu_sites(self, int change) except -1:
        """Their calls cannot make this keeper busy, so it is busy for as long as there are any."""
        self.gpu_sites, self.is_busy = self.gpu_sites + change, True
        busy.add(self)
        return self.reap()

    cdef int keep_arrays(self, const Operation *abandoned, object owner) except -1:
        """Keep `owner` alive while the transport or a GPU may use the operation's leaves."""
        if is_left_on_gpu(abandoned):
            with_gpu.setdefault(self, []).append(owner)
            return 0
        with_transport[self.lease] = owner
        if not self.lease[0].has_buffers(*self.lease[1:]):
            with_transport.pop(self.lease, None)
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

    cdef int report_late(self, const Operation *operation, const P2pOp *p2p) except -1:
        if self.late_error is None:
            error = explain_failure(&self.queue, operation, self.name, None, p2p)
            self.late_error = type(error)(
                f"{error} That call had already returned, and its results are not valid."
            )
            log.error("tntcomm: %s", self.late_error)
        return 0

    cdef int report_unawaited(self, list unfinished) except -1:
        """For a group that has closed. `unfinished` are the requests that were open until then."""
        cdef RequestBase request
        for request in (*self.unreported, *unfinished):
            if _has_unreported_failure(request):
                error = request._explain()
                log.error("tntcomm: a request that nobody waited for failed: %s", error)
                break
        self.unreported.clear()
        return 0
