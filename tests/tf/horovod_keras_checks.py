"""Horovod's Keras module, on 3 ranks. Figures are those that Horovod 0.28.1 gives."""

import copy
import pickle
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tntcomm.compat.horovod.tensorflow as hvd_tf
import tntcomm.compat.horovod.tensorflow.keras as hvd

before_each_check = hvd.init
RANK = hvd.rank()


def new_model(optimizer, start=0.0, bias=False, **options):
    """Each weight's gradient is its input."""
    initializer = keras.initializers.Constant(start)
    layer = keras.layers.Dense(1, use_bias=bias, kernel_initializer=initializer)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, lambda _, predicted: predicted, **{"jit_compile": False} | options)
    return model


def fit(model, *callbacks):
    """Return the kernel, each batch's learning rate, and the history."""
    rates = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: rates.append(model.optimizer.learning_rate.numpy())
    )
    x = np.full((4, 1), RANK + 1.0)
    history = model.fit(x, x, batch_size=2, epochs=3, verbose=0, callbacks=[*callbacks, note])
    return model.get_weights()[0].item(), rates, history.history


def sgd(momentum=0.0, **options):
    return hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum), **options)


def check_queries_and_values():
    assert (hvd.size(), hvd.local_rank(), hvd.is_initialized()) == (3, RANK, True)
    assert hvd.allreduce(1.0 * RANK, "loss") == 1
    assert hvd.allreduce(RANK, "count", False, 2) == 6
    assert hvd.allgather([RANK], "ranks").numpy().tolist() == [0, 1, 2]
    assert hvd.broadcast(RANK, 1, "epoch") == 1
    assert hvd.reducescatter(np.arange(3.0), None, hvd.Sum) == [3 * RANK]


def check_the_optimizer_averages_and_leaves_the_broadcast_to_the_user():
    model = new_model(sgd(), start=RANK)
    with pytest.raises(ValueError, match=r"drifted apart.*on ranks \[1, 2\].*Broadcast"):
        fit(model)
    assert_allclose(model.get_weights()[0].item(), RANK - 0.4, atol=1e-6)
    summing = sgd(op=hvd.Sum, compression=hvd.Compression.fp16, name="any", num_groups=3)
    callbacks = (
        hvd.callbacks.BroadcastGlobalVariablesCallback(1),
        hvd.callbacks.MetricAverageCallback(),
    )
    weight, _, history = fit(new_model(summing, start=RANK), *callbacks)
    assert_allclose([weight, history["loss"][0]], [1 - 3.6, 2 * (1 + 0.4) / 2], atol=1e-6)


def check_backward_passes():
    for expected, averages, options in [
        (-1.2, False, {}),
        (-1.2, False, {"jit_compile": True}),
        (-0.6, True, {"run_eagerly": True}),
    ]:
        optimizer = sgd(backward_passes_per_step=2, average_aggregated_gradients=averages)
        assert_allclose(fit(new_model(optimizer, **options))[0], expected, rtol=1e-6)
        assert int(optimizer.iterations) == 6
    with pytest.raises(ValueError, match="backward_passes_per_step must be a positive integer"):
        sgd(backward_passes_per_step=0)


def check_backward_passes_with_loss_scaling_and_absent_gradients():
    inner = sgd(backward_passes_per_step=2, gradient_predivide_factor=4)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8)
    table, unused = keras.Variable(np.zeros((3, 1), "f4")), keras.Variable(1.0)

    def step(value):
        rows = tf.IndexedSlices(
            tf.fill([1, 1], 8 * value), tf.constant([RANK]), tf.constant([3, 1])
        )
        optimizer.apply([rows, None], [table, unused])

    step = tf.function(step)
    for value, expected in [(3.0, 0), (3.0, -0.2), (np.inf if RANK else 1.0, -0.2), (1.0, -0.2)]:
        step(tf.constant(value))
        assert_allclose(table.numpy(), np.full((3, 1), expected), rtol=1e-6)
    assert (float(optimizer.dynamic_scale), float(unused)) == (4, 1)


def check_local_variables():
    model = new_model(sgd(), start=RANK, bias=True)
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    for keeper in (model.optimizer, callback):
        keeper.register_local_var(model.weights[0])
    assert_allclose(fit(model, callback)[0], RANK - 0.6 * (RANK + 1) / 3, atol=1e-6)
    assert_allclose(model.get_weights()[1], [-0.6], rtol=1e-6)


def check_warmup():
    for expected, corrects in [(-5.24375, True), (-4.853125, False)]:
        warmup = hvd.callbacks.LearningRateWarmupCallback(0.3, 2, corrects, verbose=1)
        weight, rates, history = fit(new_model(sgd(0.5)), warmup)
        assert_allclose(rates, [0.15, 0.2, 0.25, 0.3, 0.3, 0.3], rtol=1e-6)
        assert_allclose([weight, *history["lr"]], [expected, 0.2, 0.3, 0.3], rtol=1e-6)


def check_schedules():
    schedule = hvd.callbacks.LearningRateScheduleCallback
    weight, rates, _ = fit(
        new_model(sgd(0.5)), schedule(0.3, lambda x: 1 / (1 + x), staircase=False)
    )
    assert_allclose([weight, *rates], [-2.9, 0.3, 0.2, 0.15, 0.12, 0.1, 0.3 / 3.5], rtol=1e-6)
    # A constant holds as Horovod's manual says; its code raises it to the epochs since the start.
    steps = schedule(0.4, 0.5, start_epoch=1, end_epoch=2), schedule(1, [0, 0, 0.3].__getitem__, 2)
    assert_allclose(fit(new_model(sgd()), *steps)[1], [0.1, 0.1, 0.2, 0.2, 0.3, 0.3], rtol=1e-6)
    decaying = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10))
    with pytest.raises(ValueError, match="follows a schedule"):
        fit(new_model(decaying), schedule(0.1, 0.5))


class Descent(keras.optimizers.SGD):
    pass


def check_load_model():
    model = new_model("sgd")
    model.compile(hvd.DistributedOptimizer(Descent(0.1), backward_passes_per_step=2), "mae")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        loaded = hvd.load_model(f"{folder}/model.keras", custom_optimizers=[Descent])
    loaded.train_on_batch(np.full((1, 1), RANK + 1.0), np.ones((1, 1)))
    assert type(loaded.optimizer) is Descent
    assert_allclose(loaded.get_weights()[0], [[0.2]], rtol=1e-6)


def check_backward_passes_count_for_each_list():
    optimizer, weights = sgd(backward_passes_per_step=2), [keras.Variable(0.0) for _ in range(2)]
    optimizer.build(weights)
    for weight in weights * 4:
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert_allclose([weight.numpy() for weight in weights], [-0.4, -0.4], rtol=1e-6)
    assert hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2) is optimizer
    with pytest.raises(ValueError, match="already distributed, with other arguments"):
        hvd.DistributedOptimizer(optimizer)


def check_the_broadcast_follows_a_later_restore_and_leaves_the_optimizer_unbuilt():
    model, built = new_model(sgd()), []
    restore = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: RANK or model.set_weights([np.full((1, 1), 5.0)]),
        on_train_batch_begin=lambda *_, **__: built.append(model.optimizer.built),
    )
    weight = fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), restore)[0]
    assert_allclose(weight, 5 - 1.2, rtol=1e-6)
    assert not built[0]


def check_a_partial_optimizer():
    model = new_model("sgd", start=RANK, run_eagerly=True)
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(1.0), local_layers=model)
    shared = keras.Variable(0.0)
    optimizer.apply(
        [tf.fill([1, 1], 6.0 * RANK), tf.constant(1.0 * RANK)], [*model.weights, shared]
    )
    assert_allclose([model.get_weights()[0].item(), shared.numpy()], [-RANK, -1], rtol=1e-6)
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="local variables cannot be copied"):
            duplicate(optimizer)


def check_a_copy_keeps_the_options_and_has_its_own_sums():
    original = sgd(backward_passes_per_step=2, op=hvd.Sum)
    for each in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), original):
        shared, local = keras.Variable(0.0), keras.Variable(0.0)
        each.register_local_var(local)
        for _ in range(3):
            each.apply([tf.constant(1.0 * RANK)] * 2, [shared, local])
        assert_allclose([shared.numpy(), local.numpy()], [-0.6, -0.2 * RANK / 3], rtol=1e-6)


def check_the_broadcast_precedes_the_first_step_of_an_unbuilt_model():
    start = keras.initializers.Constant(RANK)
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer=start)])
    model.compile(sgd(), lambda _, predicted: predicted**2 / 2)
    x = np.ones((1, 1))
    model.fit(x, x, verbose=0, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(2)])
    assert_allclose(model.get_weights()[0], [[1.8]], rtol=1e-6)


def check_learning_rates_may_differ_in_the_first_update_alone():
    optimizer, weight = sgd(backward_passes_per_step=2), keras.Variable(0.0)
    optimizer.learning_rate = 0.1 + RANK
    step = tf.function(lambda: optimizer.apply([tf.constant(1.0)], [weight]))
    for _ in range(3):
        step()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"learning rate.*alike on all"):
        step()


def check_callbacks_refuse_a_plain_optimizer():
    for callback in (
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1),
    ):
        with pytest.raises(ValueError, match="optimizer 'SGD' is not distributed"):
            fit(new_model(keras.optimizers.SGD(name="SGD"), run_eagerly=True), callback)


def check_metrics_of_uneven_shards():
    model, x = new_model(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), 1), np.ones((1, 1))
    held_out = (np.full((RANK + 1, 1), 6.0 * RANK),) * 2
    chosen = [hvd.callbacks.MetricAverageCallback()]
    history = model.fit(x, x, validation_data=held_out, verbose=0, callbacks=chosen).history
    assert history == {"loss": [1], "val_loss": [8]}


def check_a_tape_with_local_and_unused_variables_in_fit():
    class WithTape(keras.Model):
        def __init__(self):
            super().__init__()
            self.shared, self.local, self.unused = (self.add_weight((), "ones") for _ in range(3))

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = (self.shared + self.local) * RANK
            tape = hvd_tf.DistributedGradientTape(tape, gradient_predivide_factor=2)
            tape.register_local_source(self.local)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    model = WithTape()
    model.compile(keras.optimizers.SGD(0.1, weight_decay=0.5))
    fit(model, hvd.callbacks.MetricAverageCallback())
    assert model.unused.numpy() == 1
    assert len(set(hvd.allgather([model.local.numpy()]).numpy())) == 3
