from tntcomm._core cimport Communicator

cdef int check_group(object group) except -1
cdef Communicator communicator_of(object group)
