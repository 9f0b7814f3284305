from libc.stdint cimport int64_t

from tntcomm._engine.matching cimport Parcel
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.work_queue cimport Channel

cdef str name_place(const Channel *channel, str name, int64_t sequence)
cdef str name_callers(const Operation *operation, int size)
cdef str explain_stall(const Channel *channel, str name)
cdef str name_members(const Channel *channel, list members, int unnamed)
cdef object explain_failure(
    const Channel *channel, const Operation *operation, str name, str parcel
)
cdef str name_parcel(str group, const Parcel *parcel)
cdef int warn_of_parcel(Channel *channel, str group, Parcel *parcel, int64_t *due) except -1
cdef bytes offered(const Parcel *parcel)
cdef str name_other_form(const Parcel *parcel)
