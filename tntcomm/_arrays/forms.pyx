"""Builds the value that a description stands for, on a rank that had none of its own.

Its arrays are views of the packed buffer. A description is read only the first time it is seen.
"""

cimport cython
cimport numpy as cnp
from cpython.number cimport PyNumber_AsSsize_t
from libc.string cimport memcpy

from tntcomm._arrays.leaf cimport ARRAY, NO_GPU, NUMBER, NUMPYS_DIMENSIONS, SCALAR, adopt, view_at

import collections
import enum

import numpy as np

from tntcomm._arrays import gpu, nodes
from tntcomm._arrays.description import Array, Container, read, walk
from tntcomm._arrays.kinds import REGISTERED
from tntcomm._arrays.literals import Tag, UnknownMember, find_class
from tntcomm._native.codes import TYPE_NAMES

cnp.import_array()

cdef enum:
    REMEMBERED_BYTES = 1024 * 1024  # of descriptions

cdef tuple DTYPES = tuple([None if name == "bfloat16" else np.dtype(name) for name in TYPE_NAMES])
cdef dict remembered = {}
cdef size_t remembered_bytes = 0


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Arrival:
    pass


cdef inline int64_t _rows_of(Piece piece, int64_t rows) noexcept:
    if not piece.size:
        return rows
    return piece.rows if piece.rows >= 0 else tnt_share_of_rows(rows, piece.size, piece.rank)


cdef class _Node:
    cdef object constant

    cdef object build(self, Arrival arrival):
        return self.constant


@cython.final
cdef class _ArrayNode(_Node):
    cdef cnp.dtype dtype, own_dtype
    cdef tuple shape
    cdef int kind, axis  # that is cut
    cdef bint on_gpu, is_fortran
    cdef object elements

    def __init__(self, array):
        self.dtype, self.own_dtype, self.shape = array.dtype, array.own_dtype, array.shape
        self.kind, self.on_gpu, self.elements = array.kind, array.on_gpu, array.elements
        if self.elements is not None:  # the data of a traced leaf may be described as NumPy's
            self.kind = self.elements[0]
        if 0 < array.axis < len(self.shape):
            self.axis = array.axis
        self.is_fortran = array.is_fortran
        if len(self.shape) > NUMPYS_DIMENSIONS:
            raise ValueError("the description has more dimensions than an array can")

    cdef cnp.ndarray take_place(self, Arrival arrival):
        """Return the next leaf's place in the packed buffer."""
        cdef cnp.ndarray packed = arrival.packed
        cdef cnp.npy_intp shape[NUMPYS_DIMENSIONS]
        cdef Py_ssize_t axis, place, first = self.axis if arrival.order == TNT_ROWS_FIRST else 0
        cdef double length = self.dtype.itemsize  # which cannot overflow
        for axis in range(len(self.shape)):
            place = 0 if axis == first else axis + (axis < first)
            shape[place] = PyNumber_AsSsize_t(self.shape[axis], ValueError)
            if axis == self.axis:
                shape[place] = _rows_of(arrival.piece, shape[place])
            length *= shape[place]
        cdef size_t start = tnt_round_up(
            arrival.offset, TNT_LINE if arrival.is_shared else tnt_alignment(self.dtype.itemsize)
        )
        if not start + length <= cnp.PyArray_DIM(packed, 0):
            raise ValueError("the description has more data than was sent")
        arrival.offset = start + <size_t>length
        return view_at(
            packed, cnp.PyArray_BYTES(packed) + start, self.dtype, <int>len(self.shape), shape,
            arrival.order == TNT_FORTRAN_ORDER,
        )

    cdef object take_from_gpu(self, Arrival arrival, object place):
        array = gpu.view_of_bytes(arrival.on_gpu, arrival.gpu_offset, place.shape, self.dtype)
        arrival.gpu_offset += tnt_round_up(place.nbytes, TNT_GPU_ALIGNMENT)
        return array

    cdef object build(self, Arrival arrival):
        cdef object array = self.take_place(arrival)
        if self.on_gpu and arrival.on_gpu is not None:
            return self.build_on_gpu(self.take_from_gpu(arrival, array))
        if arrival.is_shared:
            return self.without_copy(array.view(self.own_dtype))
        if self.axis and arrival.order == TNT_ROWS_FIRST:
            array = np.moveaxis(array, 0, self.axis)
        if self.is_fortran or not cnp.PyArray_IS_C_CONTIGUOUS(array):
            array = np.asarray(array, order="F" if self.is_fortran else "C")
        if self.kind == ARRAY:
            return array if self.own_dtype is self.dtype else array.astype(self.own_dtype)
        if self.kind == SCALAR or self.kind == NUMBER:
            return array[()] if self.kind == SCALAR else array.item()
        library = REGISTERED[self.kind]
        if self.on_gpu and library.receives_on_gpu and arrival.group is not None:
            if (ordinal := arrival.group.find_gpu(arrival.takes_gpu)) != NO_GPU:
                array = gpu.upload(array, ordinal)
        return self.receive(array)

    cdef object receive(self, object array):
        if self.elements is not None:
            return REGISTERED[self.kind].receive_elements(array, self.elements[1])
        return REGISTERED[self.kind].receive(array, self.dtype)

    cdef object build_on_gpu(self, object array):
        if self.axis:
            array = gpu.contiguous(gpu.move_axis(array, 0, self.axis))
        return self.receive(array if REGISTERED[self.kind].receives_on_gpu else gpu.download(array))

    cdef object without_copy(self, object array):
        if self.kind == SCALAR or self.kind == NUMBER:
            return array.copy()[()] if self.kind == SCALAR else array.item()
        if self.elements is not None:  # NumPy has no array for them
            return self.receive(array.copy())
        if self.kind != ARRAY and REGISTERED[self.kind].wraps_shared_memory:
            array = REGISTERED[self.kind].receive(array, array.dtype)
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        return array


@cython.final
cdef class _SequenceNode(_Node):
    cdef list children
    cdef object container
    cdef bint is_list, is_named, is_node

    def __init__(self, container):
        self.container, self.children = container, [_compile(each) for each in container.children]
        self.is_list, self.is_named = container.tag == Tag.LIST, container.tag == Tag.NAMEDTUPLE
        self.is_node = container.tag == Tag.NODE

    cdef object build(self, Arrival arrival):
        cdef list items = [(<_Node>child).build(arrival) for child in self.children]
        if self.is_node:
            _, static, class_name, maker = self.container.detail
            return nodes.make(class_name, maker, self.container.keys, static, items)
        if self.is_named:
            return _namedtuple(self.container.detail, self.container.keys)._make(items)
        return items if self.is_list else tuple(items)


@cython.final
cdef class _DictNode(_Node):
    cdef list entries  # by sorted key
    cdef dict blank  # with the keys in the sender's order

    def __init__(self, container):
        for key in container.keys:
            if _holds(key, UnknownMember):
                raise ValueError(
                    f"the root's value has the key {key}, whose enum is not defined here"
                )
        self.entries = list(zip(container.keys, map(_compile, container.children)))
        self.blank = dict.fromkeys(container.detail)

    cdef object build(self, Arrival arrival):
        cdef dict built = self.blank.copy()
        for key, child in self.entries:
            built[key] = (<_Node>child).build(arrival)
        return built


def _namedtuple(name, fields):
    cls = find_class(*name)
    if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields:
        return cls
    return collections.namedtuple(name[1].rpartition(".")[2], fields, rename=True)


def _holds(key, cls):
    return isinstance(key, cls) or (type(key) is tuple and any([_holds(item, cls) for item in key]))


def _compile(node):
    cdef _Node constant
    if isinstance(node, Array):
        return _ArrayNode(node)
    if isinstance(node, Container):
        return _DictNode(node) if node.tag == Tag.DICT else _SequenceNode(node)
    constant = _Node()
    constant.constant = node
    return constant


def materialise(bytes description, cnp.ndarray packed, bint is_shared=False):
    """`packed` is an array of bytes.

    If it `is_shared`, each leaf starts at a cache line, has its own byte order, and is not copied.
    """
    cdef Arrival arrival = Arrival()
    arrival.packed, arrival.is_shared = packed, is_shared
    return _materialise(description, arrival)


cdef object _materialise(bytes description, Arrival arrival):
    global remembered_bytes
    top = remembered.get(description)
    if top is None:
        value = read(description).value
        top = _compile(value)
        if remembered_bytes + len(description) > REMEMBERED_BYTES:
            remembered.clear()
            remembered_bytes = 0
        # A notebook may define an enum anew.
        if len(description) <= REMEMBERED_BYTES and not any(
            [_holds(node.keys, enum.Enum) for _, node in walk(value) if isinstance(node, Container)]
        ):
            remembered[description] = top
            remembered_bytes += len(description)
    return (<_Node>top).build(arrival)


cdef object rebuild(
    const char *description, size_t description_bytes, char *packed, size_t length, Arrival arrival
):
    """As `materialise`. It takes over `packed`, which is from `tnt_allocate_result`."""
    cdef const uint64_t *words = <const uint64_t *>description
    cdef cnp.npy_intp shape[NUMPYS_DIMENSIONS]
    cdef int tag = words[1] & 0xff, type = words[1] >> 8 & 0xff, ndim = words[1] >> 16 & 0xff
    cdef int axis = words[1] >> 24 & 0xff, kind = words[1] >> 32
    cdef bint is_fortran = arrival.order == TNT_FORTRAN_ORDER
    cdef bint is_one_array = (
        tag == TNT_ARRAY_TAG and kind == ARRAY | TNT_IS_FORTRAN * is_fortran and axis == TNT_NO_AXIS
    )
    if is_one_array and type < TNT_OPAQUE and type != TNT_BFLOAT16:
        memcpy(shape, words + 2, ndim * sizeof(uint64_t))
        if ndim:
            shape[0] = _rows_of(arrival.piece, shape[0])
        return adopt(packed, <cnp.dtype>DTYPES[type], ndim, shape, is_fortran)
    hold_packed(arrival, packed, length)
    return _materialise(description[:description_bytes], arrival)


cdef int hold_packed(Arrival arrival, char *packed, size_t length) except -1:
    """The arrival takes over `packed`, which is from `tnt_allocate_result`."""
    cdef cnp.npy_intp count = length
    arrival.packed = adopt(packed, <cnp.dtype>DTYPES[TNT_UINT8], 1, &count)
    return 0


cdef cnp.ndarray packed_on_host(bytes description, Arrival arrival):
    """Return the packed buffer with all its leaves, also those that had stayed on a GPU."""
    cdef _ArrayNode leaf
    arrival.offset = arrival.gpu_offset = 0
    for _, node in walk(read(description).value) if arrival.on_gpu is not None else ():
        if isinstance(node, Array):
            leaf = _ArrayNode(node)
            place = leaf.take_place(arrival)
            if leaf.on_gpu:
                place[...] = gpu.download(leaf.take_from_gpu(arrival, place)).view(leaf.dtype)
    return arrival.packed
