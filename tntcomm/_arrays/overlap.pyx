"""Keeps the arrays of `out` from overwriting one another, or an input that is still to be read."""

cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc, qsort

from tntcomm._arrays.geometry cimport (
    Bounds, are_apart, are_one_view, bounds_of, has_distinct_elements,
)
from tntcomm._arrays.leaf cimport TEXT, Leaf

import math

import numpy as np

from tntcomm._arrays import interleaving
from tntcomm._arrays.digest import bits

include "ties.pxi"

cnp.import_array()

cdef enum:
    MOST_COMPARED = 32  # targets whose bounds overlap an input's; beyond that it is copied


cdef struct Target:
    uintptr_t low, high  # its bounds
    uintptr_t reach  # the highest `high` of this and all lower targets
    Py_ssize_t leaf


cdef int _by_low(const void *a, const void *b) noexcept nogil:
    cdef uintptr_t first = (<const Target *>a).low, second = (<const Target *>b).low
    return (first > second) - (first < second)


cdef bint _overlaps_itself(cnp.ndarray array) except -1:
    if has_distinct_elements(array):
        return False
    axes = zip(np.abs((<object>array).strides), (<object>array).shape)
    # Axes that interleave may still miss each other: count the elements' addresses.
    offsets = sum(np.ix_(*[np.arange(length) * step for step, length in axes]))
    return np.diff(np.sort(offsets, axis=None)).min() < (<object>array).itemsize


cdef Py_ssize_t _list_targets(Nest value, Target *targets, bint only_direct) noexcept:
    """Sort them by address. A direct target is one that the engine itself writes to."""
    cdef Py_ssize_t index, count = 0
    cdef Leaf leaf
    for index in range(len(value.leaves)):
        leaf = <Leaf>value.leaves[index]
        if leaf.target is not None and (leaf.buffer is leaf.target or not only_direct):
            bounds = bounds_of(leaf.target)
            targets[count] = Target(bounds.low, bounds.high, 0, index)
            count += targets[count].low != targets[count].high
    if count > 1:
        qsort(targets, count, sizeof(Target), _by_low)
    for index in range(count):
        targets[index].reach = max(targets[index].high, targets[index - 1].reach if index else 0)
    return count


cdef int _tie_or_refuse(Nest value, Nest out, const Target *targets, Py_ssize_t count) except -1:
    """For targets whose bounds overlap. They must be the same view, or share no element."""
    cdef dict firsts = {}
    cdef list indices = [], views = [], offsets = []
    cdef Py_ssize_t index, first
    cdef Leaf given
    for index in sorted([targets[index].leaf for index in range(count)]):
        given = out.leaves[index]
        view, offset = given.array, <uintptr_t>cnp.PyArray_BYTES(given.array) - targets.low
        form = (<object>view).shape, interleaving.axes(view), view.dtype, given.lazy_flags
        first = firsts.setdefault((offset, form), index)
        if first == index:
            indices.append(index)
            views.append(view)
            offsets.append(offset)
        else:
            tie(value, out, first, index)
            given.lazy_flags = 0  # they are undone once, through the first
    pair = interleaving.find_sharers(views, offsets, targets[count - 1].reach - targets.low)
    if pair is not None:
        one, other = [out.name_of(out.leaves[indices[sharer]]) for sharer in pair]
        raise ValueError(
            f"{one} and {other} share memory, but are not the same view of it; pass a copy of one"
        )
    return 0


cdef int _check_targets(Nest value, Nest out, const Target *targets, Py_ssize_t count) except -1:
    cdef Py_ssize_t index, start = 0
    cdef Leaf leaf
    for index in range(count):
        leaf = <Leaf>value.leaves[targets[index].leaf]
        if _overlaps_itself(leaf.target):
            raise ValueError(
                f"{out.name_of(out.leaves[targets[index].leaf])} has elements that share memory; "
                "pass a contiguous copy of it"
            )
        if index + 1 == count or targets[index].reach <= targets[index + 1].low:
            if index > start:
                _tie_or_refuse(value, out, targets + start, index + 1 - start)
            start = index + 1
    if count < len(value.leaves) or out.texts is not None:
        tie_replaced(value, out)
    return 0


cdef int _set_ties_aside(Nest value, tnt_layout *layout) except -1:
    """Give each tied leaf a buffer that is neither its target nor its input."""
    cdef Py_ssize_t index
    cdef cnp.ndarray buffer
    cdef Leaf leaf
    for index, leaf in enumerate(value.leaves):
        buffer = leaf.buffer
        if leaf.is_tied and buffer is not None and (buffer is leaf.target or buffer is leaf.array):
            layout.spans[index].output = leaf.reserve(
                buffer.descr, cnp.PyArray_NDIM(buffer), cnp.PyArray_DIMS(buffer), None
            )
    return 0


cdef bint _touches(
    Nest aimed, const Target *targets, Py_ssize_t count, Bounds source, cnp.ndarray array
) noexcept:
    """Whether a target may share memory with the elements of `array` that lie in `source`."""
    cdef Py_ssize_t middle, low = 0, high = count if source.low < source.high else 0
    while low < high:
        middle = (low + high) // 2
        if targets[middle].low < source.high:
            low = middle + 1
        else:
            high = middle
    while low > 0 and targets[low - 1].reach > source.low:
        low -= 1
        if high - low > MOST_COMPARED or not (
            targets[low].high <= source.low
            or are_apart(array, (<Leaf>aimed.leaves[targets[low].leaf]).target)
        ):
            return True
    return False


cdef Bounds _rows_of(Leaf leaf, int rank, int size) noexcept:
    """Of a contiguous leaf that is cut in shares."""
    cdef int64_t rows = cnp.PyArray_DIM(leaf.array, 0)
    cdef size_t row_bytes = cnp.PyArray_NBYTES(leaf.array) // max(rows, 1)
    cdef uintptr_t low = <uintptr_t>cnp.PyArray_BYTES(leaf.array)
    cdef int lower
    for lower in range(rank):
        low += tnt_share_of_rows(rows, size, lower) * row_bytes
    return Bounds(low, low + tnt_share_of_rows(rows, size, rank) * row_bytes)


cdef bint _is_in_place(
    Nest value, Leaf leaf, const Target *targets, Py_ssize_t count, int rank, int size
) noexcept:
    """Whether the leaf's result lies exactly on its rows, and no other result on the rest."""
    if not size or leaf.buffer is None:
        return False
    if size == 1:  # the targets are known not to overlap one another
        return are_one_view(leaf.array, leaf.buffer)
    if not (cnp.PyArray_IS_C_CONTIGUOUS(leaf.array) and cnp.PyArray_IS_C_CONTIGUOUS(leaf.buffer)):
        return False
    cdef Bounds whole = bounds_of(leaf.array), own = _rows_of(leaf, rank, size)
    return own.low == <uintptr_t>cnp.PyArray_BYTES(leaf.buffer) and not (
        _touches(value, targets, count, Bounds(whole.low, own.low), leaf.array)
        or _touches(value, targets, count, Bounds(own.high, whole.high), leaf.array)
    )


cdef int separate(
    Nest value, Nest aimed, Nest out, tnt_layout *layout, int rank=0, int size=0
) except -1:
    """Copy each input of `value` that the engine could overwrite through a target of `aimed`.

    With a `size`, a result may lie exactly on its input's rows for `rank`, of that many shares.
    Where the two are one value, first tie or refuse the targets that overlap.
    """
    cdef Target only
    cdef Target *targets = &only
    cdef Py_ssize_t index, count
    cdef tnt_span *span
    cdef Leaf leaf
    if len(aimed.leaves) > 1:
        targets = <Target *>malloc(len(aimed.leaves) * sizeof(Target))
        if targets == NULL:
            raise MemoryError
    try:
        count = _list_targets(aimed, targets, only_direct=False)
        if value is aimed:
            _check_targets(value, out, targets, count)
        if out.ties is not None:
            if value is aimed:
                _set_ties_aside(value, layout)
            count = _list_targets(aimed, targets, only_direct=True)
        for index in range(<Py_ssize_t>layout.count):
            span, leaf = &layout.spans[index], <Leaf>value.leaves[index]
            if span.input == NULL or leaf.private:
                continue
            if _touches(aimed, targets, count, bounds_of(leaf.array), leaf.array) and not (
                span.input_type == span.output_type
                and _is_in_place(value, leaf, targets, count, rank, size)
            ):
                span.input = leaf.read(must_copy=True)
    finally:
        if targets != &only:
            free(targets)
    return 0
