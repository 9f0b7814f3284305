from tntcomm._arrays.nest cimport Nest
from tntcomm._core cimport Communicator, RequestBase
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport tnt_collective, tnt_span


cdef class Request(RequestBase):
    cdef tnt_span only_span
    cdef Communicator communicator
    cdef Nest value, out
    cdef object name
    cdef bytes location
    cdef object held  # whatever else the operation points into
    cdef object stream  # the caller's, on a GPU
    cdef object result, error

    cdef int make_spans(self, size_t count) except -1
    cdef object run(self)
    cdef int follow_stream(self) except -1
    cdef int locate_at(self, bytes location) except -1
    cdef int enqueue(self) except -1
    cdef Request start(self)
    cdef bint _has_ended(self) except -1
    cdef int _conclude_once(self) except -1
    cdef object _conclude(self)
    cdef object _collect(self)


cdef object explain_length(Communicator communicator, const Operation *operation, Nest value)
cdef object explain_uneven(Communicator communicator, const Operation *operation)
cdef Request new_request(tnt_collective collective)
