# These raise TypeError or ValueError for a bad argument, and send nothing.

from tntcomm._engine.builder cimport Options
from tntcomm._native cimport *

cdef int check_options(Options *, tnt_collective, op, root, axis, algorithm, compression) except -1
cdef Options options_of(object call) except *
cdef object as_call(const Options *options, object group)
