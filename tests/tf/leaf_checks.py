"""Eager tensors and variables in the core's collectives."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from values import NUMERIC

import tntcomm as tnt
from tntcomm._frameworks import tensors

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


def check_plain_tensors_take_the_shortcut():
    leaves = [tf.ones((2, 3)), tf.ones(300_000, tf.int64), tf.ones(3, tf.bfloat16)]
    tnt.allreduce(leaves)
    with mock.patch.multiple(tensors.TensorFlow, view=None, wrap=None):
        totals, _ = tnt.allreduce(leaves), tnt.allreduce([3 * leaf for leaf in leaves])
    for leaf, total in zip(leaves, totals, strict=True):
        assert (type(total), total.dtype, total.device) == (type(leaf), leaf.dtype, leaf.device)
        assert_array_equal(total, 2 * leaf)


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
        assert np.shares_memory(tensors.KIND.view(x).data, tensors.KIND.view(x).data)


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


def check_a_variable_twice_in_out_takes_only_one_value():
    variable = keras.Variable(np.ones(1, "f4"))
    state = [variable, variable.value]
    tnt.allreduce(state, out=state)
    with pytest.raises(ValueError, match=r"out\[0\] and out\[1\] are one place"):
        tnt.allreduce([tf.ones(1), tf.zeros(1)], out=state)
    assert variable.numpy().tolist() == [2]


def check_a_variable_in_a_scope_is_read_as_it_seems_and_refused_as_out():
    from tensorflow.python.keras.mixed_precision import autocast_variable

    variable = keras.Variable(np.ones(2, "f4"))
    casting = autocast_variable.create_autocast_variable(tf.Variable([1.0, 1.0]))
    for x, scope, dtype in [
        (variable, keras.src.backend.common.AutocastScope("float16"), tf.float16),
        (variable, keras.StatelessScope([(variable, tf.ones(2))]), tf.float32),
        (casting, autocast_variable.enable_auto_cast_variables(tf.float16), tf.float16),
    ]:
        with scope:
            total = tnt.allreduce(x)
            with pytest.raises(TypeError, match=r"out is a variable that .* scope has replaced"):
                tnt.allreduce(x, out=x)
        assert (total.dtype, total.numpy().tolist()) == (dtype, [2, 2])


def check_a_wrapper_of_a_tensor_is_not_written_to():
    from tensorflow.python.distribute.values import Mirrored
    from tensorflow.python.framework.weak_tensor import WeakTensor

    tensor = tf.ones(2)
    for x in (WeakTensor.from_tensor(tensor), Mirrored([tensor])):
        assert tnt.allreduce(x, out=x).numpy().tolist() == [2, 2]
        assert tensor.numpy().tolist() == [1, 1]


def check_other_tensors_are_refused():
    leaked = []
    tf.function(lambda x: leaked.append(x + 1), autograph=False)(tf.ones(1))
    for x, message in [
        (tf.constant("text"), "dtype string"),
        (tf.constant([1], tf.qint8), "dtype qint8.*bitcast"),
        (tf.Variable(1.0).handle, "dtype resource"),
        (tf.ragged.constant([[1]]), "RaggedTensor.*to_tensor"),
        (tf.SparseTensor([[0]], [1], [1]), "SparseTensor.*to_dense"),
        (tf.IndexedSlices(tf.ones(1), tf.constant([0])), "IndexedSlices.*convert_to_tensor"),
        (keras.Input([1]), "KerasTensor.*no values"),
        (leaked[0], "symbolic tensor from a graph.*return it"),
    ]:
        with pytest.raises(TypeError, match=rf"x\[0\] is .*{message}"):
            tnt.allreduce([x])


def check_a_tape_sees_the_cores_collectives():
    variable = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        loss = tnt.allreduce(variable**2)
    assert (loss, tape.gradient(loss, variable)) == (18, 12)


def check_a_gradient_through_a_call_without_one_is_refused():
    w, peer = tf.Variable([1.0, 2.0]), 1 - RANK
    plan = tnt.TensorAllreducer(w)
    for name, call in [
        ("sendrecv", lambda x: tnt.sendrecv({"a": x, "n": 1}, peer, peer)["a"]),
        ("sendrecv", lambda x: tnt.sendrecv(x, peer, peer, out=tf.Variable(x))),
        ("scan", tnt.scan),
        ("scan", lambda x: tnt.start(tnt.scan, x, exclusive=True).wait()),
        ("gather", tnt.gather),
        ("reduce", tnt.reduce),
        ("scatter", lambda x: (tnt.scatter(None if RANK else x), None)[RANK]),
        ("broadcast with text", lambda x: tnt.broadcast(["text", x])[1]),
        ("allreduce with out=", lambda x: tnt.allreduce(x, out=tf.zeros(2))),
        ("allreduce with out=", lambda x: plan.start(x, out=keras.Variable([0.0, 0.0])).wait()),
        ("allreduce with out=", lambda x: plan.allreduce(x, tf.Variable(x, trainable=False))),
        ("allreduce with out=", lambda x: tnt.allreduce(x * w, out=w)),
        ("alltoall with out=", lambda x: tnt.alltoall(x, out=tf.Variable(x))[0]),
    ]:
        for prepare in (tf.identity, lambda x: x, tf.stop_gradient):
            source = tf.Variable([1.0, 2.0])
            with tf.GradientTape(persistent=True) as tape:
                own = tf.reduce_sum(source * source)
                result = call(prepare(source))
                loss = own if result is None else own + tf.reduce_sum(result * 1.0)
            assert_array_equal(tape.gradient(own, source), [2, 4])
            if result is None or (prepare is tf.stop_gradient and result is not w):
                assert_array_equal(tape.gradient(loss, source), [2, 4])
                continue
            with pytest.raises(LookupError, match=rf"result of {name}, .*tf\.stop_gradient"):
                tape.gradient(loss, source)


def check_gradients_that_pass_through_no_call_stay():
    w, filled, peer = tf.Variable([1.0 + RANK]), tf.Variable([0.0]), 1 - RANK
    for update in [
        lambda: tnt.allreduce(w, out=w),
        lambda: tnt.broadcast([w, "text"], out=[w, ""]),
        lambda: tnt.sendrecv(w, peer, peer, out=w),
    ]:
        with tf.GradientTape() as tape:
            update()
            _, weights = tnt.scan([w * w, tf.zeros(1)])
            tnt.allreduce(w * w, out=filled)
            loss = tf.where(filled > 0, w * w + weights, 0)
        assert tape.gradient(loss, w) == 6
    with tf.GradientTape() as tape:
        sent = 3 * w
        tnt.send(sent, peer)
        received = tnt.recv(peer)
    assert tape.gradient(sent, w, output_gradients=received) == 27
