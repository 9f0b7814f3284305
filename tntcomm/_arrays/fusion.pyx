"""Lays a value's leaves out as one packed buffer, each with room for its result.

`out` is None or has the value's structure. The layout has room for a span for each leaf. Without
`has_result` this rank gets nothing, or something of another shape.
"""

cimport numpy as cnp
from libc.string cimport memcpy

from tntcomm._arrays.leaf cimport NO_GPU, TENSOR, TORCH, Leaf, Slab, adopt, alignment
from tntcomm._arrays.overlap cimport separate
from tntcomm._arrays.ties cimport check_ties
from tntcomm._native cimport (
    TNT_BOOL, TNT_FLOAT32, TNT_FLOAT64, TNT_GUESSED_BYTES, TNT_MEAN, TNT_OPAQUE, TNT_PROD, TNT_SUM,
    tnt_append_span, tnt_is_integer, tnt_share_of_rows, tnt_span, tnt_type_bytes,
)

import numpy as np

from tntcomm._arrays import pytorch, tensors
from tntcomm._native.codes import TYPE_NAMES

cnp.import_array()

cdef enum:
    MOST_DIMENSIONS = 64
    FEWEST_LEAVES_FOR_SLAB = 16

cdef cnp.dtype FLOAT64 = np.dtype(np.float64)


cdef str _format_device(Leaf leaf):
    return "the host" if leaf.home == NO_GPU else f"GPU {leaf.home}"


cdef int _aim(
    Leaf leaf, Nest out, Py_ssize_t index, cnp.dtype dtype, int ndim, cnp.npy_intp *shape,
    int free_axis,
) except -1:
    """Make the matching leaf of `out` the target, unless it is immutable and returns fresh."""
    cdef Leaf given = <Leaf>out.leaves[index]
    cdef int axis
    if not (leaf.is_mutable or given.is_mutable or given.is_variable):
        return 0
    if given.kind >= TENSOR:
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
        if not cnp.PyArray_ISWRITEABLE(given.array):
            raise ValueError(f"{out.name_of(given)} is read-only")
        leaf.target, leaf.lazy_flags = given.array, given.lazy_flags
        if given.kind == TORCH:
            out.torch_leaves = out.torch_leaves or []
            out.torch_leaves.append(given)
    return 0


cdef inline Slab _slab_for(Nest value):
    return Slab.__new__(Slab) if len(value.leaves) >= FEWEST_LEAVES_FOR_SLAB else None


cdef char *_reserve_alike(
    Leaf leaf, Nest out, Py_ssize_t index, cnp.dtype dtype, Slab slab
) except? NULL:
    """Make room for a result of the leaf's own shape."""
    cdef int ndim = cnp.PyArray_NDIM(leaf.array)
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(leaf.array)
    if out is not None:
        _aim(leaf, out, index, dtype, ndim, shape, -1)
    if leaf.private and leaf.array.descr == dtype and (
        leaf.target is None or not cnp.PyArray_IS_C_CONTIGUOUS(leaf.target)
    ):
        leaf.buffer = leaf.array
        return cnp.PyArray_BYTES(leaf.buffer)
    return leaf.reserve(dtype, ndim, shape, slab)


cdef tnt_type _reduced_type(Nest value, Leaf leaf, tnt_op op) except *:
    if leaf.type == TNT_OPAQUE:
        raise TypeError(
            f"{value.name_of(leaf)} has dtype {leaf.array.dtype}, which cannot be reduced"
        )
    if leaf.type == TNT_BOOL and (op == TNT_SUM or op == TNT_PROD):
        raise TypeError(
            f"{value.name_of(leaf)} is bool, which has no {'sum' if op == TNT_SUM else 'product'}; "
            'use op="or" or op="and", or cast it to an integer type to count'
        )
    return TNT_FLOAT64 if op == TNT_MEAN and tnt_is_integer(leaf.type) else leaf.type


cdef inline cnp.dtype _result_dtype(Leaf leaf, const tnt_span *span):
    return leaf.native_dtype() if span.output_type == span.input_type else FLOAT64


cdef int fuse_for_reduction(
    Nest value, Nest out, tnt_op op, tnt_type narrow, bint has_result, tnt_layout *layout,
    int reordered_ranks=0,
) except -1:
    """float32 and float64 leaves travel as `narrow`, unless that is TNT_OPAQUE.

    `reordered_ranks` is the rank count if their order in a sum may vary along the packed buffer.
    """
    cdef Py_ssize_t index
    cdef Leaf leaf
    cdef tnt_type reduced, wire
    cdef tnt_span *span
    cdef Slab slab = _slab_for(value)
    cdef size_t itemsize
    value.is_reduced, value.reordered_ranks = True, reordered_ranks
    value.narrow_dtype = None if narrow == TNT_OPAQUE else TYPE_NAMES[narrow]
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        reduced = _reduced_type(value, leaf, op)
        wire = reduced
        if narrow != TNT_OPAQUE and (leaf.type == TNT_FLOAT32 or leaf.type == TNT_FLOAT64):
            wire = narrow
        itemsize = tnt_type_bytes(wire)
        span = tnt_append_span(layout, cnp.PyArray_SIZE(leaf.array) * itemsize, itemsize)
        span.input_type, span.wire_type, span.output_type = leaf.type, wire, reduced
        span.input = leaf.read(must_copy=False)
        if has_result:
            span.output = _reserve_alike(leaf, out, index, _result_dtype(leaf, span), slab)
    return separate(value, value, out, layout, in_place_is_safe=True) if out is not None else 0


cdef int fuse_for_moving(
    Nest value, Nest out, bint has_input, bint has_result, tnt_layout *layout
) except -1:
    cdef Py_ssize_t index
    cdef Leaf leaf
    cdef tnt_span *span
    cdef Slab slab = _slab_for(value)
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        span = tnt_append_span(
            layout, cnp.PyArray_NBYTES(leaf.array), alignment(cnp.PyArray_ITEMSIZE(leaf.array))
        )
        if has_input:
            span.input = leaf.read(must_copy=False)
        if has_result:
            span.output = _reserve_alike(leaf, out, index, leaf.native_dtype(), slab)
    return separate(value, value, out, layout, in_place_is_safe=True) if out is not None else 0


cdef int _gathered_shape(Leaf leaf, cnp.npy_intp *shape) noexcept:
    """Fill in the leaf's shape as an allgather sees it, and return the number of dimensions."""
    cdef int ndim = cnp.PyArray_NDIM(leaf.array)
    if leaf.axis < 0:
        shape[0] = cnp.PyArray_SIZE(leaf.array)
        return 1
    memcpy(shape, cnp.PyArray_DIMS(leaf.array), ndim * sizeof(cnp.npy_intp))
    return ndim


cdef bint fuse_for_gathering(
    Nest value, Nest out, int size, bint has_result, tnt_layout *layout, tnt_extent *extents
) except -1:
    """Return whether the ranks must exchange lengths even if theirs are all the same."""
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef bint must_measure = False
    cdef Py_ssize_t index
    cdef int axis, ndim
    cdef Leaf leaf
    cdef tnt_span *span
    cdef Slab slab = _slab_for(value)
    cdef tnt_extent *extent
    for index in range(len(value.leaves)):
        leaf, extent = <Leaf>value.leaves[index], &extents[index]
        if out is not None:
            ndim = _gathered_shape(leaf, shape)
            _aim(leaf, out, index, leaf.native_dtype(), ndim, shape, max(leaf.axis, 0))
        if leaf.axis > 0:  # it travels with that axis first
            leaf.array = leaf.moved(leaf.array, leaf.axis, 0)
            if leaf.target is not None:
                leaf.target = leaf.moved(leaf.target, leaf.axis, 0)
        span = tnt_append_span(layout, cnp.PyArray_NBYTES(leaf.array), 1)
        span.input = leaf.read(must_copy=False)

        ndim = _gathered_shape(leaf, shape)
        extent[0] = tnt_extent(
            rows=shape[0], row_bytes=cnp.PyArray_ITEMSIZE(leaf.array), capacity=-1, alignment=1,
            fixed=leaf.target is not None, allocated=False,
        )
        for axis in range(1, ndim):
            extent.row_bytes *= shape[axis]
        if not has_result:
            continue
        # On a GPU a wrong guess costs nothing, and an allocation by the engine costs a copy.
        if extent.fixed or span.bytes * size <= TNT_GUESSED_BYTES or leaf.gpu != NO_GPU:
            shape[0] = cnp.PyArray_DIM(leaf.target, 0) if extent.fixed else extent.rows * size
            try:
                span.output = leaf.reserve(leaf.array.descr, ndim, shape, slab)
                extent.capacity = shape[0]
            except MemoryError:  # the other ranks' parts may be shorter
                if extent.fixed:
                    raise
        must_measure |= extent.capacity != extent.rows * size
    if out is not None:
        separate(value, value, out, layout)
    return must_measure


cdef int measure_rows(
    Nest value, const tnt_layout *layout, tnt_extent *extents, bint aligns
) except -1:
    """For leaves that are laid out, and are to be cut. With `aligns`, their parts align as they."""
    cdef Py_ssize_t index
    cdef const tnt_span *span
    cdef size_t itemsize
    cdef Leaf leaf
    cdef int axis
    for index in range(len(value.leaves)):
        leaf, span = <Leaf>value.leaves[index], &layout.spans[index]
        if cnp.PyArray_NDIM(leaf.array) == 0:
            raise ValueError(f"{value.name_of(leaf)} is a scalar, which has no rows to cut")
        itemsize = _result_dtype(leaf, span).itemsize
        extents[index] = tnt_extent(
            rows=cnp.PyArray_DIM(leaf.array, 0), row_bytes=itemsize, capacity=-1,
            alignment=alignment(itemsize) if aligns else 1, fixed=False, allocated=False,
        )
        for axis in range(1, cnp.PyArray_NDIM(leaf.array)):
            extents[index].row_bytes *= cnp.PyArray_DIM(leaf.array, axis)
    return 0


cdef int reserve_shares(
    Nest value, tnt_layout *layout, tnt_extent *extents, int rank, int size, int shares
) except -1:
    """Make room for this rank's share of each measured leaf, from each of `shares` ranks."""
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef Slab slab = _slab_for(value)
    cdef Py_ssize_t index
    cdef tnt_span *span
    cdef Leaf leaf
    cdef int ndim
    for index in range(len(value.leaves)):
        leaf, span = <Leaf>value.leaves[index], &layout.spans[index]
        ndim = _gathered_shape(leaf, shape)
        shape[0] = extents[index].capacity = shares * tnt_share_of_rows(shape[0], size, rank)
        span.output = leaf.reserve(_result_dtype(leaf, span), ndim, shape, slab)
    return 0


cdef int adopt_gathered(Nest value, const tnt_layout *layout, tnt_extent *extents) except -1:
    """Take over the results that the engine allocated once it knew their lengths.

    One on a GPU stays the engine's, and gets a buffer to be copied to.
    """
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef Py_ssize_t index
    cdef int ndim
    cdef Leaf leaf
    for index in range(len(value.leaves)):
        if not extents[index].allocated:
            continue
        leaf = <Leaf>value.leaves[index]
        ndim = _gathered_shape(leaf, shape)
        shape[0] = extents[index].capacity
        if leaf.gpu != NO_GPU:
            leaf.reserve(leaf.array.descr, ndim, shape, None)
        else:
            extents[index].allocated = False
            leaf.buffer = adopt(layout.spans[index].output, leaf.array.descr, ndim, shape)
    return 0


cdef object assemble_result(Nest value, Nest out):
    cdef Py_ssize_t index
    cdef Leaf leaf, given
    if out is not None:
        for given in out.torch_leaves or ():
            pytorch.mark_changed(given.value)
        if out.ties is not None:
            check_ties(value, out)
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        leaf.result = leaf.finish()
        if out is not None:
            given = <Leaf>out.leaves[index]
            if given.is_variable:
                tensors.assign(given.value, leaf.result)
            elif leaf.target is not None:
                given.follow_cupy(leaf.buffer)
            filled = leaf.target is not None or given.is_variable
            given.result = given.value if filled else leaf.result
    if out is None:
        return value.assemble(in_place=False)
    for given in out.torch_leaves or ():
        if given.lazy_flags:
            pytorch.undo_flags(given.value)
    return out.assemble(in_place=True)
