# It needs the GIL, and trusts the description, which a rank of this job has written.

cimport numpy as cnp

from tntcomm._native cimport *

# A scatter's receiver has one piece of each leaf.
cdef struct Piece:
    int rank, size  # no size: it has all
    int64_t rows  # or -1 for its even share


# A value's data as it has come, and how far the building has got.
cdef class Arrival:
    cdef Piece piece
    cdef tnt_order order  # of the elements of each leaf
    cdef cnp.ndarray packed  # its bytes, with gaps for the leaves that are `on_gpu`
    cdef object on_gpu  # CuPy's bytes, if the sender's leaves on a GPU have stayed on one; or None
    cdef size_t offset, gpu_offset
    cdef bint is_shared  # see `materialise`
    cdef object group  # whose `find_gpu` places leaves that have come through the host; or None
    cdef bint takes_gpu  # the argument of that

cdef int hold_packed(Arrival arrival, char *packed, size_t length) except -1
cdef cnp.ndarray packed_on_host(bytes description, Arrival arrival)
cdef object rebuild(
    const char *description, size_t description_bytes, char *packed, size_t length, Arrival arrival
)
