# Any thread may call these. One that waits returns within 50 ms, so that signals get handled.

from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.status cimport Status
from tntcomm._engine.work_queue cimport WorkQueue
from tntcomm._native cimport *

cdef enum P2pMode:  # what the user does about a send or receive
    STARTED, POLLED, AWAITED

cdef void run_in_background(WorkQueue *queue, bint is_urgent) noexcept nogil
cdef void start_in_background(WorkQueue *queue, const Operation *started) noexcept nogil
cdef void answer_in_background(const WorkQueue *queue) noexcept nogil
cdef bint deliver_owed(const WorkQueue *queue, int64_t since) noexcept nogil
cdef str explain_background(const WorkQueue *queue, const Operation *operation)
cdef bint try_inline(WorkQueue *queue, Operation *operation, bint waits) noexcept nogil
cdef bint try_p2p_inline(WorkQueue *queue, P2pOp *p2p, bint waits) noexcept nogil
cdef bint wait(WorkQueue *queue, Operation *operation) noexcept nogil
cdef bint progress_p2p(WorkQueue *queue, P2pOp *p2p, P2pMode mode) noexcept nogil
cdef void return_message(WorkQueue *queue, const P2pOp *receive, const char *data) noexcept nogil
cdef bint poll(WorkQueue *queue, Operation *operation) noexcept nogil
cdef bint wait_device(WorkQueue *queue, Operation *operation, bint waits) noexcept nogil
cdef void announce_leaving(WorkQueue *queue) noexcept nogil
cdef void shut_down(WorkQueue *queue, Status reason) noexcept nogil
