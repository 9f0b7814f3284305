"""Any DLPack library's arrays as leaves, on the host or on a GPU.

They become NumPy or CuPy arrays on the same memory. On a GPU, each exchange makes the stream of
the library that takes an array wait for that of the one that gives it.
"""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack, gpu
from tntcomm._arrays.kinds import Kind, View
from tntcomm._errors import CommError


def _import(exported: dlpack.Relabelled) -> Any:
    device = exported.__dlpack_device__()[0]
    if device in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return gpu.from_dlpack(exported)
    if device not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise BufferError(f"its device, of DLPack's type {device}, is neither the host nor CUDA's")
    return exported.to_numpy()


def _exportable(data: Any, dtype: np.dtype[Any]) -> Any:
    if (name := dtype.type.__name__) in dlpack.ML_TYPES:
        return dlpack.Relabelled(gpu.storage(data), as_type=name)
    return data


class DLPack(Kind):
    title, may_export_copy, is_immutable = "another DLPack library", True, False

    def matches(self, value: Any) -> bool:
        # A wrapper that only forwards to an array, as pint's does, means more than that array.
        return hasattr(type(value), "__dlpack_device__")

    def readable(self, value: Any) -> Any:
        """Return an array whose memory holds the values, or raise TypeError with the reason."""
        return value

    def importer(self, like: Any) -> Any:
        """Return the library's `from_dlpack`, or None if it is not there."""
        if hasattr(like, "__array_namespace__"):
            return getattr(like.__array_namespace__(), "from_dlpack", None)
        return getattr(sys.modules[type(like).__module__.partition(".")[0]], "from_dlpack", None)

    def copier(self, like: Any) -> Any:
        if hasattr(like, "__array_namespace__"):
            return functools.partial(like.__array_namespace__().asarray, copy=True)
        return None

    def view(self, value: Any) -> View:
        try:
            exported = dlpack.Relabelled(self.readable(value))
            data = _import(exported)
            dtype = data.dtype
            if exported.was_type:
                dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), exported.was_type))
        except CommError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise TypeError(f"is a {type(value).__name__} that cannot be read: {error}") from error
        return View(data, dtype, not (self.is_immutable or exported.was_read_only))

    def wrap(self, data: Any, dtype: np.dtype[Any], like: Any) -> Any:
        """On a GPU it is a copy. CuPy's pool would reuse the memory as soon as the result is
        dropped, whatever the other library's stream still has to do with it.
        """
        importer = self.importer(like)
        if importer is None:
            return data.view(dtype)
        if not gpu.is_cupy(data):
            return importer(_exportable(data, dtype))
        with data.device:  # CuPy exports on the current device's stream
            copier = self.copier(like)
            if copier is None:
                return importer(_exportable(gpu.outside_pool(data), dtype))
            copied = copier(importer(_exportable(data, dtype)))
        self.view(copied)  # makes CuPy's stream wait for the copy
        return copied

    def follow_cupy(self, data: Any, dtype: np.dtype[Any], like: Any) -> None:
        with data.device:
            if importer := self.importer(like):
                importer(_exportable(data, dtype))
            else:
                gpu.current_stream(data.data.device_id).synchronize()
