from libc.stdint cimport int64_t

from tntcomm._channel cimport Channel
from tntcomm._operation cimport Operation

cdef str name_place(const Channel *channel, str name, int64_t sequence)
cdef str explain_stall(const Channel *channel, str name)
cdef str name_members(const Channel *channel, list members, int unnamed)
cdef object explain_failure(
    const Channel *channel, const Operation *operation, str name, str parcel
)
