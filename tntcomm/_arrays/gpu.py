"""All that tntcomm asks of CuPy: memory, strided copies and the caller's stream.

CuPy is imported only once a value is on a GPU. Here bfloat16 and float8 are held as unsigned
integers, which every CuPy can copy.
"""

import sys
from typing import Any

import numpy as np

from tntcomm._errors import CUDA_EXTRA, CommError

_FIRST_USER_TYPE = 256


def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise CommError(
            f"values on a GPU need CuPy, which cannot be imported; {CUDA_EXTRA}"
        ) from error
    return cupy


def count() -> int:
    """Return how many GPUs are visible."""
    try:
        return int(cupy().cuda.runtime.getDeviceCount())
    except RuntimeError:  # no CuPy, no driver or no GPU
        return 0


def is_available() -> bool:
    return count() > 0


def current() -> int:
    try:
        return int(cupy().cuda.runtime.getDevice())
    except CommError:
        raise
    except RuntimeError as error:
        raise CommError(f"this rank has no GPU, or no NVIDIA driver: {error}") from error


def current_stream(ordinal: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.num < _FIRST_USER_TYPE else np.dtype(f"u{dtype.itemsize}")


def storage(array: Any) -> Any:
    """Also for a NumPy array."""
    return array if array.dtype.num < _FIRST_USER_TYPE else array.view(storage_dtype(array.dtype))


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int) -> Any:
    module = sys.modules["cupy"]
    if module.cuda.runtime.getDevice() == ordinal:
        return module.empty(shape, storage_dtype(dtype))
    with module.cuda.Device(ordinal):
        return module.empty(shape, storage_dtype(dtype))


def copy(target: Any, source: Any) -> None:
    with target.device:
        cupy().copyto(target, source)


def contiguous(array: Any) -> Any:
    """Return a copy in C order."""
    copied = empty(array.shape, array.dtype, array.data.device_id)
    copy(copied, array)
    return copied


def move_axis(array: Any, source: int, destination: int) -> Any:
    return cupy().moveaxis(array, source, destination)


def upload(array: np.ndarray[Any, Any], ordinal: int | None = None) -> Any:
    """By default to the current GPU."""
    with cupy().cuda.Device(current() if ordinal is None else ordinal):
        return cupy().asarray(storage(array))


def download(array: Any) -> Any:
    with array.device:
        return array.get()
