# These need the GIL.

from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.returned cimport ReturnedCall, ReturnedCalls
from tntcomm._engine.work_queue cimport WorkQueue


cdef class RequestBase:
    cdef Operation operation
    cdef RequestBase later  # among its keeper's started ones
    cdef bint concluded
    cdef bint has_returned  # from a blocking call, with its work still on the GPU
    cdef bint is_the_users  # from a plan's `start`

    cdef int await_end(self) except -1
    cdef object _explain(self)
    cdef bint _is_cancelled(self) noexcept


cdef class RequestKeeper:
    cdef WorkQueue queue
    cdef readonly str name
    cdef bint is_busy  # it is among those that have requests
    cdef tuple lease  # the control plane, this rank's block of tags, and the group's identity
    cdef RequestBase oldest, newest  # of the started collectives
    cdef Py_ssize_t started_count
    cdef dict p2p_requests  # the started sends and receives, and whether each is a send
    cdef Py_ssize_t p2p_count_at_reaping
    cdef dict unreported  # its keys are failed requests that nobody waited for; `close` reports one
    cdef object late_error  # of a call that had already returned
    cdef ReturnedCalls returned
    cdef int gpu_sites  # that may add to those at any time, without the GIL

    cdef int check_request_limit(self) except -1
    cdef list started(self)
    cdef int reap(self) except -1
    cdef bint reap_returned(self, ReturnedCall *unfinished) except -1
    cdef int count_gpu_sites(self, int change) except -1
    cdef int keep_arrays(self, const Operation *abandoned, object owner) except -1
    cdef int hold(self, RequestBase request) except -1
    cdef int hold_p2p(self, RequestBase request, bint sends) except -1
    cdef int reap_p2p(self) except -1
    cdef int note_failure(self, RequestBase request) except -1
    cdef int report_late(self, const Operation *operation, const P2pOp *p2p) except -1
    cdef int report_unawaited(self, list unfinished) except -1

cdef int forks  # how many this process has been through

cdef list started_in_any_group()
