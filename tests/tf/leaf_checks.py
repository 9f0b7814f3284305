"""Eager tensors and variables in the core's collectives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from values import NUMERIC

import tntcomm as tnt
from tntcomm._arrays import tensors

RANK = tnt.get_rank()


def check_each_leaf_keeps_its_kind():
    x = [
        tf.ones(2),
        tf.Variable([1, 1]),
        keras.Variable(np.ones(2, "f4")),
        np.ones(2),
        tf.constant(1.0),
    ]
    for result in (tnt.allreduce(x), tnt.TensorAllreducer(x).start(x).wait()):
        assert [tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable) for leaf in result] == [
            1,
            1,
            1,
            0,
            1,
        ]
        assert [np.asarray(leaf).tolist() for leaf in result] == [[2, 2]] * 4 + [2]
    assert x[1].numpy().tolist() == [1, 1]


def check_every_dtype_pairs_with_numpy():
    for dtype in NUMERIC:
        own = np.full((2, 1), RANK).astype(dtype)
        x = tf.constant(own) if RANK else own
        for result, expected in [
            (tnt.allreduce(x, "max"), [[1], [1]]),
            (tnt.broadcast(x, 1), [[1], [1]]),
            (tnt.allgather(x, 1), [[0, 1], [0, 1]]),
        ]:
            assert type(result) is type(x)
            assert_array_equal(np.asarray(result), np.array(expected).astype(dtype), strict=True)


def check_reading_makes_no_copy():
    for x in (
        tf.ones(1000, tf.bfloat16),
        tf.Variable(tf.ones(1000)),
        keras.Variable(np.ones(1000, "f4")),
    ):
        assert np.shares_memory(tensors.view(x)[0], tensors.view(x)[0])


def check_out_assigns_variables_and_spares_tensors():
    constant, variable = tf.ones(2), tf.Variable([1.0])
    x = [constant, variable]
    assert tnt.allreduce(x, out=x) is x
    assert x[1] is variable
    assert [leaf.numpy().tolist() for leaf in (constant, *x)] == [[1, 1], [2, 2], [2]]
    with pytest.raises(ValueError, match=r"out is float32\[1\], but the result is float32\[2\]"):
        tnt.allreduce(constant, out=variable)


def check_a_receiver_learns_that_a_leaf_is_a_tensor():
    result = tnt.broadcast(None if RANK else {"t": tf.constant([5]), "s": "text"})
    assert (tf.is_tensor(result["t"]), result["t"][0], result["s"]) == (True, 5, "text")


def check_containers_that_frameworks_track():
    module, layer = tf.Module(), keras.layers.Layer()
    module.state = layer.state = {"a": [tf.Variable(1.0)]}
    for state in (module.state, layer.state):
        assert tnt.allreduce(state)["a"][0] == 2
        assert isinstance(state["a"][0], tf.Variable)


def check_other_tensors_are_refused():
    for x, message in [
        (tf.constant("text"), "dtype string"),
        (tf.ragged.constant([[1]]), "RaggedTensor"),
        (tf.SparseTensor([[0]], [1], [1]), "SparseTensor"),
    ]:
        with pytest.raises(TypeError, match=rf"x\[0\] is .*{message}"):
            tnt.allreduce([x])


def check_a_tape_sees_the_cores_collectives():
    variable = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        loss = tnt.allreduce(variable**2)
    assert (loss, tape.gradient(loss, variable)) == (18, 12)
