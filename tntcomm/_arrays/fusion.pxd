from tntcomm._arrays.nest cimport Nest
from tntcomm._native cimport tnt_extent, tnt_layout, tnt_op, tnt_type

cdef int fuse_for_reduction(
    Nest value, Nest out, tnt_op op, tnt_type narrow, bint has_result, tnt_layout *layout,
    int reordered_ranks=*,
) except -1
cdef int fuse_for_moving(
    Nest value, Nest out, bint has_input, bint has_result, tnt_layout *layout
) except -1
cdef bint fuse_for_gathering(
    Nest value, Nest out, int size, bint has_result, tnt_layout *layout, tnt_extent *extents
) except -1
cdef int measure_rows(
    Nest value, const tnt_layout *layout, tnt_extent *extents, bint aligns
) except -1
cdef int reserve_shares(
    Nest value, tnt_layout *layout, tnt_extent *extents, int rank, int size, int shares
) except -1
cdef int adopt_gathered(Nest value, const tnt_layout *layout, tnt_extent *extents) except -1
cdef object assemble_result(Nest value, Nest out)
