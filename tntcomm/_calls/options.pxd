# These raise TypeError or ValueError for a bad argument, and send nothing.

from tntcomm._engine.builder cimport Options
from tntcomm._native cimport *

cdef Options check_options(tnt_collective, op, root, axis, algorithm, compression) except *
cdef Options options_of(object call) except *
cdef object as_call(const Options *options, object group)
