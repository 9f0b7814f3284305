# It needs the GIL. The array's contents are undefined.

cimport numpy as cnp

cdef cnp.ndarray pooled_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, bint is_fortran)
