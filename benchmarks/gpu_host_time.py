"""Measures the host's time for an allreduce over NCCL, beside raw NCCL. One GPU is enough.

tntcomm uses non-blocking NCCL, which it can abort safely. That starts a thread for each batch of
calls, and NCCL_COMM_BLOCKING=1 shows what the thread costs.
"""

import argparse
import functools
import importlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tntcomm as tnt
from tntcomm import testing
from tntcomm._arrays import gpu

FRAMEWORKS = {"PyTorch": "torch", "JAX": "jax"}
MANY_LEAVES = 201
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
    return lambda: tnt.allreduce(x, out=out, algorithm="nccl")


def by_raw_nccl(nccl: Any, communicator: Any, count: int) -> Call:
    x, out = new_leaves("CuPy", count), new_leaves("CuPy", count)
    options = LEAF.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, gpu.current_stream(gpu.current()).ptr

    def call() -> list[Any]:
        nccl.groupStart()
        for source, target in zip(x, out, strict=True):
            communicator.allReduce(source.data.ptr, target.data.ptr, *options)
        nccl.groupEnd()
        return out

    return call


def time_call(call: Call, calls: int) -> float:
    """Return the median time until a call returns. Only a call with JAX waits for the GPU."""
    times = []
    for _ in range(calls):
        tnt.barrier()
        started = time.perf_counter()
        total = call()
        times.append(time.perf_counter() - started)
        if not (gpu.from_dlpack(total[-1]).get() == tnt.get_size()).all():
            raise RuntimeError("wrong result on the GPU")
    return statistics.median(times)


def measure(is_blocking: bool, libraries: Sequence[str], calls: int) -> dict[str, Seconds]:
    os.environ["NCCL_COMM_BLOCKING"] = str(int(is_blocking))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    tnt.init()
    if gpu.count() < tnt.get_size():
        os.environ["NCCL_HOSTID"] = f"host-{tnt.get_rank()}"  # NCCL then lets ranks share a GPU
    makers: dict[str, Callable[[int], Call]] = {
        library + ", with out=" * has_out: functools.partial(by_tntcomm, library, has_out)
        for library in libraries
        for has_out in (False, True)
        if not (has_out and library == "JAX")
    }
    if is_blocking:  # CuPy cannot use NCCL in any other way
        nccl = importlib.import_module("cupy.cuda.nccl")
        identity = tnt.broadcast(nccl.get_unique_id() if tnt.is_master_rank() else None)
        communicator = nccl.NcclCommunicator(tnt.get_size(), identity, tnt.get_rank())
        makers["raw NCCL"] = functools.partial(by_raw_nccl, nccl, communicator)
    times = {}
    for name, make in makers.items():
        tnt.barrier(algorithm="nccl")  # tntcomm then leaves NCCL to the other communicator
        one, many = (time_call(make(count), calls) for count in (1, MANY_LEAVES))
        times[name] = Seconds(one, (many - one) / (MANY_LEAVES - 1))
    return times


def compare(frameworks: Sequence[str], calls: int) -> dict[tuple[str, str], Seconds]:
    times = {}
    for mode, timed in (("non-blocking", ["CuPy", *frameworks]), ("blocking", ["CuPy"])):
        job = functools.partial(measure, mode == "blocking", timed, calls)
        by_rank = testing.run(job, 2, timeout=120)
        for name in by_rank[0]:
            times[mode, name] = call, leaf = max(each[name] for each in by_rank)
            print(f"{mode:13} {name:19} {call * 1e6:6.1f} µs a call {leaf * 1e6:6.2f} µs a leaf")
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", nargs="+", default=[], choices=FRAMEWORKS, help="besides CuPy")
    compare(parser.parse_args().also, calls=100)
