"""All that tntcomm asks of CuPy: memory, strided copies and the caller's stream.

CuPy is imported only once a value is on a GPU. Here bfloat16 and float8 are held as unsigned
integers, which every CuPy can copy.
"""

import functools
import sys
import threading
from typing import Any

import numpy as np

from tntcomm._errors import CUDA_EXTRA, CommError

_FIRST_USER_TYPE = 256
_PER_THREAD_STREAM = 2

_chosen: tuple[threading.Thread, int] | None = None  # the rank's GPU, and where it is current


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


def note_choice(ordinal: int) -> None:
    global _chosen
    _chosen = threading.current_thread(), ordinal


def home() -> int:
    """Return the rank's GPU. A new thread's current one is GPU 0, whatever the rank has chosen."""
    return current() if _chosen is None or _chosen[0] is threading.current_thread() else _chosen[1]


def current_stream(ordinal: int) -> Any:
    return sys.modules["cupy"].cuda.get_current_stream(ordinal)


def follow_current_stream(stream: Any, ordinal: int) -> None:
    """Make `stream` wait for the work that the current one has now."""
    if stream != (current := current_stream(ordinal)):
        with cupy().cuda.Device(ordinal):
            stream.wait_event(current.record())


def order_streams(first: int, second: int, ordinal: int) -> None:
    """Make the second stream wait for the work that the first has now."""
    cuda = cupy().cuda
    with cuda.Device(ordinal):
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, first)
        cuda.runtime.streamWaitEvent(second, event.ptr)


@functools.cache
def _import_stream(ordinal: int) -> Any:
    with cupy().cuda.Device(ordinal):
        return cupy().cuda.Stream(non_blocking=True)


def from_dlpack(source: Any) -> Any:
    """Return an array on the source's memory. Its GPU's current stream waits for the source's."""
    ordinal = source.__dlpack_device__()[1]
    with cupy().cuda.Device(ordinal):
        stream = current_stream(ordinal)
        if stream.ptr != _PER_THREAD_STREAM:
            return cupy().from_dlpack(source)
        with _import_stream(ordinal):  # PyTorch refuses to export to the per-thread stream
            array = cupy().from_dlpack(source)
            follow_current_stream(stream, ordinal)
        return array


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
        return module.ndarray(shape, storage_dtype(dtype))
    with module.cuda.Device(ordinal):
        return module.ndarray(shape, storage_dtype(dtype))


def alias(view: np.ndarray[Any, Any], ordinal: int) -> Any:
    """Return an array on the memory of a contiguous device view."""
    cuda = cupy().cuda
    memory = cuda.UnownedMemory(view.ctypes.data, view.nbytes, view, ordinal)
    return cupy().ndarray(view.shape, storage_dtype(view.dtype), cuda.MemoryPointer(memory, 0))


def view_of_bytes(block: Any, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return type(block)(shape, storage_dtype(dtype), block.data + offset)


def copy(target: Any, source: Any) -> None:
    with target.device:
        cupy().copyto(target, source)


def contiguous(array: Any) -> Any:
    """Return a copy in C order."""
    copied = empty(array.shape, array.dtype, array.data.device_id)
    copy(copied, array)
    return copied


def outside_pool(array: Any) -> Any:
    """Return a copy whose memory, when it is freed, first waits for all of the GPU's work."""
    with cupy().cuda.using_allocator(None):
        return contiguous(array)


def move_axis(array: Any, source: int, destination: int) -> Any:
    return cupy().moveaxis(array, source, destination)


def upload(array: np.ndarray[Any, Any], ordinal: int | None = None) -> Any:
    """By default to the current GPU."""
    with cupy().cuda.Device(current() if ordinal is None else ordinal):
        return cupy().asarray(storage(array))


def download(array: Any) -> Any:
    with array.device:
        return array.get()
