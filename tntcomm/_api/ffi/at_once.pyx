"""Runs a site on NumPy's arrays, for a call that a framework has traced and does not compile."""

cimport numpy as cnp
from libc.stdlib cimport calloc, free

from tntcomm._native cimport *

from tntcomm._api.ffi.table import ADDRESS, error_quoted_in
from tntcomm._errors import CommError

cdef extern from "Python.h":
    int Py_MakePendingCalls() except -1

cnp.import_array()

cdef const tnt_table *table = <const tnt_table *><intptr_t>ADDRESS


cdef class _Call:
    cdef tnt_leaf *leaves
    cdef size_t count
    cdef void *started

    def __init__(self, int64_t site, list inputs, list outputs):
        cdef cnp.ndarray given, made
        self.count = len(inputs)
        # One more says that an alltoall has no splits, and gets its counts.
        self.leaves = <tnt_leaf *>calloc(self.count + 1, sizeof(tnt_leaf))
        if self.leaves == NULL:
            raise MemoryError
        for index, (given, made) in enumerate(zip(inputs, outputs)):
            self.leaves[index] = tnt_leaf(
                cnp.PyArray_DATA(given), cnp.PyArray_DATA(made),
                <const int64_t *>cnp.PyArray_DIMS(given), cnp.PyArray_NDIM(given), 0, True,
            )
        self.started = table.start(site, self.leaves, False, False)

    def __dealloc__(self):
        if self.leaves != NULL:
            free(self.leaves[self.count].output)
        free(self.leaves)

    def finish(self):
        """Return the error, or None."""
        cdef tnt_report report
        cdef tnt_outcome outcome
        with nogil:
            outcome = table.finish(self.started, self.leaves, &report)
        if outcome == TNT_SUCCESS:
            return None
        if report.message == NULL:
            return MemoryError()
        message = report.message.decode()
        free(report.message)
        return error_quoted_in(message) or CommError(message)


def run(site, list inputs, list outputs):
    """The arrays are in C order, and have the forms that `_native/table.h` asks for."""
    _finish([_Call(site, inputs, outputs)])


def sendrecv(send, receive, list inputs, list outputs):
    """A negative site skips that half."""
    halves = (send, inputs), (receive, outputs)
    _finish([_Call(site, arrays, arrays) for site, arrays in halves if site >= 0])


cdef int _finish(list calls) except -1:
    errors = [call.finish() for call in reversed(calls)]
    for error in filter(None, errors):
        Py_MakePendingCalls()  # so that a signal handler's exception comes in its place
        raise error
    return 0
