# A call that raises on this rank is refused first, so that its peers raise too.

from libc.stdint cimport uint64_t

from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport Options


cdef class Plan:
    cdef Options options
    cdef object group, name
    cdef uint64_t form  # 0 accepts any value
    cdef bytes described
    cdef object blank  # what a broadcast's receiver stands in for None

    cdef int learn(self, object example, object group, object name) except -1
    cdef object call(self, object x, object out, bint blocking)

cdef Communicator communicator_of(object group)
# Return the `Kind` inside one of whose transforms this thread is, or None. With `builds_graph`,
# only a transform that builds a graph counts.
cdef object transforming_kind(bint builds_graph)
cdef Communicator communicator_without_op(object group, str call)
cdef int refuse_in(object group, int code, object error) except -1
cdef object perform(group, const Options *options, x, out, bint blocking, Plan plan)
