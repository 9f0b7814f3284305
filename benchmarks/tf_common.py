"""What the TensorFlow benchmarks share. It also runs in Horovod's environment, on Python 3.9."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import tensorflow as tf


def use_one_core() -> None:
    """Each rank has one. Two inter-op threads let communication overlap with computation."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(2)


def median_seconds(
    contenders: dict[str, Callable[[], object]], calls: int, rounds: int = 9
) -> dict[str, float]:
    """Time the contenders in turn. The untimed first call of a round brings the ranks together."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            function()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in samples.items()}
