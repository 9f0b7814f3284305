"""Turns a collective's options and values into a request."""

cimport numpy as cnp

from tntcomm._arrays.leaf cimport NO_GPU, SYMBOLIC, Leaf
from tntcomm._arrays.nest cimport (
    FOR_ALLGATHER, FOR_BROADCAST, FOR_BROADCAST_ROOT, FOR_FLAT_ALLGATHER, FOR_REDUCTION,
    FOR_SENDING, Use, flatten,
)
from tntcomm._calls.fusion cimport check_structure, fuse
from tntcomm._calls.options cimport check_options, options_of
from tntcomm._cuda.nccl cimport nccl_reduces
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.builder cimport (
    ask_for_form, avoid_offload, begin_operation, has_input, has_result, layout_of, learns_form,
    mark_refused, place_on_gpu, route_of, seal, set_splits, traits_of,
)
from tntcomm._engine.control cimport ControlPlane
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.requests cimport started_in_any_group
from tntcomm._engine.router cimport MPI, NCCL, ORDERED
from tntcomm._transport.transport cimport allows_any_thread

import numpy as np

from tntcomm._arrays import gpu, literals, rows
from tntcomm._diagnostics import wording
from tntcomm._names import CALLS, COMPRESSIONS, NARROW_DTYPES, OPS, Call
from tntcomm._native.codes import TYPE_NAMES

cdef int LONGEST_REASON = 1000


cdef Nest flatten_for(const Options *options, object value, bint is_root, object stand_in=None):
    cdef Use use = FOR_REDUCTION
    if options.collective == TNT_BROADCAST:
        use = FOR_BROADCAST_ROOT if is_root else FOR_BROADCAST
    elif tnt_traits(options.collective).from_root:
        use = FOR_SENDING
    elif tnt_traits(options.collective).gathers or tnt_traits(options.collective).exchanges:
        use = FOR_FLAT_ALLGATHER if options.flatten else FOR_ALLGATHER
    return flatten(value, "x", use, options.axis, stand_in)


cdef Request _new_request(Communicator communicator, const Options *options, Nest value):
    cdef Request request = Request.__new__(Request)
    request.communicator, request.value, request.name = communicator, value, <object>options.name
    begin_operation(&request.operation, communicator.router, options)
    return request


cdef int _check_rows(Request request, const Options *options) except -1:
    cdef Nest value = request.value
    cdef Py_ssize_t count, first = -1
    for leaf in value.leaves:
        if (<Leaf>leaf).is_scalar:  # `fuse` says so
            return 0
        count = cnp.PyArray_DIM((<Leaf>leaf).array, (<Leaf>leaf).axis)
        if count != first and first >= 0:
            name = value.name_of(value.leaves[0])
            raise ValueError(rows.unequal(value.name_of(leaf), count, name, first))
        first = count
    if options.splits != NULL:
        request.held = rows.check_splits(
            <object>options.splits, request.communicator.size, first if value.leaves else None
        )
        set_splits(&request.operation, <const int64_t *>cnp.PyArray_DATA(request.held))
    return 0


cdef int _lay_out(Request request, const Options *options) except -1:
    cdef Operation *operation = &request.operation
    cdef const tnt_collective_traits *traits = traits_of(operation)
    cdef Nest value = request.value
    request.reserve(len(value.leaves))
    if traits.exchanges or (options.splits != NULL and has_input(operation)):
        _check_rows(request, options)
    fuse(
        operation, value, request.out, <tnt_op>options.op,
        guesses=options.splits == NULL or not traits.exchanges,
    )
    if traits.reduces and request.out is not None:
        # The tree adds all elements of a call in the same order, though not in rank order.
        in_one_order = options.algorithm == ORDERED or (
            route_of(operation).shared and value.gpu == NO_GPU
        )
        value.is_reduced = True
        value.reordered_ranks = 0 if in_one_order else request.communicator.size
        value.narrow_dtype = NARROW_DTYPES.get(COMPRESSIONS[options.compression])
    elif value.texts is not None or (value.top is None and not has_input(operation)):
        ask_for_form(operation, value.top is None)
    return 0


cdef bint _mpi_reduces(tnt_type type, tnt_op op) noexcept nogil:
    if tnt_is_integer(type):  # Open MPI 5's sums of 8 and 16 bits saturate, and should wrap
        return op != TNT_SUM or tnt_type_bytes(type) > 2
    if tnt_part_type(type) != type:
        return op == TNT_SUM or op == TNT_MEAN or op == TNT_PROD
    return tnt_type_bytes(type) > 2 and op != TNT_AND and op != TNT_OR


cdef int _check_group_for_offload(Communicator group) except -1:
    """Below MPI_THREAD_MULTIPLE, ranks could block for good in making two MPI communicators."""
    cdef Request request
    if group.size > 1 and group.context.open_offload is None:
        raise ValueError(
            'algorithm "mpi" needs a job that runs on MPI, and this one does not; use "auto", '
            "or install an MPI library and start the job with `tntcomm run`"
        )
    if group.size > 1 and group.offload == NULL:
        raise ValueError(
            f'{group.name} cannot use algorithm "mpi", as its members have so many groups open '
            'that they found no MPI tag in common; close some first, or use "auto"'
        )
    if group.offload == NULL or group.offload.is_open:
        return 0
    if allows_any_thread((<ControlPlane>group.context.control).control.transport):
        return 0
    for request in started_in_any_group():
        other = request.communicator
        if other is group or not route_of(&request.operation).offloaded or other.offload.is_open:
            continue
        raise ValueError(
            'below MPI_THREAD_MULTIPLE, one group at a time may begin to use algorithm "mpi"; '
            f"first wait for the request of {other.name}"
        )
    return 0


cdef int _check_for_offload(Request request, const Options *options) except -1:
    """Where MPI is only preferred, what it cannot reduce by our rules takes another route."""
    cdef tnt_op op = <tnt_op>options.op
    cdef tnt_type type
    _check_group_for_offload(request.communicator)
    leaves = request.value.leaves if traits_of(&request.operation).reduces else ()
    for index, leaf in enumerate(leaves):
        type = <tnt_type>layout_of(&request.operation).spans[index].wire_type
        drops_nan = not tnt_is_integer(type) and op in (TNT_MIN, TNT_MAX)
        if _mpi_reduces(type, op) and (options.algorithm == MPI or not drops_nan):
            continue
        if options.algorithm == MPI:
            raise ValueError(
                f"{request.value.name_of(leaf)} travels as {TYPE_NAMES[type]}, for which MPI has "
                f'no sound "{OPS[op]}"; use algorithm="auto"'
            )
        avoid_offload(&request.operation, request.communicator.router)
    return 0


cdef Request prepare(Communicator communicator, const Options *options, Nest value, object out):
    cdef Request request = _new_request(communicator, options, value)
    if out is not None and options.collective == TNT_SCATTER and not has_input(&request.operation):
        flatten(out, "out", FOR_REDUCTION, 0)  # only the root knows yet how long the piece is
        request.late_out = out
    elif out is not None and has_result(&request.operation):
        request.out = flatten(
            out, "out", FOR_BROADCAST if options.collective == TNT_BROADCAST else FOR_REDUCTION, 0
        )
        if max(value.tracing, request.out.tracing) >= SYMBOLIC:
            scope = (value.tracer or request.out.tracer).traced_scope
            raise TypeError(f"out= cannot be used inside {scope}; assign the result instead")
        check_structure(request.out, value)
    _lay_out(request, options)
    if options.algorithm == MPI or route_of(&request.operation).offloaded:
        _check_for_offload(request, options)
    if value.gpu != NO_GPU or options.algorithm == NCCL:
        _send_to_gpu(request, options)
    seal(&request.operation, &value.description)
    return request


cdef int _check_for_nccl(Request request, const Options *options) except -1:
    cdef Nest value = request.value
    cdef const tnt_span *span
    cdef Leaf leaf
    cdef bint has_value = options.collective != TNT_BARRIER and not learns_form(&request.operation)
    if has_value and value.gpu == NO_GPU:
        raise ValueError(
            'algorithm="nccl" needs a value with a leaf on a GPU, on every rank; use "auto"'
        )
    for index, leaf in enumerate(value.leaves if traits_of(&request.operation).reduces else ()):
        span = &layout_of(&request.operation).spans[index]
        if (
            (span.on_gpu or value.stand_in)
            and not nccl_reduces(<tnt_type>span.wire_type, <tnt_op>options.op)
        ):
            raise ValueError(
                f"{value.name_of(leaf)} is {leaf.array.dtype}, for which NCCL has no "
                f'"{OPS[options.op]}"; use algorithm="auto", "ring" or "tree"'
            )
    return 0


cdef int _send_to_gpu(Request request, const Options *options) except -1:
    cdef Communicator communicator = request.communicator
    if options.algorithm == NCCL:
        _check_for_nccl(request, options)
    cdef int ordinal = request.value.gpu
    if ordinal == ANY_GPU:
        return 0
    if ordinal == NO_GPU and (ordinal := communicator.find_gpu(attaches=False)) == NO_GPU:
        ordinal = gpu.current()  # which says what is missing
    place_on_gpu(&request.operation, &communicator.queue, communicator.router, options, ordinal)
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
        communicator.abandon()
        return 0
    cdef Options options
    check_options(&options, TNT_BARRIER, None, 0, 0, "auto", None)
    options.code = code
    cdef Nest nothing = flatten(None, "x", FOR_REDUCTION, 0)
    describe_refusal(&nothing.description, error)
    cdef Request request = _new_request(communicator, &options, nothing)
    mark_refused(&request.operation)
    seal(&request.operation, &nothing.description)
    return request.enqueue()


def run_own(Communicator communicator, call, x, out=None, str step_of=None):
    """Run one of the library's own collectives. In a user's group, name the user's call."""
    communicator.check_usable()
    cdef Options options = options_of(call)
    if step_of is not None:
        options.code = CALLS.index(f"step_of_{step_of}")
    cdef Nest value = flatten_for(&options, x, communicator.rank == options.root)
    return prepare(communicator, &options, value, out).run()


def gather_callers(Communicator communicator, step_of=None):
    """Collective. Return a sentence that gives each rank's file and line."""
    own = np.frombuffer(locate() + b"\0", np.uint8)
    gathered = run_own(communicator, Call("allgather"), own, step_of=step_of)
    locations = gathered.tobytes().decode().split("\0")
    ranks = communicator.ranks if communicator.is_setup else range(communicator.size)
    return wording.format_callers(dict(zip(ranks, locations)))


def decline(Communicator communicator, str collective, error):
    """As `refuse`, for callers in Python."""
    communicator.check_usable()
    refuse(communicator, CALLS.index(collective), error)
