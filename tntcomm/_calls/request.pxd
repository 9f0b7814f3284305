# A request holds all that its operation points into. Its methods need the GIL.

from tntcomm._arrays.forms cimport Arrival
from tntcomm._arrays.nest cimport Nest
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport LeafStorage, LeafViews
from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.requests cimport RequestBase


cdef class Request(RequestBase):
    cdef LeafStorage only_leaf
    cdef LeafViews only_views
    cdef LeafStorage *storage  # for more, followed by their views
    cdef Communicator communicator
    cdef Nest value, out
    cdef object late_out  # to be filled from the result
    cdef object name
    cdef bytes location
    cdef object record  # from `Kind.recorder`, if its value is recorded for a gradient
    cdef object held  # whatever else the operation points into
    cdef object stream  # the caller's, on a GPU
    cdef object result, error
    cdef bint is_plain  # its `result` is made already, so concluding it keeps the GIL

    cdef int reserve(self, size_t leaves) except -1
    cdef object run(self)
    cdef int follow_stream(self) except -1
    cdef int locate_at(self, bytes location) except -1
    cdef int enqueue(self) except -1
    cdef Request start(self)
    cdef bint _has_ended(self) except -1
    cdef int _conclude_once(self) except -1
    cdef object _conclude(self)
    cdef object _collect(self)

cdef object explain(Communicator, const Operation *, Nest value, const P2pOp *p2p)
cdef object build_received(
    Communicator communicator, Operation *operation, const char *description, size_t described,
    Arrival arrival,
)
cdef object received_value(Communicator communicator, Operation *operation, object out)
cdef object recorder_for(Nest value, object call, Communicator communicator, bint has_out)
cdef int record_call(object record, Nest value, object result, counts, serials) except -1
cdef object received_counts(const Operation *alltoall)
