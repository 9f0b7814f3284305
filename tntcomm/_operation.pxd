from libc.stdint cimport int64_t, uint64_t

from tntcomm._agreement cimport Agreement
from tntcomm._cuda.device cimport Device
from tntcomm._cuda.visit cimport Visit
from tntcomm._interpreter cimport Route, Run
from tntcomm._native cimport (
    tnt_description, tnt_extent, tnt_header, tnt_layout, tnt_progress, tnt_shared, tnt_span,
    tnt_transfer,
)
from tntcomm._transport.mpi cimport Link

cdef enum Status:
    PENDING
    SUCCEEDED
    # All ranks learn these together, and the group works on.
    MISMATCHED
    WRONG_ROOM  # an allgather's `out` on some rank has the wrong length
    NO_NCCL  # it was named, and cannot run
    # These end the group.
    PEER_LOST
    TIMED_OUT
    INTERRUPTED
    CLOSED
    MPI_FAILED
    GPU_FAILED
    OUT_OF_MEMORY

cdef enum Phase:
    NEW
    AGREEING
    SIZING_REPORTS
    REPORTING
    SIZING_FORM
    SHARING_FORM
    MEASURING
    MOVING
    ON_DEVICE
    HELPING_DEVICE

cdef enum Mover:
    BY_SHARED, BY_AGREEMENT, BY_SCHEDULE, BY_DEVICE

# What a rank says of itself before a transfer whose lengths the others cannot know.
cdef struct Notice:
    int64_t length
    int64_t detail
    int64_t on_gpu

cdef struct Operation:
    # Set by the caller, who zeroes the rest.
    tnt_header header
    tnt_transfer transfer
    const Route *route
    const tnt_description *description
    tnt_extent *extents  # allgather: one for each span
    bint learns_form  # broadcast: this receiver has no value
    Visit visit

    Operation *next
    int status
    Phase phase
    uint64_t sequence
    Notice *notices  # every rank's, rank by rank
    tnt_layout *parts
    char *descriptions  # the root's; after a mismatch, each distinct one
    char *received  # the stream of a receiver that had no value

# One group's means of transport. They serve one operation at a time.
cdef struct Wires:
    int rank, size
    tnt_shared shared  # no segment: the ranks share no memory
    Link link
    Agreement agreement
    Run run
    Device device
    const Route *report_route
    Mover mover
    # The operation's own small transfers.
    tnt_transfer errand
    tnt_span errand_span

cdef tnt_progress advance_operation(
    Wires *wires, Operation *operation, Status *outcome
) noexcept nogil
cdef void release_operation(Operation *operation) noexcept nogil

cdef inline bint is_abandoned(const Operation *operation) noexcept nogil:
    """Whether it failed half way, so that MPI or the GPU may yet write to its buffers."""
    if operation.status < PEER_LOST or operation.phase == NEW:
        return False
    return not operation.route.shared or operation.visit.gpu != NULL

cdef inline bint has_agreed(const Wires *wires, const Operation *operation) noexcept nogil:
    """Whether every rank is known to have arrived at the operation in hand."""
    if operation.phase == AGREEING and wires.mover == BY_SHARED:
        return wires.shared.header == NULL
    return operation.phase > AGREEING
