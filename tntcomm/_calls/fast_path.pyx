"""A fast path for a blocking call on one plain array, or none: it creates no object but the result.

It halves the latency of a small call. It sends what `_calls.pyx` would, so ranks may take either
way, and it leaves every unusual or wrong value to that module.
"""

cimport numpy as cnp
from libc.stdint cimport intptr_t
from libc.string cimport memcpy

from tntcomm._arrays.leaf cimport ARRAY, adopt, new_array, plain_type
from tntcomm._calls.prepare cimport address, refuse
from tntcomm._calls.request cimport explain_length
from tntcomm._engine.operation cimport release_operation
from tntcomm._engine.router cimport MPI, NCCL
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLREDUCE, TNT_BARRIER, TNT_BOOL, TNT_BROADCAST, TNT_FLATTENED,
    TNT_GUESSED_BYTES, TNT_INLINE_WORDS, TNT_MEAN, TNT_NO_AXIS, TNT_OPAQUE, tnt_append_span,
    tnt_begin_description, tnt_describe_array, tnt_describe_none, tnt_form, tnt_is_integer,
    tnt_traits, tnt_type,
)
from tntcomm._transport.status cimport SUCCEEDED, WRONG_LENGTH

cnp.import_array()

cdef enum:
    MOST_DIMENSIONS = TNT_INLINE_WORDS - 2  # more would need memory for the description

cdef Operation blank  # copying it is quicker than the string instruction that memset becomes


cdef bint describe_plain(tnt_description *description, const Options *options, object x) noexcept:
    """Return False if the call is not one for the fast path."""
    tnt_begin_description(description)
    if options.collective == TNT_BARRIER:
        tnt_describe_none(description)
        return True
    cdef tnt_type type = plain_type(x)
    if type == TNT_OPAQUE or not tnt_traits(options.collective).has_gpu_path:
        return False
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef int ndim = cnp.PyArray_NDIM(array)
    cdef int axis = TNT_NO_AXIS
    if options.collective == TNT_ALLGATHER:
        axis = TNT_FLATTENED if options.flatten else 0
        if options.axis or ndim == 0 or (options.flatten and ndim > 1):
            return False
    if ndim > MOST_DIMENSIONS:
        return False
    cdef intptr_t *shape = <intptr_t *>cnp.PyArray_DIMS(array)
    tnt_describe_array(description, type, ARRAY, ndim, shape, axis)
    return True


cdef inline bint _can_take_result(object out, cnp.ndarray x, tnt_type type, int blocks) noexcept:
    """`blocks` is the rank count in an allgather, else 0."""
    if plain_type(out) != type:
        return False
    cdef cnp.ndarray target = <cnp.ndarray>out
    cdef int axis
    cdef intptr_t distance = <intptr_t>cnp.PyArray_BYTES(target) - <intptr_t>cnp.PyArray_BYTES(x)
    if cnp.PyArray_NDIM(target) != cnp.PyArray_NDIM(x) or not cnp.PyArray_ISWRITEABLE(target):
        return False
    for axis in range(cnp.PyArray_NDIM(x)):
        if cnp.PyArray_DIM(target, axis) != cnp.PyArray_DIM(x, axis) * (1 if axis else blocks or 1):
            return False
    return (distance == 0 and not blocks) or distance >= _bytes(x) or -distance >= _bytes(target)


cdef inline cnp.npy_intp _bytes(cnp.ndarray array) noexcept:
    cdef cnp.npy_intp length = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        length *= cnp.PyArray_DIM(array, axis)
    return length


cdef inline bint _measure(FastCall *call, cnp.ndarray x, int size, bint has_out) noexcept:
    """Guess that all ranks have this one's rows. Return False where a wrong guess would be dear."""
    cdef cnp.npy_intp rows = cnp.PyArray_DIM(x, 0), length = _bytes(x)
    if rows == 0 or not (has_out or length * size <= TNT_GUESSED_BYTES):
        return False
    call.extent = tnt_extent(rows, length // rows, rows * size, 1, has_out, False)
    call.operation.extents = &call.extent
    return True


cdef inline cnp.npy_intp *_result_shape(
    const FastCall *call, cnp.ndarray x, cnp.npy_intp *shape
) noexcept:
    if call.operation.extents == NULL:
        return cnp.PyArray_DIMS(x)
    memcpy(shape, cnp.PyArray_DIMS(x), cnp.PyArray_NDIM(x) * sizeof(cnp.npy_intp))
    shape[0] = call.extent.capacity
    return shape


cdef bint prepare_fast(
    FastCall *call, Communicator communicator, const Options *options, object x, object out,
    uint64_t form,
) except -1:
    """Return False if the call is not one for the fast path, or `x` lacks a nonzero `form`."""
    if options.algorithm in (NCCL, MPI) or not describe_plain(&call.description, options, x):
        return False
    if form and tnt_form(&call.description) != form:
        return False
    call.operation = blank
    cdef tnt_type type = plain_type(x)
    cdef int blocks = communicator.size if options.collective == TNT_ALLGATHER else 0
    cdef tnt_span *span
    if options.collective != TNT_BARRIER:
        if options.collective == TNT_ALLREDUCE and (
            options.compression or type == TNT_BOOL
            or (options.op == TNT_MEAN and tnt_is_integer(type))
        ):
            return False
        if out is not None and not _can_take_result(out, <cnp.ndarray>x, type, blocks):
            return False
        if blocks and not _measure(call, <cnp.ndarray>x, blocks, out is not None):
            return False
        call.operation.transfer.layout.spans = &call.span
        span = tnt_append_span(&call.operation.transfer.layout, _bytes(<cnp.ndarray>x), 1)
        if options.collective != TNT_BROADCAST or communicator.rank == options.root:
            span.input = cnp.PyArray_BYTES(<cnp.ndarray>x)
        span.input_type = span.wire_type = span.output_type = type
    address(&call.operation, communicator, options, &call.description)
    return not call.operation.route.offloaded


cdef object run_fast(FastCall *call, Communicator communicator, object x, object out):
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    if x is not None:
        if out is None:
            try:
                out = new_array(
                    array.descr, cnp.PyArray_NDIM(array), _result_shape(call, array, shape)
                )
            except MemoryError as error:
                refuse(communicator, call.operation.transfer.collective, error)
                raise
        call.span.output = cnp.PyArray_BYTES(<cnp.ndarray>out)
    try:
        communicator.run(&call.operation, x, out)
        if call.operation.status == WRONG_LENGTH:
            raise explain_length(communicator, &call.operation, None)
        if call.operation.status != SUCCEEDED:
            raise communicator.explain(&call.operation)
        if call.operation.extents != NULL and call.extent.allocated:
            call.extent.allocated = False
            return adopt(
                call.span.output, array.descr, cnp.PyArray_NDIM(array),
                _result_shape(call, array, shape),
            )
    finally:
        release_operation(&call.operation)
    return out
