# The one way to make an operation, and to read it once it has ended. The steps are:
#
# 1. `begin_operation`, `begin_p2p` or `begin_like`, on zeroed memory.
# 2. `set_storage`; then for each leaf `add_leaf`, and `set_output` if its result has memory yet.
#    Leaves that are not in C order with their rows first need `set_view`, and then `propose_order`.
# 3. `seal`. The operation may then be submitted.
# 4. `release_operation`, once the engine has done with it.
#
# The caller keeps alive all that it passes by pointer.

from cpython.ref cimport PyObject

from tntcomm._cuda.stream_sync cimport StreamSync
from tntcomm._engine.matching cimport P2pOp
from tntcomm._engine.operation cimport Operation, form_of_rows, set_order
from tntcomm._engine.router cimport Router
from tntcomm._engine.work_queue cimport WorkQueue
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Route

cdef struct Options:
    tnt_collective collective
    int code  # in _names.CALLS
    int algorithm, op, compression, root, axis
    bint flatten
    PyObject *splits  # the caller's, not yet checked; or NULL
    PyObject *name  # the caller's, not yet checked; or None

cdef struct LeafStorage:
    tnt_span span
    tnt_extent extent

cdef struct LeafViews:
    tnt_view sides[2]

cdef const char *encode_name(object name, Py_ssize_t *length) except NULL
cdef int begin_operation(Operation *operation, Router router, const Options *options) except -1
cdef int avoid_offload(Operation *operation, Router router) except -1
cdef int attach_gpu(WorkQueue *queue, Router router, int ordinal) except -1
cdef int place_message_on_gpu(Operation *, WorkQueue *, Router, int ordinal) except -1
cdef int place_on_gpu(Operation *, WorkQueue *, Router, const Options *, int ordinal) except -1
cdef void release_operation(Operation *operation) noexcept nogil

cdef inline void begin_p2p(
    P2pOp *p2p, Operation *operation, bint sends, int peer, int64_t tag
) noexcept nogil:
    """It is laid out as a broadcast from the sender. Here `operation` may be from `begin_like`."""
    p2p.operation, p2p.sends, p2p.peer, p2p.tag = operation, sends, peer, tag
    operation.transfer.collective = TNT_BROADCAST
    operation.has_input, operation.has_result, operation.is_receive = sends, not sends, not sends

cdef inline void begin_copy(Operation *operation) noexcept nogil:
    """It is never submitted. Its caller copies the inputs to the outputs."""
    operation.transfer.collective = TNT_BROADCAST
    operation.has_input = operation.has_result = True

cdef inline void begin_like(
    Operation *operation, const Operation *model, bint on_gpu
) noexcept nogil:
    """For another value of the model's form. Unless it is `on_gpu`, it is on the host."""
    operation[0] = model[0]
    operation.transfer.layout.count = operation.transfer.layout.bytes = 0
    if model.transfer.layout.count and not on_gpu:
        operation.sync.gpu = NULL
        if not operation.header.flags & TNT_INSISTS:
            operation.header.flags &= ~TNT_ON_GPU

cdef inline const tnt_collective_traits *traits_of(const Operation *operation) noexcept nogil:
    return tnt_traits(operation.transfer.collective)

cdef inline bint is_receive(const Operation *operation) noexcept nogil:
    return operation.is_receive

cdef inline bint has_rows(const Operation *operation) noexcept nogil:
    return traits_of(operation).gathers or traits_of(operation).cuts

cdef inline void set_storage(
    Operation *operation, LeafStorage *storage, LeafViews *views, size_t count
) noexcept nogil:
    """`views` may be NULL, unless it is a receive or `set_view` follows."""
    operation.transfer.layout.spans, operation.views = <tnt_span *>storage, <tnt_view *>views
    if has_rows(operation):
        operation.extents = <tnt_extent *>(operation.transfer.layout.spans + count)

cdef inline tnt_type reduced_type(tnt_op op, tnt_type type) noexcept nogil:
    return TNT_FLOAT64 if op == TNT_MEAN and tnt_is_integer(type) else type

cdef inline void add_leaf(
    Operation *operation, const char *input, tnt_type type, size_t itemsize, int ndim,
    const intptr_t *shape, int axis, bint on_gpu,
) noexcept nogil:
    """`axis` is the one that is joined or cut."""
    cdef const tnt_collective_traits *traits = traits_of(operation)
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef tnt_type result = reduced_type(operation.transfer.op, type), wire = result
    cdef int other
    if traits.reduces:
        if operation.narrow != TNT_OPAQUE and (type == TNT_FLOAT32 or type == TNT_FLOAT64):
            wire = operation.narrow
        itemsize = tnt_type_bytes(wire)
    cdef size_t rows = shape[axis] if ndim else 1, row_bytes = itemsize
    cdef size_t alignment = tnt_alignment(itemsize)
    for other in range(ndim):
        row_bytes *= 1 if other == axis else shape[other]
    if operation.extents != NULL:
        operation.extents[layout.count] = tnt_extent(
            rows, row_bytes, -1, 1 if traits.exchanges else alignment, False, False
        )
    cdef tnt_span *span = tnt_append_span(
        layout, rows * row_bytes, 1 if traits.gathers else alignment
    )
    span.input, span.on_gpu = input if operation.has_input else NULL, on_gpu
    if traits.reduces:
        span.input_type, span.wire_type, span.output_type = type, wire, result
        if not ndim and type == TNT_INT64:
            _watch_integer(operation, span)
    elif is_receive(operation) and 1 < ndim <= TNT_MOST_AXES:
        # The sender of a message chooses the order.
        set_view(operation, layout.count - 1, TNT_OUTPUT, itemsize, ndim, shape, NULL, 0, False)

cdef inline bint takes_views(const Operation *operation) noexcept nogil:
    """A schedule's rounding depends on an element's place, which must not depend on the layout."""
    return not traits_of(operation).reduces or operation.route.shared

cdef inline void set_view(
    Operation *operation, size_t leaf, tnt_side side, size_t itemsize, int ndim,
    const intptr_t *shape, const intptr_t *strides, int axis, bint is_fortran,
) noexcept nogil:
    """As `tnt_set_view`."""
    cdef tnt_view *view = operation.views + 2 * leaf + <int>side
    tnt_set_view(view, itemsize, ndim, shape, strides, axis, is_fortran)
    operation.transfer.layout.spans[leaf].views[<int>side] = view

cdef inline void propose_order(Operation *operation, tnt_order order) noexcept nogil:
    """The tree reduces all of a small reduce_scatter, and then cuts it into runs of rows."""
    if not (
        operation.transfer.collective == TNT_REDUCE_SCATTER
        and operation.size > TNT_MOST_FLAT_RANKS
        and operation.transfer.layout.bytes <= TNT_TREE_BYTES
    ):
        set_order(operation, order)

cdef inline tnt_order order_of(const Operation *operation) noexcept nogil:
    """Once it has ended, the one in which its data has travelled."""
    return <tnt_order>operation.header.order

cdef inline void _watch_integer(Operation *operation, tnt_span *span) noexcept nogil:
    cdef tnt_op op = operation.transfer.op
    if op == TNT_SUM or op == TNT_PROD:
        span.integer = TNT_MAY_WRAP
        if tnt_is_large_integer(span, op, operation.size):
            operation.header.flags |= TNT_LARGE_INTEGER

cdef inline void keep_exact(Operation *operation, size_t leaf) noexcept nogil:
    """For a Python number. If it is an int whose result would wrap, the call fails on all ranks."""
    cdef tnt_span *span = &operation.transfer.layout.spans[leaf]
    if span.integer == TNT_MAY_WRAP:
        span.integer = TNT_EXACT

cdef inline int64_t own_share(const Operation *operation, int64_t rows) noexcept nogil:
    if operation.splits != NULL and not traits_of(operation).exchanges:
        return operation.splits[operation.rank]
    return tnt_share_of_rows(rows, operation.size, operation.rank)

cdef inline int64_t expected_rows(const Operation *operation, size_t leaf) noexcept nogil:
    """Of a result that `has_rows`, if every rank's leaf has this one's shape."""
    cdef int64_t rows = operation.extents[leaf].rows
    if traits_of(operation).gathers:
        return rows * operation.size
    rows = own_share(operation, rows)
    return rows * operation.size if traits_of(operation).exchanges else rows

cdef inline bint is_worth_guessing(const Operation *operation, size_t leaf) noexcept nogil:
    """Whether to make an output of `expected_rows`. The engine replaces one that proves wrong."""
    cdef size_t length = operation.transfer.layout.spans[leaf].bytes * operation.size
    return length <= TNT_GUESSED_BYTES or not traits_of(operation).gathers

cdef inline void set_output(
    Operation *operation, size_t leaf, char *output, int64_t rows, bint is_the_users
) noexcept nogil:
    """The last two count only where it `has_rows`. The user's output must prove right."""
    operation.transfer.layout.spans[leaf].output = output
    if operation.extents != NULL:
        operation.extents[leaf].capacity, operation.extents[leaf].fixed = rows, is_the_users

cdef inline bint allocate_output(Operation *operation, size_t leaf) noexcept nogil:
    """Guess with the engine's own memory. Return False if there is none."""
    cdef int64_t rows = expected_rows(operation, leaf)
    cdef char *output = tnt_allocate_result(rows * operation.extents[leaf].row_bytes)
    set_output(operation, leaf, output, rows, False)
    operation.extents[leaf].allocated = True
    return output != NULL

cdef inline void set_splits(Operation *operation, const int64_t *splits) noexcept nogil:
    operation.splits = splits
    operation.header.flags |= TNT_UNEVEN if traits_of(operation).exchanges else TNT_NEEDS_FORM

cdef inline void require_even(Operation *operation) noexcept nogil:
    """An alltoall then fails on all ranks unless they have equally many rows, and no splits."""
    operation.requires_even = True

cdef inline void ask_for_form(Operation *operation, bint has_no_value) noexcept nogil:
    operation.learns_form = has_no_value
    operation.header.flags |= TNT_NEEDS_FORM

cdef inline void offer_output(
    Operation *operation, char *output, size_t length, const tnt_description *array
) noexcept nogil:
    """A receiver that has no value fills this array, if its piece proves to be of that form."""
    operation.offered, operation.offered_bytes = output, length
    operation.offered_form = form_of_rows(array.words, array.count)

cdef inline void ask_for_sequel(Operation *operation) noexcept nogil:
    operation.header.flags |= TNT_HAS_SEQUEL

cdef inline bint has_sequel(const Operation *operation) noexcept nogil:
    """Once it has ended, whether any rank has asked for one."""
    return operation.header.flags & TNT_HAS_SEQUEL

cdef inline void mark_refused(Operation *operation) noexcept nogil:
    """Every rank then gets a mismatch, which quotes the description."""
    operation.header.flags, operation.transfer.collective = TNT_MISMATCH, TNT_BARRIER

cdef inline void mark_borrowed(Operation *operation, bint is_borrowed) noexcept nogil:
    operation.transfer.is_borrowed = is_borrowed

cdef inline void set_location(Operation *operation, const char *location) noexcept nogil:
    operation.location = location
    tnt_store(&operation.wants_location, False)

cdef inline void seal(Operation *operation, tnt_description *description) noexcept nogil:
    cdef size_t leaf, count = operation.transfer.layout.count
    operation.description, description.words[0] = description, operation.call
    operation.header.form = 0 if operation.learns_form else tnt_form(description)
    operation.header.lengths = description.lengths
    # A barrier that names NCCL must differ from one that does not.
    if operation.header.flags & TNT_INSISTS and not count:
        operation.header.lengths += 1
    for leaf in range(count if operation.extents != NULL and operation.has_result else 0):
        if (
            (traits_of(operation).gathers or operation.extents[leaf].fixed)
            and operation.extents[leaf].capacity != expected_rows(operation, leaf)
        ):
            operation.header.flags |= TNT_UNEVEN

cdef inline bint has_input(const Operation *operation) noexcept nogil:
    return operation.has_input

cdef inline bint has_result(const Operation *operation) noexcept nogil:
    return operation.has_result

cdef inline bint learns_form(const Operation *operation) noexcept nogil:
    return operation.learns_form

cdef inline int rank_of(const Operation *operation) noexcept nogil:
    return operation.rank

cdef inline int size_of(const Operation *operation) noexcept nogil:
    return operation.size

cdef inline const Route *route_of(const Operation *operation) noexcept nogil:
    return operation.route

cdef inline tnt_layout *layout_of(Operation *operation) noexcept nogil:
    return &operation.transfer.layout

cdef inline StreamSync *sync_of(Operation *operation) noexcept nogil:
    return &operation.sync

cdef inline int status_of(const Operation *operation) noexcept nogil:
    return tnt_load(&operation.status)

cdef inline bint wants_location(const Operation *operation) noexcept nogil:
    return tnt_load(&operation.wants_location)

cdef inline char *take_output(Operation *operation, size_t leaf, int64_t *rows) noexcept nogil:
    """Return the result's memory if the engine allocated it, for the caller to free; else NULL."""
    cdef tnt_extent *extent = &operation.extents[leaf]
    cdef char *output = operation.transfer.layout.spans[leaf].output if extent.allocated else NULL
    rows[0], extent.allocated = extent.capacity, False
    return output

cdef inline bint has_received(const Operation *operation) noexcept nogil:
    return operation.received != NULL

cdef inline char *take_received(Operation *operation, size_t *length) noexcept nogil:
    """As `take_output`, for the packed buffer of a receiver that had no value."""
    cdef char *received = operation.received
    length[0], operation.received = operation.received_bytes, NULL
    return received

cdef inline char *take_received_on_gpu(Operation *operation, size_t *length) noexcept nogil:
    """Likewise its leaves that have stayed on a GPU; or NULL."""
    cdef char *received = operation.sync.received
    length[0], operation.sync.received = operation.sync.received_bytes, NULL
    return received

cdef inline int64_t rows_from(const Operation *alltoall, int rank) noexcept nogil:
    return alltoall.peer_rows[alltoall.size + rank].rows

cdef inline int64_t gathered_rows(const Operation *gather, int rank) noexcept nogil:
    """Of a gather of one leaf."""
    return gather.extents.rows if gather.leaf_rows == NULL else gather.leaf_rows[rank].rows

cdef inline int64_t own_rows(const Operation *scatter) noexcept nogil:
    """On a rank that has learnt the form: what the root's splits give it, or -1 without any."""
    return scatter.form.own_rows

cdef inline const char *roots_words(const Operation *operation, size_t *length) noexcept nogil:
    """The root's description, on a rank that has asked for the form."""
    length[0] = operation.form.description_bytes
    return operation.descriptions

cdef inline bytes roots_description(const Operation *operation):
    """Return None unless the ranks have shared the form."""
    if operation.form == NULL:
        return None
    return operation.descriptions[:operation.form.description_bytes]
