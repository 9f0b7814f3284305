from tntcomm._native cimport *

cdef object rebuild(
    const char *description, size_t description_bytes, char *packed, size_t length, int rank,
    int size,
)
