# The memory is mapped for as long as the object lives.


cdef class Mapping:
    cdef char *memory
    cdef readonly size_t length
