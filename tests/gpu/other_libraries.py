"""Two small DLPack libraries on a GPU, which do all their work on streams of their own."""

import contextlib
import functools
import types

from tntcomm._arrays import dlpack, gpu

_PER_THREAD_STREAM = 2


@functools.cache
def _stream(ordinal):
    return gpu.cupy().cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def on_own_stream(ordinal=None):
    """An array that is made here is of the library's own memory, as CuPy pools by stream."""
    ordinal = gpu.current() if ordinal is None else ordinal
    with gpu.cupy().cuda.Device(ordinal), _stream(ordinal) as stream:
        yield stream


class Minimal:
    """An array that has DLPack alone. It refuses what PyTorch's tensors refuse."""

    def __init__(self, data, is_bfloat16=False):
        self.data, self.is_bfloat16 = data, is_bfloat16

    @classmethod
    def from_dlpack(cls, source):
        exported, device = dlpack.Relabelled(source), source.__dlpack_device__()
        with on_own_stream(device[1]) as stream:
            handle = stream.ptr
        capsule = exported.__dlpack__(stream=handle)
        taken = types.SimpleNamespace(
            __dlpack__=lambda **_: capsule, __dlpack_device__=lambda: device
        )
        with on_own_stream(device[1]):
            return cls(gpu.cupy().from_dlpack(taken), exported.was_type == "bfloat16")

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **options):
        if stream == _PER_THREAD_STREAM:
            raise BufferError("the per-thread default stream is not supported")
        if self.data.device.id != gpu.current():
            raise BufferError("the array is not on the current device")
        with on_own_stream():
            as_type = "bfloat16" if self.is_bfloat16 else None
            exported = dlpack.Relabelled(self.data, as_type=as_type)
            return exported.__dlpack__(stream=stream, **options)

    def copy_later(self):
        """Return a copy that the library's stream makes when it gets to it."""
        with on_own_stream(self.data.device.id):
            return type(self)(gpu.contiguous(self.data), self.is_bfloat16)

    def get(self):
        with on_own_stream(self.data.device.id):
            return self.data.get()


from_dlpack = Minimal.from_dlpack


class Standard(Minimal):
    """An array that follows the array API standard too."""

    def __array_namespace__(self):
        return Standard

    @staticmethod
    def asarray(array, copy=None):
        return array.copy_later() if copy else array
