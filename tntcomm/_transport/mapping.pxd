cdef class Mapping:
    cdef char *memory
    cdef readonly size_t length
