"""Cut models equal serial Keras. Of the 4 ranks, some checks use 2 or 3."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from model_checks import remove, shared_folder
from serial import assert_close, assert_same_fit, assert_same_model, pair, samples
from shared_rank import cache_in_test

import tntcomm as tnt
from tntcomm.keras.layers import SplitLayer
from tntcomm.tf import _p2p

X, Y = samples(15)
PLAIN = {"batch_size": 7, "shuffle": False}


@cache_in_test
def first(ranks):
    return tnt.Group(range(ranks)) if tnt.get_rank() < ranks else None


def cut(micro_batches=2, ranks=4):
    return functools.partial(tnt.Model, micro_batches=micro_batches, group=first(ranks))


def chain(partitions=2, **options):
    hidden = [(layers.Dense(4, "tanh", **options), SplitLayer()) for _ in range(partitions - 1)]
    return keras.Sequential([keras.Input((5,)), *keras.tree.flatten(hidden), layers.Dense(2)])


def clipping_adam():
    return keras.optimizers.Adam(0.01, global_clipnorm=0.3)


def stored_numbers(variables):
    """By the buffers themselves, as asking Keras would fetch them."""
    read = tf.raw_ops.ReadVariableOp
    return sum(int(tf.size(read(resource=x._value.handle, dtype=x.dtype))) for x in variables)


def check_two_partitions_on_two_replicas_with_a_checkpoint():
    folder, held = shared_folder(), []
    serial, model = pair(
        lambda: chain(kernel_regularizer="l2", activity_regularizer="l1"),
        wrap=cut(),
        optimizer=clipping_adam,
        metrics=lambda: [keras.metrics.RootMeanSquaredError("own_name")],
    )

    def measure(*_, **__):
        held.append((stored_numbers(model.weights), stored_numbers(model.optimizer.variables)))

    given = [
        callbacks.LambdaCallback(on_train_batch_end=measure),
        callbacks.ModelCheckpoint(folder / "model.keras"),
    ]
    assert_same_fit(serial, model, X, Y, validation_data=(X, -Y), own={"callbacks": given}, **PLAIN)
    own = 10 if tnt.get_rank() % 2 else 24
    assert held == [(own, 2 + 2 * own)] * 6
    assert_close(model.predict(X, 7, verbose=0), serial.predict(X, verbose=0))
    loaded = keras.saving.load_model(folder / "model.keras")
    assert_same_model(serial, loaded)
    assert_close(loaded.optimizer.variables, serial.optimizer.variables)
    assert isinstance(loaded.layers[1], SplitLayer)
    with pytest.raises(RuntimeError, match=r"save\(\) on every rank, and to restore it, load_w"):
        tf.train.Checkpoint(model=model).save(folder / "checkpoint")
    remove(folder)


def branched():
    """Two branches cross the first cuts, one skips the middle, and an output leaves it."""
    a, b = keras.Input((5,)), keras.Input((3,))
    left, right = layers.Dense(4, "tanh")(a), layers.Dense(4, "tanh")(layers.concatenate([a, b]))
    middle = layers.Dense(4, "tanh")(SplitLayer()(left) * SplitLayer()(right))
    last = layers.concatenate([SplitLayer()(middle), SplitLayer()(left), b])
    return keras.Model([a, b], [layers.Dense(2, name="p")(middle), layers.Dense(2, name="q")(last)])


@pytest.mark.exhaustive
def check_three_partitions_with_branches():
    if first(3):
        a, b, p, q = samples(14, 5, 3, 2, 2)
        options = {"loss": ["mse", "mae"], "loss_weights": [0.3, 1], "optimizer": clipping_adam}
        serial, model = pair(branched, wrap=cut(3, ranks=3), **options)
        assert_same_fit(serial, model, [a, b], [p, q], group=first(3), **PLAIN)
        assert_close(*(each.predict([a, b], 9, verbose=0) for each in (model, serial)))


def check_what_cannot_be_cut_raises_on_every_rank():
    def graph(wire):
        x = keras.Input((4,))
        return keras.Model(x, wire(layers.Dense(4)(x)))

    def bypassing_two(x):
        return layers.Dense(4)(SplitLayer()(layers.Dense(4)(SplitLayer()(x)))) + x

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.split = SplitLayer()

    shared, strategies = layers.Dense(4), tnt.ParallelStrategy
    for make, cause in [
        (lambda: graph(SplitLayer()), "separates nothing, as it has no layer on one side"),
        (lambda: keras.Sequential([keras.Input((4,)), SplitLayer(), shared]), "on one side"),
        (lambda: graph(lambda x: shared(SplitLayer()(SplitLayer()(x)))), "on one side"),
        (lambda: graph(lambda x: shared(SplitLayer()(x)) + x), "on every branch that crosses"),
        (lambda: graph(bypassing_two), "in a circle"),
        (lambda: graph(lambda x: shared(SplitLayer()(shared(x)))), "used in partitions 0 and 1"),
        (lambda: chain(3), "3 partitions, which does not fit 4 ranks; run it on 3, 6, 9"),
        (lambda: keras.Sequential([chain()]), "inside another"),
        (Subclassed, "its own call"),
        (lambda: chain(4 if tnt.get_rank() else 2), "partitions must be the same"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tnt.Model(make())
    with pytest.raises(ValueError, match="run it on 2 alone"):
        tnt.Model(chain(), strategies.PIPELINING)
    with pytest.raises(ValueError, match="positive integer"):
        tnt.Model(chain(), micro_batches=tnt.get_rank())
    with pytest.raises(TypeError, match="parallel_strategy"):
        tnt.Model(chain(), "data")
    assert strategies.DATA | strategies.PIPELINING is strategies.ALL
    assert np.isfinite(tnt.Model(chain(3), strategies.DATA).predict(X, verbose=0)).all()


def check_message_ops():
    """Neighbours send to each other at once, in a graph, with shapes that only the sender knows."""
    rank, spec = tnt.get_rank(), tf.TensorSpec([None, 2])
    with tnt.Group(range(4)) as group:

        @tf.function(input_signature=[spec])
        def trade(x):
            sending = _p2p.start_send_with_shapes([x, x > 0], rank ^ 1, group)
            received = _p2p.recv_with_shapes(
                [spec, tf.TensorSpec(spec.shape, tf.bool)], rank ^ 1, group
            )
            for finish in sending:
                finish()
            return received

        for rows in (0, 3, 100_000):
            values, signs = trade(np.full((rows * (rank + 1), 2), rank, "f4"))
            np.testing.assert_array_equal(values, np.full((rows * ((rank ^ 1) + 1), 2), rank ^ 1))
            np.testing.assert_array_equal(signs, values > 0)
        if rank == 0:
            _p2p.start_send([tf.zeros(3)], 1, group)()
        elif rank == 1:
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"float32\[3\]"):
                _p2p.start_recv([[2]], [tf.float32], 0, group)()
            assert tnt.recv(0, group=group)[0].shape == (3,)
            with pytest.raises(tf.errors.AbortedError, match=r"rank 0 .*recv\(source=0"):
                _p2p.start_recv([[2]], [tf.float32], 0, group)()
