"""Simulates releases of Keras and TensorFlow that bypass a wrapped function. On 3 ranks."""

import contextlib
import importlib
import inspect
import re
import tempfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from serial import assert_same_fit, dense, pair, samples
from tensorflow.python.client import session
from tensorflow.python.ops import gradients_util

import tntcomm as tnt
from tntcomm.keras import DistributedOptimizer, _backend, _hooks, _private, _tally
from tntcomm.keras._pipelining import private as pipelining

X, Y = samples(7)
ONE_BATCH = {"epochs": 1, "shuffle": False}


@contextlib.contextmanager
def refused(name):
    versions = re.escape(f"TensorFlow {tf.__version__} with Keras {keras.__version__}")
    with pytest.raises(RuntimeError, match=f"{versions} did not call `{name}`.*upgrade tntcomm"):
        yield


def bypassing(owner, name):
    """Keras then calls its own function, which tntcomm believes that it has wrapped."""
    _hooks.install()
    return mock.patch.object(owner, name, inspect.unwrap(getattr(owner, name)))


def trained(make=dense, mode="graph", **options):
    model = pair(make, mode, **options)[1]
    model.train_on_batch(X, Y)
    return model


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.objective(data[1], self(data[0], training=True))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"own": loss}


def own_step(objective):
    def make():
        model = OwnStep([keras.Input((5,)), layers.Dense(2)])
        vars(model)["objective"] = objective
        return model

    return make


def squared_error(y, predicted, sample_weight=None):
    return tf.reduce_mean((y - predicted) ** 2)


def check_the_functions_that_every_step_needs():
    for owner, name, mode in [
        (_private.losses, "reduce_weighted_values", "graph"),
        (_private.losses, "reduce_weighted_values", "eager"),
        (keras.metrics.Mean, "update_state", "eager"),
        (_private.Variable, "assign", "eager"),
    ]:
        with bypassing(owner, name), refused(name):
            trained(mode=mode)
    unmerged = mock.patch.object(_tally.Tally, "watching", return_value=contextlib.nullcontext())
    with unmerged, refused("result"):
        trained(mode="eager")


def check_losses():
    name = "reduce_weighted_values"
    with bypassing(_private.losses, name), refused(name):
        trained(own_step(keras.losses.MeanSquaredError("sum")))
    reduced_elsewhere = mock.patch.object(
        _private.CompileLoss, "__call__", staticmethod(squared_error)
    )
    with reduced_elsewhere, refused(name):
        trained(mode="eager")


def check_steps_that_need_no_reduction_of_keras_still_run():
    class OwnReduction(keras.Loss):
        __call__ = staticmethod(squared_error)

    def with_added_loss():
        layer = layers.Dense(2, use_bias=False, kernel_regularizer="l2")
        return keras.Sequential([keras.Input((5,)), layer])

    with bypassing(_private.losses, "reduce_weighted_values"):
        assert_same_fit(*pair(own_step(squared_error), "eager"), X, Y, **ONE_BATCH)
        assert_same_fit(*pair(dense, "eager", loss=OwnReduction()), X, Y, **ONE_BATCH)
        assert_same_fit(*pair(with_added_loss, "eager", loss=None), X, **ONE_BATCH)


def check_each_loss_with_a_call_of_its_own_is_weighted():
    """Keras's sparse focal loss imports the function that reduces it by name."""
    kinds = [
        x for x in vars(keras.losses).values() if isinstance(x, type) and "__call__" in vars(x)
    ]
    kinds.remove(keras.Loss)
    for kind in (*kinds, keras.losses.SparseCategoricalCrossentropy):
        models = pair(dense, "eager", loss=kind(from_logits=True, reduction="sum"))
        assert_same_fit(*models, X, np.arange(7) % 2, **ONE_BATCH)


def check_a_callbacks_assignment():
    def set_weights(layer, weights):
        for variable, value in zip(layer.weights, weights, strict=True):
            variable.value.assign(value)

    with mock.patch.object(keras.Layer, "set_weights", set_weights), refused("assign"):
        trained(mode="eager")


def check_synchronized_normalization():
    layer = tnt.keras.layers.SyncBatchNormalization()
    with bypassing(layers.BatchNormalization, "_moments"):
        assert layer(X).shape == X.shape
        with refused("_moments"):
            layer(X, training=True)
        with refused("_moments"):
            trained(lambda: dense(layers.BatchNormalization(synchronized=True)))


def apply_gradients_without_apply(optimizer, pairs):
    inspect.unwrap(type(optimizer).apply)(optimizer, *map(list, zip(*pairs, strict=True)))


def check_optimizers():
    def scaled():
        return optimizers.LossScaleOptimizer(optimizers.SGD())

    with mock.patch.object(optimizers.Optimizer, "apply_gradients", apply_gradients_without_apply):
        for make, name in [
            (optimizers.SGD, "Optimizer.apply"),
            (scaled, "LossScaleOptimizer.apply"),
        ]:
            with refused(name):
                DistributedOptimizer(make()).apply_gradients([(tf.ones([]), keras.Variable(0.0))])
            with refused(name):
                trained(own_step(squared_error), optimizer=make)


def check_looking_for_overflows_oneself_is_allowed():
    optimizer = optimizers.LossScaleOptimizer(DistributedOptimizer(optimizers.SGD(1.0)), 1.0)
    gradients, weight = [tf.constant(1.0 * tnt.get_rank())], keras.Variable(0.0)
    assert optimizer.check_finite(gradients)
    optimizer.apply(gradients, [weight])
    optimizer.inner_optimizer.apply(gradients, [weight])
    assert weight.numpy() == -2


def check_updates_of_gradients_that_may_be_absent():
    def update_through_the_class(optimizer, gradients, variables, rate):
        for gradient, variable in zip(gradients, variables, strict=True):
            type(optimizer).update_step(optimizer, gradient, variable, rate)

    class Undecayed(optimizers.SGD):
        _apply_weight_decay = property(lambda self: lambda variables: None)

    def step(optimizer):
        weights = [keras.Variable(0.0), keras.Variable(0.0)]
        DistributedOptimizer(optimizer).build(weights)
        tf.function(lambda: optimizer.apply([tf.ones([]), None], weights))()

    direct = mock.patch.object(optimizers.SGD, "_backend_update_step", update_through_the_class)
    with direct, refused("optimizer.update_step"):
        step(optimizers.SGD())
    with refused("_apply_weight_decay"):
        step(Undecayed(weight_decay=0.1))


def check_pipelines():
    def cut():
        return dense(tnt.keras.layers.SplitLayer(), layers.Dense(3), tnt.keras.layers.SplitLayer())

    with mock.patch.object(pipelining, "clip_with"), refused("_clip_gradients"):
        trained(cut, optimizer=lambda: optimizers.SGD(global_clipnorm=0.1))
    with mock.patch.object(keras.Model, "losses", []), refused("_losses_override"):
        trained(cut)


def check_an_old_keras_is_refused():
    old = mock.patch.object(keras, "__version__", "3.13.2")
    with old, pytest.raises(ImportError, match=r"needs Keras 3\.14 or .*, not 3\.13\.2: pip"):
        importlib.reload(_backend)


def check_backups():
    model = pair(dense, "eager")[1]
    kind = keras.callbacks.BackupAndRestore
    direct = mock.patch.object(kind, "on_epoch_end", lambda self, *_: kind._save_model(self))
    with tempfile.TemporaryDirectory() as folder, direct, refused("_save_model"):
        model.fit(X, Y, callbacks=[kind(folder)], verbose=0, **ONE_BATCH)


def taped(function):
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(function)(x)
    return tape.gradient(y, x)


def check_the_gradient_of_a_function():
    def nested(x):
        return tf.function(lambda y: tnt.tf.allreduce(y))(x)

    assert taped(nested) == 3
    with bypassing(gradients_util, "_GradientsHelper"):
        assert taped(lambda x: 2 * x) == 2
        for function in (lambda x: tnt.tf.allreduce(x), nested):
            with refused("_GradientsHelper"):
                taped(function)


def check_collectives_in_a_custom_gradient_alone_all_run():
    @tf.custom_gradient
    def identity(x):
        def gradient(upstream):
            tnt.tf.allreduce(tf.ones(2))
            return tnt.tf.allreduce(upstream)

        return tf.identity(x), gradient

    if tnt.get_rank():
        assert taped(lambda x: identity(x)) == 3
    else:
        assert tnt.allreduce(np.ones(2, "f4")).tolist() == [3, 3]
        assert tnt.allreduce(np.float32(1)) == 3


def check_sessions():
    with tf.Graph().as_default():
        total = tnt.tf.allreduce(tf.constant(1.0))
        with tf.compat.v1.Session() as working:
            assert (working.run([]), working.run(total)) == ([], 3)
        other = tf.compat.v1.Session()
        with other, bypassing(session.BaseSession, "_do_run"), refused("_do_run"):
            other.run(total)
