"""Turns a collective's options and values into a request."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc

from tntcomm._arrays.fusion cimport (
    fuse_for_gathering, fuse_for_moving, fuse_for_reduction, measure_rows, reserve_shares,
)
from tntcomm._arrays.leaf cimport NO_GPU, SYMBOLIC, Leaf
from tntcomm._arrays.nest cimport (
    FOR_ALLGATHER, FOR_BROADCAST, FOR_BROADCAST_ROOT, FOR_FLAT_ALLGATHER, FOR_REDUCTION,
    FOR_SENDING, Use, as_bytes, flatten,
)
from tntcomm._calls.options cimport check_options, encode_name, options_of
from tntcomm._calls.request cimport new_request
from tntcomm._cuda.device cimport attach
from tntcomm._cuda.nccl cimport nccl_reduces
from tntcomm._cuda.stream_sync cimport BY_NCCL, BY_NCCL_IF_EXACT, BY_ROUNDS, BY_STAGING
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.router cimport AUTO, HIERARCHICAL, MPI, NCCL, ORDERED, SHARED
from tntcomm._native cimport (
    TNT_ALLREDUCE, TNT_ALLTOALL, TNT_AND, TNT_BARRIER, TNT_BFLOAT16, TNT_BROADCAST, TNT_FLOAT16,
    TNT_MAX, TNT_MEAN, TNT_MIN, TNT_MISMATCH, TNT_NEEDS_FORM, TNT_NEEDS_NCCL, TNT_ON_GPU,
    TNT_OPAQUE, TNT_OR, TNT_PROD, TNT_SCATTER, TNT_SUM, TNT_UNEVEN, tnt_begin_description,
    tnt_collective, tnt_extent, tnt_form, tnt_has_result, tnt_is_integer, tnt_layout, tnt_mix,
    tnt_op, tnt_part_type, tnt_span, tnt_traits, tnt_type, tnt_type_bytes, tnt_write_bytes,
)

import numpy as np

from tntcomm._arrays import gpu, literals, rows
from tntcomm._diagnostics import wording
from tntcomm._names import ALGORITHMS, CALLS, OPS, Call
from tntcomm._native.codes import TYPE_NAMES

cdef int LONGEST_REASON = 1000
cdef tnt_type[3] NARROW_TYPES = [TNT_OPAQUE, TNT_FLOAT16, TNT_BFLOAT16]  # by compression


cdef Nest flatten_for(const Options *options, object value, bint is_root, object stand_in=None):
    cdef Use use = FOR_REDUCTION
    if options.collective == TNT_BROADCAST:
        use = FOR_BROADCAST_ROOT if is_root else FOR_BROADCAST
    elif options.collective == TNT_SCATTER:
        use = FOR_SENDING
    elif tnt_traits(options.collective).gathers or options.collective == TNT_ALLTOALL:
        use = FOR_FLAT_ALLGATHER if options.flatten else FOR_ALLGATHER
    return flatten(value, "x", use, options.axis, stand_in)


cdef int _hash_name(Operation *operation, object name) except -1:
    cdef Py_ssize_t length
    cdef char character
    operation.name = encode_name(name, &length)
    operation.name_bytes = length
    operation.header.call = tnt_mix(tnt_mix(0, operation.header.call), length)
    for character in operation.name[:length]:
        operation.header.call = tnt_mix(operation.header.call, character)
    return 0


cdef int address(
    Operation *operation, Communicator communicator, const Options *options,
    tnt_description *description,
) except -1:
    """Fill in all of the operation but its layout."""
    if not 0 <= options.root < communicator.size:
        raise ValueError(
            f"root must be a rank of {communicator.name}, from 0 to {communicator.size - 1}, "
            f"not {options.root}"
        )
    cdef int algorithm = communicator.router.resolve(options.collective, options.algorithm)
    operation.route = communicator.router.route(options.collective, algorithm, options.root)
    operation.transfer.collective = options.collective
    operation.transfer.op = <tnt_op>options.op
    operation.transfer.root = options.root
    operation.description = description
    operation.header.call = description.words[0] = (
        <uint64_t>options.root << 32 | options.compression << 24 | algorithm << 16
        | options.op << 8 | options.code
    )
    if <object>options.name is not None:
        _hash_name(operation, <object>options.name)
    operation.header.form = tnt_form(description)
    operation.header.lengths = description.lengths
    return 0


cdef Request _new_request(Communicator communicator, const Options *options, Nest value):
    cdef Request request = new_request(options.collective)
    request.communicator = communicator
    request.value, request.name = value, <object>options.name
    address(&request.operation, communicator, options, &value.description)
    return request


cdef int _cut(Request request, const Options *options) except -1:
    cdef Operation *operation = &request.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef int rank = request.communicator.rank, size = request.communicator.size
    cdef bint exchanges = options.collective == TNT_ALLTOALL
    cdef Nest value = request.value
    cdef size_t index
    measure_rows(value, layout, operation.extents, aligns=not exchanges)
    if options.collective == TNT_SCATTER:
        operation.form_route = request.communicator.router.route(TNT_BROADCAST, AUTO, options.root)
    for index in range(layout.count if exchanges else 0):
        if operation.extents[index].rows != operation.extents.rows:
            raise ValueError(rows.unequal(
                value.name_of(value.leaves[index]), operation.extents[index].rows,
                value.name_of(value.leaves[0]), operation.extents.rows,
            ))
    if options.splits == NULL:
        return reserve_shares(
            value, layout, operation.extents, rank, size, size if exchanges else 1
        )
    request.held = rows.check_splits(
        <object>options.splits, size, operation.extents.rows if layout.count else None
    )
    operation.splits = <const int64_t *>cnp.PyArray_DATA(request.held)
    operation.header.flags |= TNT_UNEVEN
    return 0


cdef int _lay_out(Request request, const Options *options) except -1:
    cdef Operation *operation = &request.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef tnt_collective collective = options.collective
    cdef Nest value = request.value, out = request.out
    cdef int rank = request.communicator.rank, size = request.communicator.size
    cdef bint has_result = (
        tnt_has_result(&operation.transfer, rank) and not tnt_traits(collective).cuts
    )
    cdef bint has_input = collective == TNT_ALLTOALL or rank == options.root
    request.make_spans(len(value.leaves))
    if tnt_traits(collective).gathers or tnt_traits(collective).cuts:
        operation.extents = <tnt_extent *>calloc(len(value.leaves) + 1, sizeof(tnt_extent))
        if operation.extents == NULL:
            raise MemoryError

    if tnt_traits(collective).reduces:
        in_rank_order = options.algorithm == ORDERED or (
            operation.route.shared and value.gpu == NO_GPU
        )
        fuse_for_reduction(
            value, out, operation.transfer.op, NARROW_TYPES[options.compression], has_result,
            layout, reordered_ranks=0 if in_rank_order else size,
        )
    elif tnt_traits(collective).gathers:
        if fuse_for_gathering(value, out, size, has_result, layout, operation.extents):
            operation.header.flags = TNT_UNEVEN
    elif collective != TNT_BARRIER:
        fuse_for_moving(value, out, has_input, has_result, layout)
        operation.learns_form = value.top is None and not has_input
        if operation.learns_form:
            operation.header.form = 0
        if operation.learns_form or value.texts is not None:
            operation.header.flags = TNT_NEEDS_FORM
    return _cut(request, options) if tnt_traits(collective).cuts else 0


cdef bint _mpi_reduces(tnt_type type, tnt_op op) noexcept nogil:
    if tnt_is_integer(type):  # Open MPI 5's sums of 8 and 16 bits saturate, and should wrap
        return op != TNT_SUM or tnt_type_bytes(type) > 2
    if tnt_part_type(type) != type:
        return op == TNT_SUM or op == TNT_MEAN or op == TNT_PROD
    return tnt_type_bytes(type) > 2 and op != TNT_AND and op != TNT_OR


cdef int _check_for_offload(Request request, const Options *options) except -1:
    """Where MPI is only preferred, what it cannot reduce by our rules takes another route."""
    cdef Operation *operation = &request.operation
    cdef tnt_type type
    request.communicator.check_offload()
    for index, leaf in enumerate(
        request.value.leaves if options.collective == TNT_ALLREDUCE else ()
    ):
        type = <tnt_type>operation.transfer.layout.spans[index].wire_type
        drops_nan = not tnt_is_integer(type) and operation.transfer.op in (TNT_MIN, TNT_MAX)
        if _mpi_reduces(type, operation.transfer.op) and (
            options.algorithm == MPI or not drops_nan
        ):
            continue
        if options.algorithm == MPI:
            raise ValueError(
                f"{request.value.name_of(leaf)} travels as {TYPE_NAMES[type]}, for which MPI has "
                f'no sound "{OPS[operation.transfer.op]}"; use algorithm="auto"'
            )
        operation.route = request.communicator.router.route(TNT_ALLREDUCE, AUTO, 0)
    return 0


cdef Request prepare(Communicator communicator, const Options *options, Nest value, object out):
    cdef Request request = _new_request(communicator, options, value)
    if out is not None:
        request.out = flatten(
            out, "out", FOR_BROADCAST if options.collective == TNT_BROADCAST else FOR_REDUCTION, 0
        )
        if max(value.tracing, request.out.tracing) >= SYMBOLIC:
            raise TypeError("out= cannot be used inside tf.function; assign the result instead")
        if request.out.description.structure != value.description.structure:
            raise ValueError(wording.different_structure(
                as_bytes(&request.out.description), as_bytes(&value.description)
            ))
    if not tnt_traits(options.collective).has_gpu_path:
        value.bring_to_host(options.collective != TNT_SCATTER or communicator.rank == options.root)
    _lay_out(request, options)
    if options.algorithm == MPI or request.operation.route.offloaded:
        _check_for_offload(request, options)
    if value.gpu != NO_GPU or options.algorithm == NCCL:
        _send_to_gpu(request, options)
    return request


cdef int _check_for_nccl(Nest value, const Operation *operation) except -1:
    cdef const tnt_span *span
    cdef Leaf leaf
    if value.gpu == NO_GPU and operation.transfer.collective != TNT_BARRIER:
        raise ValueError(
            'algorithm="nccl" needs a value with a leaf on a GPU, on every rank; use "auto"'
        )
    for index, leaf in enumerate(value.leaves):
        span = &operation.transfer.layout.spans[index]
        if operation.transfer.collective != TNT_ALLREDUCE or not (span.on_gpu or value.stand_in):
            continue
        if not nccl_reduces(<tnt_type>span.wire_type, operation.transfer.op):
            raise ValueError(
                f"{value.name_of(leaf)} is {leaf.array.dtype}, for which NCCL has no "
                f'"{OPS[operation.transfer.op]}"; use algorithm="auto", "ring" or "tree"'
            )
    return 0


cdef int _send_to_gpu(Request request, const Options *options) except -1:
    cdef Communicator communicator = request.communicator
    cdef Operation *operation = &request.operation
    cdef int ordinal = request.value.gpu
    cdef int algorithm = communicator.router.resolve(options.collective, options.algorithm)
    cdef Py_ssize_t index
    for index in range(len(request.value.leaves)):
        operation.transfer.layout.spans[index].on_gpu = (
            (<Leaf>request.value.leaves[index]).gpu != NO_GPU
        )
    if options.algorithm == NCCL:
        _check_for_nccl(request.value, operation)
        operation.header.flags |= TNT_NEEDS_NCCL
    if ordinal == NO_GPU:  # a barrier, which a rank that does not name NCCL must not pass for
        ordinal = gpu.current()
        operation.header.lengths += 1
    attach(&communicator.queue.paths.device, ordinal, communicator.size, communicator.name)
    operation.header.flags |= TNT_ON_GPU
    operation.sync.gpu = communicator.queue.paths.device.stream.gpu
    if algorithm == AUTO or algorithm == NCCL:
        operation.sync.method = BY_NCCL if algorithm == NCCL else BY_NCCL_IF_EXACT
    elif algorithm in (SHARED, HIERARCHICAL, ORDERED, MPI):
        operation.sync.method = BY_STAGING
    else:
        operation.sync.method = BY_ROUNDS
    if communicator.size > 1 and operation.sync.method != BY_STAGING:
        operation.sync.schedules = communicator.router.schedules(
            options.collective, AUTO if algorithm == NCCL else algorithm, options.root,
            minds_hosts=False,
        )
        if operation.sync.schedules.needs_host:
            raise ValueError(
                f'algorithm="{ALGORITHMS[algorithm]}" has steps that cannot run on a GPU'
            )
    return request.follow_stream() if request.value.stand_in is None else 0


cdef int describe_refusal(tnt_description *description, object error) except -1:
    """The description must own no memory. Its first word is left for the call."""
    reason = f"{type(error).__name__}: {error}"[:LONGEST_REASON]
    cdef bytes encoded = literals.head(literals.Tag.REFUSED) + literals.encode(reason)
    tnt_begin_description(description)
    tnt_write_bytes(description, encoded, len(encoded))
    return 0


cdef int refuse(Communicator communicator, int code, object error) except -1:
    """Take the sequence number of a call that raised `error`, so that later calls stay paired."""
    if not isinstance(error, Exception):
        communicator.interrupt()
        return 0
    cdef Options options = check_options(TNT_BARRIER, None, 0, 0, "auto", None)
    options.code = code
    cdef Nest nothing = flatten(None, "x", FOR_REDUCTION, 0)
    describe_refusal(&nothing.description, error)
    cdef Request request = _new_request(communicator, &options, nothing)
    request.operation.header.flags = TNT_MISMATCH
    return request.enqueue()


def run_own(Communicator communicator, call, x):
    """Run one of the library's own collectives."""
    cdef Options options = options_of(call)
    communicator.check_usable()
    cdef Nest value = flatten_for(&options, x, communicator.rank == options.root)
    return prepare(communicator, &options, value, None).run()


def gather_callers(Communicator communicator):
    """Collective. Return a sentence that gives each rank's file and line."""
    own = np.frombuffer(locate() + b"\0", np.uint8)
    locations = run_own(communicator, Call("allgather"), own).tobytes().decode().split("\0")
    ranks = communicator.ranks if communicator.queue.detector.is_setup else range(communicator.size)
    return wording.format_callers(dict(zip(ranks, locations)))


def decline(Communicator communicator, str collective, error):
    """As `refuse`, for callers in Python."""
    communicator.check_usable()
    refuse(communicator, CALLS.index(collective), error)
