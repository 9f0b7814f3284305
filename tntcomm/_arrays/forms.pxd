# It needs the GIL, and trusts the description, which a rank of this job has written.

from tntcomm._native cimport *

# A scatter's receiver has one piece of each leaf.
cdef struct Piece:
    int rank, size  # no size: it has all
    int64_t rows  # or -1 for its even share

cdef object rebuild(
    const char *description, size_t description_bytes, char *packed, size_t length, Piece piece
)
