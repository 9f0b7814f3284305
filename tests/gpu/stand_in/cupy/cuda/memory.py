"""A stand-in for CuPy's memory pool.

A block goes back to the stream that allocated it as soon as its last array is dropped. That stream
fills it with junk at once, as the next user of the block might.
"""

import collections
import ctypes

from . import Device, call, get_current_stream, is_pooled, runtime


def _new_block(length, stream):
    address = ctypes.c_size_t()
    call("cuMemAllocAsync", ctypes.byref(address), length, stream)
    return address.value


class _Pool:
    def __init__(self):
        self.free = collections.defaultdict(list)

    def free_all_blocks(self):
        for (device, stream, _), blocks in list(self.free.items()):
            with Device(device):
                while blocks:
                    call("cuMemFreeAsync", blocks.pop(), stream)


pool = _Pool()


class _Pooled:
    def __init__(self, length):
        self.device, self.stream = Device(runtime.getDevice()), get_current_stream().ptr
        self.length, self.free = length, pool.free[self.device.id, self.stream, length]
        try:
            self.address = self.free.pop()
        except IndexError:
            self.address = _new_block(length, self.stream)

    def __del__(self, call=call):
        with self.device:
            call("stand_in_spoil", self.stream, self.address, self.length, check=False)
        self.free.append(self.address)


class _Unpooled:
    """As with cudaMalloc and cudaFree, of which the latter waits for the whole device."""

    def __init__(self, length):
        self.address = _new_block(length, get_current_stream().ptr)

    def __del__(self, call=call):
        call("cuCtxSynchronize", check=False)
        call("cuMemFreeAsync", self.address, 0, check=False)


def allocate(length):
    return (_Pooled if is_pooled() else _Unpooled)(length)
