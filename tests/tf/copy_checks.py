"""A copy communicates as its original does, or the copying raises. On 3 ranks."""

import copy
import json
import pickle
import tempfile

import cloudpickle
import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml
from keras.optimizers import SGD, LossScaleOptimizer

import tntcomm as tnt
from tntcomm.keras import DistributedOptimizer, callbacks
from tntcomm.keras.layers import SyncBatchNormalization

RANK = tnt.get_rank()
IN_THIS_PROCESS = [
    copy.copy,
    copy.deepcopy,
    lambda x: copy.deepcopy(copy.deepcopy({"held": x}))["held"],
]
PICKLING = [lambda x: pickle.loads(pickle.dumps(x)), lambda x: pickle.loads(cloudpickle.dumps(x))]
BY_CONFIG = [
    lambda x: type(x).from_config(x.get_config()),
    lambda x: type(x).from_config(copy.deepcopy(x.get_config())),
    lambda x: keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(x)),
]


def descent(optimizer, variables=None):
    """Return how far one step moves a weight whose gradient is the rank."""
    variables = variables or [keras.Variable(0.0)]
    before = variables[0].numpy()
    gradients = [optimizer.scale_loss(tf.fill(x.shape, 1.0 * RANK)) for x in variables]
    optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return pytest.approx(np.mean(before - variables[0].numpy()), abs=1e-5)


def is_synchronized(layer):
    """Alone, a rank normalises its one row to zero."""
    return np.abs(tnt.allgather(layer(tf.constant([[1.0 * RANK]]), training=True))).max() > 1


def compiled_model(optimizer):
    model = keras.Sequential([keras.Input((1,)), SyncBatchNormalization()])
    model.compile(optimizer, "mse")
    return model


def check_optimizers():
    for make, expected in [
        (lambda: DistributedOptimizer(SGD(1.0), op="sum"), 3),
        (lambda: DistributedOptimizer(LossScaleOptimizer(SGD(1.0))), 1),
        (lambda: LossScaleOptimizer(DistributedOptimizer(SGD(1.0))), 1),
        (lambda: SGD(1.0), RANK),
    ]:
        original = make()
        for duplicate in IN_THIS_PROCESS + PICKLING + BY_CONFIG:
            other = duplicate(original)
            assert (descent(other), type(other), type(other.name)) == (
                expected,
                type(original),
                str,
            )
        assert not original.built


def check_compiled_models():
    original = compiled_model("sgd")
    original.optimizer.learning_rate = 1.0
    DistributedOptimizer(original.optimizer)
    for duplicate in [*IN_THIS_PROCESS, *PICKLING, keras.models.clone_model]:
        model = duplicate(original)
        assert is_synchronized(model)
        assert descent(model.optimizer, model.trainable_weights) == 1


def check_layers():
    for duplicate in IN_THIS_PROCESS + PICKLING + BY_CONFIG:
        assert is_synchronized(duplicate(SyncBatchNormalization()))
    adopted = tnt.Model(compiled_model("sgd"))
    assert not is_synchronized(copy.deepcopy(adopted.local))


def check_a_group_is_kept_or_refused():
    with tnt.Group().split(RANK > 0) as group:
        original = DistributedOptimizer(SGD(1.0), group=group)
        for duplicate in IN_THIS_PROCESS + BY_CONFIG:
            assert descent(duplicate(original)) == (1.5 if RANK else 0)
        for each in (original, compiled_model(original), SyncBatchNormalization(group=group)):
            with pytest.raises(TypeError, match="group of its own cannot be pickled"):
                pickle.dumps(each)


def check_files_hold_plain_objects():
    original = compiled_model(DistributedOptimizer(SGD(1.0)))
    with tempfile.TemporaryDirectory() as folder:
        original.save(f"{folder}/model.keras")
        loaded = keras.saving.load_model(f"{folder}/model.keras")
    assert not is_synchronized(loaded)
    assert descent(loaded.optimizer, loaded.trainable_weights) == RANK
    assert descent(SGD.from_config(json.loads(json.dumps(original.optimizer.get_config())))) == RANK


def check_a_config_is_plain_data_and_its_optimizer_may_be_wrapped_anew():
    config = DistributedOptimizer(SGD(1.0)).get_config()
    for dump in (yaml.safe_dump, yaml.dump):
        assert yaml.safe_load(dump(config)) == config
    assert descent(DistributedOptimizer(SGD.from_config(config), op="sum")) == 3


def check_tapes_and_callbacks():
    for duplicate in IN_THIS_PROCESS + PICKLING:
        with pytest.raises(TypeError, match="wrap another tape"):
            duplicate(tnt.tf.DistributedGradientTape(tf.GradientTape()))
        logs = {"loss": RANK}
        duplicate(callbacks.AverageMetrics()).on_epoch_end(0, logs)
        assert logs == {"loss": 1}
