"""DistributedOptimizer and the callbacks, on 2 ranks."""

import functools
import itertools
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers
from tf_jobs import MODES, compiled
from training import assert_equals_serial, assert_fits_as_serial, batches, fit, new_model

import tntcomm as tnt
from tntcomm.keras import DistributedOptimizer, callbacks, load_model

RANK = tnt.get_rank()


def trained(steps):
    return fit(new_model(), DistributedOptimizer(optimizers.Adam(0.01)), batches(steps))


@pytest.mark.exhaustive
def check_clipping_ema_and_accumulation():
    for mode, options in [
        ("graph", {"clipnorm": 0.1}),
        ("eager", {"clipvalue": 0.05}),
        ("xla", {"global_clipnorm": 0.1}),
        ("graph", {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}),
        ("graph", {"gradient_accumulation_steps": 3, "global_clipnorm": 0.1}),
        ("xla", {"gradient_accumulation_steps": 2}),
    ]:
        assert_fits_as_serial(functools.partial(optimizers.SGD, 0.1, **options), mode)


def check_other_optimizers():
    for name in ("Adafactor", "Adagrad", "Lamb", "Nadam", "RMSprop"):
        assert_fits_as_serial(functools.partial(getattr(optimizers, name), 0.01), "eager", steps=2)


@pytest.mark.slow
def check_an_overflow_on_one_rank_stops_all():
    def outside():
        return optimizers.LossScaleOptimizer(DistributedOptimizer(optimizers.SGD(0.1)))

    def inside():
        return DistributedOptimizer(optimizers.LossScaleOptimizer(optimizers.SGD(0.1)))

    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        by_compile = functools.partial(DistributedOptimizer, "sgd")
        for mode, make_optimizer in zip(
            MODES * 2, [outside, inside, by_compile, by_compile, outside, inside], strict=True
        ):
            model = new_model()
            before = model.get_weights()
            small = batches(1).map(lambda x, y: (x / 100, y / 100))
            fit(model, make_optimizer(), small.map(lambda x, y: (x, y * 1e9**RANK)), mode)
            assert model.optimizer.dynamic_scale.numpy() == model.optimizer.initial_scale / 2
            assert all(map(np.array_equal, model.get_weights(), before))
            model.fit(small, shuffle=False, verbose=0)
            assert not np.array_equal(model.get_weights()[0], before[0])
            assert_equals_serial(model.weights, model.weights)
    finally:
        keras.mixed_precision.set_global_policy("float32")


def check_loss_scaling_alone_stays_local():
    variable = keras.Variable(1.0)
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(1.0), initial_scale=2.0)
    DistributedOptimizer("sgd")
    optimizer.apply([tf.constant(2.0 * RANK)], [variable])
    assert variable.numpy() == 1 - RANK


def steps_equal_serial(mode, make_optimizer, losses):
    """`losses[step][rank]` maps the variables to a loss. Serial training takes their mean."""

    def train(optimizer, ranks, mode):
        start = np.linspace(1, 2, 10, dtype="f4").reshape(5, 2)
        variables = [keras.Variable(x) for x in (start, start, np.float32(1), start[0])]

        def step(by_rank):
            with tf.GradientTape() as tape:
                loss = sum(by_rank[rank](*variables) for rank in ranks) / len(ranks)
            optimizer.apply(tape.gradient(loss, variables), variables)

        for by_rank in losses:
            compiled(functools.partial(step, by_rank), mode)()
        return variables + optimizer.variables

    serial = train(make_optimizer(), [0, 1], "eager")
    assert_equals_serial(train(DistributedOptimizer(make_optimizer()), [RANK], mode), serial, 1e-6)


def everything(table, matrix, scalar, vector):
    return tf.reduce_sum(table**2) + tf.reduce_sum(matrix**3) + scalar**2 + tf.reduce_sum(vector**2)


def vector_alone(table, matrix, scalar, vector):
    return tf.reduce_sum(vector**2)


def lookup(rows):
    def loss(table, matrix, scalar, vector):
        looked_up = tf.gather(table.value, tf.constant(rows, tf.int32))
        return tf.reduce_sum(looked_up**2) + tf.reduce_sum(matrix**2) + tf.reduce_sum(vector**2)

    return loss


STATEFUL = [
    lambda: optimizers.AdamW(0.1, weight_decay=0.1, global_clipnorm=1.0),
    lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1, momentum=0.9), initial_scale=4.0),
]


@pytest.mark.exhaustive
def check_variables_unused_on_one_rank_or_on_all():
    losses = [[everything] * 2, [everything, vector_alone], [vector_alone] * 2]
    for mode, make_optimizer in itertools.product(MODES, STATEFUL):
        steps_equal_serial(mode, make_optimizer, losses)


@pytest.mark.exhaustive
def check_embeddings():
    first = lookup([0, 1, 1])
    losses = [[first, lookup([2])], [first, lookup([])], [first, vector_alone], [first, everything]]
    for make_optimizer in [lambda: optimizers.Adam(0.1), *STATEFUL]:
        for mode in MODES[:2]:
            steps_equal_serial(mode, make_optimizer, losses)
        steps_equal_serial("xla", make_optimizer, [[first, lookup([2, 1, 4])]])


def check_a_model_with_an_embedding():
    def new(optimizer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(6, 2)])
        model.compile(optimizer, "mse", jit_compile=False)
        return model

    rows, targets = np.array([0, 1, 1, 2, 1, 5]), np.ones((6, 2))
    serial, model = new(optimizers.Adam(0.1)), new(DistributedOptimizer(optimizers.Adam(0.1)))
    for _ in range(3):
        serial.train_on_batch(rows, targets)
        model.train_on_batch(np.split(rows, 2)[RANK], targets[:3])
    assert_equals_serial(model.weights, serial.weights)


def check_different_starting_weights_do_not_drift():
    serial = fit(new_model(), "adam", batches(2, whole=True), "eager")
    for mode in MODES:
        model = fit(new_model(seed=RANK), DistributedOptimizer("adam"), batches(2), mode)
        assert_equals_serial(model.weights, serial.weights)
    scaled = DistributedOptimizer(optimizers.LossScaleOptimizer(optimizers.Adam(), 2.0))
    model = fit(new_model(seed=RANK), scaled, batches(2), "eager")
    assert_equals_serial(model.weights, new_model().weights, tolerance=0.01)


def check_learning_rates_that_differ_in_a_custom_loop():
    for mode in MODES:
        optimizer, variable = DistributedOptimizer(optimizers.SGD(1.0 + RANK)), keras.Variable(0.0)
        step = compiled(functools.partial(optimizer.apply, [tf.constant(1.0)], [variable]), mode)
        step()  # it broadcasts the rate
        optimizer.learning_rate = 1.0 + RANK
        with pytest.raises((ValueError, tf.errors.OpError), match=r"learning rate.*alike on all"):
            step()
        optimizer.learning_rate = 1.0 + RANK * 1e-7
        step()
        assert variable.numpy() == pytest.approx(-2)


def check_saving_and_resuming():
    with tempfile.TemporaryDirectory() as folder:
        trained(2).save(Path(folder, "model.keras"))
        model = load_model(Path(folder, "model.keras"))
    model.fit(batches(2, first=2), shuffle=False, verbose=0)
    assert_equals_serial(model.weights, trained(4).weights, tolerance=0)


def check_wrapping_twice_and_bad_arguments():
    optimizer = DistributedOptimizer(DistributedOptimizer("sgd", op="sum"), op="sum")
    optimizer.learning_rate = 1.0
    variable = keras.Variable(0.0)
    optimizer.apply_gradients([(tf.constant(1.0), variable)])
    optimizer.apply([tf.constant(1.0)])
    assert variable.numpy() == -4
    for arguments, error, message in [
        ({"optimizer": optimizer}, ValueError, "already distributed"),
        ({"optimizer": optimizers.SGD}, TypeError, "must be a Keras 3 optimizer"),
        ({"optimizer": "sgd", "compression": "int8"}, ValueError, "compression must be"),
    ]:
        with pytest.raises(error, match=message):
            DistributedOptimizer(**arguments)


def check_broadcast_variables_callback():
    def frozen(seed):
        model = new_model(seed)
        model.layers[0].trainable = False
        return model

    serial = fit(frozen(1), optimizers.Adam(0.01), batches(3, whole=True))
    optimizer, first = (
        DistributedOptimizer(optimizers.Adam(0.01)),
        [callbacks.BroadcastVariables(1)],
    )
    assert_equals_serial(
        fit(frozen(RANK), optimizer, batches(3), callbacks=first).weights, serial.weights
    )

    keras.utils.set_random_seed(RANK)
    unbuilt = keras.Sequential([keras.layers.Dense(3, trainable=False), keras.layers.Dense(2)])
    fit(unbuilt, DistributedOptimizer("adam"), batches(2), callbacks=first)
    assert_equals_serial(unbuilt.weights, unbuilt.weights)


def check_average_metrics_callback():
    def history(optimizer, whole, *used):
        data = batches(3, whole=whole)
        return fit(
            new_model(), optimizer, data, epochs=2, validation_data=data, callbacks=list(used)
        ).history.history

    averaged = history(DistributedOptimizer("sgd"), False, callbacks.AverageMetrics())
    assert averaged == {key: pytest.approx(x, abs=1e-5) for key, x in history("sgd", True).items()}


def check_warmup_callback():
    def rates(data, **options):
        seen, model = [], new_model()
        record = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: seen.append(
                float(model.optimizer.learning_rate)
            )
        )
        warmup = callbacks.LearningRateWarmup(0.08, warmup_epochs=2)
        fit(
            model,
            DistributedOptimizer("sgd"),
            data,
            epochs=3,
            callbacks=[warmup, record],
            **options,
        )
        return seen

    assert rates(batches(2)) == pytest.approx([0.04, 0.05, 0.06, 0.07, 0.08, 0.08])
    assert rates(batches(2), initial_epoch=1) == pytest.approx([0.06, 0.07, 0.08, 0.08])
    with pytest.raises(ValueError, match="steps_per_epoch"):
        rates(batches(2).filter(lambda x, y: True))
