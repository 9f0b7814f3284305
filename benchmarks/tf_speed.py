"""Measures the TensorFlow layer on 2 ranks, beside TensorFlow's own collectives and Horovod."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tntcomm import testing

RANKS, LAUNCHES, CHAIN = 2, 3, 100


def op_cost() -> dict[str, float]:
    import numpy as np
    import tensorflow as tf
    from tf_common import median_seconds, use_one_core

    import tntcomm as tnt

    use_one_core()
    array = np.arange(256, dtype=np.float32)
    tensor = tf.constant(array)

    def chain(length: int) -> Callable[[], Any]:
        def ops(x: Any) -> Any:
            for _ in range(length):
                x = tnt.allreduce(x, "mean")
            return x

        function = tf.function(ops).get_concrete_function(tensor)
        np.testing.assert_array_equal(function(tensor), array)
        return lambda: function(tensor)

    contenders = {"one": chain(1), "many": chain(1 + CHAIN)}
    contenders["core"] = lambda: [tnt.allreduce(array, "mean") for _ in range(CHAIN)]
    seconds = median_seconds(contenders, calls=200)
    return {"op": (seconds["many"] - seconds["one"]) / CHAIN, "core": seconds["core"] / CHAIN}


def training_step() -> dict[str, float]:
    import keras
    import numpy as np
    from tf_common import median_seconds, use_one_core

    import tntcomm as tnt

    use_one_core()
    x = np.random.default_rng(tnt.get_rank()).normal(size=(512, 1024)).astype(np.float32)

    def step(optimizer: Any) -> Callable[[], Any]:
        layers = [keras.layers.Dense(1024, "relu") for _ in range(6)]
        model = keras.Sequential([keras.Input((1024,)), *layers])
        model.compile(optimizer, "mse", jit_compile=False)
        return lambda: model.train_on_batch(x, x)

    alone, together = keras.optimizers.SGD(), tnt.keras.DistributedOptimizer("sgd")
    seconds = median_seconds({"alone": step(alone), "together": step(together)}, calls=3, rounds=15)
    return {name: tnt.allreduce(value, "max") for name, value in seconds.items()}


def average_gradients(horovod: Path | None) -> dict[str, float]:
    worker = str(Path(__file__).with_name("tf_gradients.py"))
    ours = [sys.executable, "-m", "tntcomm", "run", "-n", str(RANKS), worker]
    commands = [("tntcomm", [*ours, "tntcomm"]), ("TensorFlow", [*ours, "tensorflow"])]
    if horovod:
        theirs = [f"{horovod}/bin/mpiexec", "-n", str(RANKS), f"{horovod}/bin/python", worker]
        commands += [("Horovod", [*theirs, "horovod", cycle]) for cycle in ("0", "1")]
    samples: dict[str, list[float]] = {}
    for library, command in commands * LAUNCHES:
        job = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if job.returncode:
            sys.exit(f"{library} failed:\n{job.stderr}")
        for way, seconds in json.loads(job.stdout.partition("RESULT")[2].splitlines()[0]).items():
            samples.setdefault(f"{library}, {way}", []).append(seconds)
    return {name: statistics.median(each) for name, each in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod", type=Path, help="a conda environment with Horovod and MPI")
    horovod = parser.parse_args().horovod

    cost = testing.run(op_cost, RANKS, timeout=600)[0]
    print(f"1 KiB: {cost['op'] * 1e6:.1f} µs as an op, {cost['core'] * 1e6:.1f} µs in the core")

    step = testing.run(training_step, RANKS, timeout=600)[0]
    print(
        f"training step: {step['together'] * 1e3:.0f} ms, {step['alone'] * 1e3:.0f} ms without "
        f"communication; {step['alone'] / step['together']:.0%} of the speed"
    )

    timings = average_gradients(horovod)
    print("averaging ResNet-50's gradients:")
    for name, seconds in timings.items():
        print(f"  {name:58} {seconds * 1e3:7.1f} ms {seconds / next(iter(timings.values())):5.1f}x")


if __name__ == "__main__":
    main()
