from libc.stdint cimport int64_t

from tntcomm._engine cimport Channel
from tntcomm._operation cimport Operation

cdef str name_place(const Channel *channel, str name, int64_t sequence)
cdef str explain_stall(const Channel *channel, str name)
cdef object explain_failure(const Channel *channel, const Operation *operation, str name)
