"""The one place where arrays enter: NumPy's, Python numbers and, through a view, tensors."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject
from libc.stdint cimport int64_t
from libc.stdlib cimport free

from tntcomm._native cimport TNT_BFLOAT16, TNT_OPAQUE

import sys

import numpy as np

from tntcomm._arrays import tensors
from tntcomm._arrays.description import TYPE_NAMES

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    # Steals the reference to `dtype`.
    object new_from_dtype "PyArray_NewFromDescr" (
        PyTypeObject *type, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, cnp.npy_intp *strides,
        void *data, int flags, PyObject *parent
    )
    bint has_objects "PyDataType_REFCHK" (cnp.dtype dtype)

cdef enum:
    BUILT_IN_TYPES = 24
    # A result that the user keeps holds on to its whole slab, so slabs are small.
    SLAB_BYTES = 4096
    LARGEST_CARVED_BYTES = 512

cdef tnt_type types_by_number[BUILT_IN_TYPES]
cdef int bfloat16_number = -1  # ml_dtypes registers it at run time


cdef _list_types():
    for number in range(BUILT_IN_TYPES):
        name = cnp.PyArray_DescrFromType(number).name
        types_by_number[number] = TYPE_NAMES.index(name) if name in TYPE_NAMES else TNT_OPAQUE


_list_types()


cdef inline tnt_type _known_type(int number) noexcept:
    if 0 <= number < BUILT_IN_TYPES:
        return types_by_number[number]
    return TNT_BFLOAT16 if number == bfloat16_number else TNT_OPAQUE


cdef tnt_type _type_of(cnp.dtype dtype) except *:
    global bfloat16_number
    if dtype.type_num >= BUILT_IN_TYPES and bfloat16_number < 0 and dtype.name == "bfloat16":
        bfloat16_number = dtype.type_num
    return _known_type(dtype.type_num)


cdef inline cnp.ndarray _new(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, char *memory):
    Py_INCREF(dtype)
    return <cnp.ndarray>new_from_dtype(
        <PyTypeObject *>cnp.ndarray, dtype, ndim, shape, NULL, memory,
        cnp.NPY_ARRAY_CARRAY if memory != NULL else 0, NULL,
    )


cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape):
    return _new(dtype, ndim, shape, NULL)


cdef tnt_type plain_type(object value) noexcept:
    """Return the type of an array that the engine can use just as it is, else TNT_OPAQUE."""
    if not cnp.PyArray_CheckExact(value):
        return TNT_OPAQUE
    cdef cnp.ndarray array = <cnp.ndarray>value
    if not (cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_ISNOTSWAPPED(array)):
        return TNT_OPAQUE
    return _known_type(cnp.PyArray_TYPE(array))


cdef void _free_capsule(object capsule) noexcept:
    free(PyCapsule_GetPointer(capsule, NULL))


cdef cnp.ndarray adopt(char *memory, cnp.dtype dtype, int ndim, cnp.npy_intp *shape):
    """Wrap memory from malloc in an array that frees it."""
    owner = PyCapsule_New(memory, NULL, _free_capsule)
    cdef cnp.ndarray array = _new(dtype, ndim, shape, memory)
    cnp.set_array_base(array, owner)
    return array


@cython.final
@cython.no_gc
cdef class Slab:
    """Memory that the small results of one call share, because malloc costs more than they do."""

    cdef cnp.ndarray carve(self, cnp.dtype dtype, int ndim, cnp.npy_intp *shape):
        cdef cnp.npy_intp room = SLAB_BYTES
        cdef size_t length = dtype.itemsize
        cdef int axis
        for axis in range(ndim):
            length *= shape[axis]
        if not 0 < length <= LARGEST_CARVED_BYTES:
            return new_array(dtype, ndim, shape)
        if self.memory is None or self.used + length > SLAB_BYTES:
            self.memory, self.used = cnp.PyArray_EMPTY(1, &room, cnp.NPY_UINT8, 0), 0
        cdef char *start = cnp.PyArray_BYTES(self.memory) + self.used
        cdef cnp.ndarray array = _new(dtype, ndim, shape, start)
        cnp.set_array_base(array, self.memory)
        self.used += (length + 15) & ~15
        return array


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Leaf:
    """One leaf of a value, followed from input to result."""

    cdef cnp.dtype native_dtype(self):
        return self.array.dtype.newbyteorder("=") if self.swapped else self.array.descr

    cdef const char *read(self, bint must_copy) except? NULL:
        """Return the data in C order and native byte order, copying it if it is not."""
        if must_copy or self.swapped or not cnp.PyArray_IS_C_CONTIGUOUS(self.array):
            self.array = self.array.astype(self.native_dtype(), order="C")
            self.private = True
        return cnp.PyArray_BYTES(self.array)

    cdef char *reserve(
        self, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, Slab slab
    ) except? NULL:
        """Return room for the result: the target itself, if the engine can write to it as it is."""
        if (
            self.target is not None
            and cnp.PyArray_IS_C_CONTIGUOUS(self.target)
            and not cnp.PyDataType_HASFIELDS(dtype)  # between them may lie another view's fields
            and (self.target.descr is dtype or self.target.descr == dtype)
        ):
            self.buffer = self.target
        elif slab is not None:
            self.buffer = slab.carve(dtype, ndim, shape)
        else:
            self.buffer = new_array(dtype, ndim, shape)
        return cnp.PyArray_BYTES(self.buffer)

    cdef object finish(self):
        """Fill the target, or else return the result in the kind of the user's value."""
        if self.target is not None:
            if self.buffer is not self.target:
                np.copyto(self.target, self.buffer)
            return None
        result = self.buffer
        if self.axis > 0:
            result = np.ascontiguousarray(np.moveaxis(result, 0, self.axis))
        if self.kind == TENSOR:
            return tensors.wrap(result, self.value)
        if self.kind != ARRAY:
            if cnp.PyArray_NDIM(result):
                return result
            return result[()] if self.kind == SCALAR else result.item()
        if self.swapped and result.dtype == self.native_dtype():
            result = result.astype(self.value.dtype)
        if not cnp.PyArray_CheckExact(self.value):
            return self.value.__array_wrap__(result)
        return result

    cdef object placeholder(self):
        """Return a leaf of the same form and kind that does not keep the data alive."""
        if self.kind != ARRAY:
            return self.value
        return np.broadcast_to(np.zeros((), self.array.dtype), (<object>self.array).shape)


cdef cnp.ndarray _scalar(int type_number, const void *value):
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(0, NULL, type_number, 0)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_ITEMSIZE(array)):
        cnp.PyArray_BYTES(array)[i] = (<const char *>value)[i]
    return array


cdef cnp.ndarray _number(object value):
    cdef double real
    cdef int64_t integer
    if isinstance(value, float):
        real = value
        return _scalar(cnp.NPY_FLOAT64, &real)
    if isinstance(value, (bool, complex)):
        return np.array(value)
    try:
        integer = value
    except OverflowError:
        raise ValueError("is an int that does not fit in int64") from None
    return _scalar(cnp.NPY_INT64, &integer)


cdef _classify(Leaf leaf, object value, bint allow_text):
    if isinstance(value, cnp.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(value, masked.MaskedArray):
            raise TypeError(
                "is a masked array, whose mask would be lost; pass its filled() and its mask apart"
            )
        leaf.array = np.asarray(value)
    elif isinstance(value, np.generic):
        leaf.kind, leaf.array = SCALAR, np.array(value)
    elif isinstance(value, (float, int, complex)):
        leaf.kind, leaf.array = NUMBER, _number(value)
    elif tensors.is_tensor(value):
        leaf.kind = TENSOR
        leaf.array, leaf.tracing, leaf.is_variable = tensors.view(value)
    elif not isinstance(value, (str, bytes)):
        raise TypeError(
            f"is a {type(value).__name__}; a leaf must be a NumPy array or scalar, a Python "
            "number, or a TensorFlow tensor or variable, nested in dicts, lists and tuples"
        )
    elif allow_text:
        leaf.kind = TEXT
    else:
        raise TypeError(
            f"is a {type(value).__name__}, which only broadcast carries; "
            "to collect Python objects, use mpi4py's allgather"
        )


cdef Leaf as_leaf(object value, bint allow_text):
    """Raise TypeError or ValueError with a message that reads on from the leaf's name."""
    cdef Leaf leaf = Leaf.__new__(Leaf)
    leaf.value = value
    if cnp.PyArray_CheckExact(value):
        leaf.array = <cnp.ndarray>value
    else:
        _classify(leaf, value, allow_text)
        if leaf.kind == TEXT:
            return leaf
    cdef cnp.dtype dtype = leaf.array.descr
    leaf.type = _type_of(dtype)
    if leaf.type != TNT_OPAQUE:
        leaf.swapped = not cnp.PyArray_ISNOTSWAPPED(leaf.array)
    elif has_objects(dtype):
        raise TypeError(f"has dtype {dtype}, whose elements are references, not data")
    else:
        leaf.swapped = dtype != (<object>dtype).newbyteorder("=") if dtype.type_num < 256 else False
    return leaf
