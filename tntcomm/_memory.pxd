cimport numpy as cnp

cdef enum:
    SMALLEST_POOLED_BYTES = 1024 * 1024

cdef char *allocate_result(size_t length) noexcept nogil
cdef cnp.ndarray pooled_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape)
