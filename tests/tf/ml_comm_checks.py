"""ml_comm on TensorFlow's values, and the order of ops in a TF1 graph, on 3 ranks."""

import random
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from tf_jobs import MODES, compiled

import tntcomm as tnt
import tntcomm.compat.ml_comm as mc

RANK = mc.get_rank()
v1 = tf.compat.v1


def synchronous_teams():
    mc.init(1, 2, 1000, "tensorflow")
    for team in range(2):
        mc.config_team(team, 0, 10, 10, 0, 0)


def check_gradients_of_every_kind():
    synchronous_teams()
    variable, layers = tf.Variable([1.0 * RANK]), keras.Variable([2.0 * RANK])
    rows = tf.IndexedSlices(tf.constant([3.0]), tf.constant([RANK]), tf.constant([3]))
    for mode in MODES:
        results = compiled(
            lambda: mc.gradients([variable, layers, rows, np.ones(1), None], 1), mode
        )()
        assert [np.asarray(x).tolist() for x in results] == [[1], [2], [1, 1, 1], [1], None]


def check_gradients_of_arrays_are_part_of_the_graph():
    synchronous_teams()
    step = tf.function(lambda n: mc.gradients([np.full(1, float(n))], 0)[0])
    for counts in [(3, 3, 3), (6, 6, 6), (3, 3, 6)]:  # no rank traces the last
        assert step(counts[RANK]) == np.mean(counts)


def check_a_function_answers_late_once_configured():
    synchronous_teams()
    step = tf.function(lambda x: mc.gradients([x + RANK], 0)[0] + 0 * tnt.allreduce(x))
    assert step(tf.constant(0.0)) == 1
    mc.config_team(0, 0, 2, 10, 0, 0)
    assert [float(step(tf.constant(10.0 * n))) for n in range(4)] == [1, 11, 11, 21]
    with pytest.raises(ValueError, match="under XLA a team must stay synchronous"):
        compiled(lambda: mc.gradients([tf.ones(1)], 0), "xla")()


def check_broadcast_returns_tensors_and_fills_arrays():
    variable, array = tf.Variable(1.0 * RANK), np.zeros(2)
    for mode in MODES[:2]:
        array[:] = RANK
        tensor = compiled(lambda: mc.broadcast([variable, array], 2)[0], mode)()
        assert (float(tensor), float(variable), array.tolist()) == (2, RANK, [2, 2])
        assert mc.check_buffers_match([variable], 0) == 1
        assert mc.check_buffers_match([tensor, array], 0) == 0


def check_training_in_a_session():
    with tf.Graph().as_default() as graph:
        weight, target = tf.Variable(1.0 * RANK), v1.placeholder(tf.float32, [])
        copy = tf.group(*map(v1.assign, [weight], mc.broadcast([weight], 2)))
        (gradient,) = mc.gradients(tf.gradients((weight - target) ** 2, [weight]), 0)
        train = v1.train.GradientDescentOptimizer(0.25).apply_gradients([(gradient, weight)])
        assert v1.global_variables() == [weight]
        start = v1.global_variables_initializer()
    graph.finalize()
    synchronous_teams()
    with v1.Session(graph=graph) as session:
        for op in (start, copy):
            session.run(op)
        for _ in range(2):
            session.run(train, {target: 5.0 + RANK})
        assert session.run(weight) == 5


def delayed(x):
    def dawdle(value):
        time.sleep(random.random() / 200)
        return value

    return tf.ensure_shape(tf.numpy_function(dawdle, [x], x.dtype), x.shape)


def check_a_session_orders_the_ops_that_a_run_needs_and_runs_no_others():
    synchronous_teams()
    calls = [
        lambda x: mc.gradients([x], 0)[0],
        lambda x: mc.gradients([x], 1)[0],
        lambda x: mc.broadcast([x], 1)[0],
        lambda x: tnt.tf.allreduce(x, "mean"),
    ]
    threads = v1.ConfigProto(inter_op_parallelism_threads=3, use_per_session_threads=True)
    with tf.Graph().as_default(), v1.Session(config=threads) as session:
        inputs = [v1.placeholder(tf.float32, []) for _ in range(12)]
        results = [call(delayed(x)) for call, x in zip(calls * 3, inputs, strict=True)]
        for chosen in [range(12), range(12), [11], [0, 4, 7, 8], [9, 3, 5, 1]] * 2:
            feeds = {inputs[i]: 10 * i + RANK for i in chosen}
            fetched = session.run([results[i] for i in chosen], feeds)
            assert_array_equal(fetched, [10 * i + 1 for i in chosen])


def check_a_session_refuses_ops_that_it_cannot_order():
    total = tnt.tf.allreduce
    with tf.Graph().as_default(), v1.Session() as session:
        first, nested = total(tf.constant(1.0)), tf.function(total)
        assert session.run(nested(first)) == 9
        with pytest.raises(ValueError, match="nothing orders"):
            session.run([first, nested(tf.constant(1.0))])
        both = tf.cond(
            first > 0, lambda: [total(delayed(first * i)) for i in (1, 2)], lambda: [0.0] * 2
        )
        assert session.run(both) == [9, 18]
        racing = tf.cond(first > 0, lambda: total(first) + nested(first), lambda: 0.0)
        with pytest.raises(ValueError, match="nothing orders"):
            session.run(racing)


def check_a_sessions_loops_take_one_iteration_at_a_time():
    for switch in (v1.disable_control_flow_v2, v1.enable_control_flow_v2):
        switch()
        with tf.Graph().as_default(), v1.Session() as session:
            one, many = (
                tf.map_fn(
                    lambda x: tnt.tf.allreduce(delayed(x)), tf.range(6.0), parallel_iterations=n
                )
                for n in (1, 4)
            )
            assert_array_equal(session.run(one), 3 * np.arange(6))
            with pytest.raises(ValueError, match="parallel_iterations=1"):
                session.run(many)


def check_a_session_takes_a_broadcasts_gradient_on_every_rank():
    with tf.Graph().as_default(), v1.Session() as session:
        x = tf.constant(1.0 + RANK)
        (gradient,) = tf.gradients(tnt.tf.broadcast(x) * x, x)
        assert [session.run(gradient) for _ in range(2)] == [1 if RANK else 7] * 2
