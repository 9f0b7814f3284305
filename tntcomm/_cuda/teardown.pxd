from tntcomm._cuda.driver cimport Gpu

cdef void tear_down(const Gpu *gpu, void *comm, char *pinned, bint is_orderly) noexcept nogil
