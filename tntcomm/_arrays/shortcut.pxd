# A library's quick way to read and make its plainest arrays, with no code in Python.
# Where a method returns None, the library's `Kind` does the work.

cimport numpy as cnp


cdef class Shortcut:
    cdef object library
    cdef int code  # of that `Kind`
    cdef bint is_mutable
    cdef bint has_streams  # other than CuPy's

    cdef bint applies(self) except -1
    cdef cnp.ndarray view(self, object value)
    cdef bint is_recorded(self, object value) except -1
    cdef object wrap(self, cnp.ndarray data, object like)
    cdef int mark_changed(self, object value) except -1
    cdef cnp.ndarray view_on_gpu(self, object value, int *ordinal)
    cdef cnp.ndarray empty_on_gpu(self, object like, int ordinal, cnp.dtype dtype, tuple shape)
    cdef void *current_stream(self, int ordinal) except? NULL
    cdef object wrap_on_gpu(self, cnp.ndarray data)

cdef Shortcut shortcut_for(object value)
cdef int learn_shortcut(object library, object value) except -1
