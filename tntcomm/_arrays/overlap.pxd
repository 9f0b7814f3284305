from tntcomm._arrays.nest cimport Nest
from tntcomm._native cimport tnt_layout

cdef int separate(
    Nest value, Nest aimed, Nest out, tnt_layout *layout, bint in_place_is_safe=*
) except -1
