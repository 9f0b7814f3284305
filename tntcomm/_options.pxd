from tntcomm._native cimport tnt_collective

cdef struct Options:
    tnt_collective collective
    int algorithm, op, compression, root, axis
    bint flatten

cdef Options allreduce_options(object op, object algorithm, object compression) except *
cdef Options broadcast_options(object root, object algorithm) except *
cdef Options allgather_options(object axis, object algorithm) except *
cdef Options barrier_options(object algorithm) except *
cdef Options options_of(object call) except *
cdef object as_call(const Options *options, object group)
