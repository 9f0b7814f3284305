from tntcomm._arrays.nest cimport Nest
from tntcomm._core cimport Communicator, Request
from tntcomm._native cimport tnt_collective, tnt_description
from tntcomm._operation cimport Operation

# A call's arguments other than its values, checked and in the engine's terms.
cdef struct Options:
    tnt_collective collective
    int op, algorithm, root, axis
    bint flatten

cdef Options allreduce_options(object op, object algorithm, object compression) except *
cdef Options broadcast_options(object root, object algorithm) except *
cdef Options allgather_options(object axis, object algorithm) except *
cdef Options barrier_options(object algorithm) except *

cdef int address(
    Operation *operation, Communicator communicator, const Options *options,
    tnt_description *description,
) except -1
cdef Nest flatten_for(const Options *options, object value, bint is_root)
cdef Request prepare(Communicator communicator, const Options *options, Nest value, object out)
cdef Request prepare_call(Communicator communicator, const Options *options, object x, object out)
cdef int refuse(Communicator communicator, tnt_collective collective, object error) except -1
