"""Measures allreduce between ranks that share a GPU, and so go through host memory.

The peer is what a user of mpi4py writes: a copy to pinned memory, Allreduce, and a copy back.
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

SIZES = [2**power for power in (12, 16, 20, 22, 24, 26, 28)]

Call = Callable[[], object]


def by_mpi(x: Any, out: Any) -> Call:
    from mpi4py import MPI

    pinned = np.frombuffer(gpu.cupy().cuda.alloc_pinned_memory(x.nbytes), x.dtype, x.size)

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


def compare(sizes: Sequence[int], ranks: int) -> dict[int, list[float]]:
    times = testing.run(functools.partial(measure, sizes), ranks, timeout=120)[0]
    for size, (ours, mpi) in times.items():
        print(f"{size:12,} bytes {ours * 1e6:9.0f} µs, MPI {mpi * 1e6:9.0f} µs: {mpi / ours:.2f}x")
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=2, metavar="RANKS")
    compare(SIZES, parser.parse_args().n)
