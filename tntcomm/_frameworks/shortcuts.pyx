"""The shortcuts of CuPy, PyTorch, TensorFlow and JAX.

Most use private names. Where a release lacks those, making the shortcut raises.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_IsContiguous
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from libc.stdint cimport uintptr_t

from tntcomm._arrays.leaf cimport NUMPYS_DIMENSIONS, device_view, plain_type, view_at
from tntcomm._arrays.shortcut cimport Shortcut
from tntcomm._native cimport *

import importlib

import numpy as np

from tntcomm._frameworks import jax_private
from tntcomm._native.codes import TYPE_NAMES

cnp.import_array()

cdef enum:
    MOST_DIMENSIONS = 32

cdef object UINT16 = np.dtype(np.uint16)


cdef cnp.ndarray _view_in_c_order(object owner, uintptr_t address, cnp.dtype dtype, tuple shape):
    cdef cnp.npy_intp lengths[NUMPYS_DIMENSIONS]
    cdef Py_ssize_t axis
    for axis in range(len(shape)):
        lengths[axis] = shape[axis]
    return view_at(owner, <char *>address, dtype, <int>len(shape), lengths) if address else None


@cython.final
cdef class CuPyShortcut(Shortcut):
    cdef object ndarray, get_device

    def __init__(self, cupy):
        self.is_mutable, self.ndarray = True, cupy.ndarray
        self.get_device = cupy.cuda.runtime.getDevice

    cdef cnp.ndarray view_on_gpu(self, object array, int *ordinal):
        cdef cnp.dtype dtype = array.dtype
        if cnp.PyDataType_ISUSERDEF(dtype):  # it must be held as integers
            return None
        ordinal[0] = array.data.device_id
        return device_view(array, dtype)

    cdef cnp.ndarray empty_on_gpu(self, object like, int ordinal, cnp.dtype dtype, tuple shape):
        if self.get_device() != ordinal:
            return None
        array = self.ndarray(shape, dtype)
        return _view_in_c_order(array, array.data.ptr, dtype, shape)

    cdef object wrap_on_gpu(self, cnp.ndarray data):
        return (<object>data).base


@cython.final
cdef class PyTorchShortcut(Shortcut):
    cdef tuple modes
    cdef dict dtypes
    cdef object from_numpy, bfloat16, plain, empty_like, out_of_memory
    cdef object stream_address, stream  # the current one of a GPU

    def __init__(self, torch):
        self.is_mutable, self.from_numpy, self.bfloat16 = True, torch.from_numpy, torch.bfloat16
        self.plain, self.empty_like = torch.Tensor, torch.empty_like
        self.stream_address = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self.stream, self.out_of_memory = torch.cuda.current_stream, torch.cuda.OutOfMemoryError
        # Under ROCm, tensors on AMD's GPUs claim to be CUDA's.
        self.has_streams = self.stream_address is not None and torch.version.cuda is not None
        self.modes = (
            torch._C._get_tracing_state, torch._C._len_torch_dispatch_stack,
            torch._C._is_torch_function_mode_enabled, torch._C._are_functorch_transforms_active,
        )
        self.dtypes = {
            getattr(torch, name): np.dtype(name) for name in TYPE_NAMES if name != "bfloat16"
        }

    cdef bint applies(self) except -1:
        for is_active in self.modes:
            if is_active():
                return False
        return True

    cdef cnp.ndarray view(self, object tensor):
        return self._on_memory_of(tensor) if tensor.is_cpu else None

    cdef cnp.ndarray view_on_gpu(self, object tensor, int *ordinal):
        if not (self.has_streams and tensor.is_cuda):
            return None
        ordinal[0] = tensor.get_device()
        return self._on_memory_of(tensor)

    cdef cnp.ndarray _on_memory_of(self, object tensor):
        cdef cnp.npy_intp shape[MOST_DIMENSIONS]
        cdef size_t start, end, address
        cdef Py_ssize_t axis
        own_dtype = tensor.dtype
        if own_dtype is self.bfloat16 and own_dtype not in self.dtypes:  # it is slow to import
            self.dtypes[own_dtype] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        cdef cnp.dtype dtype = self.dtypes.get(own_dtype)
        if dtype is None or tensor.is_neg():
            return None
        if cnp.PyDataType_ISCOMPLEX(dtype) and tensor.is_conj():
            return None
        try:
            storage, lengths, address = tensor.untyped_storage(), tensor.shape, tensor.data_ptr()
            start = storage.data_ptr()
            if not start or len(lengths) > MOST_DIMENSIONS or not tensor.is_contiguous():
                return None
        except RuntimeError:  # it is sparse or nested, or has no memory of its own
            return None
        end = dtype.itemsize
        for axis in range(len(lengths)):
            shape[axis] = (<tuple>lengths)[axis]
            end *= shape[axis]
        if not end or address + end > start + <size_t>storage.nbytes():
            return None
        return view_at(storage, <char *><uintptr_t>address, dtype, <int>len(lengths), shape)

    def as_array(self, tensor):
        """Return a writable NumPy array on a plain tensor's memory, or else the tensor.

        Unlike after `tensor.numpy()`, its storage can still be resized, which FSDP needs.
        """
        cdef cnp.ndarray array = self.view(tensor) if type(tensor) is self.plain else None
        return tensor if array is None or tnt_is_sealed(cnp.PyArray_BYTES(array)) else array

    cdef object wrap(self, cnp.ndarray data, object like):
        if plain_type(data) == TNT_BFLOAT16:
            return self.from_numpy(data.view(UINT16)).view(self.bfloat16)
        return self.from_numpy(data)

    cdef cnp.ndarray empty_on_gpu(self, object like, int ordinal, cnp.dtype dtype, tuple shape):
        if self.dtypes[like.dtype] != dtype or 0 in shape:
            return None
        try:
            tensor = self.empty_like(like) if like.shape == shape else like.new_empty(shape)
        except self.out_of_memory as error:  # a gather may do without its guess
            raise MemoryError(str(error)) from error
        owner = tensor, self.stream_address(ordinal)
        return _view_in_c_order(owner, tensor.data_ptr(), dtype, shape)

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


@cython.final
cdef class TensorFlowShortcut(Shortcut):
    cdef object make, read, code_of, is_eager, may_record
    cdef frozenset codes  # of the plain dtypes; a quantized one would be read as integers
    cdef str host  # the last device that was the host's

    def __init__(self, tf, eager_tensor, may_record):
        self.make, self.read = eager_tensor, eager_tensor._numpy_internal
        self.code_of, self.may_record = eager_tensor._datatype_enum, may_record
        self.is_eager = tf.executing_eagerly
        self.codes = frozenset([getattr(tf, name).as_datatype_enum for name in TYPE_NAMES])

    cdef bint applies(self) except -1:
        return self.is_eager() and not self.may_record()

    cdef cnp.ndarray view(self, object tensor):
        if self.code_of(tensor) not in self.codes:
            return None
        cdef str device = tensor.device
        if device != self.host:
            if not device.rpartition(":")[0].endswith("/device:CPU"):
                return None
            self.host = device
        try:
            array = self.read(tensor)
        except Exception:  # the other way raises it in TensorFlow's public terms
            return None
        return None if plain_type(array) == TNT_OPAQUE else array

    cdef object wrap(self, cnp.ndarray data, object like):
        return self.make(data, like.device)


@cython.final
cdef class JaxShortcut(Shortcut):
    cdef object put, shaped_array, on_mesh, config
    cdef object sharding  # the last that was of one device of the host
    cdef list devices  # that one

    def __init__(self, jax):
        self.put = jax_private.batched_device_put()
        self.shaped_array, self.config = jax.core.ShapedArray, jax.config
        self.on_mesh = jax.NamedSharding
        if "enable_x64" not in self.put.__doc__:
            raise TypeError("this release would narrow 64-bit types")

    cdef list _devices_of(self, object sharding):
        if sharding is self.sharding:
            return self.devices
        devices = list(sharding.device_set)
        if type(sharding) is self.on_mesh or len(devices) > 1 or devices[0].platform != "cpu":
            return None
        self.sharding, self.devices = sharding, devices
        return devices

    cdef cnp.ndarray view(self, object array):
        if array.is_deleted() or self._devices_of(array.sharding) is None:
            return None
        try:
            memory = PyMemoryView_FromObject(array)
        except (BufferError, TypeError, ValueError):  # its dtype or layout has no buffer
            return None
        cdef Py_buffer *buffer = PyMemoryView_GET_BUFFER(memory)
        if not buffer.len or not PyBuffer_IsContiguous(buffer, b"C"):
            return None
        view = view_at(
            memory, <char *>buffer.buf, array.dtype, buffer.ndim, <cnp.npy_intp *>buffer.shape
        )
        return None if plain_type(view) == TNT_OPAQUE else view

    cdef object wrap(self, cnp.ndarray data, object like):
        if self.config.jax_transfer_guard_host_to_device:  # it would count this as a transfer
            return self.library.wrap(data, data.descr, like)
        sharding, form, shape = like.sharding, like.aval, (<object>data).shape
        if form.weak_type or form.shape != shape or form.dtype is not data.descr:
            form = self.shaped_array(shape, data.descr, memory_space=form.memory_space)
        devices = self._devices_of(sharding)
        return self.put(form, sharding, [data], devices, like.committed, enable_x64=True)
