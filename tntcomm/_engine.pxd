from libc.stdint cimport uint64_t

from tntcomm._native cimport tnt_bell, tnt_manner
from tntcomm._operation cimport Operation, Status, Wires
from tntcomm._roll cimport Roll
from tntcomm._timeline cimport Event, Events

# A group's queue of operations. Zeroed, and with its wires set, it is ready for use.
cdef struct Channel:
    Wires wires  # for the driver alone
    tnt_manner manner
    Roll roll  # for the driver too
    Events *events  # NULL unless the job is traced
    Event event  # of the operation in hand
    uint64_t completed  # the last operation that did not fail the group
    bint has_ended
    int is_leaving  # it takes no more operations, and the driver is to say so

    int queue_lock  # guards the next four
    Operation *head
    Operation *tail
    uint64_t submitted
    Status failure  # what ended the group, else PENDING

    int driver  # held by the one thread that is advancing the queue
    int waiters  # threads in `wait`, to whom the progress thread leaves the driving
    tnt_bell turn  # rings when an operation ends or the driver steps down

    bint listed  # among the channels that have work for the progress thread
    Channel *next

ctypedef void (*Callback)() noexcept nogil

cdef void call_on_landing(Callback callback) noexcept nogil
cdef void submit(Channel *channel, Operation *operation) noexcept nogil
cdef void run_in_background(Channel *channel) noexcept nogil
cdef bint runs_in_background(const Operation *operation) noexcept nogil
cdef bint hurry(Channel *channel, Operation *operation) noexcept nogil
cdef bint wait(Channel *channel, Operation *operation) noexcept nogil
cdef bint poll(Operation *operation) noexcept nogil
cdef bint is_settled(Channel *channel, Operation *operation) noexcept nogil
cdef bint settle(Channel *channel, Operation *operation, bint waits) noexcept nogil
cdef void announce_leaving(Channel *channel) noexcept nogil
cdef void shut_down(Channel *channel, Status reason) noexcept nogil
