"""Arrays of PyTorch, JAX and any other DLPack library as leaves, on the host or on a GPU.

They become NumPy or CuPy arrays on the same memory. On a GPU, each exchange makes the stream of
the library that takes an array wait for that of the one that gives it.
"""

import importlib
import sys
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack, gpu
from tntcomm._arrays.kinds import Kind
from tntcomm._errors import CommError

_LIBRARIES = {Kind.TORCH: ("torch", "Tensor"), Kind.JAX: ("jax", "Array")}


def _kind(value: Any) -> Kind:
    for kind, (library, name) in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return kind
    return Kind.DLPACK


def _without_flags(tensor: Any) -> Any:
    """PyTorch exports neither a tensor that has a gradient nor one that is lazily negated."""
    return tensor.detach().resolve_conj().resolve_neg()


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
    is_lazy = kind == Kind.TORCH and (value.is_conj() or value.is_neg())
    try:
        exported = dlpack.Relabelled(_without_flags(value) if kind == Kind.TORCH else value)
        data = _import(exported)
    except CommError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise TypeError(f"is a {type(value).__name__} that cannot be read: {error}") from error
    dtype = data.dtype
    if exported.was_bfloat16:
        dtype = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    return data, dtype, kind, not (kind == Kind.JAX or is_lazy or exported.was_read_only)


def _importer(kind: Kind, like: Any) -> Any:
    if kind == Kind.DLPACK and like is not None:
        if hasattr(like, "__array_namespace__"):
            return getattr(like.__array_namespace__(), "from_dlpack", None)
        return getattr(sys.modules[type(like).__module__.partition(".")[0]], "from_dlpack", None)
    if kind not in _LIBRARIES or _LIBRARIES[kind][0] not in sys.modules:
        return None
    return importlib.import_module("torch" if kind == Kind.TORCH else "jax.numpy").from_dlpack


def wrap(data: Any, dtype: np.dtype[Any], kind: Kind, like: Any = None) -> Any:
    """Return the NumPy or CuPy array as one of `kind`, if that library is there to take it."""
    importer = _importer(kind, like)
    if importer is None:
        return data.view(dtype)
    if dtype.name == "bfloat16":
        return importer(dlpack.Relabelled(gpu.storage(data), as_bfloat16=True))
    return importer(data)


def adopt(result: Any) -> Any:
    """Return a PyTorch tensor that was made by `wrap`, in memory of PyTorch's own.

    CuPy would reuse its memory as soon as the tensor is dropped, whatever PyTorch's stream still
    has to do with it.
    """
    copied = result.clone()
    view(copied)  # makes CuPy's stream wait for the copy
    return copied
