"""The shortcuts of CuPy, TensorFlow and JAX.

Most use private names. Where a release lacks those, making the shortcut raises.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_IsContiguous
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER

from tntcomm._arrays.leaf cimport device_view, plain_type, view_at, view_in_c_order
from tntcomm._arrays.shortcut cimport Shortcut
from tntcomm._native cimport *

from tntcomm._frameworks import jax_private
from tntcomm._native.codes import TYPE_NAMES

cnp.import_array()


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
        return view_in_c_order(array, array.data.ptr, dtype, shape)

    cdef object wrap_on_gpu(self, cnp.ndarray data):
        return (<object>data).base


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
