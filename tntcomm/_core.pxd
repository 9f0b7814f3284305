# The door from Python into the engine. Methods need the GIL, and release it while they wait.

from tntcomm._arrays.nest cimport Nest
from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.router cimport Router
from tntcomm._engine.work_queue cimport WorkQueue
from tntcomm._transport.mapping cimport Mapping
from tntcomm._transport.offload cimport Offload


cdef class RequestBase:
    cdef Operation operation
    cdef RequestBase later  # among its communicator's started ones
    cdef bint concluded
    cdef bint has_returned  # from a blocking call, with its work still on the GPU
    cdef bint is_the_users  # from a plan's `start`

    cdef int await_end(self) except -1
    cdef object _explain(self)
    cdef bint _is_cancelled(self) noexcept


cdef class Communicator:
    cdef WorkQueue queue
    cdef readonly int rank, size
    cdef readonly tuple ranks
    cdef readonly str name
    cdef readonly bint closed, is_setup
    cdef bint has_left
    cdef bint is_shrunk, has_warned_of_shrink
    cdef readonly object identity
    cdef object opening_error  # with which all calls fail, if it stands for one that did not open
    cdef bint is_busy  # it is among those that have requests
    cdef int forks  # how many this process had been through when it opened the queue
    cdef Router router
    cdef Mapping segment
    cdef object context  # keeps the control plane alive
    cdef Offload *offload
    cdef object offload_owner, timeline
    cdef tuple lease  # its key
    cdef RequestBase oldest, newest  # of the started collectives
    cdef Py_ssize_t started_count
    cdef dict p2p_requests  # the started sends and receives, and whether each is a send
    cdef Py_ssize_t p2p_count_at_reaping
    cdef dict unreported  # its keys are failed requests that nobody waited for; `close` reports one
    cdef object late_error  # of a call that had already returned
    cdef bint has_raised  # a call has raised the group's failure, so `close` need not
    # A framework that runs traced calls in threads of its own sets this to a function that waits
    # for them, so that no later call overtakes them.
    cdef public object await_traced_calls
    cdef object __weakref__

    cpdef void refuse_votes(self) noexcept
    cdef int finish_sending(self) except -1
    cdef int check_process(self) except -1
    cdef int check_usable(self) except -1
    cdef int check_request_limit(self) except -1
    cdef int check_offload(self) except -1
    cdef list started(self)
    cdef int reap(self) except -1
    cdef int run(self, Operation *operation, object buffers, object more_buffers) except -1
    cdef int keep_arrays(self, const Operation *abandoned, object owner) except -1
    cdef int block(self, Operation *operation) except -1
    cpdef int find_gpu(self, bint attaches) except -2
    cdef int serve_engine(self) except -1
    cdef int await_gpu(self, Operation *operation) except -1
    cdef int block_on_gpu(self, Operation *operation) except -1
    cdef int hold(self, RequestBase request) except -1
    cdef int hold_p2p(self, RequestBase request, bint sends) except -1
    cdef int reap_p2p(self) except -1
    cdef int note_failure(self, RequestBase request) except -1
    cdef int report_late(self, RequestBase request) except -1
    cpdef void abandon(self) noexcept
    cdef int warn_of_stall(self) except -1
    cdef str place(self, const Operation *operation)
    cdef object explain(self, const Operation *operation, Nest value, const P2pOp *p2p=*)
    cdef object add_shrink_hint(self, error)
    cdef object explain_p2p(self, const Operation *operation, const P2pOp *p2p, object mismatch)
