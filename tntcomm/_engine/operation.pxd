from libc.stdint cimport int64_t, uint64_t

from tntcomm._cuda.device cimport Device
from tntcomm._cuda.stream_sync cimport StreamSync
from tntcomm._engine.agreement cimport BETWEEN_HOSTS, Agreement
from tntcomm._native cimport (
    tnt_description, tnt_extent, tnt_header, tnt_notice, tnt_progress, tnt_shared, tnt_span,
    tnt_transfer,
)
from tntcomm._transport.executor cimport Route, Run
from tntcomm._transport.hierarchical cimport Hierarchy
from tntcomm._transport.link cimport Link
from tntcomm._transport.offload cimport Offload
from tntcomm._transport.status cimport PEER_LOST, Status

cdef enum Phase:
    NEW
    AGREEING
    LOCATING
    SIZING_REPORTS
    REPORTING
    SIZING_FORM
    SHARING_FORM
    MEASURING
    MOVING
    ON_DEVICE
    HELPING_DEVICE

cdef enum Path:
    BY_SHARED, BY_AGREEMENT, BY_SCHEDULE, BY_HIERARCHY, BY_OFFLOAD, BY_DEVICE, BY_CALLER

cdef struct Operation:
    # Set by the caller, who zeroes the rest.
    tnt_header header
    tnt_transfer transfer
    const Route *route  # NULL for a send or receive
    const tnt_description *description
    tnt_extent *extents  # where rows are joined or cut: one for each span
    bint learns_form  # this receiver has no value
    const Route *form_route  # scatter: that of a broadcast from its root
    const int64_t *splits  # alltoall: the rows for each rank, or NULL for even shares
    const char *name  # the user's, in UTF-8; or NULL
    size_t name_bytes
    const char *location  # its file and line; NULL if the thread that waits gives it when asked
    StreamSync sync

    Operation *next
    int status
    Phase phase
    int wants_location  # that thread clears this once it has
    uint64_t sequence
    tnt_notice *notices
    tnt_notice *report_sizes  # by rank: its bytes, its signature, and the bytes of its description
    char *descriptions  # the root's; after a mismatch, each distinct report
    char *received  # the packed buffer of a receiver that had no value

# One group's data paths. They serve one operation at a time.
cdef struct Paths:
    int rank, size
    tnt_shared shared  # no segment: the ranks share no memory
    Link link
    Agreement agreement
    Run run
    Hierarchy hierarchy
    Offload *offload  # or NULL
    Device device
    const Route *report_route
    Path active
    # The operation's own small transfers.
    tnt_transfer meta
    tnt_span meta_span
    # After a mismatch.
    Status verdict
    int64_t locate_by
    char *report

cdef tnt_progress advance_operation(
    Paths *paths, Operation *operation, Status *outcome
) noexcept nogil
cdef void release_operation(Operation *operation) noexcept nogil
cdef void abandon_paths(Paths *paths, Operation *head) noexcept nogil
cdef void release_paths(Paths *paths) noexcept nogil

cdef inline tnt_shared *awaited_memory(Paths *paths) noexcept nogil:
    """That of the step which the operation in hand waits for, or NULL."""
    cdef Hierarchy *hierarchy = &paths.hierarchy
    if paths.active == BY_SHARED:
        return &paths.shared
    if paths.active == BY_AGREEMENT and paths.agreement.leg != BETWEEN_HOSTS:
        return &hierarchy.hosts.shared
    if paths.active == BY_HIERARCHY and (hierarchy.is_collecting or hierarchy.is_spreading):
        return &hierarchy.hosts.shared
    return NULL

cdef inline bint is_left_on_gpu(const Operation *operation) noexcept nogil:
    """Whether it failed half way, so that the GPU may use its buffers at any later time."""
    return operation.status >= PEER_LOST and operation.phase != NEW and operation.sync.gpu != NULL

cdef inline bint is_abandoned(const Operation *operation) noexcept nogil:
    """Whether it failed half way, so that the transport or the GPU may yet use its leaves."""
    if operation.status < PEER_LOST or operation.phase == NEW:
        return False
    return operation.sync.gpu != NULL or not (
        operation.route.shared or operation.route.offloaded or operation.transfer.is_borrowed
    )

cdef inline bint has_agreed(const Paths *paths, const Operation *operation) noexcept nogil:
    """Whether every rank is known to have arrived at the operation in hand."""
    if operation.phase == AGREEING and paths.active == BY_SHARED:
        return paths.shared.header == NULL
    return operation.phase > AGREEING
