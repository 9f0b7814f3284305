from cpython.ref cimport PyObject

from tntcomm._native cimport tnt_collective

cdef struct Options:
    tnt_collective collective
    int code  # in _names.CALLS
    int algorithm, op, compression, root, axis
    bint flatten
    PyObject *splits  # the caller's, not yet checked; or NULL
    PyObject *name  # the caller's, not yet checked; or None

cdef Options check_options(
    tnt_collective collective, op, root, axis, algorithm, compression
) except *
cdef const char *encode_name(object name, Py_ssize_t *length) except NULL
cdef Options options_of(object call) except *
cdef object as_call(const Options *options, object group)
