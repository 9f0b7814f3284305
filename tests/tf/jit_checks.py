"""Keras's choice of XLA, on 2 ranks. The GPU is pretended: every op runs on the CPU."""

import contextlib
import copy
import tempfile
from pathlib import Path
from unittest import mock

import keras
import pytest
import tensorflow as tf
from keras import layers, optimizers
from serial import assert_close, assert_same_fit, dense, samples
from training import assert_equals_serial, batches, fit, new_model

import tntcomm as tnt
import tntcomm.compat.horovod.tensorflow as hvd
import tntcomm.compat.horovod.tensorflow.keras as hvd_keras
from tntcomm.compat import tarantella
from tntcomm.keras import DistributedOptimizer, load_model
from tntcomm.keras.layers import SyncBatchNormalization


@contextlib.contextmanager
def pretended_gpu():
    def listing(device_type=None):
        kinds = [kind for kind in ("CPU", "GPU") if device_type in (None, kind)]
        return [tf.config.PhysicalDevice(f"/physical_device:{kind}:0", kind) for kind in kinds]

    with mock.patch.multiple(
        "tensorflow.config", list_physical_devices=listing, get_visible_devices=listing
    ):
        yield


def sgd():
    return optimizers.SGD(0.1)


def compiled(optimizer, model=None, **options):
    model = model or new_model()
    model.compile(optimizer, "mse", **options)
    return model


def assert_trains(model, serial=None, tolerance=1e-5):
    serial = serial or fit(new_model(), sgd(), batches(2, whole=True), "eager")
    model.fit(batches(2), shuffle=False, verbose=0)
    assert_equals_serial(model.weights, serial.weights, tolerance)
    return serial


def assert_refuses(model):
    with pytest.raises(ValueError, match="on the CPU alone; pass jit_compile=False"):
        model.fit(batches(1), shuffle=False, verbose=0)


@pretended_gpu()
def check_the_default_trains_evaluates_and_predicts():
    model, data = compiled(DistributedOptimizer(sgd())), batches(1)
    serial = assert_trains(model)
    assert model.jit_compile is False
    assert_close(model.evaluate(data, verbose=0), serial.evaluate(data, verbose=0))
    assert_close(model.predict(data, verbose=0), serial.predict(data, verbose=0))


@pretended_gpu()
def check_asking_for_xla_is_refused():
    assert_refuses(compiled(DistributedOptimizer(sgd()), jit_compile=True))
    model = compiled(DistributedOptimizer(sgd()))
    model.compile(model.optimizer, "mse", None, None, None, False, 1, True)
    assert_refuses(model)
    assert not compiled(model.optimizer, model).jit_compile


def check_other_models_keep_the_choice_of_keras():
    distributed = compiled(DistributedOptimizer(sgd()), jit_compile=True)
    assert copy.deepcopy(distributed).jit_compile
    assert not compiled(sgd()).jit_compile
    with pretended_gpu():
        model = compiled(sgd(), dense(layers.BatchNormalization(synchronized=True)))
        assert model.jit_compile is model.get_compile_config()["jit_compile"] is True
        assert not compiled(sgd(), jit_compile=False).jit_compile
        assert not compiled(DistributedOptimizer(sgd()), distributed).jit_compile
        assert compiled(sgd(), distributed).jit_compile


@pytest.mark.slow
@pretended_gpu()
def check_every_kind_of_optimizer():
    hvd.init()
    for optimizer in [
        hvd.DistributedOptimizer(sgd()),
        hvd_keras.DistributedOptimizer(sgd()),
        hvd_keras.PartialDistributedOptimizer(sgd(), local_layers=new_model().layers[:1]),
        tarantella.optimizers.Optimizer(sgd()),
        optimizers.LossScaleOptimizer(DistributedOptimizer(sgd())),
        DistributedOptimizer(optimizers.LossScaleOptimizer(sgd())),
    ]:
        assert_trains(compiled(optimizer))
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = compiled(DistributedOptimizer(sgd()))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert isinstance(model.optimizer, optimizers.LossScaleOptimizer)
    assert_trains(model, tolerance=1e-3)


@pretended_gpu()
def check_an_optimizer_distributed_after_compile():
    assigned, changed = compiled("adam"), compiled(sgd())
    assigned.optimizer = DistributedOptimizer(sgd())
    DistributedOptimizer(changed.optimizer)
    assert_trains(changed, assert_trains(assigned))


@pretended_gpu()
def check_optimizers_held_elsewhere_in_the_model():
    for hold in (lambda x: x, lambda x: [x], lambda x: {"a": x}, lambda x: compiled(x)):
        model = compiled(None, keras.Model())
        assert model.jit_compile
        model.held = hold(DistributedOptimizer(sgd()))
        model.make_train_function()
        assert not model.jit_compile


@pretended_gpu()
def check_synchronized_normalization():
    def new(kind):
        """The ranks' statistics agree even though their optimizers are plain."""
        return keras.Sequential([keras.Input((5,)), keras.Sequential([kind()]), layers.Dense(2)])

    hvd.init()
    serial = fit(new(layers.BatchNormalization), sgd(), batches(2, whole=True), "eager")
    for kind in (SyncBatchNormalization, hvd.SyncBatchNormalization):
        model = compiled(sgd(), new(kind))
        model.fit(batches(2), shuffle=False, verbose=0)
        assert_equals_serial(model.non_trainable_weights, serial.non_trainable_weights)
    assert_refuses(compiled(sgd(), new(SyncBatchNormalization), jit_compile=True))


def check_loaded_and_copied_models():
    with tempfile.TemporaryDirectory() as folder:
        plain, distributed = Path(folder, "plain.keras"), Path(folder, "distributed.keras")
        with pretended_gpu():
            original, configured = compiled(sgd()), new_model()
            original.optimizer.build(original.trainable_weights)
            original.save(plain)
            serial = assert_trains(load_model(plain))
            assert_trains(hvd_keras.load_model(plain), serial)
            configured.compile_from_config(original.get_compile_config())
            DistributedOptimizer(configured.optimizer)
            configured.save(distributed)
            assert_trains(copy.deepcopy(configured), serial)
            assert_trains(configured, serial)
            assert keras.saving.load_model(distributed).jit_compile


@pytest.mark.slow
@pretended_gpu()
def check_model():
    x, y = samples(6)
    keras.utils.set_random_seed(0)
    serial = compiled(sgd(), dense(layers.BatchNormalization()), jit_compile=False)
    keras.utils.set_random_seed(0)
    model = compiled(sgd(), tnt.Model(dense(SyncBatchNormalization())))
    assert_same_fit(serial, model, x, y, shuffle=False)
    assert_close(model.evaluate(x, y, verbose=0), serial.evaluate(x, y, verbose=0))
    assert_close(model.predict(x, verbose=0), serial.predict(x, verbose=0))
