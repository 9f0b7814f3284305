"""Mapped memory. Python's own mmap would hold a file descriptor for each open group."""

cimport cython
from libc.errno cimport errno
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap,
)

import os


@cython.final
cdef class Mapping:
    """Of a file, or else of zeros that are this process's alone."""

    def __cinit__(self, size_t length, int descriptor=-1):
        cdef int flags = MAP_SHARED if descriptor >= 0 else MAP_PRIVATE | MAP_ANONYMOUS
        cdef void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, descriptor, 0)
        cdef int error = errno
        if memory == MAP_FAILED:
            raise OSError(error, os.strerror(error))
        self.memory, self.length = <char *>memory, length

    def __dealloc__(self):
        if self.memory != NULL:
            munmap(self.memory, self.length)
