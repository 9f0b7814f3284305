# A library's quick way to read and make its plainest arrays on the host, with no code in Python.
# A value for which `view` returns None goes to the library's `Kind`.

cimport numpy as cnp


cdef class Shortcut:
    cdef object library
    cdef int code  # of that `Kind`
    cdef bint is_mutable

    cdef bint applies(self) except -1
    cdef cnp.ndarray view(self, object value)
    cdef object wrap(self, cnp.ndarray data, object like)

cdef Shortcut shortcut_for(object value)
cdef int learn_shortcut(object library, object value) except -1
