"""Arrays whose memory returns to the pool of `_native/pool.h` when NumPy frees it."""

from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport calloc, realloc
from libc.string cimport strcpy

from tntcomm._native cimport *

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void *ctx
        void *(*malloc)(void *, size_t) noexcept
        void *(*calloc)(void *, size_t, size_t) noexcept
        void *(*realloc)(void *, void *, size_t) noexcept
        void (*free)(void *, void *, size_t) noexcept
    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator
    object PyDataMem_SetHandler(object handler)
    object PyArray_Empty(int ndim, cnp.npy_intp *shape, cnp.dtype stolen, int is_fortran)


def empty_pool():
    tnt_empty_pool()


cdef void *_take(void *unused, size_t length) noexcept:
    return tnt_allocate_result(length)


cdef void _give_back(void *unused, void *memory, size_t length) noexcept:
    tnt_free_result(memory, length)


cdef void *_take_zeroed(void *unused, size_t items, size_t length) noexcept:
    return calloc(items, length)


cdef void *_resize(void *unused, void *memory, size_t length) noexcept:
    return realloc(memory, length)


cdef PyDataMem_Handler handler
strcpy(handler.name, b"tntcomm")
handler.version = 1
handler.allocator = PyDataMemAllocator(NULL, _take, _take_zeroed, _resize, _give_back)
cdef object capsule = PyCapsule_New(&handler, b"mem_handler", NULL)


cdef cnp.ndarray pooled_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, bint is_fortran):
    """The array owns its data, like any other."""
    usual = PyDataMem_SetHandler(capsule)
    try:
        Py_INCREF(dtype)
        return PyArray_Empty(ndim, shape, dtype, is_fortran)
    finally:
        PyDataMem_SetHandler(usual)
