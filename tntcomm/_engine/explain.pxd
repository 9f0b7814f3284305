# The errors and warnings of operations. Call these with the GIL. `name` is the group's.

from tntcomm._arrays.nest cimport Nest
from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.work_queue cimport WorkQueue

cdef str format_place(const WorkQueue *queue, str name, const Operation *operation)
cdef object explain_failure(const WorkQueue *, const Operation *, str name, Nest, const P2pOp *)
cdef int peers_departure(const WorkQueue *queue) noexcept
cdef object explain_uneven(const Operation *operation, str place)
cdef int warn_of_stall(WorkQueue *queue, str name) except -1
cdef int warn_of_p2p(WorkQueue *queue, str group, P2pOp *p2p) except -1
cdef str format_other_form(const P2pOp *p2p)
