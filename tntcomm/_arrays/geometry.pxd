# Where a NumPy array's elements lie. The tests are quick, and may suspect an overlap wrongly.

cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libc.stdlib cimport labs


# The addresses between which an array's elements lie.
cdef struct Bounds:
    uintptr_t low, high


cdef inline Bounds bounds_of(cnp.ndarray array) noexcept:
    cdef uintptr_t start = <uintptr_t>cnp.PyArray_BYTES(array)
    cdef Bounds bounds = Bounds(start, start + cnp.PyArray_ITEMSIZE(array))
    cdef cnp.npy_intp extent
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        if cnp.PyArray_DIM(array, axis) == 0:
            return Bounds(start, start)
        extent = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        if extent < 0:
            bounds.low += extent
        else:
            bounds.high += extent
    return bounds


cdef inline cnp.npy_intp _step(cnp.ndarray array, int axis) noexcept:
    """The size of the axis's stride, or -1 if it is never taken."""
    return labs(cnp.PyArray_STRIDE(array, axis)) if cnp.PyArray_DIM(array, axis) > 1 else -1


cdef inline bint in_fortran_order(cnp.ndarray array) noexcept:
    """Whether it is an array in Fortran order, or a slice of one, and not in C order too."""
    cdef cnp.npy_intp step, last = 0
    cdef int axis, taken = 0
    for axis in range(0 if cnp.PyArray_IS_C_CONTIGUOUS(array) else cnp.PyArray_NDIM(array)):
        if (step := _step(array, axis)) >= 0:
            if step <= last:
                return False
            last, taken = step, taken + 1
    return taken > 1


cdef inline bint are_one_view(cnp.ndarray one, cnp.ndarray other) noexcept:
    """For arrays of one shape."""
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(one)):
        if cnp.PyArray_DIM(one, axis) > 1 and (
            cnp.PyArray_STRIDE(one, axis) != cnp.PyArray_STRIDE(other, axis)
        ):
            return False
    return cnp.PyArray_BYTES(one) == cnp.PyArray_BYTES(other)


cdef inline bint has_distinct_elements(cnp.ndarray array) noexcept:
    """Whether each axis steps over all that the axes with smaller strides cover."""
    cdef cnp.npy_intp step, covered
    cdef int axis, inner
    for axis in range(0 if cnp.PyArray_ISONESEGMENT(array) else cnp.PyArray_NDIM(array)):
        step, covered = _step(array, axis), cnp.PyArray_ITEMSIZE(array)
        for inner in range(cnp.PyArray_NDIM(array)):
            if inner != axis and 0 <= _step(array, inner) <= step:
                covered += _step(array, inner) * (cnp.PyArray_DIM(array, inner) - 1)
        if 0 <= step < covered:
            return False
    return True


cdef inline cnp.npy_intp _width(cnp.ndarray array, cnp.npy_intp period) noexcept:
    """How many bytes from its lowest address hold all its elements, modulo `period`."""
    cdef cnp.npy_intp width = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        if _step(array, axis) > 0 and _step(array, axis) % period:
            width += _step(array, axis) * (cnp.PyArray_DIM(array, axis) - 1)
    return width


cdef inline bint are_apart(cnp.ndarray one, cnp.ndarray other) noexcept:
    """Whether they share no memory. Two columns of a grid differ in their place within each row."""
    cdef Bounds first = bounds_of(one), second = bounds_of(other)
    cdef cnp.npy_intp period, distance
    cdef int axis
    if first.high <= second.low or second.high <= first.low:
        return True
    for axis in range(cnp.PyArray_NDIM(one)):
        if (period := _step(one, axis)) > 0:
            distance = (<cnp.npy_intp>(second.low - first.low) % period + period) % period
            if _width(one, period) <= distance <= period - _width(other, period):
                return True
    return False
