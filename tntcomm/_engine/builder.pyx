"""The steps of building an operation that are not inline."""

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdlib cimport free

from tntcomm._cuda.device cimport attach
from tntcomm._cuda.stream_sync cimport (
    BY_NCCL, BY_QUICKEST, BY_ROUNDS, BY_STAGING, IN_RANK_ORDER, drop_result, end_sync,
)
from tntcomm._engine.operation cimport is_left_on_gpu
from tntcomm._engine.router cimport AUTO, HIERARCHICAL, MPI, NCCL, ORDERED, SHARED

from tntcomm._names import NARROW_DTYPES
from tntcomm._native.codes import TYPE_NAMES

cdef tnt_type[3] NARROW_TYPES = [TNT_OPAQUE, *map(TYPE_NAMES.index, NARROW_DTYPES.values())]


cdef const char *encode_name(object name, Py_ssize_t *length) except NULL:
    """The bytes last as long as `name` does."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    try:
        return PyUnicode_AsUTF8AndSize(name, length)
    except UnicodeEncodeError:
        raise ValueError(f"name must be valid Unicode, not {name!r}") from None


cdef int _set_name(Operation *operation, object name) except -1:
    cdef Py_ssize_t length
    cdef char character
    operation.name = encode_name(name, &length)
    operation.name_bytes = length
    operation.header.call = tnt_mix(tnt_mix(0, operation.header.call), length)
    for character in operation.name[:length]:
        operation.header.call = tnt_mix(operation.header.call, character)
    return 0


cdef int begin_operation(Operation *operation, Router router, const Options *options) except -1:
    cdef const tnt_collective_traits *traits = tnt_traits(options.collective)
    if not 0 <= options.root < router.size:
        raise ValueError(
            f"root must be a rank of {router.name}, from 0 to {router.size - 1}, not {options.root}"
        )
    cdef int algorithm = options.algorithm
    if algorithm != AUTO or router.preferred != AUTO:
        algorithm = router.resolve(options.collective, algorithm)
    operation.route = router.route(options.collective, algorithm, options.root)
    if traits.from_root and traits.cuts:
        operation.form_route = router.route(TNT_BROADCAST, AUTO, options.root)
    operation.transfer.collective, operation.transfer.op = options.collective, <tnt_op>options.op
    operation.transfer.root, operation.narrow = options.root, NARROW_TYPES[options.compression]
    operation.transfer.may_regroup = algorithm != SHARED and algorithm != ORDERED
    operation.rank, operation.size = router.rank, router.size
    operation.has_input = not traits.from_root or router.rank == options.root
    operation.has_result = not traits.to_root or router.rank == options.root
    operation.header.call = operation.call = (
        <uint64_t>options.root << 32 | options.compression << 24 | algorithm << 16
        | options.op << 8 | options.code
    )
    if algorithm != AUTO and not operation.has_input:  # it may yet learn of leaves on a GPU
        _choose_for_gpu(operation, router, algorithm)
    return 0 if <object>options.name is None else _set_name(operation, <object>options.name)


cdef int avoid_offload(Operation *operation, Router router) except -1:
    operation.route = router.route(operation.transfer.collective, AUTO, operation.transfer.root)
    return 0


cdef int _choose_for_gpu(Operation *operation, Router router, int algorithm) except -1:
    cdef StreamSync *sync = &operation.sync
    if algorithm == AUTO or algorithm == NCCL:
        sync.method = BY_NCCL if algorithm == NCCL else BY_QUICKEST
    elif algorithm in (SHARED, HIERARCHICAL, MPI):
        sync.method = BY_STAGING
    else:
        sync.method = IN_RANK_ORDER if algorithm == ORDERED else BY_ROUNDS
    cdef bint may_take_rounds = sync.method == BY_ROUNDS or traits_of(operation).reduces
    if router.size > 1 and may_take_rounds and sync.method != BY_STAGING:
        sync.schedules = router.schedules(
            operation.transfer.collective, AUTO if algorithm == NCCL else algorithm,
            operation.transfer.root, minds_hosts=False,
        )
    return 0


cdef int attach_gpu(WorkQueue *queue, Router router, int ordinal) except -1:
    return attach(&queue.paths.devices, ordinal, router.size, router.name)


cdef int place_message_on_gpu(
    Operation *operation, WorkQueue *queue, Router router, int ordinal
) except -1:
    attach_gpu(queue, router, ordinal)
    operation.sync.gpu = queue.paths.devices.gpu
    return 0


cdef int place_on_gpu(
    Operation *operation, WorkQueue *queue, Router router, const Options *options, int ordinal
) except -1:
    cdef int algorithm = router.resolve(options.collective, options.algorithm)
    place_message_on_gpu(operation, queue, router, ordinal)
    operation.header.flags |= TNT_ON_GPU | (TNT_INSISTS if options.algorithm == NCCL else 0)
    return _choose_for_gpu(operation, router, algorithm)


cdef inline void _free(void *block) noexcept nogil:
    if block != NULL:  # most calls allocate nothing, and the calls to `free` would show
        free(block)


cdef void release_operation(Operation *operation) noexcept nogil:
    """Free what the operation allocated and nobody adopted."""
    cdef size_t leaf
    cdef const tnt_span *span
    if operation.sync.event != NULL:
        end_sync(&operation.sync)
    if is_left_on_gpu(operation):
        return
    if operation.sync.received != NULL:
        drop_result(operation.sync.gpu, operation.sync.received)
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        span = &operation.transfer.layout.spans[leaf]
        if operation.extents[leaf].allocated and span.on_gpu:
            drop_result(operation.sync.gpu, span.output)
        elif operation.extents[leaf].allocated:
            free(span.output)
    _free(operation.form)
    _free(operation.spans)
    _free(operation.leaf_rows)
    _free(operation.peer_rows)
    _free(operation.report_sizes)
    _free(operation.transfer.parts)
    _free(operation.descriptions)
    _free(operation.received)
