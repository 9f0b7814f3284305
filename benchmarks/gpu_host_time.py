"""Measures the host's time for an allreduce over NCCL, beside raw NCCL. One GPU is enough.

A job that is to survive a lost rank uses NCCL's non-blocking mode, which is timed too.
"""

import argparse
import functools
import importlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tntcomm as tnt
from tntcomm._arrays import gpu
from tntcomm._cli.bench_gpu import open_raw_nccl, raw_allreduce

FRAMEWORKS = {"PyTorch": "torch", "JAX": "jax"}
RAW, SURVIVING = "raw NCCL", "surviving"
MANY_LEAVES = 201
TURNS = 5
LEAF = np.ones(256, np.float32)

Call = Callable[[], Sequence[Any]]


class Seconds(NamedTuple):
    call: float  # with one leaf
    leaf: float  # each further one


def new_leaves(library: str, count: int) -> list[Any]:
    if library == "PyTorch":
        torch = importlib.import_module("torch")
        return [torch.tensor(LEAF, device=gpu.current()) for _ in range(count)]
    if library == "JAX":
        jax = importlib.import_module("jax")
        return [jax.device_put(LEAF, jax.devices()[gpu.current()]) for _ in range(count)]
    return [gpu.upload(LEAF) for _ in range(count)]


def by_tntcomm(library: str, has_out: bool, count: int) -> Call:
    x, out = new_leaves(library, count), new_leaves(library, count) if has_out else None
    if count == 1:
        return lambda: [tnt.allreduce(x[0], out=out and out[0], algorithm="nccl")]
    return lambda: tnt.allreduce(x, out=out, algorithm="nccl")


def time_in_turn(calls: Sequence[Call], rounds: int) -> list[float]:
    """Return each call's median time until it returns. Only a call with JAX waits for the GPU."""
    times: list[list[float]] = [[] for _ in calls]
    for _, (call, samples) in itertools.product(range(TURNS), zip(calls, times, strict=True)):
        tnt.barrier(algorithm="nccl")  # tntcomm then leaves NCCL to the other communicator
        for _ in range(max(rounds // TURNS, 1)):
            tnt.barrier()
            started = time.perf_counter()
            total = call()
            samples.append(time.perf_counter() - started)
            if not (gpu.from_dlpack(total[-1]).get() == tnt.get_size()).all():
                raise RuntimeError("wrong result on the GPU")
    return list(map(statistics.median, times))


def measure(libraries: Sequence[str], rounds: int) -> dict[str, Seconds]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    tnt.init()
    if gpu.count() < tnt.get_size():
        os.environ["NCCL_HOSTID"] = f"host-{tnt.get_rank()}"  # NCCL then lets ranks share a GPU
    raw = open_raw_nccl()
    makers: dict[str, Callable[[int], Call]] = {
        library + ", with out=" * has_out: functools.partial(by_tntcomm, library, has_out)
        for library in libraries
        for has_out in (False, True)
        if not (has_out and library == "JAX")
    }
    makers[RAW] = lambda n: raw_allreduce(raw, new_leaves("CuPy", n), new_leaves("CuPy", n))
    ones, manys = (
        time_in_turn([make(count) for make in makers.values()], each)
        for count, each in ((1, rounds), (MANY_LEAVES, rounds // 5))
    )
    return {
        name: Seconds(one, (many - one) / (MANY_LEAVES - 1))
        for name, one, many in zip(makers, ones, manys, strict=True)
    }


def compare(frameworks: Sequence[str], rounds: int) -> dict[tuple[str, str], Seconds]:
    """Each library has a job of its own, in which its calls take turns with raw NCCL's."""
    times = {}
    for mode, library in [
        *(("usual", each) for each in ("CuPy", *frameworks)),
        (SURVIVING, "CuPy"),
    ]:
        job = functools.partial(measure, [library], rounds)
        by_rank = tnt.spawn(job, 2, timeout=120, survive=mode == SURVIVING)
        slowest = {name: max(each[name] for each in by_rank) for name in by_rank[0]}
        for name, (call, leaf) in slowest.items():
            times[mode, name] = slowest[name]
            print(
                f"{mode:9} {name:19} {call * 1e6:6.1f} µs a call, {call / slowest[RAW].call:5.2f} "
                f"times NCCL's; {leaf * 1e6:6.2f} µs a leaf"
            )
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", nargs="+", default=[], choices=FRAMEWORKS, help="besides CuPy")
    compare(parser.parse_args().also, rounds=200)
