"""A stand-in for `cupy.cuda`."""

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
_current = threading.local()


def call(name, *arguments, check=True):
    driver.stand_in_use(driver.stand_in_device())
    words = [ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments]
    error = getattr(driver, name)(*words)
    if error and check:
        raise (MemoryError if error == _OUT_OF_MEMORY else RuntimeError)(f"{name} returned {error}")


def wait_for(waiter, awaited):
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), 0)
    call("cuEventRecord", event, awaited)
    call("cuStreamWaitEvent", waiter, event, 0)
    call("cuEventDestroy_v2", event)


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


class Stream:
    def __init__(self, null=False, non_blocking=False):
        handle = ctypes.c_size_t()
        if not null:
            call("cuStreamCreateWithPriority", ctypes.byref(handle), 0, 0)
        self.ptr = handle.value

    def __enter__(self):
        _current.streams = [*getattr(_current, "streams", ()), self]
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def synchronize(self):
        call("cuStreamSynchronize", self.ptr)


def get_current_stream(device_id=-1):
    streams = getattr(_current, "streams", None)
    return streams[-1] if streams else Stream(null=True)
