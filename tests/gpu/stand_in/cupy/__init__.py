"""A stand-in for the little of CuPy that tntcomm and its tests use, on the driver's stand-in.

As in CuPy, each device has a current stream of its own, and `__dlpack__` uses that of the current
device, wherever the array lies.
"""

import ctypes
import math
import types

import numpy as np

from tntcomm._arrays import dlpack

from . import cuda
from .cuda import call, get_current_stream
from .cuda.memory import allocate, pool

is_stand_in = True


def get_default_memory_pool():
    return pool


class MemoryPointer:
    def __init__(self, view, device_id, offset=0):
        self._view, self._offset, self.device_id = view, offset, device_id
        self.ptr = (view.ctypes.data + offset) * (view.size > 0)

    def __add__(self, offset):
        return MemoryPointer(self._view, self.device_id, self._offset + offset)


def _wrap(view, device_id):
    array = object.__new__(ndarray)
    array._hold(view, device_id)
    return array


class ndarray:
    """Holds a NumPy view of device memory for its shape and strides, and never reads it."""

    def __init__(self, shape, dtype=float, memptr=None):
        if memptr is not None:
            self._hold(np.ndarray(shape, dtype, memptr._view, memptr._offset), memptr.device_id)
            return
        length = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
        allocation = allocate(length)
        memory = (ctypes.c_char * length).from_address(allocation.address)
        memory.allocation = allocation
        self._hold(np.ndarray(shape, dtype, memory), cuda.runtime.getDevice())

    def _hold(self, view, device_id):
        self._view, self.device = view, cuda.Device(device_id)
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
        self.data = MemoryPointer(view, device_id)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return _wrap(self._view[index if ... in index else (*index, ...)], self.device.id)

    def view(self, dtype):
        return _wrap(self._view.view(dtype), self.device.id)

    def get(self):
        on_host = np.empty(self.shape, self.dtype)
        with self.device:
            _copy(on_host, self._view)
            get_current_stream().synchronize()
        return on_host

    def __dlpack_device__(self):
        return dlpack.CUDA, self.device.id

    def __dlpack__(self, *, stream=None, **options):
        if stream != -1:
            event = get_current_stream().record()
            with self.device:
                call("cuStreamWaitEvent", stream or 0, event.ptr, 0)
        return dlpack.Relabelled(self._view, self.__dlpack_device__()).__dlpack__(**options)


def _copy(target, source):
    assert (target.shape, target.dtype) == (source.shape, source.dtype)
    stream, ends = get_current_stream().ptr, (target.ctypes.data, source.ctypes.data)
    if target.flags.c_contiguous and source.flags.c_contiguous:
        call("cuMemcpyAsync", *ends, target.nbytes, stream)
        return
    layout = (ctypes.c_long * (3 * target.ndim))(*target.shape, *target.strides, *source.strides)
    call("stand_in_copy", stream, *ends, target.itemsize, target.ndim, layout)


empty = ndarray


def asarray(a):
    a = np.asarray(a, order="C")
    uploaded = empty(a.shape, a.dtype)
    call(
        "cuMemcpyHtoDAsync_v2", uploaded.data.ptr, a.ctypes.data, a.nbytes, get_current_stream().ptr
    )
    return uploaded


def copyto(dst, src):
    assert dst.device.id == src.device.id == cuda.runtime.getDevice()
    _copy(dst._view, src._view)


def moveaxis(a, source, destination):
    return _wrap(np.moveaxis(a._view, source, destination), a.device.id)


def from_dlpack(array):
    kind, device_id = array.__dlpack_device__()
    assert kind == dlpack.CUDA
    stream = get_current_stream().ptr or 1
    capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
    holder = types.SimpleNamespace(__dlpack__=lambda **_: capsule)
    return _wrap(dlpack.Relabelled(holder, (dlpack.CPU, 0)).to_numpy(), device_id)
