"""Gives the builder a value's leaves with memory for their results, and assembles the results."""

cimport numpy as cnp
from libc.string cimport memcpy

from tntcomm._arrays.leaf cimport (
    NO_GPU, NUMBER, NUMPYS_DIMENSIONS, Leaf, Slab, adopt, current_stream, moved,
)
from tntcomm._arrays.nest cimport as_bytes
from tntcomm._arrays.overlap cimport check_ties, separate
from tntcomm._cuda.driver cimport check
from tntcomm._cuda.stream_sync cimport drop_result, take_result
from tntcomm._engine.builder cimport (
    add_leaf, expected_rows, has_input, has_result, has_rows, is_receive, is_worth_guessing,
    keep_exact, layout_of, own_share, propose_order, rank_of, reduced_type, route_of, set_output,
    set_view, size_of, sync_of, take_output, takes_views, traits_of,
)

import numpy as np

from tntcomm._diagnostics import wording
from tntcomm._names import OPS

cnp.import_array()

cdef enum:
    FEWEST_LEAVES_FOR_SLAB = 16

cdef cnp.dtype FLOAT64 = np.dtype(np.float64)


cdef str _format_device(Leaf leaf):
    return "the host" if leaf.home == NO_GPU else f"GPU {leaf.home}"


cdef int check_structure(Nest out, Nest value) except -1:
    if out.description.structure != value.description.structure:
        raise ValueError(
            wording.different_structure(as_bytes(&out.description), as_bytes(&value.description))
        )
    return 0


cdef int _aim(
    Leaf leaf, Nest out, Py_ssize_t index, cnp.dtype dtype, int ndim, cnp.npy_intp *shape,
    int free_axis,
) except -1:
    """Make the matching leaf of `out` the target, unless it is immutable and returns fresh."""
    cdef Leaf given = <Leaf>out.leaves[index]
    cdef int axis
    if not (leaf.is_mutable or given.is_mutable or given.is_variable):
        return 0
    if given.library is not None and not (given.shortcut is not None and given.is_mutable):
        try:
            given.prepare_to_fill()
        except TypeError as error:
            raise TypeError(f"{out.name_of(given)} {error}") from None
    cdef bint fits = cnp.PyArray_NDIM(given.array) == ndim
    for axis in range(ndim if fits else 0):
        fits = fits and (axis == free_axis or cnp.PyArray_DIM(given.array, axis) == shape[axis])
    if not fits or not (given.array.descr is dtype or given.native_dtype() == dtype):
        needed = ", ".join(["*" if axis == free_axis else str(shape[axis]) for axis in range(ndim)])
        has = ", ".join(map(str, (<object>given.array).shape))
        raise ValueError(
            f"{out.name_of(given)} is {given.array.dtype}[{has}], "
            f"but the result is {dtype}[{needed}]"
        )
    if given.is_mutable:
        if given.home != leaf.home:
            raise ValueError(
                f"{out.name_of(given)} is on {_format_device(given)}, but the result is on "
                f"{_format_device(leaf)}, as its input is"
            )
        if not cnp.PyArray_ISWRITEABLE(given.array) or (
            given.library is not None and tnt_is_sealed(cnp.PyArray_BYTES(given.array))
        ):
            raise ValueError(f"{out.name_of(given)} is read-only")
        leaf.target, leaf.lazy_flags = given.array, given.lazy_flags
        if given.library is not None:
            out.library_leaves = out.library_leaves or []
            out.library_leaves.append(given)
    return 0


cdef char *_reserve_alike(
    Leaf leaf, Nest out, Py_ssize_t index, cnp.dtype dtype, Slab slab
) except? NULL:
    """Return memory for a result of the leaf's own shape."""
    cdef int ndim = cnp.PyArray_NDIM(leaf.array)
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(leaf.array)
    if out is not None:
        _aim(leaf, out, index, dtype, ndim, shape, -1)
    if leaf.private and leaf.array.descr == dtype and (
        leaf.target is None or not (leaf.is_viewed or cnp.PyArray_IS_C_CONTIGUOUS(leaf.target))
    ):
        leaf.buffer = leaf.array
        return cnp.PyArray_BYTES(leaf.buffer)
    return leaf.reserve(dtype, ndim, shape, slab)


cdef inline cnp.dtype _reduced_dtype(Nest value, Leaf leaf, tnt_op op):
    cdef tnt_type reduced = reduced_type(op, leaf.type)
    if leaf.elements is not None:
        raise TypeError(
            f"{value.name_of(leaf)} holds {leaf.elements.title}, which cannot be reduced; "
            "leave them out, or broadcast them"
        )
    if tnt_has_kernel(reduced, op):
        return leaf.native_dtype() if reduced == leaf.type else FLOAT64
    name = value.name_of(leaf)
    if leaf.type == TNT_OPAQUE:
        raise TypeError(f"{name} has dtype {leaf.array.dtype}, which cannot be reduced")
    if leaf.type != TNT_BOOL:
        raise TypeError(f'{name} is {leaf.array.dtype}, but "{OPS[op]}" needs integers or bools')
    raise TypeError(
        f"{name} is bool, which has no {'sum' if op == TNT_SUM else 'product'}; "
        'use op="or" or op="and", or cast it to an integer type to count'
    )


cdef int _shape_in_rows(Leaf leaf, cnp.npy_intp *shape) noexcept:
    """Fill in the leaf's shape, which a gather may flatten. Return the number of dimensions."""
    cdef int ndim = cnp.PyArray_NDIM(leaf.array)
    if leaf.axis < 0:
        shape[0] = cnp.PyArray_SIZE(leaf.array)
        return 1
    memcpy(shape, cnp.PyArray_DIMS(leaf.array), ndim * sizeof(cnp.npy_intp))
    return ndim


cdef inline int _axis_of_rows(Leaf leaf) noexcept:
    return leaf.axis if leaf.is_viewed else 0


cdef int _prepare_rows(
    const Operation *operation, Nest value, Nest out, Py_ssize_t index, cnp.dtype dtype
) except -1:
    """Unless the leaf `is_viewed`, put first the axis that is joined or cut."""
    cdef cnp.npy_intp shape[NUMPYS_DIMENSIONS]
    cdef Leaf leaf = <Leaf>value.leaves[index]
    if traits_of(operation).cuts and leaf.is_scalar:
        raise ValueError(f"{value.name_of(leaf)} is a scalar, which has no rows to cut")
    cdef int ndim = _shape_in_rows(leaf, shape)
    if out is not None and traits_of(operation).cuts and not traits_of(operation).exchanges:
        shape[leaf.axis] = own_share(operation, shape[leaf.axis])
        _aim(leaf, out, index, dtype, ndim, shape, -1)
    elif out is not None:  # the length depends on the other ranks, so the engine checks it
        _aim(leaf, out, index, dtype, ndim, shape, max(leaf.axis, 0))
    if leaf.axis > 0 and not leaf.is_viewed:
        leaf.array = moved(leaf.array, leaf.axis, 0, leaf.gpu)
        if leaf.target is not None:
            leaf.target = moved(leaf.target, leaf.axis, 0, leaf.home)
    return 0


cdef int _reserve_rows(
    Operation *operation, Leaf leaf, Py_ssize_t index, cnp.dtype dtype, Slab slab
) except -1:
    cdef cnp.npy_intp shape[NUMPYS_DIMENSIONS]
    cdef int ndim = _shape_in_rows(leaf, shape), axis = _axis_of_rows(leaf)
    cdef bint is_given = leaf.target is not None
    # On a GPU a wrong guess costs nothing, and an allocation by the engine costs a copy.
    if is_given or leaf.gpu != NO_GPU or is_worth_guessing(operation, index):
        rows = cnp.PyArray_DIM(leaf.target, axis) if is_given else expected_rows(operation, index)
        shape[axis] = rows
        try:
            set_output(operation, index, leaf.reserve(dtype, ndim, shape, slab), rows, is_given)
        except MemoryError:  # in a gather, the other ranks' parts may be shorter
            if is_given or traits_of(operation).cuts:
                raise
    return 0


cdef int fuse(Operation *operation, Nest value, Nest out, tnt_op op, bint guesses) except -1:
    cdef bint reduces = traits_of(operation).reduces, in_rows = has_rows(operation)
    cdef Slab slab = Slab.__new__(Slab) if len(value.leaves) >= FEWEST_LEAVES_FOR_SLAB else None
    cdef bint may_view = value.gpu == NO_GPU and value.stand_in is None and takes_views(operation)
    cdef const char *data = NULL
    cdef cnp.npy_intp count
    cdef Py_ssize_t index
    cdef cnp.dtype dtype
    cdef Leaf leaf
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        leaf.is_viewed = (
            may_view and leaf.axis >= 0 and 0 < cnp.PyArray_NDIM(leaf.array) <= TNT_MOST_AXES
        )
        dtype = _reduced_dtype(value, leaf, op) if reduces else leaf.native_dtype()
        if in_rows:
            _prepare_rows(operation, value, out, index, dtype)
        if has_input(operation):
            data = leaf.read(must_copy=False)
        if leaf.axis < 0:
            count = cnp.PyArray_SIZE(leaf.array)
        add_leaf(
            operation, data, leaf.type, dtype.itemsize,
            1 if leaf.axis < 0 else cnp.PyArray_NDIM(leaf.array),
            <intptr_t *>(&count if leaf.axis < 0 else cnp.PyArray_DIMS(leaf.array)),
            _axis_of_rows(leaf), leaf.gpu != NO_GPU,
        )
        if leaf.kind == NUMBER:
            keep_exact(operation, index)
        if has_result(operation) and not in_rows:
            set_output(operation, index, _reserve_alike(leaf, out, index, dtype, slab), 0, False)
        elif has_result(operation) and (guesses or leaf.target is not None):
            _reserve_rows(operation, leaf, index, dtype, slab)
    # In shared memory, a reduce_scatter's own rows are read by this rank alone, as it writes them.
    if out is not None and in_rows and reduces and route_of(operation).shared:
        separate(value, value, out, layout_of(operation), rank_of(operation), size_of(operation))
    elif out is not None:
        separate(value, value, out, layout_of(operation), 0, not in_rows)
    view_leaves(operation, value)
    return 0


cdef inline void _view(
    Operation *operation, size_t leaf, tnt_side side, cnp.ndarray array, int axis, bint is_fortran,
    bint is_dense,
) noexcept:
    set_view(
        operation, leaf, side, cnp.PyArray_ITEMSIZE(array), cnp.PyArray_NDIM(array),
        <intptr_t *>cnp.PyArray_DIMS(array),
        NULL if is_dense else <intptr_t *>cnp.PyArray_STRIDES(array), axis, is_fortran,
    )


cdef void view_arrays(
    Operation *operation, size_t leaf, cnp.ndarray input, cnp.ndarray output, int axis,
    bint is_fortran, tnt_order order,
) noexcept:
    """Give a leaf the views that it needs. `output` is None if the engine is to allocate it."""
    cdef bint needs_both = axis or is_fortran or (
        order == TNT_FORTRAN_ORDER and cnp.PyArray_NDIM(input) > 1
    )
    layout_of(operation).spans[leaf].views[<int>TNT_INPUT] = NULL  # it may have been copied since
    if has_input(operation) and (needs_both or not cnp.PyArray_IS_C_CONTIGUOUS(input)):
        _view(operation, leaf, TNT_INPUT, input, axis, is_fortran, False)
    if has_result(operation) and output is None and needs_both:
        _view(operation, leaf, TNT_OUTPUT, input, axis, is_fortran, True)
    elif has_result(operation) and output is not None and (
        needs_both or not cnp.PyArray_IS_C_CONTIGUOUS(output)
    ):
        _view(operation, leaf, TNT_OUTPUT, output, axis, is_fortran, False)


cdef tnt_order _best_order(Nest value) noexcept:
    """Return the one in which most of its bytes lie."""
    cdef Py_ssize_t lead = 0  # of Fortran's bytes
    cdef bint has_axis = False
    cdef Leaf leaf
    for leaf in value.leaves:
        if cnp.PyArray_NDIM(leaf.array) < 2:
            continue
        if not leaf.is_viewed:
            return TNT_ROWS_FIRST
        lead += cnp.PyArray_NBYTES(leaf.array) * (1 if leaf.is_fortran else -1)
        has_axis |= leaf.axis > 0
    return TNT_FORTRAN_ORDER if lead > 0 else TNT_C_ORDER if has_axis else TNT_ROWS_FIRST


cdef void view_leaves(Operation *operation, Nest value) noexcept:
    """Call again if an input has been copied."""
    cdef tnt_order order = TNT_ROWS_FIRST if is_receive(operation) else _best_order(value)
    cdef Py_ssize_t index
    cdef Leaf leaf
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        if not leaf.is_viewed:
            continue
        view_arrays(operation, index, leaf.array, leaf.buffer, leaf.axis, leaf.is_fortran, order)
    propose_order(operation, order)


cdef int adopt_outputs(Operation *operation, Nest value) except -1:
    """Results on a GPU are copied into a library's memory, which follows its streams."""
    cdef cnp.npy_intp shape[NUMPYS_DIMENSIONS]
    cdef Py_ssize_t index
    cdef int64_t rows
    cdef char *output
    cdef char *copy
    cdef Leaf leaf
    cdef int ndim
    for index, leaf in enumerate(value.leaves):
        if (output := take_output(operation, index, &rows)) == NULL:
            continue
        ndim = _shape_in_rows(leaf, shape)
        shape[_axis_of_rows(leaf)] = rows
        if leaf.gpu == NO_GPU:
            is_fortran = leaf.is_viewed and leaf.is_fortran
            leaf.buffer = adopt(output, leaf.array.descr, ndim, shape, is_fortran)
            continue
        try:
            copy = leaf.reserve(leaf.array.descr, ndim, shape, None)
            value.order_streams(cupy_first=False)
        except BaseException:
            drop_result(sync_of(operation).gpu, output)
            raise
        check(take_result(
            sync_of(operation).gpu, copy, output, cnp.PyArray_NBYTES(leaf.buffer),
            current_stream(leaf.gpu),
        ))
        value.order_streams(cupy_first=True)  # even if a later leaf raises
    return 0


cdef object assemble_result(Nest value, Nest out):
    cdef Py_ssize_t index
    cdef Leaf leaf, given
    if out is not None:
        for given in out.library_leaves or ():
            if given.shortcut is not None:
                given.shortcut.mark_changed(given.value)
            else:
                given.library.mark_changed(given.value)
        if out.ties is not None:
            check_ties(value, out)
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        leaf.result = leaf.finish()
        if out is not None:
            given = <Leaf>out.leaves[index]
            if given.is_variable:
                given.value.assign(leaf.result)
            elif leaf.target is not None:
                given.follow_cupy(leaf.buffer)
            filled = leaf.target is not None or given.is_variable
            given.result = given.value if filled else leaf.result
    value.order_streams(cupy_first=True)
    if out is None:
        return value.assemble(in_place=False)
    out.order_streams(cupy_first=True)
    for given in out.library_leaves or ():
        if given.lazy_flags:
            given.library.undo_flags(given.value)
    return out.assemble(in_place=True)
