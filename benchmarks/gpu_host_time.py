"""Measures the host's time for an allreduce over NCCL, non-blocking beside blocking.

tntcomm uses non-blocking NCCL, which it can abort safely. That starts a thread for each batch of
calls, and NCCL_COMM_BLOCKING=1 shows what the thread costs. One GPU is enough.
"""

import functools
import os
import statistics
import time
from typing import NamedTuple

import numpy as np

import tntcomm as tnt
from tntcomm import testing
from tntcomm._arrays import gpu

MANY_LEAVES = 201


class Seconds(NamedTuple):
    call: float  # with one leaf
    leaf: float  # each further one


def time_call(leaves: int, calls: int) -> float:
    """Return the median time until a call returns. The GPU's own time is not counted."""
    x = [gpu.upload(np.ones(256, np.float32)) for _ in range(leaves)]
    times = []
    for _ in range(calls):
        tnt.barrier(algorithm="nccl")
        started = time.perf_counter()
        total = tnt.allreduce(x, algorithm="nccl")
        times.append(time.perf_counter() - started)
        if not (total[-1].get() == tnt.get_size()).all():
            raise RuntimeError("wrong result on the GPU")
    return statistics.median(times)


def measure(is_blocking: bool, calls: int) -> Seconds:
    os.environ["NCCL_COMM_BLOCKING"] = str(int(is_blocking))
    tnt.init()
    if gpu.count() < tnt.get_size():
        os.environ["NCCL_HOSTID"] = f"host-{tnt.get_rank()}"  # NCCL then lets ranks share a GPU
    one, many = time_call(1, calls), time_call(MANY_LEAVES, calls)
    return Seconds(one, (many - one) / (MANY_LEAVES - 1))


def compare(calls: int = 500) -> dict[str, Seconds]:
    times = {}
    for name in ("non-blocking", "blocking"):
        job = functools.partial(measure, name == "blocking", calls)
        times[name] = seconds = max(testing.run(job, 2, timeout=120))
        print(
            f"{name} NCCL: {seconds.call * 1e6:.1f} µs a call, {seconds.leaf * 1e6:.2f} µs a leaf"
        )
    ratio = times["non-blocking"].call / times["blocking"].call
    print(f"a non-blocking call takes {ratio:.2f} times as long as a blocking one")
    return times


if __name__ == "__main__":
    compare()
