"""`tnt.Model` on 2 ranks beside plain Keras on one. Each rank is confined to a core of its own."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tntcomm import testing

RANKS, ROUNDS, STEPS = 2, 9, 4


def confine() -> None:
    """Before TensorFlow starts its threads."""
    from tf_common import use_one_core

    import tntcomm as tnt

    use_one_core()
    rank, cores = tnt.get_rank(), sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), [cores[rank % len(cores)]])


def speed_ups(serial: Callable[[], Any], contenders: dict[str, Callable[[], Any]]) -> list[str]:
    """Rank 0 runs `serial` while the other sleeps. Each ratio is from neighbouring runs."""
    import tntcomm as tnt

    def seconds(action: Callable[[], Any]) -> float:
        tnt.barrier()
        start = time.perf_counter()
        action()
        return float(tnt.allreduce(time.perf_counter() - start, "max"))

    actions = [serial if tnt.is_master_rank() else lambda: None, *contenders.values()]
    _, *rounds = (list(map(seconds, actions)) for _ in range(1 + ROUNDS))
    lines = [
        f"one rank: {statistics.median(each[0] for each in rounds) / STEPS * 1e3:.0f} ms a step"
    ]
    for place, name in enumerate(contenders, 1):
        ratios = [each[0] / each[place] for each in rounds]
        lines.append(
            f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        )
    return lines


def trainer(model: Any, x: Any, y: Any) -> Callable[[], Any]:
    model.compile("adam", "mse", jit_compile=False)
    return lambda: model.fit(x, y, len(x) // STEPS, shuffle=False, verbose=0)


def data_parallel() -> list[str]:
    confine()
    import keras
    import numpy as np

    import tntcomm as tnt

    def new_model() -> Any:
        keras.utils.set_random_seed(0)
        convolutions = [keras.layers.Conv2D(64, 3, activation="tanh") for _ in range(4)]
        head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
        return keras.Sequential([keras.Input((24, 24, 3)), *convolutions, *head])

    random = np.random.default_rng(0)
    x, y = (
        random.normal(size=(STEPS * 128, *shape)).astype("f4") for shape in ((24, 24, 3), (10,))
    )
    serial, model = new_model(), tnt.Model(new_model())
    contenders = {
        "data-parallel": trainer(model, x, y),
        "half the batch each, not communicating": trainer(new_model(), x[::RANKS], y[::RANKS]),
    }
    lines = speed_ups(trainer(serial, x, y), contenders)
    if tnt.is_master_rank():
        np.testing.assert_allclose(model(x[:8]), serial(x[:8]), atol=1e-2)
    return lines


def stored_bytes(model: Any) -> int:
    """By the variables' own buffers, as reading one of another partition would fetch it."""
    import tensorflow as tf

    variables = (*model.weights, *model.optimizer.variables)
    buffers = (
        tf.raw_ops.ReadVariableOp(resource=x._value.handle, dtype=x.dtype) for x in variables
    )
    return sum(int(tf.size(buffer)) * buffer.dtype.size for buffer in buffers)


def pipelined() -> list[str]:
    confine()
    import keras
    import numpy as np

    import tntcomm as tnt

    def new_model() -> Any:
        keras.utils.set_random_seed(0)
        halves = [[keras.layers.Dense(512, "tanh") for _ in range(4)] for _ in range(RANKS)]
        cut = tnt.keras.layers.SplitLayer()
        return keras.Sequential([keras.Input((512,)), *halves[0], cut, *halves[1]])

    x = np.random.default_rng(0).normal(size=(STEPS * 2048, 512)).astype("f4")
    serial, model = new_model(), tnt.Model(new_model(), micro_batches=8)
    lines = speed_ups(trainer(serial, x, x), {"pipelined, 8 micro-batches": trainer(model, x, x)})
    if tnt.is_master_rank():
        np.testing.assert_allclose(model(x[:8]), serial(x[:8]), atol=1e-2)
    held = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: held.append(stored_bytes(model)))
    model.fit(x[:8], x[:8], callbacks=[note], verbose=0)
    most = tnt.allreduce(held[0], "max") / stored_bytes(serial)
    return [*lines, f"weights and optimizer state on the fuller rank: {most:.0%} of one rank's"]


if __name__ == "__main__":
    for case in (data_parallel, pipelined):
        print(*testing.run(case, RANKS, timeout=900)[0], sep="\n")
