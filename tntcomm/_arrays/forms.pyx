"""Builds the value that a description stands for, on a rank that had none of its own.

Its arrays are views of the packed buffer. A description is read only the first time it is seen.
"""

cimport cython
cimport numpy as cnp
from cpython.number cimport PyNumber_AsSsize_t
from libc.string cimport memcpy

from tntcomm._arrays.leaf cimport ARRAY, NUMBER, SCALAR, adopt, view_at

import collections

import numpy as np

from tntcomm._arrays.description import Array, Container, read
from tntcomm._arrays.kinds import REGISTERED
from tntcomm._arrays.literals import Tag, UnknownMember, find_class
from tntcomm._native.codes import TYPE_NAMES

cnp.import_array()

cdef enum:
    MOST_DIMENSIONS = 64
    REMEMBERED_BYTES = 1024 * 1024  # of descriptions

cdef tuple DTYPES = tuple([None if name == "bfloat16" else np.dtype(name) for name in TYPE_NAMES])
cdef dict remembered = {}
cdef size_t remembered_bytes = 0

# How far the packed buffer is used. Where `size` is not 0, it holds one rank's share of the rows.
cdef struct Cursor:
    size_t offset
    int rank, size


cdef class _Node:
    cdef object constant

    cdef object build(self, cnp.ndarray packed, Cursor *cursor):
        return self.constant


@cython.final
cdef class _ArrayNode(_Node):
    cdef cnp.dtype dtype, own_dtype
    cdef tuple shape
    cdef int kind
    cdef bint on_gpu

    def __init__(self, array):
        self.dtype, self.own_dtype, self.shape = array.dtype, array.own_dtype, array.shape
        self.kind, self.on_gpu = array.kind, array.on_gpu
        if len(self.shape) > MOST_DIMENSIONS:
            raise ValueError("the description has more dimensions than an array can")

    cdef object build(self, cnp.ndarray packed, Cursor *cursor):
        cdef cnp.npy_intp shape[MOST_DIMENSIONS]
        cdef Py_ssize_t axis
        cdef double length = self.dtype.itemsize  # which cannot overflow
        for axis in range(len(self.shape)):
            shape[axis] = PyNumber_AsSsize_t(self.shape[axis], ValueError)
            if cursor.size and not axis:
                shape[0] = tnt_share_of_rows(shape[0], cursor.size, cursor.rank)
            length *= shape[axis]
        cdef size_t start = tnt_round_up(cursor.offset, tnt_alignment(self.dtype.itemsize))
        if not start + length <= cnp.PyArray_DIM(packed, 0):
            raise ValueError("the description has more data than was sent")
        cursor.offset = start + <size_t>length
        array = view_at(
            packed, cnp.PyArray_BYTES(packed) + start, self.dtype, <int>len(self.shape), shape
        )
        if self.kind == ARRAY:
            return array if self.own_dtype is self.dtype else array.astype(self.own_dtype)
        if self.kind == SCALAR or self.kind == NUMBER:
            return array[()] if self.kind == SCALAR else array.item()
        return REGISTERED[self.kind].receive(array, self.on_gpu)


@cython.final
cdef class _SequenceNode(_Node):
    cdef list children
    cdef object container
    cdef bint is_list, is_named

    def __init__(self, container):
        self.container, self.children = container, [_compile(each) for each in container.children]
        self.is_list, self.is_named = container.tag == Tag.LIST, container.tag == Tag.NAMEDTUPLE

    cdef object build(self, cnp.ndarray packed, Cursor *cursor):
        cdef list items = [(<_Node>child).build(packed, cursor) for child in self.children]
        if self.is_named:
            return _namedtuple(self.container.detail, self.container.keys)._make(items)
        return items if self.is_list else tuple(items)


@cython.final
cdef class _DictNode(_Node):
    cdef list entries  # by sorted key
    cdef dict blank  # with the keys in the sender's order

    def __init__(self, container):
        for key in container.keys:
            if _is_unknown(key):
                raise ValueError(
                    f"the root's value has the key {key}, whose enum is not defined here"
                )
        self.entries = list(zip(container.keys, map(_compile, container.children)))
        self.blank = dict.fromkeys(container.detail)

    cdef object build(self, cnp.ndarray packed, Cursor *cursor):
        cdef dict built = self.blank.copy()
        for key, child in self.entries:
            built[key] = (<_Node>child).build(packed, cursor)
        return built


def _namedtuple(name, fields):
    cls = find_class(*name)
    if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields:
        return cls
    return collections.namedtuple(name[1].rpartition(".")[2], fields, rename=True)


def _is_unknown(key):
    return any(map(_is_unknown, key)) if isinstance(key, tuple) else isinstance(key, UnknownMember)


def _compile(node):
    cdef _Node constant
    if isinstance(node, Array):
        return _ArrayNode(node)
    if isinstance(node, Container):
        return _DictNode(node) if node.tag == Tag.DICT else _SequenceNode(node)
    constant = _Node()
    constant.constant = node
    return constant


def materialise(bytes description, cnp.ndarray packed, int rank=0, int size=0):
    """`packed` is an array of bytes. With a `size`, it holds that rank's share of each leaf."""
    global remembered_bytes
    cdef Cursor cursor = Cursor(0, rank, size)
    top = remembered.get(description)
    if top is None:
        top = _compile(read(description).value)
        if remembered_bytes + len(description) > REMEMBERED_BYTES:
            remembered.clear()
            remembered_bytes = 0
        if len(description) <= REMEMBERED_BYTES:
            remembered[description] = top
            remembered_bytes += len(description)
    return (<_Node>top).build(packed, &cursor)


cdef object rebuild(
    const char *description, size_t description_bytes, char *packed, size_t length, int rank,
    int size,
):
    """As `materialise`. It takes over `packed`, which is from `tnt_allocate_result`."""
    cdef const uint64_t *words = <const uint64_t *>description
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef int type = words[1] >> 8 & 0xff, ndim = words[1] >> 16 & 0xff
    cdef bint is_one_array = words[1] & 0xff == TNT_ARRAY_TAG and <int>(words[1] >> 32) == ARRAY
    if is_one_array and type < TNT_OPAQUE and type != TNT_BFLOAT16:
        memcpy(shape, words + 2, ndim * sizeof(uint64_t))
        if size:
            shape[0] = tnt_share_of_rows(shape[0], size, rank)
        return adopt(packed, <cnp.dtype>DTYPES[type], ndim, shape)
    shape[0] = length
    held = adopt(packed, <cnp.dtype>DTYPES[TNT_UINT8], 1, shape)
    return materialise(description[:description_bytes], held, rank, size)
