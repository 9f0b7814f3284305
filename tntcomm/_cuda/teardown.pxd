from tntcomm._cuda.driver cimport Gpu

cdef void dispose(const Gpu *gpu, void *comm, char *pinned, bint is_orderly) noexcept nogil
