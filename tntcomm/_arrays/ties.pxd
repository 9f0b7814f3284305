from tntcomm._arrays.nest cimport Nest

cdef int tie(Nest value, Nest out, Py_ssize_t first, Py_ssize_t later) except -1
cdef int tie_replaced(Nest value, Nest out) except -1
cdef int check_ties(Nest value, Nest out) except -1
