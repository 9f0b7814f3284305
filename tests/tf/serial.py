"""Does the same to a plain Keras model and to a tnt.Model, and compares."""

import keras
import numpy as np

import tntcomm as tnt


def samples(count, *widths, seed=1):
    random = np.random.default_rng(seed)
    return [random.normal(size=(count, width)).astype("f4") for width in widths or (5, 2)]


def dense(*middle, outputs=2):
    hidden = keras.layers.Dense(4, "tanh")
    return keras.Sequential([keras.Input((5,)), hidden, *middle, keras.layers.Dense(outputs)])


def pair(make, mode="graph", *, wrap=tnt.Model, optimizer=None, **compiling):
    """Only rank 0's distributed model starts from the serial one's weights."""
    models = []
    for seed in (0, tnt.get_rank()):
        keras.utils.set_random_seed(seed)
        model = wrap(make()) if models else make()
        options = {k: v() if k.endswith("metrics") else v for k, v in compiling.items()}
        model.compile(
            optimizer() if optimizer else keras.optimizers.SGD(0.05, momentum=0.5),
            **{"loss": "mse"} | options,
            run_eagerly=mode == "eager",
            jit_compile=mode == "xla",
        )
        models.append(model)
    return models


def assert_close(own, serial, tolerance=1e-5, name=""):
    keras.tree.assert_same_structure(own, serial)
    for got, expected in zip(*map(keras.tree.flatten, (own, serial)), strict=True):
        assert np.shape(got) == np.shape(expected)
        np.testing.assert_allclose(got, expected, tolerance, tolerance, False, name)


def assert_same_model(serial, model, group=None):
    assert_close(model.get_weights(), serial.get_weights())
    tnt.assert_identical(model.get_weights(), group=group)


def assert_same_fit(serial, model, *data, group=None, own=None, **options):
    """`own` holds the arguments in which the distributed call differs."""
    options = {"epochs": 2, "verbose": 0} | options
    started = serial.get_weights()
    expected = serial.fit(*data, **options).history
    history = model.fit(*(() if "x" in (own or {}) else data), **options | (own or {})).history
    assert_close(history, expected)
    assert_same_model(serial, model, group)
    assert not started or not all(map(np.array_equal, started, serial.get_weights()))
    return history
