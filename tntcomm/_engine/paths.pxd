# A group's *data paths*, which move one transfer at a time. Only the advancer uses them.

from tntcomm._cuda.device cimport Device, Devices
from tntcomm._engine.agreement cimport BETWEEN_HOSTS, Agreement
from tntcomm._engine.operation cimport AGREEING, Operation
from tntcomm._engine.status cimport Status
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Route, Run
from tntcomm._transport.hierarchical cimport Hierarchy
from tntcomm._transport.link cimport Link
from tntcomm._transport.offload cimport Offload

cdef enum Path:
    BY_SHARED, BY_AGREEMENT, BY_SCHEDULE, BY_HIERARCHY, BY_OFFLOAD, BY_DEVICE, BY_CALLER
    BY_ANY_WAITER

# The head of what a root tells of its value; see forms.pxi.
# The parts' numbers of bytes follow, then the description, and between hosts then the data.
cdef struct Note:
    uint32_t description_bytes  # or 0
    bint has_data  # as much of it as one step carries has gone with the header

cdef struct Paths:
    int rank, size
    tnt_shared shared  # no segment: the ranks share no memory
    Link link
    Agreement agreement
    Run run
    Hierarchy hierarchy
    Offload *offload  # or NULL
    Devices devices
    Device device  # of the collectives
    const Route *report_route
    Path active
    # The operation's own small transfers.
    tnt_transfer meta
    tnt_span meta_span
    Note own_note
    tnt_integer *integers  # by rank, the watched ones of its value
    # After a mismatch.
    Status verdict
    int64_t locate_by
    char *report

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

cdef inline bint has_agreed(const Paths *paths, const Operation *operation) noexcept nogil:
    """Whether every rank is known to have arrived at the operation in hand."""
    if operation.phase == AGREEING and paths.active == BY_SHARED:
        return paths.shared.header == NULL
    return operation.phase > AGREEING
