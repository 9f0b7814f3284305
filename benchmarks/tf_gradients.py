"""One rank of a job, started by `tf_speed.py`, that averages ResNet-50's gradients."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from mpi4py import MPI
from tf_common import median_seconds, use_one_core

Ways = dict[str, Callable[[list[Any]], Any]]


def tntcomm_ways() -> Ways:
    from tntcomm.tf import _gradients, allreduce

    mean = _gradients.reduction("mean", None, None)
    return {
        "in buckets, as the tape and the optimizer do": lambda xs: _gradients.combine(mean, xs, xs)[
            0
        ],
        "in one call": lambda xs: allreduce(xs, "mean"),
    }


def horovod_ways() -> Ways:
    os.environ["HOROVOD_CYCLE_TIME"] = sys.argv[2]
    import horovod.tensorflow as hvd

    hvd.init()
    return {
        f"one by one, cycle time {sys.argv[2]} ms": lambda xs: [hvd.allreduce(x) for x in xs],
        f"grouped, cycle time {sys.argv[2]} ms": hvd.grouped_allreduce,
    }


def tensorflow_ways() -> Ways:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        workers = MPI.COMM_WORLD.allgather(f"127.0.0.1:{probe.getsockname()[1]}")
    task = {"type": "worker", "index": MPI.COMM_WORLD.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def average(pack_bytes: int) -> Callable[[list[Any]], Any]:
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=pack_bytes)

        def on_replica(xs: list[Any]) -> Any:
            placed = [tf.identity(x) for x in xs]
            return tf.distribute.get_replica_context().all_reduce("MEAN", placed, options)

        return lambda xs: strategy.run(on_replica, (xs,))

    return {
        "MultiWorkerMirroredStrategy": average(0),
        "the same in 16 MiB packs": average(16 << 20),
    }


def main() -> None:
    use_one_core()
    ways = {"tntcomm": tntcomm_ways, "horovod": horovod_ways, "tensorflow": tensorflow_ways}[
        sys.argv[1]
    ]()
    shapes = [
        variable.shape
        for variable in tf.keras.applications.ResNet50(weights=None).trainable_variables
    ]
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    gradients = [tf.Variable(tf.fill(shape, i + 1.0 + rank)) for i, shape in enumerate(shapes)]

    def traced(way: Callable[[list[Any]], Any]) -> Any:
        return tf.function(lambda: way([x.read_value() for x in gradients]), autograph=False)

    functions = {name: traced(way) for name, way in ways.items()}
    for function in functions.values():
        for i, mean in enumerate(function()):
            np.testing.assert_array_equal(mean, i + 1 + (size - 1) / 2)
    seconds = median_seconds(functions, calls=3, rounds=5)
    if rank == 0:
        print("\nRESULT", json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
