"""Arrays of PyTorch, JAX and any other DLPack library as leaves, on the host or on a GPU.

They become NumPy or CuPy arrays on the same memory. On a GPU, each exchange makes the stream of
the library that takes an array wait for that of the one that gives it.
"""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack, gpu, jax_arrays, pytorch
from tntcomm._arrays.kinds import Kind
from tntcomm._errors import CommError

_LIBRARIES = {Kind.TORCH: ("torch", "Tensor"), Kind.JAX: ("jax", "Array")}
_READABLE = {Kind.TORCH: pytorch.readable, Kind.JAX: jax_arrays.readable}


def _kind(value: Any) -> Kind:
    for kind, (library, name) in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return kind
    return Kind.DLPACK


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") or _kind(value) != Kind.DLPACK


def _import(exported: dlpack.Relabelled) -> Any:
    device = exported.__dlpack_device__()[0]
    if device in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return gpu.from_dlpack(exported)
    if device not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise BufferError(f"its device, of DLPack's type {device}, is neither the host nor CUDA's")
    return exported.to_numpy()


def view(value: Any) -> tuple[Any, np.dtype[Any], Kind, bool]:
    """Return an array on the value's memory, its dtype, its kind, and whether it may be filled."""
    kind = _kind(value)
    try:
        exported = dlpack.Relabelled(_READABLE[kind](value) if kind in _READABLE else value)
        data = _import(exported)
        dtype = data.dtype
        if exported.was_type:
            dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), exported.was_type))
    except CommError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise TypeError(f"is a {type(value).__name__} that cannot be read: {error}") from error
    return data, dtype, kind, not (kind == Kind.JAX or exported.was_read_only)


def _namespace(like: Any) -> Any:
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__()
    return sys.modules[type(like).__module__.partition(".")[0]]


def _importer(kind: Kind, like: Any) -> Any:
    if kind == Kind.DLPACK and like is not None:
        return getattr(_namespace(like), "from_dlpack", None)
    if kind not in _LIBRARIES or _LIBRARIES[kind][0] not in sys.modules:
        return None
    if kind == Kind.JAX:
        return functools.partial(jax_arrays.from_dlpack, like=like)
    return sys.modules["torch"].from_dlpack


def _copier(kind: Kind, like: Any) -> Any:
    if kind == Kind.TORCH:
        return sys.modules["torch"].clone
    if kind == Kind.JAX:
        return jax_arrays.copy
    if hasattr(like, "__array_namespace__"):
        return functools.partial(_namespace(like).asarray, copy=True)
    return None


def _exportable(data: Any, dtype: np.dtype[Any]) -> Any:
    if (name := dtype.type.__name__) in dlpack.ML_TYPES:
        return dlpack.Relabelled(gpu.storage(data), as_type=name)
    return data


def wrap(data: Any, dtype: np.dtype[Any], kind: Kind, like: Any = None) -> Any:
    """Return the NumPy or CuPy array as one of `kind`, if that library is there to take it.

    On a GPU it is a copy. CuPy's pool would reuse the memory as soon as the result is dropped,
    whatever the other library's stream still has to do with it.
    """
    importer = _importer(kind, like)
    if importer is None:
        return data.view(dtype)
    if not gpu.is_cupy(data):
        return importer(_exportable(data, dtype))
    with data.device:  # CuPy exports on the current device's stream
        copier = _copier(kind, like)
        if copier is None:
            return importer(_exportable(gpu.outside_pool(data), dtype))
        copied = copier(importer(_exportable(data, dtype)))
    view(copied)  # makes CuPy's stream wait for the copy
    return copied


def follow_cupy(data: Any, dtype: np.dtype[Any], kind: Kind, like: Any) -> None:
    """Make the stream of `like`'s library wait for CuPy's, which writes `data`."""
    with data.device:
        if importer := _importer(kind, like):
            importer(_exportable(data, dtype))
        else:
            gpu.current_stream(data.data.device_id).synchronize()
