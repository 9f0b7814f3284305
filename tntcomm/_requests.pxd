from tntcomm._arrays.nest cimport Nest
from tntcomm._core cimport Communicator, Request
from tntcomm._native cimport tnt_collective
from tntcomm._operation cimport Operation

cdef object explain_room(Communicator communicator, const Operation *operation, Nest value)
cdef Request new_request(tnt_collective collective)
