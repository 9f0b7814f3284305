from tntcomm._engine.matching cimport Parcel
from tntcomm._engine.operation cimport Operation, Status
from tntcomm._engine.work_queue cimport Channel

cdef enum Care:  # what the user does about a parcel
    STARTED, POLLED, AWAITED

cdef void run_in_background(Channel *channel) noexcept nogil
cdef bint lacks_progress_thread() noexcept nogil
cdef bint runs_in_background(const Operation *operation) noexcept nogil
cdef bint hurry(Channel *channel, Operation *operation) noexcept nogil
cdef bint wait(Channel *channel, Operation *operation) noexcept nogil
cdef bint tend(Channel *channel, Parcel *parcel, Care care) noexcept nogil
cdef bint poll(Operation *operation) noexcept nogil
cdef bint settle(Channel *channel, Operation *operation, bint waits) noexcept nogil
cdef void announce_leaving(Channel *channel) noexcept nogil
cdef void shut_down(Channel *channel, Status reason) noexcept nogil
