"""`fit` equals serial training on the joined batches, with the same bits on every rank."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, optimizers
from keras.callbacks import LambdaCallback
from tf_jobs import MODES
from training import assert_equals_serial, assert_fits_as_serial, batches, fit, new_model

import tntcomm as tnt
from tntcomm.keras import DistributedOptimizer, callbacks
from tntcomm.tf import DistributedGradientTape

RANK, LAST = tnt.get_rank(), tnt.get_size() - 1
QUIET = {"shuffle": False, "verbose": 0}


@pytest.mark.exhaustive
def check_sgd_with_momentum():
    for mode in MODES:
        assert_fits_as_serial(lambda: optimizers.SGD(0.1, momentum=0.9), mode)


def check_adam():
    for mode in MODES:
        assert_fits_as_serial(lambda: optimizers.Adam(0.01), mode)


@pytest.mark.exhaustive
def check_adamw():
    for mode in MODES:
        assert_fits_as_serial(lambda: optimizers.AdamW(0.01, weight_decay=0.1), mode)


def sgd():
    return optimizers.SGD(0.1, momentum=0.5)


def dense(units, seed, **options):
    return layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed), **options)


def without_input(seed):
    return keras.Sequential([dense(4, seed, trainable=False), dense(2, seed)])


class Subclassed(keras.Model):
    def __init__(self, seed):
        super().__init__()
        self.frozen, self.head = dense(4, seed, trainable=False), dense(2, seed)

    def call(self, x):
        return self.head(self.frozen(x))


def assert_starts_from(root, make, mode, chosen=(), **options):
    models = make(root), make(RANK)
    options |= {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}
    models[0].compile(sgd(), "mse", **options)
    models[1].compile(DistributedOptimizer(sgd()), "mse", **options)
    models[0].fit(batches(3, whole=True), **QUIET)
    models[1].fit(batches(3), callbacks=list(chosen), **QUIET)
    assert_equals_serial(*(each.weights + each.optimizer.variables for each in reversed(models)))


def check_an_unbuilt_model_starts_from_the_root():
    assert_starts_from(0, Subclassed, "graph")
    assert_starts_from(LAST, without_input, "eager", [callbacks.BroadcastVariables(LAST)])


@pytest.mark.slow
def check_an_unbuilt_model_in_each_mode():
    for mode in MODES:
        assert_starts_from(0, without_input, mode, steps_per_execution=2)
        assert_starts_from(LAST, Subclassed, mode, [callbacks.BroadcastVariables(LAST)])


@pytest.mark.slow
def check_each_fit_starts_from_what_rank_0_restored():
    serial = fit(new_model(7), sgd(), batches(2, whole=True))
    with tempfile.TemporaryDirectory() as folder:
        serial.save_weights(path := Path(folder, "saved.weights.h5"))
        serial.fit(batches(2, whole=True), **QUIET)
        model = new_model(RANK)
        model.compile(DistributedOptimizer(sgd()), "mse")

        def restore(logs):
            if RANK == 0:
                model.optimizer.built or model.optimizer.build(model.trainable_weights)
                model.load_weights(path)

        for _ in range(2):
            model.fit(batches(2), callbacks=[LambdaCallback(on_train_begin=restore)], **QUIET)
            assert_equals_serial(model.weights, serial.weights)


@pytest.mark.slow
def check_the_first_train_on_batch_and_adapted_statistics():
    def trained(seed, optimizer, data):
        normalization = layers.Normalization()
        normalization.adapt(np.random.default_rng(seed).normal(size=(9, 5)))
        model = keras.Sequential([normalization, dense(2, seed)])
        model.compile(optimizer, "mse")
        for x, y in data:
            model.train_on_batch(x, y)
        return model.weights

    serial = trained(0, sgd(), batches(2, whole=True))
    assert_equals_serial(trained(RANK, DistributedOptimizer(sgd()), batches(2)), serial)


class TwoParts(keras.Model):
    """As a GAN, it has no `call`, and holds an optimizer for each part."""

    def __init__(self, seeds, wraps, mode, reads_values=False):
        super().__init__()
        self.parts = [dense(2, seed) for seed in seeds]
        self.own_optimizers = [wrap(sgd()) for wrap in wraps]
        self.reads_values = reads_values
        self.compile(run_eagerly=mode == "eager", jit_compile=mode == "xla")

    def train_step(self, data):
        x, y = data
        for part, optimizer in zip(self.parts, self.own_optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((part(x.numpy() if self.reads_values else x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"own": loss}


def plain(optimizer):
    return optimizer


@pytest.mark.slow
def check_optimizers_in_attributes():
    def trained(seeds, wraps, mode, whole=False):
        model = TwoParts(seeds, wraps, mode)
        for _ in range(2):
            model.fit(batches(2, whole=whole), callbacks=[] if whole else [averaging], **QUIET)
        return model

    averaging = callbacks.AverageMetrics()
    serial = trained([0, 0], [plain] * 2, "eager", whole=True)
    alone = fit(keras.Sequential([dense(2, RANK)]), sgd(), batches(2), "eager", epochs=2)
    for mode in MODES:
        model = trained([RANK] * 2, [DistributedOptimizer] * 2, mode)
        assert_equals_serial(model.weights, serial.weights)
        shared, local = trained([RANK] * 2, [DistributedOptimizer, plain], mode).parts
        assert_equals_serial(shared.weights, serial.parts[0].weights)
        np.testing.assert_allclose(local.get_weights()[0], alone.get_weights()[0], atol=1e-5)


@pytest.mark.slow
def check_a_step_that_only_running_can_build():
    def new(seed):
        return TwoParts([seed] * 2, [DistributedOptimizer] * 2, "eager", reads_values=True)

    serial, seeded, built = TwoParts([0, 0], [plain] * 2, "eager"), new(0), new(RANK)
    serial.fit(batches(2, whole=True), **QUIET)
    for part in built.parts:
        part.build((None, 5))
    for model in (seeded, built):
        model.fit(batches(2), **QUIET)
        assert_equals_serial(model.weights, serial.weights)
    with pytest.raises(ValueError, match=r"began apart.*Build the model"):
        new(RANK).fit(batches(2), **QUIET)


@pytest.mark.slow
def check_a_learning_rate_that_one_rank_lowers():
    lowering = [] if RANK else [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1**epoch / 9)]
    for mode in MODES:
        with pytest.raises((ValueError, tf.errors.OpError), match=r"learning rate.*alike on all"):
            fit(
                new_model(),
                DistributedOptimizer(sgd()),
                batches(2),
                mode,
                epochs=2,
                callbacks=lowering,
            )


@pytest.mark.slow
def check_weights_that_drift_apart():
    def train(optimizer, change):
        model, saved = new_model(), []
        kernel = model.weights[0]
        chosen = LambdaCallback(
            on_train_batch_end=lambda *_, **__: kernel.assign(kernel * (1 + change * RANK)),
            on_epoch_end=lambda *_: saved.append(True),
        )
        try:
            fit(model, DistributedOptimizer(optimizer), batches(3), "eager", callbacks=[chosen])
        except ValueError:
            assert not saved
            raise

    with pytest.raises(ValueError, match=r"drifted apart.*kernel.*on all ranks"):
        train(sgd(), 0.01)
    with pytest.raises(ValueError, match=r"another setting.*alike on all"):
        train(optimizers.SGD(0.1, 0.5 + RANK / 9), 0)
    train(sgd(), 1e-6)
    train(optimizers.SGD(float("nan")), 0)


def check_callbacks_with_an_optimizer_that_is_not_distributed():
    warmup = functools.partial(callbacks.LearningRateWarmup, 0.1)
    for make in (callbacks.BroadcastVariables, callbacks.AverageMetrics, warmup):
        with pytest.raises(ValueError, match=r"optimizer 'plain' is not distributed.*load_model"):
            fit(new_model(), optimizers.SGD(name="plain"), batches(1), "eager", callbacks=[make()])
    fit(new_model(), sgd(), batches(1), "eager")


class WithTape(keras.Sequential):
    def train_step(self, data):
        with DistributedGradientTape(tf.GradientTape()) as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.slow
def check_callbacks_with_a_distributed_tape_or_in_a_model():
    def chosen():
        return [callbacks.BroadcastVariables(), callbacks.AverageMetrics()]

    serial = fit(without_input(0), sgd(), batches(2, whole=True))
    model = fit(WithTape(without_input(RANK).layers), sgd(), batches(2), callbacks=chosen())
    assert_equals_serial(model.weights, serial.weights)
    with pytest.raises(ValueError, match=r"drifted apart.*DistributedGradientTape"):
        fit(WithTape([dense(2, RANK)]), sgd(), batches(2), callbacks=chosen()[1:])

    def history(model, used):
        model.compile(sgd(), "mse", metrics=[metrics.TruePositives(name="hits")])
        data = batches(2, whole=True).map(lambda x, y: (x, y > 0))
        return model.fit(data, validation_data=data, callbacks=used, **QUIET).history

    def new():
        return tnt.Model(keras.Sequential([keras.Input((5,)), dense(2, 0, activation="sigmoid")]))

    assert history(new(), chosen()) == history(new(), [])


class MeanPrediction(keras.Metric):
    """Its state is a running mean, which does not add up."""

    def __init__(self):
        super().__init__(name="mean_prediction")
        self.mean, self.rows = (self.add_weight(initializer="zeros") for _ in range(2))

    def update_state(self, y, predicted, sample_weight=None):
        self.rows.assign_add(len(predicted))
        self.mean.assign_add(tf.reduce_sum(predicted - self.mean) / self.rows)

    def result(self):
        return tf.identity(self.mean)


def check_average_metrics_on_uneven_shards():
    x = np.random.default_rng(0).normal(size=(30, 5)).astype("f4")
    y = (x[:, :1] > 0).astype("f4")

    def history(rows, optimizer, *chosen, validates=True):
        model = keras.Sequential([keras.Input((5,)), dense(1, 0, activation="sigmoid")])
        used = [metrics.AUC(20, name="auc"), metrics.TruePositives(name="hits"), MeanPrediction()]
        model.compile(optimizer, "bce", metrics=used, run_eagerly=True)
        held_out = (-x[rows], y[rows]) if validates else None
        options = {"validation_data": held_out, "validation_batch_size": 16, **QUIET}

        def meddle(epoch, logs):
            model.reset_metrics()
            logs["rank"] = RANK if chosen else LAST / 2

        chosen_too = [LambdaCallback(on_epoch_end=meddle), *chosen]
        return model.fit(x[rows], y[rows], callbacks=chosen_too, **options).history

    own = slice(2 * RANK, None if RANK == LAST else 2 * RANK + 2)
    for validates in (True, False):
        serial = history(slice(None), optimizers.SGD(0.0), validates=validates)
        optimizer = DistributedOptimizer(optimizers.SGD(0.0))
        averaged = history(own, optimizer, callbacks.AverageMetrics(), validates=validates)
        assert averaged.keys() == serial.keys()
        for name, value in serial.items():
            np.testing.assert_allclose(averaged[name], value, rtol=1e-5, err_msg=name)
