# Members that shrink a group exchange *votes*, whose contents are not the engine's affair.

from tntcomm._engine.work_queue cimport WorkQueue

cdef int send_vote(WorkQueue *queue, bytes vote) except -1
cdef list collect_votes(WorkQueue *queue)
cdef set find_absent(WorkQueue *queue, bint reads_states)
cdef void close_votes(WorkQueue *queue) noexcept nogil
