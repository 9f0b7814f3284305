# Equal bits give an equal digest on every rank. It needs the GIL, and may release it.

from libc.stdint cimport int64_t

cdef int64_t digest(object array) except? -1
