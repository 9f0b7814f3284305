from libc.stdint cimport int64_t, uint64_t

from tntcomm._engine.detector cimport Roll
from tntcomm._engine.matching cimport Mail, Parcel
from tntcomm._engine.operation cimport PENDING, Operation, Status, Wires
from tntcomm._engine.timeline cimport Event, Events
from tntcomm._native cimport (
    tnt_bell, tnt_lock, tnt_manner, tnt_mix, tnt_progress, tnt_ring, tnt_unlock,
)
from tntcomm._transport.leases cimport Callback

# A group's queue of operations, and its mail. Zeroed, and with its wires set, it is ready for use.
cdef struct Channel:
    Wires wires  # for the driver alone
    tnt_manner manner
    Roll roll  # for the driver too
    Mail mail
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

    int driver  # held by the one thread that is advancing the channel
    int waiters  # threads to whom the progress thread leaves the driving
    tnt_bell turn  # rings when an operation ends or the driver steps down

    bint listed  # among the channels that have work for the progress thread
    Channel *next

# For any thread.
cdef void call_on_landing(Callback callback) noexcept nogil
cdef void submit_parcel(Channel *channel, Parcel *parcel) noexcept nogil
cdef void condemn(Channel *channel, Status reason) noexcept nogil
cdef bint is_settled(Channel *channel, Operation *operation) noexcept nogil

# For the driver.
cdef tnt_progress advance(Channel *channel, Operation *head) noexcept nogil
cdef bint carry_mail(Channel *channel) noexcept nogil
cdef bint watch_gpu(Channel *channel) noexcept nogil
cdef void say_if_leaving(Channel *channel) noexcept nogil
cdef bint gave_up(Channel *channel, const Operation *head) noexcept nogil
cdef void rest(Channel *channel, int64_t nanoseconds) noexcept nogil
cdef void fail(Channel *channel, Status reason) noexcept nogil

cdef inline void submit(Channel *channel, Operation *operation) noexcept nogil:
    """Queue the operation. Follow this with the engine's `wait` or `run_in_background`."""
    tnt_lock(&channel.queue_lock)
    channel.submitted += 1
    operation.sequence = channel.submitted
    operation.header.call = tnt_mix(operation.header.call, operation.sequence)
    if channel.failure != PENDING:
        operation.status = channel.failure
    elif channel.head == NULL:
        channel.head = channel.tail = operation
    else:
        channel.tail.next = operation
        channel.tail = operation
    tnt_unlock(&channel.queue_lock)

cdef inline Operation *head_of(Channel *channel) noexcept nogil:
    tnt_lock(&channel.queue_lock)
    cdef Operation *head = channel.head
    tnt_unlock(&channel.queue_lock)
    return head

cdef inline void step_down(Channel *channel) noexcept nogil:
    # Under the queue's lock, so that `shut_down` cannot let the channel be freed before the ring.
    tnt_lock(&channel.queue_lock)
    tnt_unlock(&channel.driver)
    tnt_ring(&channel.turn)
    tnt_unlock(&channel.queue_lock)
