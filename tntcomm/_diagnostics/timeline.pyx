"""Records when this rank's collectives began, were agreed and ended."""

cimport cython
from libc.stdlib cimport free, malloc

from tntcomm._native cimport *

import numpy as np

cdef size_t MOST_EVENTS = 250_000
EVENT = np.dtype(
    [(name, "i8") for name in ("group", "sequence", "bytes", "failed")]
    + [("call", "u8")]
    + [(name, "i8") for name in ("began", "agreed", "ended")]
)


cdef void record(Events *events, const Event *event) noexcept nogil:
    tnt_lock(&events.lock)
    events.ring[events.count % MOST_EVENTS] = event[0]
    events.count += 1
    tnt_unlock(&events.lock)


@cython.final
cdef class Timeline:
    """An event's `group` is an index into `groups`, which holds their names."""

    def __cinit__(self):
        self.groups = []
        self.events.ring = <Event *>malloc(MOST_EVENTS * sizeof(Event))
        if self.events.ring == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.events.ring)

    @property
    def count(self):
        """Of all events so far, of which `latest` returns the last."""
        return self.events.count

    def latest(self):
        tnt_lock(&self.events.lock)
        try:
            held = (<char *>self.events.ring)[:min(self.events.count, MOST_EVENTS) * sizeof(Event)]
        finally:
            tnt_unlock(&self.events.lock)
        return np.sort(np.frombuffer(held, EVENT), order="began")
