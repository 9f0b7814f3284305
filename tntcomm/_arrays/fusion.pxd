from tntcomm._arrays.nest cimport Nest
from tntcomm._native cimport tnt_extent, tnt_layout, tnt_op, tnt_type

cdef int fuse_for_reduction(
    Nest value, Nest out, tnt_op op, tnt_type narrow, tnt_layout *layout
) except -1
cdef int fuse_for_broadcast(Nest value, Nest out, bint is_root, tnt_layout *layout) except -1
cdef bint fuse_for_allgather(
    Nest value, Nest out, int size, tnt_layout *layout, tnt_extent *extents
) except -1
cdef int adopt_gathered(Nest value, const tnt_layout *layout, tnt_extent *extents) except -1
cdef object assemble_result(Nest value, Nest out)
