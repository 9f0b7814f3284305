"""Keeps the arrays of `out` from overwriting one another, or an input that is still to be read."""

cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc, qsort

from tntcomm._arrays.leaf cimport Leaf
from tntcomm._native cimport tnt_span

import numpy as np

cnp.import_array()

# The addresses between which a leaf's elements lie.
cdef struct Bounds:
    uintptr_t low, high
    uintptr_t reach  # the highest `high` of this and all lower bounds
    Py_ssize_t leaf


cdef Bounds _bounds(cnp.ndarray array, Py_ssize_t leaf) noexcept:
    cdef uintptr_t start = <uintptr_t>cnp.PyArray_BYTES(array)
    cdef Bounds bounds = Bounds(start, start + cnp.PyArray_ITEMSIZE(array), 0, leaf)
    cdef cnp.npy_intp extent
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        if cnp.PyArray_DIM(array, axis) == 0:
            return Bounds(start, start, 0, leaf)
        extent = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        if extent < 0:
            bounds.low += extent
        else:
            bounds.high += extent
    return bounds


cdef int _by_low(const void *a, const void *b) noexcept nogil:
    cdef uintptr_t first = (<const Bounds *>a).low, second = (<const Bounds *>b).low
    return (first > second) - (first < second)


cdef bint _overlaps_itself(cnp.ndarray array) except -1:
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        return False
    axes = sorted(zip(np.abs((<object>array).strides), (<object>array).shape))
    covered = (<object>array).itemsize
    for step, length in axes:
        if length > 1 and step < covered:
            break
        covered += step * (length - 1)
    else:
        return False
    # Axes that interleave may still miss each other: count the elements' addresses.
    offsets = sum(np.ix_(*[np.arange(length) * step for step, length in axes]))
    return np.diff(np.sort(offsets, axis=None)).min() < (<object>array).itemsize


cdef Py_ssize_t _list_targets(Nest value, Nest out, Bounds *targets) except -1:
    cdef Py_ssize_t index, count = 0
    cdef cnp.ndarray target
    for index in range(len(value.leaves)):
        target = (<Leaf>value.leaves[index]).target
        if target is None:
            continue
        if _overlaps_itself(target):
            raise ValueError(f"{out.name_of(out.leaves[index])} has elements that share memory")
        targets[count] = _bounds(target, index)
        count += targets[count].low != targets[count].high
    if count > 1:
        qsort(targets, count, sizeof(Bounds), _by_low)
    for index in range(count):
        targets[index].reach = max(targets[index].high, targets[index - 1].reach if index else 0)
    return count


cdef int _refuse_overlaps(Nest out, const Bounds *targets, Py_ssize_t count) except -1:
    cdef Py_ssize_t index, lower
    cdef Leaf one, other
    for index in range(1, count):
        lower = index - 1
        while lower >= 0 and targets[lower].reach > targets[index].low:
            one = out.leaves[min(targets[lower].leaf, targets[index].leaf)]
            other = out.leaves[max(targets[lower].leaf, targets[index].leaf)]
            if np.shares_memory(one.array, other.array):
                raise ValueError(f"{out.name_of(one)} and {out.name_of(other)} share memory")
            lower -= 1
    return 0


cdef bint _touches(const Bounds *targets, Py_ssize_t count, Bounds source) noexcept:
    cdef Py_ssize_t middle, low = 0, high = count
    while low < high:
        middle = (low + high) // 2
        if targets[middle].low < source.high:
            low = middle + 1
        else:
            high = middle
    return low > 0 and targets[low - 1].reach > source.low


cdef int separate(
    Nest value, Nest aimed, Nest out, tnt_layout *layout, bint in_place_is_safe=False
) except -1:
    """Refuse targets of `aimed` that overlap, and copy each input of `value` that one touches."""
    cdef Bounds only
    cdef Bounds *targets = &only
    cdef Py_ssize_t index, count
    cdef tnt_span *span
    cdef Leaf leaf
    if len(aimed.leaves) > 1:
        targets = <Bounds *>malloc(len(aimed.leaves) * sizeof(Bounds))
        if targets == NULL:
            raise MemoryError
    try:
        count = _list_targets(aimed, out, targets)
        _refuse_overlaps(out, targets, count)
        for index in range(<Py_ssize_t>layout.count):
            span, leaf = &layout.spans[index], <Leaf>value.leaves[index]
            if span.input == NULL or leaf.private:
                continue
            in_place = span.input == span.output and span.input_type == span.output_type
            if in_place and in_place_is_safe:
                continue
            if _touches(targets, count, _bounds(leaf.array, index)):
                span.input = leaf.read(must_copy=True)
    finally:
        if targets != &only:
            free(targets)
    return 0
