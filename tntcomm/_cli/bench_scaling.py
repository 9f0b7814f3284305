"""Measures how allreduce's time and memory grow with its value, on every rank of a job."""

import statistics
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tntcomm as tnt
from tntcomm._cli.bench_speed import largest, slowest

_MIB = 1 << 20


class Figure(NamedTuple):
    name: str
    value: float
    unit: str


def _resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _verified(x: Any, algorithm: str) -> Any:
    """Reduce a value made of ones."""
    result = tnt.allreduce(x, algorithm=algorithm)
    for leaf in result.values() if isinstance(result, dict) else [result]:
        if not leaf.min() == leaf.max() == tnt.get_size():
            raise RuntimeError("wrong result")
    return result


def _seconds(x: Any, algorithm: str, out: Any = None, calls: int = 1, rounds: int = 7) -> float:
    timer = timeit.Timer(lambda: tnt.allreduce(x, out=out, algorithm=algorithm))
    return statistics.median(slowest(timer, calls) for _ in range(rounds))


def _extra_memory(algorithm: str) -> float:
    """Run this first, as the peak never falls."""
    before = _resident_mib("VmRSS")
    _verified(np.ones(1024 * _MIB // 4, np.float32), algorithm)
    return largest(_resident_mib("VmHWM") - before - 2 * 1024)


def _leak(algorithm: str, calls: int) -> float:
    def call_with_changing_shapes(numbers: range) -> float:
        for number in numbers:
            x = {f"leaf{number}": np.ones((number % 37 + 1, number % 101 + 1)), "step": number}
            tnt.allreduce(x, algorithm=algorithm)
        return _resident_mib("VmRSS")

    settled = call_with_changing_shapes(range(calls, calls + calls // 10))
    return largest(call_with_changing_shapes(range(calls)) - settled)


def _time_per_leaf(algorithm: str) -> list[Figure]:
    """The sizes take turns, so that a change in the machine's speed meets both."""
    samples: dict[int, list[float]] = {1_000: [], 100_000: []}
    dicts = {n: {f"layer{i}": np.ones(16, np.float32) for i in range(n)} for n in samples}
    for count in [*samples] * 7:
        _verified(dicts[count], algorithm)
        samples[count].append(_seconds(dicts[count], algorithm, calls=100_000 // count, rounds=3))
    return [
        Figure(f"time per leaf in a dict of {count:,}", statistics.median(each) / count * 1e9, "ns")
        for count, each in samples.items()
    ]


def measure(algorithm: str) -> list[Figure]:
    tnt.barrier()
    figures = [Figure("memory beyond input and result, 1 GiB", _extra_memory(algorithm), "MiB")]
    for mib in (64, 640):
        x = np.ones(mib * _MIB // 4, np.float32)
        for name, out in (("out=", _verified(x, algorithm)), ("fresh", None)):
            seconds = _seconds(x, algorithm, out)
            figures.append(Figure(f"time per MiB at {mib} MiB, {name}", seconds / mib * 1e6, "µs"))
    figures += _time_per_leaf(algorithm)
    growth = _leak(algorithm, 100_000) * 1024
    return [*figures, Figure("memory growth over 100,000 calls of changing shapes", growth, "KiB")]
