from tntcomm._engine cimport Channel
from tntcomm._operation cimport Operation

cdef object explain_failure(const Channel *channel, const Operation *operation, str place)
