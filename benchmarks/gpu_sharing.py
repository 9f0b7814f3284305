"""Measures calls between ranks that share a GPU: allreduce, and moving ResNet-50's weights.

The peer is what a user of mpi4py writes: a copy to pinned memory, MPI's call, and a copy back.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tntcomm as tnt
from tntcomm import testing
from tntcomm._arrays import gpu
from tntcomm._cli.bench_gpu import resnet50_sizes

SIZES = [2**power for power in (12, 16, 18, 19, 20, 21, 22, 24, 26, 28)]
WEIGHT_ROUNDS = 9

Call = Callable[[], Any]


def pinned_like(x: Any) -> Any:
    return np.frombuffer(gpu.cupy().cuda.alloc_pinned_memory(x.nbytes), x.dtype, x.size)


def by_mpi(x: Any, out: Any) -> Call:
    from mpi4py import MPI

    pinned = pinned_like(x)

    def call() -> None:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x.get(out=pinned))
        out.set(pinned)

    return call


def seconds_for(call: Call) -> float:
    """It includes the wait for the result on the GPU."""
    stream = gpu.current_stream(gpu.current())
    tnt.barrier()
    started = time.perf_counter()
    call()
    stream.synchronize()
    return float(tnt.allreduce(time.perf_counter() - started, "max"))


def measure(sizes: Sequence[int]) -> dict[int, list[float]]:
    """Return the median seconds of tntcomm and of the peer, which take turns."""
    tnt.init(devices_per_node=1)
    times = {}
    for size in sizes:
        x, *outs = (gpu.upload(np.ones(size // 4, np.float32)) for _ in range(3))
        calls: list[Call] = [functools.partial(tnt.allreduce, x, out=outs[0]), by_mpi(x, outs[1])]
        rounds = [list(map(seconds_for, calls)) for _ in range(min(max(2**29 // size, 7), 101))]
        if not all((out.get() == tnt.get_size()).all() for out in outs):
            raise RuntimeError("wrong result on the GPU")
        times[size] = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    return times


def broadcast_by_mpi(weights: list[Any]) -> Call:
    from mpi4py import MPI

    buffers = list(map(pinned_like, weights))

    def call() -> list[Any]:
        for array, pinned in zip(weights, buffers, strict=True):
            if tnt.get_rank() == 0:
                MPI.COMM_WORLD.Bcast(array.get(out=pinned))
            else:
                MPI.COMM_WORLD.Bcast(pinned)
                array.set(pinned)
        return weights

    return call


def measure_weights(sizes: Sequence[int]) -> dict[str, float]:
    """Return the median seconds that each call takes to bring rank 0's weights to rank 1."""
    tnt.init(devices_per_node=1)
    is_root = tnt.get_rank() == 0
    x = [gpu.upload(np.full(size, is_root, np.float32)) for size in sizes]
    zeros = [gpu.upload(np.zeros(size, np.float32)) for size in sizes]
    calls: dict[str, Call] = {
        "broadcast, with out=": lambda: tnt.broadcast(x, out=x),
        "broadcast": lambda: tnt.broadcast(x),
        "broadcast to None": lambda: tnt.broadcast(x if is_root else None),
        "send, with out=": lambda: tnt.send(x, 1) if is_root else tnt.recv(0, out=x),
        "send": lambda: tnt.send(x, 1) if is_root else tnt.recv(0),
        "MPI's Bcast": broadcast_by_mpi(x),
    }
    times = {}
    for name, call in calls.items():
        times[name] = statistics.median(seconds_for(call) for _ in range(WEIGHT_ROUNDS))
        for array, zero in zip(x, zeros, strict=True) if not is_root else ():
            gpu.copy(array, zero)
        if not all((array.get() == 1).all() for array in call() or x):
            raise RuntimeError("wrong result on the GPU")
    return times


def compare_weights(sizes: Sequence[int]) -> dict[str, float]:
    times = testing.run(functools.partial(measure_weights, sizes), 2, timeout=120)[0]
    for name, seconds in times.items():
        print(f"{len(sizes)} weights by {name:21} {seconds * 1e3:7.2f} ms")
    return times


def compare(sizes: Sequence[int], ranks: int) -> dict[int, list[float]]:
    times = testing.run(functools.partial(measure, sizes), ranks, timeout=120)[0]
    for size, (ours, mpi) in times.items():
        print(f"{size:12,} bytes {ours * 1e6:9.0f} µs, MPI {mpi * 1e6:9.0f} µs: {mpi / ours:.2f}x")
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=2, metavar="RANKS")
    compare(SIZES, parser.parse_args().n)
    compare_weights(resnet50_sizes())
