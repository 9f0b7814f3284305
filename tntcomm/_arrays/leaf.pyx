"""The one place where arrays enter. Each is seen as a NumPy array.

For data on a GPU that is a *device view*: it has the right address, shape, strides and dtype, and
must never be read. Its base keeps the memory alive. Any copying is done through CuPy.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject
from libc.stdint cimport uintptr_t

from tntcomm._arrays.geometry cimport in_fortran_order
from tntcomm._arrays.pool cimport pooled_array
from tntcomm._arrays.shortcut cimport learn_shortcut

import math

import numpy as np

from tntcomm._arrays import gpu, kinds, subclasses
from tntcomm._native.codes import TYPE_NAMES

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

ARRAY, SCALAR, NUMBER, TEXT = kinds.ARRAY, kinds.SCALAR, kinds.NUMBER, kinds.TEXT
EAGER, RECORDED, SYMBOLIC, SHAPELESS = kinds.Tracing

cdef tnt_type types_by_number[BUILT_IN_TYPES]
cdef object get_current_stream = None  # CuPy's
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


cdef inline cnp.ndarray _new(
    cnp.dtype dtype, int ndim, cnp.npy_intp *shape, char *memory, bint is_fortran
):
    cdef int flags = cnp.NPY_ARRAY_FARRAY if is_fortran else cnp.NPY_ARRAY_CARRAY
    Py_INCREF(dtype)
    return <cnp.ndarray>new_from_dtype(
        <PyTypeObject *>cnp.ndarray, dtype, ndim, shape, NULL, memory,
        flags if memory != NULL else is_fortran, NULL,
    )


cdef inline size_t _bytes(cnp.dtype dtype, int ndim, cnp.npy_intp *shape) noexcept:
    cdef size_t length = dtype.itemsize
    cdef int axis
    for axis in range(ndim):
        length *= shape[axis]
    return length


cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, bint is_fortran=False):
    if _bytes(dtype, ndim, shape) >= TNT_SMALLEST_POOLED_BYTES:
        return pooled_array(dtype, ndim, shape, is_fortran)
    return _new(dtype, ndim, shape, NULL, is_fortran)


cdef cnp.ndarray device_view(object on_gpu, cnp.dtype dtype):
    cdef cnp.npy_intp shape[NUMPYS_DIMENSIONS]
    cdef cnp.npy_intp strides[NUMPYS_DIMENSIONS]
    cdef tuple lengths = on_gpu.shape, steps = on_gpu.strides
    cdef Py_ssize_t axis, ndim = len(lengths)
    for axis in range(ndim):
        shape[axis], strides[axis] = lengths[axis], steps[axis]
    # NumPy would allocate memory for the null address of an empty array.
    cdef uintptr_t address = on_gpu.data.ptr or 256
    Py_INCREF(dtype)
    cdef cnp.ndarray array = <cnp.ndarray>new_from_dtype(
        <PyTypeObject *>cnp.ndarray, dtype, <int>ndim, shape, strides, <void *>address,
        cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, on_gpu)
    return array


cdef object _real(object view, int ordinal):
    """Return a CuPy array on a device view's memory."""
    return view.base if gpu.is_cupy(view.base) else gpu.alias(view, ordinal)


cdef cnp.ndarray moved(cnp.ndarray array, int source, int destination, int ordinal):
    """As numpy.moveaxis, for an array on the GPU `ordinal`, which may be NO_GPU."""
    if ordinal == NO_GPU:
        return np.moveaxis(array, source, destination)
    return device_view(gpu.move_axis(_real(array, ordinal), source, destination), array.descr)


cdef object stream_on(int ordinal):
    """As `gpu.current_stream`, without a call of Python code."""
    global get_current_stream
    if get_current_stream is None:
        get_current_stream = gpu.cupy().cuda.get_current_stream
    return get_current_stream(ordinal)


cdef void *current_stream(int ordinal) except? NULL:
    return <void *><uintptr_t>stream_on(ordinal).ptr


cdef tnt_type native_type(object value) noexcept:
    """Return the type of an array that the engine can use with a view, else TNT_OPAQUE."""
    if cnp.PyArray_CheckExact(value) and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>value):
        return _known_type(cnp.PyArray_TYPE(<cnp.ndarray>value))
    return TNT_OPAQUE


cdef tnt_type plain_type(object value) noexcept:
    """As `native_type`, for an array in C order."""
    cdef tnt_type type = native_type(value)
    is_plain = type != TNT_OPAQUE and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>value)
    return type if is_plain else TNT_OPAQUE


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class _Allocation:
    cdef char *memory
    cdef size_t length

    def __dealloc__(self):
        tnt_free_result(self.memory, self.length)


cdef cnp.ndarray adopt(
    char *memory, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, bint is_fortran=False
):
    """Wrap memory from `tnt_allocate_result` in an array that frees it."""
    cdef _Allocation owner = _Allocation.__new__(_Allocation)
    owner.memory, owner.length = memory, _bytes(dtype, ndim, shape)
    return view_at(owner, memory, dtype, ndim, shape, is_fortran)


cdef cnp.ndarray view_at(
    owner, char *memory, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, bint is_fortran=False
):
    cdef cnp.ndarray array = _new(dtype, ndim, shape, memory, is_fortran)
    cnp.set_array_base(array, owner)
    return array


cdef cnp.ndarray view_in_c_order(object owner, uintptr_t address, cnp.dtype dtype, tuple shape):
    cdef cnp.npy_intp lengths[NUMPYS_DIMENSIONS]
    cdef Py_ssize_t axis
    for axis in range(len(shape)):
        lengths[axis] = shape[axis]
    return view_at(owner, <char *>address, dtype, <int>len(shape), lengths) if address else None


@cython.final
@cython.no_gc
cdef class Slab:
    """Memory that the small results of one call share, because malloc costs more than they do."""

    cdef cnp.ndarray carve(self, cnp.dtype dtype, int ndim, cnp.npy_intp *shape):
        cdef cnp.npy_intp slab_bytes = SLAB_BYTES
        cdef size_t length = _bytes(dtype, ndim, shape)
        if not 0 < length <= LARGEST_CARVED_BYTES:
            return new_array(dtype, ndim, shape)
        if self.memory is None or self.used + length > SLAB_BYTES:
            self.memory, self.used = cnp.PyArray_EMPTY(1, &slab_bytes, cnp.NPY_UINT8, 0), 0
        cdef char *start = cnp.PyArray_BYTES(self.memory) + self.used
        self.used += (length + 15) & ~15
        return view_at(self.memory, start, dtype, ndim, shape)


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Leaf:
    """One leaf of a value, followed from input to result."""

    cdef cnp.dtype native_dtype(self):
        return self.array.dtype.newbyteorder("=") if self.swapped else self.array.descr

    cdef int bring_to_host(self, bint with_data) except -1:
        """`finish` takes the result back."""
        if self.gpu != NO_GPU:
            on_gpu = _real(self.array, self.gpu)
            on_host = gpu.download(on_gpu) if with_data else np.empty(on_gpu.shape, on_gpu.dtype)
            self.array, self.gpu, self.private = on_host.view(self.array.descr), NO_GPU, True
        return 0

    cdef cnp.ndarray on_host(self, cnp.ndarray array):
        """Return one of this leaf's arrays, or a copy of it, that may be read."""
        if self.gpu == NO_GPU:
            return array
        return gpu.download(_real(array, self.gpu)).view(array.descr)

    cdef int prepare_to_fill(self) except -1:
        """For a leaf of `out`: see to it that `array` is the value's own memory, or raise."""
        self.lazy_flags, plain = self.library.prepare_to_fill(self.value, self.array.descr)
        if self.lazy_flags:
            self.array = as_leaf(plain, False).array
        elif self.is_mutable and self.library.may_export_copy and cnp.PyArray_SIZE(self.array):
            again = as_leaf(self.value, False)
            if cnp.PyArray_BYTES(again.array) != cnp.PyArray_BYTES(self.array):
                raise TypeError(
                    f"is a {type(self.value).__name__} that exports a copy of its data, so it "
                    "cannot be filled; leave it out of `out`, and assign the result"
                )
        return 0

    cdef const char *read(self, bint must_copy) except? NULL:
        """Return the data in native byte order, and in C order unless it `is_viewed`."""
        if self.gpu != NO_GPU:
            if must_copy or not cnp.PyArray_IS_C_CONTIGUOUS(self.array):
                self.copied_from = _real(self.array, self.gpu)
                self.array = device_view(gpu.contiguous(self.copied_from), self.array.descr)
                self.private = True
        elif must_copy or self.swapped or not (
            self.is_viewed or cnp.PyArray_IS_C_CONTIGUOUS(self.array)
        ):
            order = "F" if self.is_viewed and self.is_fortran else "C"
            self.array = self.array.astype(self.native_dtype(), order=order)
            self.private = True
        return cnp.PyArray_BYTES(self.array)

    cdef int flatten_elements(self) except -1:
        """Give the data one row for each of its `elements`."""
        cdef tuple shape = (<object>self.array).shape
        cdef Py_ssize_t outer = len(shape) - self.elements.ndim
        self.read(must_copy=False)  # or NumPy might copy a device view
        self.array = self.array.reshape(math.prod(shape[:outer]), *shape[outer:])
        return 0

    cdef char *reserve(
        self, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, Slab slab
    ) except? NULL:
        """Return memory for the result: the target itself, if the engine can write to it."""
        if (
            self.target is not None
            and self.gpu == self.home
            and not (self.is_tied or self.lazy_flags)
            and (self.is_viewed or cnp.PyArray_IS_C_CONTIGUOUS(self.target))
            and not cnp.PyDataType_HASFIELDS(dtype)  # between them may lie another view's fields
            and (self.target.descr is dtype or self.target.descr == dtype)
        ):
            self.buffer = self.target
        elif self.gpu != NO_GPU:
            self.buffer = self._empty_on_gpu(dtype, tuple([shape[axis] for axis in range(ndim)]))
        elif self.is_viewed and self.is_fortran:
            self.buffer = new_array(dtype, ndim, shape, True)
        elif slab is not None:
            self.buffer = slab.carve(dtype, ndim, shape)
        else:
            self.buffer = new_array(dtype, ndim, shape)
        return cnp.PyArray_BYTES(self.buffer)

    cdef cnp.ndarray _empty_on_gpu(self, cnp.dtype dtype, tuple shape):
        """Only memory that becomes the result may be the library's. Other memory is read by CuPy's
        stream, for which the library's pool would not wait.
        """
        cdef cnp.ndarray own = None
        if self.shortcut is not None and self.target is None and self.axis <= 0:
            own = self.shortcut.empty_on_gpu(self.value, self.gpu, dtype, shape)
        return own if own is not None else device_view(gpu.empty(shape, dtype, self.gpu), dtype)

    cdef int follow_cupy(self, cnp.ndarray written) except -1:
        """Make the stream of the value's library wait for the work that writes an array.

        For a shortcut's leaves, their nest does that once.
        """
        if self.gpu != NO_GPU and self.shortcut is None and self.library is not None:
            self.library.follow_cupy(_real(written, self.gpu), written.descr, self.value)
        return 0

    cdef object finish(self):
        """Fill the target, or else return the result in the kind of the user's value."""
        if self.gpu != self.home:
            self.buffer = device_view(gpu.upload(self.buffer, self.home), self.buffer.descr)
            self.gpu = self.home
        if self.target is not None:
            if self.buffer is not self.target and self.gpu == NO_GPU:
                np.copyto(self.target, self.buffer)
            elif self.buffer is not self.target:
                gpu.copy(_real(self.target, self.gpu), _real(self.buffer, self.gpu))
            self.follow_cupy(self.buffer)  # or its stream could overwrite the input too soon
            return None
        result = self.buffer
        if self.axis > 0 and not self.is_viewed:
            result = moved(result, 0, self.axis, self.gpu)
            if self.gpu == NO_GPU:
                result = np.ascontiguousarray(result)
            else:
                result = device_view(gpu.contiguous(_real(result, self.gpu)), result.dtype)
        if self.is_fortran and not self.is_viewed:
            result = np.asfortranarray(result)
        if self.shortcut is not None and self.gpu == NO_GPU:
            return self.shortcut.wrap(result, self.value)
        if self.shortcut is not None and (own := self.shortcut.wrap_on_gpu(result)) is not None:
            return own
        if self.library is not None:
            data = result if self.gpu == NO_GPU else _real(result, self.gpu)
            return self.library.wrap(data, result.dtype, self.value)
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


cdef _see(Leaf leaf, object data, cnp.dtype dtype):
    """`data` is a NumPy or CuPy array that may hold `dtype` as unsigned integers."""
    if isinstance(data, cnp.ndarray):
        leaf.array = data if data.dtype is dtype else data.view(dtype)
        return
    leaf.gpu = leaf.home = data.data.device_id
    leaf.array = device_view(data, dtype)
    if not cnp.PyArray_ISALIGNED(leaf.array):
        raise ValueError("is not aligned for its dtype, as a GPU requires")


cdef _classify(Leaf leaf, object value, bint allow_text):
    if type(value) is not float and type(value) is not int and not isinstance(value, np.generic):
        if isinstance(value, (cnp.ndarray, float, int, complex)):
            value = leaf.value = kinds.unwrap(value)
    if isinstance(value, cnp.ndarray):
        subclasses.check_leaf(value)
        leaf.array, leaf.is_mutable = np.asarray(value), True
    elif isinstance(value, np.generic):
        leaf.kind, leaf.array = SCALAR, np.array(value)
        if type(value) is not <object>leaf.array.descr.typeobj:
            subclasses.check_leaf(value)
    elif isinstance(value, (float, int, complex)):
        if not (type(value) is float or type(value) is int or type(value) is bool):
            subclasses.check_leaf(value)
        leaf.kind, leaf.array = NUMBER, _number(value)
    elif (library := kinds.kind_of(value)) is not None:
        leaf.library, leaf.kind = library, library.code
        data, dtype, leaf.is_mutable, leaf.is_variable, leaf.tracing = library.view(value)
        leaf.elements = library.elements_of(value)
        _see(leaf, data, dtype)
        learn_shortcut(library, value)
    elif not isinstance(value, (str, bytes)):
        raise kinds.not_a_leaf(value)
    elif allow_text:
        leaf.kind = TEXT
    else:
        raise TypeError(
            f"is a {type(value).__name__}, which only broadcast carries; "
            "to collect Python objects, use allgather_object; to send one, pass "
            "numpy.frombuffer(pickle.dumps(it), numpy.uint8)"
        )


cdef Leaf as_leaf(object value, bint allow_text):
    """Raise TypeError or ValueError with a message that reads on from the leaf's name."""
    cdef Leaf leaf = Leaf.__new__(Leaf)
    leaf.value, leaf.kind, leaf.gpu, leaf.home = value, ARRAY, NO_GPU, NO_GPU
    if cnp.PyArray_CheckExact(value):
        leaf.array, leaf.is_mutable = <cnp.ndarray>value, True
    else:
        _classify(leaf, value, allow_text)
        if leaf.kind == TEXT:
            return leaf
    cdef cnp.dtype dtype = leaf.array.descr
    leaf.is_fortran = leaf.library is None and in_fortran_order(leaf.array)
    leaf.type = _type_of(dtype)
    if leaf.type != TNT_OPAQUE:
        leaf.swapped = not cnp.PyArray_ISNOTSWAPPED(leaf.array)
    elif has_objects(dtype):
        raise TypeError(f"has dtype {dtype}, whose elements are references, not data")
    else:
        leaf.swapped = dtype != (<object>dtype).newbyteorder("=") if dtype.type_num < 256 else False
    return leaf


cdef Leaf by_shortcut(Shortcut shortcut, object value):
    """Return None if the shortcut declines."""
    cdef int ordinal = NO_GPU
    cdef cnp.ndarray array = shortcut.view(value)
    if array is None:
        array = shortcut.view_on_gpu(value, &ordinal)
        if array is None or not cnp.PyArray_ISALIGNED(array):
            return None
    cdef Leaf leaf = Leaf.__new__(Leaf)
    leaf.value, leaf.array, leaf.gpu, leaf.home = value, array, ordinal, ordinal
    leaf.shortcut, leaf.library, leaf.kind = shortcut, shortcut.library, shortcut.code
    leaf.type, leaf.is_mutable = _type_of(array.descr), shortcut.is_mutable
    leaf.tracing = RECORDED if shortcut.is_recorded(value) else EAGER
    return leaf
