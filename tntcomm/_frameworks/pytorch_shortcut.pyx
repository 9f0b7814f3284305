"""PyTorch's shortcut. Where a release lacks a name that it uses, making it raises.

Each of a tensor's attributes costs a tenth of a small call, so most come from DLPack's C functions.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from tntcomm._arrays.dlpack cimport (
    BFLOAT, BOOL, COMPLEX, FLOAT, ON_CPU, ON_CUDA, SIGNED, UNSIGNED, ExchangeApi, Tensor, Versioned,
)
from tntcomm._arrays.leaf cimport NUMPYS_DIMENSIONS, plain_type, view_at, view_in_c_order
from tntcomm._arrays.shortcut cimport Shortcut
from tntcomm._native cimport *

import importlib

import numpy as np

from tntcomm._native.codes import TYPE_NAMES

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cnp.import_array()

cdef enum:
    WIDEST_ITEM = 16
    MOST_COPIED_BYTES = 512  # a copy of a result can be freed without the GIL, which is quicker

cdef dict TYPE_CODES = {"i": SIGNED, "u": UNSIGNED, "f": FLOAT, "c": COMPLEX, "b": BOOL}
cdef list numpys_dtypes = [None] * (BOOL + 1) * (WIDEST_ITEM + 1)  # by `_place_of`
cdef uint8_t codes_by_type[<int>TNT_TYPE_COUNT]


cdef inline int _place_of(int type_code, int item_bytes) noexcept:
    return type_code * (WIDEST_ITEM + 1) + item_bytes


cdef _list_dtypes():
    for number, name in enumerate(TYPE_NAMES):
        if name == "bfloat16":  # ml_dtypes is slow to import
            codes_by_type[number] = BFLOAT
        else:
            dtype = np.dtype(name)
            codes_by_type[number] = TYPE_CODES[dtype.kind]
            numpys_dtypes[_place_of(codes_by_type[number], dtype.itemsize)] = dtype


_list_dtypes()


cdef cnp.dtype _dtype_of(const Tensor *tensor):
    if tensor.type_code > BOOL or tensor.bits > 8 * WIDEST_ITEM or tensor.lanes != 1:
        return None
    cdef int place = _place_of(tensor.type_code, tensor.bits // 8)
    if tensor.type_code == BFLOAT and numpys_dtypes[place] is None:
        numpys_dtypes[place] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    return <cnp.dtype>numpys_dtypes[place]


cdef size_t _count_in_c_order(const Tensor *tensor) noexcept:
    """Return 0 for another order."""
    cdef int64_t count = 1
    cdef int axis
    for axis in reversed(range(tensor.ndim)):
        if tensor.shape[axis] != 1 and tensor.strides[axis] != count:
            return 0
        count *= tensor.shape[axis]
    return count


cdef void _let_go_of(void *array) noexcept with gil:
    Py_DECREF(<object>array)


cdef void _delete(Versioned *managed) noexcept nogil:
    if managed.manager != NULL and Py_IsInitialized():
        _let_go_of(managed.manager)
    free(managed)


@cython.final
cdef class PyTorchShortcut(Shortcut):
    cdef const ExchangeApi *exchange
    cdef tuple plain, modes, dtypes_of_a_byte
    cdef object empty_like, out_of_memory, forward_ad, is_grad_enabled, increment_version
    cdef object storage_of, is_neg, address_of, bytes_of  # methods, to save looking them up
    cdef object stream_address, stream  # the current one of a GPU

    def __init__(self, torch):
        capsule = torch.Tensor.__dlpack_c_exchange_api__
        self.exchange = <ExchangeApi *>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
        if self.exchange.major != 1 or self.exchange.describe == NULL:
            raise TypeError("this release has other functions for DLPack")
        self.is_mutable, self.empty_like = True, torch.empty_like
        self.plain = torch.Tensor, torch.nn.Parameter
        self.stream_address = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self.stream, self.out_of_memory = torch.cuda.current_stream, torch.cuda.OutOfMemoryError
        self.has_streams = self.stream_address is not None and torch.version.cuda is not None
        self.modes = (
            torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled,
            torch._C._are_functorch_transforms_active,
            *([torch._C._is_tracing] if hasattr(torch.jit, "trace") else ()),  # it went in 2.16
        )
        self.forward_ad, self.is_grad_enabled = torch.autograd.forward_ad, torch.is_grad_enabled
        self.increment_version = torch._C._increment_version
        self.storage_of, self.is_neg = torch.Tensor.untyped_storage, torch.Tensor.is_neg
        self.address_of, self.bytes_of = torch.UntypedStorage.data_ptr, torch.UntypedStorage.nbytes
        self.dtypes_of_a_byte = torch.uint8, torch.bool, torch.int8

    cdef bint applies(self) except -1:
        for is_active in self.modes:
            if is_active():
                return False
        return self.forward_ad._current_level < 0

    cdef bint is_recorded(self, object tensor) except -1:
        return tensor.requires_grad and self.is_grad_enabled()

    cdef int mark_changed(self, object tensor) except -1:
        if self.is_recorded(tensor):
            self.library.mark_changed(tensor)
        else:
            self.increment_version((tensor,))
        return 0

    cdef cnp.ndarray view(self, object tensor):
        return self._on_memory_of(tensor, NULL, False)

    cdef cnp.ndarray view_on_gpu(self, object tensor, int *ordinal):
        return self._on_memory_of(tensor, ordinal, False) if self.has_streams else None

    cdef cnp.ndarray _on_memory_of(self, object tensor, int *ordinal, bint is_flat):
        """Without an `ordinal` to set, it takes only a tensor on the host."""
        cdef Tensor described
        cdef char *start
        try:
            storage = self.storage_of(tensor)
            start = <char *><uintptr_t>self.address_of(storage)  # first, as it ends a copy-on-write
            self.exchange.describe(<void *>tensor, &described)
        except (BufferError, RuntimeError):  # it is sparse or nested, or has no memory of its own
            return None
        cdef cnp.dtype dtype = _dtype_of(&described)
        cdef cnp.npy_intp count = _count_in_c_order(&described)
        if described.device_type != (ON_CPU if ordinal == NULL else ON_CUDA) or dtype is None:
            return None
        # DLPack gives the integers of under a byte as bytes, and knows nothing of lazy views.
        if described.bits == 8 and tensor.dtype not in self.dtypes_of_a_byte:
            return None
        if self.is_neg(tensor) or (described.type_code == COMPLEX and tensor.is_conj()):
            return None
        cdef char *address = described.data + described.byte_offset
        if not (start and count) or described.ndim > NUMPYS_DIMENSIONS // 2:
            return None
        if address + count * (described.bits // 8) > start + <size_t>self.bytes_of(storage):
            return None
        if ordinal != NULL:
            ordinal[0] = described.device_id
        if is_flat:
            return view_at(storage, address, dtype, 1, &count)
        return view_at(storage, address, dtype, described.ndim, <cnp.npy_intp *>described.shape)

    def flat(self, tensor):
        """Return a writable vector of NumPy's on a plain tensor's memory, or else None.

        Unlike after `tensor.numpy()`, its storage can still be resized, which FSDP needs.
        """
        if type(tensor) not in self.plain:
            return None
        cdef cnp.ndarray array = self._on_memory_of(tensor, NULL, True)
        return None if array is None or tnt_is_sealed(cnp.PyArray_BYTES(array)) else array

    cdef object wrap(self, cnp.ndarray data, object like):
        cdef size_t length = cnp.PyArray_NBYTES(data)
        cdef bint is_copied = length <= MOST_COPIED_BYTES
        cdef Versioned *managed = <Versioned *>malloc(sizeof(Versioned) + is_copied * length)
        cdef void *tensor
        if managed == NULL:
            raise MemoryError
        managed[0] = Versioned(1, 0, <void *>data, _delete, 0, Tensor(
            cnp.PyArray_BYTES(data), ON_CPU, 0, cnp.PyArray_NDIM(data),
            codes_by_type[<int>plain_type(data)], 8 * cnp.PyArray_ITEMSIZE(data), 1,
            <int64_t *>cnp.PyArray_DIMS(data), NULL, 0,
        ))
        if is_copied:  # `Versioned` has a multiple of 16 bytes, so the data is aligned
            managed.manager = NULL
            managed.tensor.data = <char *>memcpy(managed + 1, managed.tensor.data, length)
        else:
            Py_INCREF(data)
        self.exchange.import_managed(managed, &tensor)
        result = <object>tensor
        Py_DECREF(result)
        return result

    cdef cnp.ndarray empty_on_gpu(self, object like, int ordinal, cnp.dtype dtype, tuple shape):
        # Only the mean of integers and bools has another dtype than its input.
        if 0 in shape or (dtype.kind == b"f" and not like.is_floating_point()):
            return None
        try:
            tensor = self.empty_like(like) if like.shape == shape else like.new_empty(shape)
        except self.out_of_memory as error:  # a gather may do without its guess
            raise MemoryError(str(error)) from error
        owner = tensor, self.stream_address(ordinal)
        return view_in_c_order(owner, tensor.data_ptr(), dtype, shape)

    cdef void *current_stream(self, int ordinal) except? NULL:
        return <void *><uintptr_t>self.stream_address(ordinal)

    cdef object wrap_on_gpu(self, cnp.ndarray data):
        owner = (<object>data).base
        if type(owner) is not tuple:
            return None
        tensor, allocated_on = <tuple>owner
        ordinal = tensor.get_device()
        if self.stream_address(ordinal) != allocated_on:  # the user waits on another stream
            tensor.record_stream(self.stream(ordinal))
        return tensor
