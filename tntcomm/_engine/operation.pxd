# One collective, send or receive. Its memory is the engine's from `submit` until its status leaves
# PENDING, or on a GPU until its work there has completed.

from tntcomm._cuda.stream_sync cimport StreamSync
from tntcomm._engine.status cimport PEER_LOST
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Route

cdef enum Phase:  # phases.pyx has the picture
    NEW, AGREEING, LOCATING, SIZING_REPORTS, REPORTING, SIZING_FORM, SHARING_FORM
    SHARING_SPANS, AWAITING_GPU, MEASURING, CHECKING_INTEGERS, MOVING, ON_DEVICE, HELPING_DEVICE

# What the root tells a receiver that may have no value.
cdef struct FormSize:
    size_t description_bytes, own_bytes, longest, leaves
    int64_t own_rows  # by a scatter's splits, or -1

cdef struct ReportSize:
    size_t bytes, description_bytes
    uint64_t signature

cdef struct Operation:
    tnt_node node  # in its work queue
    # The builder sets these.
    tnt_header header
    tnt_transfer transfer
    uint64_t call  # the first word of its description
    int rank, size
    tnt_type narrow  # what float32 and float64 travel as; or TNT_OPAQUE
    bint has_input, has_result  # on this rank
    bint is_receive  # of a message
    bint learns_form  # this receiver has no value
    bint requires_even  # alltoall: a compiler has assumed even shares
    const Route *route  # NULL for a send or receive
    const Route *form_route  # scatter: that of a broadcast from its root
    const tnt_description *description
    tnt_extent *extents  # where rows are joined or cut: one for each span
    tnt_view *views  # room for two for each span, or NULL
    const int64_t *splits  # the rows for each rank, or NULL for even shares
    char *offered  # see `offer_output`
    size_t offered_bytes
    uint64_t offered_form
    const char *name  # the user's, in UTF-8; or NULL
    size_t name_bytes
    const char *location  # its file and line; NULL if the thread that waits gives it when asked
    StreamSync sync

    int status
    Phase phase
    int wants_location  # the thread that waits clears this once it has set `location`
    uint64_t sequence
    FormSize *form  # this rank's, and on the root each rank's after it
    tnt_leaf_rows *leaf_rows
    tnt_peer_rows *peer_rows
    ReportSize *report_sizes  # by rank
    char *descriptions  # the root's; after a mismatch, each distinct report
    tnt_span *spans  # the sender's, where a rank has leaves on a GPU
    char *received  # the packed buffer of a receiver that had no value
    size_t received_bytes

cdef inline void set_order(Operation *operation, unsigned order) noexcept nogil:
    """Call once the leaves have their views."""
    operation.header.order = order
    tnt_set_order(&operation.transfer.layout, <tnt_order>order)

cdef inline uint64_t form_of_rows(const uint64_t *words, size_t count) noexcept nogil:
    """The signature of a description of one array, less its call and its number of rows."""
    return tnt_mix_words(tnt_mix(count, words[1]), words + 3, count - 3) if count >= 3 else 0

cdef inline bint is_left_on_gpu(const Operation *operation) noexcept nogil:
    """Whether it failed half way, so that the GPU may use its buffers at any later time."""
    return operation.status >= PEER_LOST and operation.phase != NEW and operation.sync.gpu != NULL

cdef inline void note_off_gpu(Operation *operation) noexcept nogil:
    """For one that was left there, once neither the GPU nor the transport uses its buffers."""
    operation.phase = NEW

cdef inline bint is_abandoned(const Operation *operation) noexcept nogil:
    """Whether it failed half way, so that the transport or the GPU may yet use its leaves."""
    if operation.status < PEER_LOST or operation.phase == NEW:
        return False
    return operation.sync.gpu != NULL or not (
        operation.route.shared or operation.route.offloaded or operation.transfer.is_borrowed
    )

cdef inline int64_t result_rows(const Operation *operation, size_t leaf, int rank) noexcept nogil:
    """The length of a leaf of that rank's result, from `leaf_rows`."""
    cdef size_t count = operation.transfer.layout.count
    cdef int64_t total = 0
    cdef int peer
    if operation.peer_rows != NULL:
        return operation.leaf_rows[rank * count + leaf].rows
    for peer in range(operation.size):
        total += operation.leaf_rows[peer * count + leaf].rows
    return total
