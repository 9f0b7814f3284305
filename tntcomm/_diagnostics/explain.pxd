from libc.stdint cimport int64_t

from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.work_queue cimport WorkQueue

cdef str format_place(const WorkQueue *queue, str name, int64_t sequence)
cdef str format_callers(const Operation *operation, int size)
cdef str explain_stall(const WorkQueue *queue, str name)
cdef str format_members(const WorkQueue *queue, list members, int unnamed)
cdef object explain_failure(const WorkQueue *queue, const Operation *operation, str name, str p2p)
cdef str format_p2p(str group, const P2pOp *p2p)
cdef int warn_of_p2p(WorkQueue *queue, str group, P2pOp *p2p, int64_t *due) except -1
cdef bytes sent_description(const P2pOp *p2p)
cdef str format_other_form(const P2pOp *p2p)
