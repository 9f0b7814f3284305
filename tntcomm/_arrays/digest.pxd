from libc.stdint cimport int64_t

cdef int64_t digest(object array) except? -1
