"""`tnt.Model` on 2 ranks beside plain Keras on one. Each rank is confined to a core of its own."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tntcomm import testing

RANKS, ROUNDS, STEPS = 2, 15, 4
Trainer = Callable[[], float]  # returns the seconds of a step


def confine() -> None:
    """Before TensorFlow starts its threads."""
    from tf_common import use_one_core

    import tntcomm as tnt

    use_one_core()
    rank, cores = tnt.get_rank(), sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), [cores[rank % len(cores)]])


def slowest(train: Trainer) -> float:
    import tntcomm as tnt

    tnt.barrier()
    return float(tnt.allreduce(train(), "max"))


def speed_ups(serial: Trainer, contenders: dict[str, Trainer]) -> list[str]:
    """Rank 0 runs `serial` while the other sleeps. Each ratio is from neighbouring runs."""
    import tntcomm as tnt

    actions = [serial if tnt.is_master_rank() else lambda: 0.0, *contenders.values()]
    _, *rounds = (list(map(slowest, actions)) for _ in range(1 + ROUNDS))
    lines = [f"one rank: {statistics.median(each[0] for each in rounds) * 1e3:.0f} ms a step"]
    for place, name in enumerate(contenders, 1):
        ratios = [each[0] / each[place] for each in rounds]
        lines.append(
            f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        )
    return lines


def trainer(model: Any, x: Any, y: Any, loss: Any = "mse") -> Trainer:
    """Only the steps are timed: `fit` ends by waiting up to as long again for tf.data's tuner."""
    import keras

    model.compile("adam", loss, jit_compile=False)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )

    def train() -> float:
        model.fit(x, y, len(x) // STEPS, callbacks=[clock], shuffle=False, verbose=0)
        return (ends[-1] - ends[-STEPS]) / (STEPS - 1)

    return train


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


def cost_of_exactness(kind: str) -> list[str]:
    """The time of a step by default, over that with `exact=False`."""
    confine()
    import keras
    import numpy as np

    import tntcomm as tnt

    layers = keras.layers
    shape, batch = ((64,), 64) if kind == "dense" else ((16, 16, 32), 64)

    def new_model(*after: Any, exact: bool) -> Any:
        keras.utils.set_random_seed(0)
        make = (
            partial(layers.Dense, 64)
            if kind == "dense"
            else partial(layers.Conv2D, 32, 3, padding="same")
        )
        blocks = [each() for _ in range(4) for each in (make, *after, layers.ReLU)]
        return tnt.Model(keras.Sequential([keras.Input(shape), *blocks]), exact=exact)

    def own_loss(y: Any, predicted: Any) -> Any:
        return keras.ops.mean((y - predicted) ** 2, axis=-1)

    x = np.random.default_rng(0).normal(size=(STEPS * batch, *shape)).astype("f4")
    lines = []
    for title, after, loss in [
        ("four batch normalisations", [layers.BatchNormalization], "mse"),
        ("a loss of one's own", [], own_loss),
    ]:
        steps = [trainer(new_model(*after, exact=exact), x, x, loss) for exact in (True, False)]
        _, *rounds = ([slowest(step) for step in steps] for _ in range(1 + 3 * ROUNDS))
        exact, inexact = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
        lines.append(f"{kind}, {title}: {exact:.2f} ms a step, {inexact:.2f} with exact=False")
    return lines


def stored_bytes(model: Any) -> int:
    """By the variables' own buffers, as reading one of another partition would fetch it."""
    import tensorflow as tf

    variables = (*model.weights, *model.optimizer.variables)
    buffers = (
        tf.raw_ops.ReadVariableOp(resource=x._value.handle, dtype=x.dtype) for x in variables
    )
    return sum(int(tf.size(buffer)) * buffer.dtype.size for buffer in buffers)


def pipelined(kind: str) -> list[str]:
    confine()
    import keras
    import numpy as np

    import tntcomm as tnt

    shape, batch = ((512,), 2048) if kind == "dense" else ((16, 16, 64), 128)

    def new_layer() -> Any:
        if kind == "dense":
            return keras.layers.Dense(512, "tanh")
        return keras.layers.Conv2D(64, 3, padding="same", activation="tanh")

    def new_model() -> Any:
        keras.utils.set_random_seed(0)
        first, second = ([new_layer() for _ in range(4)] for _ in range(RANKS))
        return keras.Sequential(
            [keras.Input(shape), *first, tnt.keras.layers.SplitLayer(), *second]
        )

    x = np.random.default_rng(0).normal(size=(STEPS * batch, *shape)).astype("f4")
    serial, model = new_model(), tnt.Model(new_model(), micro_batches=8)
    lines = speed_ups(trainer(serial, x, x), {f"pipelined, {kind}": trainer(model, x, x)})
    if tnt.is_master_rank():
        np.testing.assert_allclose(model(x[:8]), serial(x[:8]), atol=1e-2)
    held = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: held.append(stored_bytes(model)))
    model.fit(x[:8], x[:8], callbacks=[note], verbose=0)
    most = tnt.allreduce(held[0], "max") / stored_bytes(serial)
    return [*lines, f"weights and optimizer state on the fuller rank: {most:.0%} of one rank's"]


if __name__ == "__main__":
    cases: list[Callable[[], list[str]]] = [
        partial(job, kind)
        for job in (cost_of_exactness, pipelined)
        for kind in ("convolutions", "dense")
    ]
    for case in [data_parallel, *cases]:
        print(*testing.run(case, RANKS, timeout=900)[0], sep="\n")
