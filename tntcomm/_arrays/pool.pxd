# It needs the GIL. The array's contents are undefined.

cimport numpy as cnp

cdef enum:
    SMALLEST_POOLED_BYTES = 1024 * 1024

cdef cnp.ndarray pooled_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape)
