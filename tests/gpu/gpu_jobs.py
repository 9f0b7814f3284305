"""Helpers for tests on a GPU or its stand-in. Only the ranks import CuPy."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import shared_rank
from jobs import on_ranks

import tntcomm as tnt
from tntcomm._arrays import gpu
from tntcomm._cuda import device

IS_REAL = os.environ.get("TEST_GPU") == "1"
TRANSPORTS = ("nccl", "ipc", "staging")
IPC_HALF_BYTES = 2**18  # so that values of a test's size have several windows
stand_in_only = pytest.mark.skipif(
    IS_REAL, reason="needs the stand-in's counters, faults or four GPUs"
)
real_gpu_only = pytest.mark.skipif(not IS_REAL, reason="needs a GPU")

_SPIN = """
extern "C" __global__ void spin(long long cycles, const volatile int *is_released) {
  for (long long start = clock64(); clock64() - start < cycles;)
    if (is_released && *is_released) return;
}
"""
_CYCLES_A_SECOND = 1.5e9
_LONGEST_HOLD = 60


def nvidia_headers():
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    return [path for folder in folders for path in sorted(Path(folder).glob("*/include"))]


def start(transport="nccl"):
    """Return CuPy. Unless it is "nccl", all ranks share a GPU.

    Values of all sizes then take the path that is named, or for "shared" the usual one.
    """
    import cupy

    assert cupy.cuda.runtime.getDeviceCount() > 0
    tnt.init(devices_per_node=None if transport == "nccl" else 1)
    if transport in ("ipc", "staging"):
        device.set_ipc_sizes(0 if transport == "ipc" else sys.maxsize, IPC_HALF_BYTES)
    if transport == "nccl" and cupy.cuda.runtime.getDeviceCount() < tnt.get_size():
        os.environ["NCCL_HOSTID"] = f"host-{tnt.get_rank()}"  # NCCL then lets ranks share a GPU
    return cupy


def case(transport, *more, marks=()):
    """The tests of a transport go to one of pytest's processes, and so share their ranks."""
    return pytest.param(
        transport, *more, marks=[pytest.mark.xdist_group(f"gpu-{transport}"), *marks]
    )


def run_on_gpus(body, ranks, transport, timeout=120, new_processes=False):
    # A process keeps its GPU and what `start` has set, so this keeps the transports apart.
    with mock.patch.dict(os.environ, TEST_TRANSPORT=transport):
        on_ranks(ranks, timeout, new_processes)(lambda: body(start(transport)))()


def on_gpus(ranks, transports=TRANSPORTS, timeout=120, new_processes=False):
    """Run the decorated test, which takes CuPy, in a job for each transport."""

    def decorate(body):
        @pytest.mark.parametrize(
            "transport", transports if new_processes else [*map(case, transports)]
        )
        def test(transport):
            run_on_gpus(body, ranks, transport, timeout, new_processes)

        return test

    return decorate


def to_gpu(array):
    array = np.asarray(array)
    return gpu.upload(array).view(array.dtype)


def to_host(value):
    return gpu.storage(value).get().view(value.dtype) if gpu.is_cupy(value) else value


@functools.cache
def _spinner():
    return gpu.cupy().RawKernel(_SPIN, "spin")


def delay(seconds):
    """Keep the current stream busy."""
    cuda = gpu.cupy().cuda
    if IS_REAL:
        _spinner()((1,), (1,), (np.int64(seconds * _CYCLES_A_SECOND), np.uint64(0)))
    else:
        cuda.call("stand_in_sleep", cuda.get_current_stream().ptr, int(seconds * 1e6))


@contextlib.contextmanager
def stream_held():
    """Keep the current stream busy until the block ends."""
    cuda = gpu.cupy().cuda
    pinned = cuda.alloc_pinned_memory(4)
    is_released = ctypes.c_int.from_address(pinned.ptr)
    is_released.value = False
    if IS_REAL:
        cycles = np.int64(_LONGEST_HOLD * _CYCLES_A_SECOND)
        _spinner()((1,), (1,), (cycles, np.uint64(pinned.ptr)))
    else:
        cuda.call("stand_in_hold", cuda.get_current_stream().ptr, pinned.ptr)
    try:
        yield
    finally:
        is_released.value = True
        cuda.get_current_stream().synchronize()


def running_count(name):
    """It includes what earlier tests have done in this process."""
    return gpu.cupy().cuda.driver.stand_in_count(name.encode())


def count(name):
    assert not shared_rank.is_serving, "this test needs new_processes=True"
    return running_count(name)


def plant(name, amount=1):
    assert not shared_rank.is_serving, "this test needs new_processes=True"
    gpu.cupy().cuda.driver.stand_in_add(name.encode(), ctypes.c_long(amount))


def calls_during(function, *names):
    before = list(map(running_count, names))
    function()
    return [running_count(name) - earlier for name, earlier in zip(names, before, strict=True)]
