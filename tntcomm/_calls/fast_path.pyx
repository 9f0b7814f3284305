"""The fast path, for a blocking call on one plain array or none. It creates only the result.

It halves the latency of a small call, and leaves every unusual or wrong value to `prepare.pyx`.
"""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from tntcomm._arrays.leaf cimport ARRAY, adopt, new_array, plain_type
from tntcomm._calls.prepare cimport refuse
from tntcomm._engine.builder cimport (
    add_leaf, begin_operation, expected_rows, is_worth_guessing, release_operation, route_of, seal,
    set_output, set_storage, status_of, take_output, traits_of,
)
from tntcomm._engine.router cimport MPI, NCCL
from tntcomm._transport.status cimport SUCCEEDED

cnp.import_array()

cdef enum:
    MOST_DIMENSIONS = TNT_INLINE_WORDS - 2  # more would need memory for the description

cdef size_t operation_bytes = sizeof(Operation)  # a constant would make memset a slow `rep stos`


cdef tnt_type describe_plain(tnt_description *description, const Options *options, x) noexcept:
    """Return the array's type, or TNT_OPAQUE if the call is not one for the fast path."""
    cdef const tnt_collective_traits *traits = tnt_traits(options.collective)
    tnt_begin_description(description)
    if options.collective == TNT_BARRIER:
        tnt_describe_none(description)
        return TNT_UINT8  # any but TNT_OPAQUE
    cdef tnt_type type = plain_type(x)
    if type == TNT_OPAQUE or traits.cuts or traits.to_root:
        return TNT_OPAQUE
    cdef int ndim = cnp.PyArray_NDIM(<cnp.ndarray>x)
    cdef int axis = TNT_NO_AXIS
    if traits.gathers:
        axis = TNT_FLATTENED if options.flatten else 0
        if options.axis or ndim == 0 or (options.flatten and ndim > 1):
            return TNT_OPAQUE
    if ndim > MOST_DIMENSIONS:
        return TNT_OPAQUE
    cdef intptr_t *shape = <intptr_t *>cnp.PyArray_DIMS(<cnp.ndarray>x)
    tnt_describe_array(description, type, ARRAY, ndim, shape, axis)
    return type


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


cdef bint prepare_fast(
    FastCall *call, Communicator communicator, const Options *options, object x, object out,
    uint64_t form,
) except -1:
    """Return False if the call is not one for the fast path, or `x` lacks a nonzero `form`."""
    cdef const tnt_collective_traits *traits = tnt_traits(options.collective)
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef tnt_type type = describe_plain(&call.description, options, x)
    if type == TNT_OPAQUE or options.algorithm in (NCCL, MPI):
        return False
    if form and tnt_form(&call.description) != form:
        return False
    # No kernel has the mean of integers, whose result is of another type.
    if traits.reduces and (options.compression or not tnt_has_kernel(type, <tnt_op>options.op)):
        return False
    cdef int blocks = communicator.size if traits.gathers else 0
    if out is not None and not _can_take_result(out, array, type, blocks):
        return False
    memset(&call.operation, 0, operation_bytes)
    try:
        begin_operation(&call.operation, communicator.router, options)
    except Exception:  # `prepare` raises it again, and the call is then refused
        return False
    except BaseException:
        communicator.abandon()
        raise
    if x is not None:
        set_storage(&call.operation, &call.storage, 1)
        add_leaf(
            &call.operation, cnp.PyArray_BYTES(array), type, cnp.PyArray_ITEMSIZE(array),
            cnp.PyArray_NDIM(array), <intptr_t *>cnp.PyArray_DIMS(array), False,
        )
    if traits.gathers and out is None and not is_worth_guessing(&call.operation, 0):
        return False
    return not route_of(&call.operation).offloaded


cdef inline cnp.npy_intp *_with_rows(cnp.ndarray x, int64_t rows, cnp.npy_intp *shape) noexcept:
    memcpy(shape, cnp.PyArray_DIMS(x), cnp.PyArray_NDIM(x) * sizeof(cnp.npy_intp))
    shape[0] = rows
    return shape


cdef object run_fast(FastCall *call, Communicator communicator, int code, object x, object out):
    cdef Operation *operation = &call.operation
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef bint gathers = traits_of(operation).gathers, has_out = out is not None
    cdef int64_t rows = expected_rows(operation, 0) if gathers else 0
    cdef char *output
    if x is not None and not has_out:
        try:
            out = new_array(
                array.descr, cnp.PyArray_NDIM(array),
                _with_rows(array, rows, shape) if gathers else cnp.PyArray_DIMS(array),
            )
        except MemoryError as error:
            refuse(communicator, code, error)
            raise
    if x is not None:
        set_output(operation, 0, cnp.PyArray_BYTES(<cnp.ndarray>out), rows, has_out)
    seal(operation, &call.description)
    try:
        communicator.run(operation, x, out)
        if status_of(operation) != SUCCEEDED:
            raise communicator.explain(operation, None)
        if gathers and (output := take_output(operation, 0, &rows)) != NULL:
            return adopt(
                output, array.descr, cnp.PyArray_NDIM(array), _with_rows(array, rows, shape)
            )
    finally:
        release_operation(operation)
    return out
