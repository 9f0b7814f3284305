# Methods need the GIL, and release it while they wait.

from tntcomm._engine.operation cimport Operation
from tntcomm._engine.requests cimport RequestKeeper
from tntcomm._engine.router cimport Router
from tntcomm._transport.mapping cimport Mapping
from tntcomm._transport.offload cimport Offload


cdef class Communicator(RequestKeeper):
    cdef readonly int rank, size
    cdef readonly tuple ranks
    cdef readonly bint closed, is_setup
    cdef bint has_left
    cdef bint is_shrunk, has_warned_of_shrink
    cdef readonly object identity
    cdef object opening_error  # with which all calls fail, if it stands for one that did not open
    cdef int forks  # how many this process had been through when it opened the queue
    cdef Router router
    cdef Mapping segment
    cdef object context  # keeps the control plane alive
    cdef Offload *offload
    cdef object offload_owner, timeline
    cdef bint has_raised  # a call has raised the group's failure, so `close` need not
    # A framework that runs traced calls in threads of its own sets this to a function that waits
    # for them, so that no later call overtakes them.
    cdef public object await_traced_calls
    cdef public object spares  # which takes its segment if it is closed in order; or None
    cdef size_t splits
    cdef object __weakref__

    cpdef void refuse_votes(self) noexcept
    cdef int finish_sending(self) except -1
    cdef int check_process(self) except -1
    cdef int follow_traced_calls(self) except -1
    cdef int check_usable(self) except -1
    cdef int run(self, Operation *operation, object buffers, object more_buffers) except -1
    cdef int block(self, Operation *operation) except -1
    cpdef int find_gpu(self, bint attaches) except -2
    cdef int serve_engine(self) except -1
    cdef int await_gpu(self, Operation *operation) except -1
    cdef int block_on_gpu(self, Operation *operation) except -1
    cpdef void abandon(self) noexcept
