# `out` is None or has the value's structure. Without `guesses`, the engine allocates the results
# that have rows and no place in `out`. `adopt_outputs` takes over whatever it has allocated.

cimport numpy as cnp

from tntcomm._arrays.nest cimport Nest
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport *

cdef int check_structure(Nest out, Nest value) except -1
cdef int fuse(Operation *operation, Nest value, Nest out, tnt_op op, bint guesses) except -1
cdef int adopt_outputs(Operation *operation, Nest value) except -1
cdef object assemble_result(Nest value, Nest out)
cdef void view_leaves(Operation *operation, Nest value) noexcept
cdef void view_arrays(
    Operation *, size_t leaf, cnp.ndarray input, cnp.ndarray output, int axis, bint is_fortran,
    tnt_order,
) noexcept
