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
        return gpu.cupy().from_dlpack(exported)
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


def _importer(kind: Kind, like: Any) -> Any:
    if kind == Kind.DLPACK and like is not None:
        if hasattr(like, "__array_namespace__"):
            return getattr(like.__array_namespace__(), "from_dlpack", None)
        return getattr(sys.modules[type(like).__module__.partition(".")[0]], "from_dlpack", None)
    if kind not in _LIBRARIES or _LIBRARIES[kind][0] not in sys.modules:
        return None
    if kind == Kind.JAX:
        return functools.partial(jax_arrays.from_dlpack, like=like)
    return sys.modules["torch"].from_dlpack


def wrap(data: Any, dtype: np.dtype[Any], kind: Kind, like: Any = None) -> Any:
    """Return the NumPy or CuPy array as one of `kind`, if that library is there to take it."""
    importer = _importer(kind, like)
    if importer is None:
        return data.view(dtype)
    if (name := dtype.type.__name__) in dlpack.ML_TYPES:
        return importer(dlpack.Relabelled(gpu.storage(data), as_type=name))
    return importer(data)


def adopt(result: Any) -> Any:
    """Return a PyTorch tensor that was made by `wrap`, in memory of PyTorch's own.

    CuPy would reuse its memory as soon as the tensor is dropped, whatever PyTorch's stream still
    has to do with it.
    """
    copied = result.clone()
    view(copied)  # makes CuPy's stream wait for the copy
    return copied
