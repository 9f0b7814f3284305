# Any thread may `record`, without the GIL. Only the latest events are kept.

from libc.stdint cimport int64_t, uint64_t

# One collective on this rank. The fields are those of `EVENT`.
cdef struct Event:
    int64_t group, sequence, bytes, failed
    uint64_t call
    int64_t began, agreed, ended

cdef struct Events:
    int lock
    Event *ring
    size_t count  # of all so far; the ring holds the latest

cdef void record(Events *events, const Event *event) noexcept nogil


cdef class Timeline:
    cdef Events events
    cdef readonly list groups
