"""Memory for results. That of a large array returns to a pool when NumPy frees it.

Fresh pages cost as much as the allreduce that fills them. The pool is guarded by the GIL.
"""

from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memmove, strcpy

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

cdef enum:
    POOL_BYTES = 256 * 1024 * 1024
    MOST_BLOCKS = POOL_BYTES // SMALLEST_POOLED_BYTES

cdef struct Block:
    void *memory
    size_t length

cdef Block blocks[MOST_BLOCKS]  # oldest first
cdef int count = 0
cdef size_t pooled_bytes = 0


cdef void *_remove(int index) noexcept:
    global count, pooled_bytes
    cdef Block block = blocks[index]
    count -= 1
    pooled_bytes -= block.length
    memmove(&blocks[index], &blocks[index] + 1, (count - index) * sizeof(Block))
    return block.memory


cdef void _shrink_to(size_t length) noexcept:
    while pooled_bytes > length:
        free(_remove(0))


def empty_pool():
    _shrink_to(0)


cdef void *_take(void *unused, size_t length) noexcept:
    cdef int index
    for index in reversed(range(count)):
        if blocks[index].length == length:
            return _remove(index)
    # So that results of ever new sizes do not pile up.
    _shrink_to(pooled_bytes - min(pooled_bytes, length))
    return tnt_allocate_result(length)


cdef void _give_back(void *unused, void *memory, size_t length) noexcept:
    global count, pooled_bytes
    if not SMALLEST_POOLED_BYTES <= length <= POOL_BYTES:
        free(memory)
        return
    _shrink_to(POOL_BYTES - length)
    blocks[count] = Block(memory, length)
    count += 1
    pooled_bytes += length


cdef void *_take_zeroed(void *unused, size_t items, size_t length) noexcept:
    return calloc(items, length)


cdef void *_resize(void *unused, void *memory, size_t length) noexcept:
    return realloc(memory, length)


cdef PyDataMem_Handler handler
strcpy(handler.name, b"tntcomm")
handler.version = 1
handler.allocator = PyDataMemAllocator(NULL, _take, _take_zeroed, _resize, _give_back)
cdef object capsule = PyCapsule_New(&handler, b"mem_handler", NULL)


cdef cnp.ndarray pooled_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape):
    """The array owns its data, like any other."""
    usual = PyDataMem_SetHandler(capsule)
    try:
        Py_INCREF(dtype)
        return PyArray_Empty(ndim, shape, dtype, False)
    finally:
        PyDataMem_SetHandler(usual)
