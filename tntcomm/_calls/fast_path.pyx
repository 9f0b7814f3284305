"""The fast path, for a call on one NumPy array or none. A blocking one creates only its result.

It halves the latency of a small call, and leaves every unusual or wrong value to `prepare.pyx`.
"""

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from libc.string cimport memcpy

from tntcomm._arrays.geometry cimport (
    are_apart, are_one_view, has_distinct_elements, in_fortran_order,
)
from tntcomm._arrays.leaf cimport ARRAY, NUMBER, SCALAR, adopt, native_type, new_array, plain_type
from tntcomm._arrays.shortcut cimport Shortcut, shortcut_for
from tntcomm._calls.fusion cimport view_arrays
from tntcomm._calls.prepare cimport refuse
from tntcomm._calls.request cimport explain, received_counts, received_value
from tntcomm._engine.builder cimport (
    add_leaf, ask_for_form, begin_operation, expected_rows, has_input, has_result, has_rows,
    is_worth_guessing, learns_form, offer_output, propose_order, release_operation, route_of, seal,
    set_output, set_storage, status_of, sync_of, take_output, takes_views, traits_of,
)
from tntcomm._engine.progress cimport wait_device
from tntcomm._engine.router cimport MPI, NCCL
from tntcomm._engine.status cimport SUCCEEDED

cnp.import_array()

DECLINED = object()
cdef cnp.dtype FLOAT64 = cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64)
cdef object NUMPYS_FLOAT = (<object>FLOAT64).type

cdef enum:
    MOST_DIMENSIONS = TNT_MOST_AXES  # with so few, the description needs no memory either


cdef inline int _axis_among(const Options *options, int ndim) noexcept:
    return options.axis + ndim if options.axis < 0 else options.axis


cdef tnt_type describe_plain(
    tnt_description *description, const Options *options, x, int kind
) noexcept:
    """Return the array's type, or TNT_OPAQUE if the call is not one for the fast path."""
    cdef const tnt_collective_traits *traits = tnt_traits(options.collective)
    tnt_begin_description(description)
    if x is None and (options.collective == TNT_BARRIER or traits.from_root):
        tnt_describe_none(description)
        return TNT_UINT8  # any but TNT_OPAQUE
    cdef tnt_type type = native_type(x)
    if type == TNT_OPAQUE or options.splits != NULL:
        return TNT_OPAQUE
    cdef int ndim = cnp.PyArray_NDIM(<cnp.ndarray>x)
    cdef int axis = TNT_NO_AXIS
    if options.axis and (options.flatten or not (traits.gathers and -ndim <= options.axis < ndim)):
        return TNT_OPAQUE
    if traits.gathers or traits.exchanges:
        axis = TNT_FLATTENED if options.flatten else _axis_among(options, ndim)
    if ndim > (1 if options.flatten else MOST_DIMENSIONS) or (
        not ndim and (traits.gathers or traits.cuts)
    ):
        return TNT_OPAQUE
    cdef intptr_t *shape = <intptr_t *>cnp.PyArray_DIMS(<cnp.ndarray>x)
    kind |= TNT_IS_FORTRAN * in_fortran_order(<cnp.ndarray>x)
    tnt_describe_array(description, type, kind, ndim, shape, axis)
    return type


cdef inline bint _can_take_result(FastCall *call, cnp.ndarray out, cnp.ndarray x) noexcept:
    cdef int axis, cut = call.axis if has_rows(call.operation) else -1
    if cnp.PyArray_NDIM(out) != cnp.PyArray_NDIM(x) or not cnp.PyArray_ISWRITEABLE(out):
        return False
    for axis in range(cnp.PyArray_NDIM(x)):
        if cnp.PyArray_DIM(out, axis) != (
            expected_rows(call.operation, 0) if axis == cut else cnp.PyArray_DIM(x, axis)
        ):
            return False
    return has_distinct_elements(out) and ((cut < 0 and are_one_view(x, out)) or are_apart(x, out))


cdef bint _offer(Operation *scatter, object out) noexcept:
    cdef cnp.ndarray array = <cnp.ndarray>out
    cdef tnt_description description
    cdef tnt_type type = plain_type(out)
    if type == TNT_OPAQUE or not cnp.PyArray_ISWRITEABLE(array):
        return False
    if not 0 < cnp.PyArray_NDIM(array) <= MOST_DIMENSIONS:
        return False
    tnt_begin_description(&description)
    tnt_describe_array(
        &description, type, ARRAY, cnp.PyArray_NDIM(array), <intptr_t *>cnp.PyArray_DIMS(array),
        TNT_NO_AXIS,
    )
    offer_output(scatter, cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array), &description)
    return True


cdef bint prepare_fast(
    FastCall *call, Communicator communicator, const Options *options, object x, object out,
    uint64_t form, int kind,
) except -1:
    """Return False if the call is not one for the fast path, or `x` lacks a nonzero `form`."""
    cdef const tnt_collective_traits *traits = tnt_traits(options.collective)
    cdef Operation *operation = call.operation
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef tnt_type type = describe_plain(&call.description, options, x, kind)
    if type == TNT_OPAQUE or options.algorithm in (NCCL, MPI):
        return False
    if form and tnt_form(&call.description) != form:
        return False
    # No kernel has the mean of integers, whose result is of another type.
    if traits.reduces and (options.compression or not tnt_has_kernel(type, <tnt_op>options.op)):
        return False
    try:
        begin_operation(operation, communicator.router, options)
    except Exception:  # `prepare` raises it again, and the call is then refused
        return False
    except BaseException:
        communicator.abandon()
        raise
    if route_of(operation).offloaded:
        return False
    if x is None and traits.from_root:
        ask_for_form(operation, True)
        return not has_input(operation) and (out is None or _offer(operation, out))
    if x is None or (traits.cuts and not has_input(operation)):
        return x is None
    if not takes_views(operation) and (
        plain_type(x) == TNT_OPAQUE or (out is not None and plain_type(out) == TNT_OPAQUE)
    ):
        return False
    call.axis = _axis_among(options, cnp.PyArray_NDIM(array))
    call.is_fortran = in_fortran_order(array)
    set_storage(operation, &call.storage, &call.views, 1)
    add_leaf(
        operation, cnp.PyArray_BYTES(array), type, cnp.PyArray_ITEMSIZE(array),
        cnp.PyArray_NDIM(array), <intptr_t *>cnp.PyArray_DIMS(array), call.axis, False,
    )
    if out is None or not has_result(operation):
        return not has_result(operation) or is_worth_guessing(operation, 0)
    return native_type(out) == type and _can_take_result(call, <cnp.ndarray>out, array)


cdef inline cnp.npy_intp *_with_rows(
    cnp.ndarray x, int axis, int64_t rows, cnp.npy_intp *shape
) noexcept:
    memcpy(shape, cnp.PyArray_DIMS(x), cnp.PyArray_NDIM(x) * sizeof(cnp.npy_intp))
    shape[axis] = rows
    return shape


cdef inline object _seal(FastCall *call, object x, object out):
    """Return the array that is to take the result, or None."""
    cdef Operation *operation = call.operation
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef bint has_out = out is not None
    cdef int64_t rows = expected_rows(operation, 0) if x is not None and has_rows(operation) else -1
    if not has_result(operation):
        out = None
    elif x is not None:
        if not has_out:
            out = new_array(
                array.descr, cnp.PyArray_NDIM(array),
                cnp.PyArray_DIMS(array) if rows < 0 else _with_rows(array, call.axis, rows, shape),
                call.is_fortran,
            )
        set_output(operation, 0, cnp.PyArray_BYTES(<cnp.ndarray>out), rows, has_out)
    cdef tnt_order order = TNT_ROWS_FIRST
    if x is not None:
        order = TNT_FORTRAN_ORDER if call.is_fortran else TNT_C_ORDER if call.axis else order
        view_arrays(operation, 0, array, <cnp.ndarray>out, call.axis, call.is_fortran, order)
        propose_order(operation, order)
    seal(operation, &call.description)
    return out


cdef inline object _result(Communicator communicator, FastCall *call, object x, object out):
    cdef Operation *operation = call.operation
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef int64_t rows
    cdef char *output
    if learns_form(operation):
        return received_value(communicator, operation, out)
    if out is None or not has_rows(operation):
        return out
    if (output := take_output(operation, 0, &rows)) != NULL:
        _with_rows(array, call.axis, rows, shape)
        out = adopt(output, array.descr, cnp.PyArray_NDIM(array), shape, call.is_fortran)
    return (out, received_counts(operation)) if traits_of(operation).exchanges else out


cdef int _await_gpu(Communicator communicator, Operation *operation) except -1:
    """For a receiver that has learnt of leaves on a GPU. Nothing holds it once the call is over."""
    try:
        return communicator.await_gpu(operation)
    except BaseException:
        communicator.abandon()
        wait_device(&communicator.queue, operation, False)  # which fails it, if it was cut off
        raise


cdef object run_fast(FastCall *call, Communicator communicator, int code, object x, object out):
    try:
        out = _seal(call, x, out)
    except MemoryError as error:
        refuse(communicator, code, error)
        raise
    try:
        communicator.run(call.operation, x, out)
        if x is None and sync_of(call.operation).mark:
            _await_gpu(communicator, call.operation)
        if status_of(call.operation) != SUCCEEDED:
            raise explain(communicator, call.operation, None, NULL)
        return _result(communicator, call, x, out)
    finally:
        release_operation(call.operation)


cdef object reduce_float(
    FastCall *call, Communicator communicator, const Options *options, object x
):
    """For Python's float or NumPy's float64, as programs reduce a loss or a residual at each step.

    Return None if the call is not one for the fast path.
    """
    cdef bint is_pythons = PyFloat_CheckExact(x)
    if not is_pythons and type(x) is not NUMPYS_FLOAT:
        return None
    cdef cnp.ndarray array = new_array(FLOAT64, 0, NULL)
    cdef double *number = <double *>cnp.PyArray_DATA(array)
    number[0] = PyFloat_AS_DOUBLE(x)
    cdef int kind = NUMBER if is_pythons else SCALAR
    if not prepare_fast(call, communicator, options, array, array, 0, kind):
        return None
    run_fast(call, communicator, options.code, array, array)
    return <object>number[0] if is_pythons else array[()]


cdef object run_by_shortcut(
    FastCall *call, Communicator communicator, const Options *options, x, out, uint64_t form
):
    """For one plain array of another library. Return DECLINED if the call is not one for this."""
    cdef Shortcut shortcut = shortcut_for(x)
    if shortcut is None or not shortcut.applies() or shortcut.is_recorded(x):
        return DECLINED
    if out is not None and not (shortcut.is_mutable and type(out) is type(x)):
        return DECLINED
    cdef cnp.ndarray array = shortcut.view(x), target = None
    if array is not None and out is not None:
        target = array if out is x else shortcut.view(out)
        if target is None or tnt_is_sealed(cnp.PyArray_BYTES(target)):
            return DECLINED
    if array is None or not prepare_fast(
        call, communicator, options, array, target, form, shortcut.code
    ):
        return DECLINED
    result = run_fast(call, communicator, options.code, array, target)
    if result is None:
        return None
    cdef bint has_counts = type(result) is tuple
    if out is None:
        out = shortcut.wrap(result[0] if has_counts else result, x)
    else:
        shortcut.mark_changed(out)
    return (out, result[1]) if has_counts else out


@cython.final
cdef class _FastRequest(Request):
    cdef FastCall call

    cdef object _collect(self):
        return _result(self.communicator, &self.call, self.held, self.result)


cdef Request fast_request(
    Communicator communicator, const Options *options, x, out, uint64_t form
):
    """As `prepare_fast`, for a call that needs a request. Return None in place of False."""
    if x is not None and native_type(x) == TNT_OPAQUE:
        return None
    cdef _FastRequest request = _FastRequest.__new__(_FastRequest)
    request.call.operation = &request.operation
    if not prepare_fast(&request.call, communicator, options, x, out, form, ARRAY):
        return None
    request.communicator, request.name, request.held = communicator, <object>options.name, x
    request.result = _seal(&request.call, x, out)
    request.is_plain = not has_rows(&request.operation) and not learns_form(&request.operation)
    return request
