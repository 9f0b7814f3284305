"""A stand-in for `cupy.cuda`."""

import contextlib
import ctypes
import os
import threading
import types
from pathlib import Path

# Once these are loaded, a search by name finds them and not the real ones.
driver = ctypes.CDLL(Path(os.environ["STAND_IN_FOLDER"], "libcuda.so.1"), os.RTLD_GLOBAL)
nccl_library = ctypes.CDLL(Path(os.environ["STAND_IN_FOLDER"], "libnccl.so.2"))
driver.stand_in_count.restype = ctypes.c_long

_OUT_OF_MEMORY = 2
_PER_THREAD = 2
_current = threading.local()


def call(name, *arguments, check=True):
    driver.stand_in_use(driver.stand_in_device())
    words = [ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments]
    error = getattr(driver, name)(*words)
    if error and check:
        raise (MemoryError if error == _OUT_OF_MEMORY else RuntimeError)(f"{name} returned {error}")


def _device_count():
    count = int(os.environ.get("STAND_IN_GPUS", "4"))
    if not count:
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return count


runtime = types.SimpleNamespace(
    getDeviceCount=_device_count, getDevice=lambda: _device_count() and driver.stand_in_device()
)


class Device:
    def __init__(self, device):
        self.id, self._earlier = device, []

    def use(self):
        driver.stand_in_use(self.id)

    def __enter__(self):
        self._earlier.append(runtime.getDevice())
        self.use()

    def __exit__(self, *_):
        driver.stand_in_use(self._earlier.pop())


class Event:
    def __init__(self):
        self.ptr = ctypes.c_void_p()
        call("cuEventCreate", ctypes.byref(self.ptr), 0)

    def __del__(self, call=call):
        call("cuEventDestroy_v2", self.ptr, check=False)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        handle = ctypes.c_size_t(_PER_THREAD if ptds else 0)
        if not (null or ptds):
            call("cuStreamCreateWithPriority", ctypes.byref(handle), 0, 0)
        self.ptr, self.device_id = handle.value, -1 if null or ptds else runtime.getDevice()

    def __eq__(self, other):
        return self.ptr == other.ptr

    def __enter__(self):
        assert self.device_id in (-1, runtime.getDevice()), "the stream is another device's"
        _current.streams = [*getattr(_current, "streams", ()), (runtime.getDevice(), self)]
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def synchronize(self):
        call("cuStreamSynchronize", self.ptr)

    def begin_capture(self, mode=0):
        call("stand_in_capture", self.ptr, True)

    def end_capture(self):
        call("stand_in_capture", self.ptr, False)

    def record(self):
        assert self.device_id in (-1, runtime.getDevice()), "the stream is another device's"
        event = Event()
        call("cuEventRecord", event.ptr, self.ptr)
        return event

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.ptr, event.ptr, 0)


def get_current_stream(device_id=-1):
    device_id = runtime.getDevice() if device_id == -1 else device_id
    streams = dict(getattr(_current, "streams", ()))
    return streams.get(device_id) or Stream(null=True)


@contextlib.contextmanager
def using_allocator(allocator):
    assert allocator is None
    _current.is_unpooled = True
    try:
        yield
    finally:
        _current.is_unpooled = False


def is_pooled():
    return not getattr(_current, "is_unpooled", False)


def alloc_pinned_memory(size):
    memory = (ctypes.c_char * size)()
    memory.ptr = ctypes.addressof(memory)
    return memory
