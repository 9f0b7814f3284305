"""Measures the pack kernel beside a device copy, and allreduce beside raw NCCL."""

import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tntcomm as tnt
from tntcomm._arrays import gpu
from tntcomm._cli.bench_cases import DICT_LEAF_ELEMENTS, DICT_LEAVES
from tntcomm._cli.bench_scaling import Figure
from tntcomm._cli.bench_speed import largest, pattern
from tntcomm._cuda.timing import time_copies

_ROUNDS = 7
_ROUND_SECONDS = 0.05


def resnet50_sizes() -> list[int]:
    """Return the elements of each trainable variable of Keras's ResNet50."""

    def convolution(side: int, inputs: int, outputs: int) -> list[int]:
        return [side * side * inputs * outputs, *[outputs] * 3]  # and bias, gamma and beta

    sizes, inputs = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        sizes += convolution(1, inputs, 4 * width)
        for _ in range(blocks):
            sizes += convolution(1, inputs, width) + convolution(3, width, width)
            sizes += convolution(1, width, inputs := 4 * width)
    return [*sizes, inputs * 1000, 1000]


def _medians(timers: Sequence[Callable[[int], float]]) -> list[float]:
    """Each timer takes a number of calls and returns the seconds for one. They take turns."""
    calls = [max(int(_ROUND_SECONDS / min(timer(1), timer(1))), 1) for timer in timers]
    rounds = [[timer(n) for timer, n in zip(timers, calls, strict=True)] for _ in range(_ROUNDS)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _verify(arrays: Sequence[Any], expected: np.ndarray[Any, Any]) -> None:
    if not np.array_equal(np.concatenate([array.get() for array in arrays]), expected):
        raise RuntimeError("wrong result on the GPU")


def _packing() -> list[Figure]:
    cupy, sizes = gpu.cupy(), resnet50_sizes()
    starts, data = [0, *itertools.accumulate(sizes)], pattern(sum(sizes))
    leaves = [cupy.asarray(part) for part in np.split(data, starts[1:-1])]
    results = [cupy.empty((size,), np.float32) for size in sizes]
    wire, copied = (cupy.empty(data.shape, np.float32) for _ in range(2))
    places = [(wire.data.ptr + 4 * at, 4 * size) for at, size in zip(starts, sizes, strict=False)]
    launches = [
        [(at, leaf.data.ptr, n) for (at, n), leaf in zip(places, leaves, strict=True)],
        [(leaf.data.ptr, at, n) for (at, n), leaf in zip(places, results, strict=True)],
        [(copied.data.ptr, wire.data.ptr, data.nbytes)],
    ]
    timers = [functools.partial(time_copies, gpu.current(), copies) for copies in launches]
    pack, unpack, copy = _medians(timers)
    _verify(results, data)
    return [
        Figure("device copy of ResNet-50's gradients", data.nbytes / copy / 1e9, "GB/s"),
        Figure(f"pack of those {len(sizes)} leaves", 100 * copy / pack, "% of that"),
        Figure("unpack of them", 100 * copy / unpack, "% of that"),
    ]


def _seconds(call: Callable[[], object], calls: int) -> float:
    stream = gpu.cupy().cuda.get_current_stream()
    tnt.barrier(algorithm="nccl")  # tntcomm then leaves NCCL to the other communicator
    started = time.perf_counter()
    for _ in range(calls):
        call()
    stream.synchronize()
    return largest((time.perf_counter() - started) / calls)


def open_raw_nccl() -> Any:
    """Collective. Return a communicator of NCCL's own, over all ranks."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    identity = tnt.broadcast(nccl.get_unique_id() if tnt.is_master_rank() else None)
    return nccl.NcclCommunicator(tnt.get_size(), identity, tnt.get_rank())


def raw_allreduce(communicator: Any, x: list[Any], out: list[Any]) -> Callable[[], list[Any]]:
    """Return a function that sums these vectors of float32 in one group of NCCL's calls."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    options = nccl.NCCL_FLOAT32, nccl.NCCL_SUM, gpu.cupy().cuda.get_current_stream().ptr
    calls = [(a.data.ptr, b.data.ptr, a.shape[0], *options) for a, b in zip(x, out, strict=True)]

    def grouped(kept_alive: list[Any] = x) -> list[Any]:
        nccl.groupStart()
        for arguments in calls:
            communicator.allReduce(*arguments)
        nccl.groupEnd()
        return out

    return grouped


def _beside_nccl(name: str, sizes: list[int], algorithm: str, raw: Any) -> Iterator[Figure]:
    cupy = gpu.cupy()
    x = [cupy.asarray(pattern(size) * (tnt.get_rank() + 1)) for size in sizes]
    outs = [[cupy.empty((size,), np.float32) for size in sizes] for _ in range(2)]
    grouped = raw_allreduce(raw, x, outs[1])
    calls = (lambda: tnt.allreduce(x, out=outs[0], algorithm=algorithm), grouped)
    ours, theirs = _medians([functools.partial(_seconds, call) for call in calls])
    for out in outs:
        _verify(out, np.concatenate([*map(pattern, sizes)]) * sum(range(tnt.get_size() + 1)))
    yield Figure(f"allreduce of {name}", ours * 1e6, "µs")
    yield Figure("the same by raw NCCL", theirs * 1e6, "µs")
    yield Figure("speed beside raw NCCL", 100 * theirs / ours, "%")


def _have_a_gpu_each() -> bool:
    """Ranks that share a GPU take turns on it, so their times would say nothing."""
    is_oversubscribed = tnt.allreduce(tnt.get_local_size() > gpu.count(), "or")
    return tnt.get_size() > 1 and not is_oversubscribed


def measure(algorithm: str, large_bytes: int) -> list[Figure]:
    tnt.init()
    gpu.current()  # says what is missing
    figures = _packing() if tnt.is_master_rank() else []
    if not _have_a_gpu_each():
        if tnt.is_master_rank():
            print("not compared with raw NCCL: that needs two ranks or more, and a GPU for each")
        return figures
    tnt.barrier(algorithm="nccl")  # says why NCCL cannot run
    raw, small = open_raw_nccl(), [DICT_LEAF_ELEMENTS] * DICT_LEAVES
    figures += _beside_nccl(f"{DICT_LEAVES} small leaves", small, algorithm, raw)
    figures += _beside_nccl(f"{large_bytes:,} bytes", [large_bytes // 4], algorithm, raw)
    return figures
