from tntcomm._core cimport Request
from tntcomm._native cimport tnt_collective

cdef Request new_request(tnt_collective collective)
