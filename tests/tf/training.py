"""A small model, trained on each rank's share of the batches or alone on whole ones."""

import keras
import numpy as np
import tensorflow as tf

import tntcomm as tnt

SHARE = 4


def new_model(seed=0, dtype=None):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(8, "tanh", dtype=dtype), keras.layers.Dense(2, dtype=dtype)]
    return keras.Sequential([keras.Input((5,)), *layers])


def batches(steps, *, whole=False, first=0):
    rank, size = tnt.get_rank(), tnt.get_size()
    samples = (
        np.random.default_rng(1).normal(size=(first + steps, size, SHARE, 7)).astype("f4")[first:]
    )
    chosen = samples.reshape(steps, -1, 7) if whole else samples[:, rank]
    return tf.data.Dataset.from_tensor_slices((chosen[..., :5], chosen[..., 5:]))


def fit(model, optimizer, data, mode="graph", **options):
    model.compile(optimizer, "mse", run_eagerly=mode == "eager", jit_compile=mode == "xla")
    model.fit(data, shuffle=False, verbose=0, **options)
    return model


def assert_equals_serial(variables, serial_variables, tolerance=1e-5):
    weights, expected = ([x.numpy() for x in each] for each in (variables, serial_variables))
    for own, serial, root in zip(weights, expected, tnt.broadcast(weights), strict=True):
        np.testing.assert_allclose(own, serial, rtol=0, atol=tolerance)
        assert own.tobytes() == root.tobytes()


def assert_fits_as_serial(make_optimizer, mode, steps=6):
    serial = fit(new_model(), make_optimizer(), batches(steps, whole=True), mode)
    model = fit(new_model(), tnt.keras.DistributedOptimizer(make_optimizer()), batches(steps), mode)
    assert np.abs(serial.get_weights()[0] - new_model().get_weights()[0]).max() > 1e-3
    assert_equals_serial(
        model.weights + model.optimizer.variables, serial.weights + serial.optimizer.variables
    )
