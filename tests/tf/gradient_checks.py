"""The gradients of the custom ops, eagerly, in graphs and under XLA."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tf_jobs import MODES, compiled

import tntcomm as tnt
import tntcomm.tf as ttf

RANK = tnt.get_rank()


def _gradient_matches_serial(mode, collective, serial, inputs, signature=None):
    """Rank r's loss is r + 1 times the sum of the result's weighted squares."""

    def loss(result, rank):
        weights = tf.reshape(
            tf.range(tf.size(result, tf.int32), dtype=tf.float32), tf.shape(result)
        )
        return (rank + 1) * tf.reduce_sum((weights + 1) * (result + 1) ** 2)

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            own = loss(collective({"x": x, "count": 1})["x"], RANK)
        return tape.gradient(own, x)

    inputs = [tf.constant(x, tf.float32) for x in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        total = sum(loss(serial(inputs), rank) for rank in range(2))
    expected = tape.gradient(total, inputs, unconnected_gradients="zero")[RANK]
    assert_allclose(
        compiled(gradient, mode, input_signature=signature)(inputs[RANK]), expected, 1e-6
    )

    if mode != "eager":  # with the tape outside the function
        forward = compiled(lambda x: collective([x])[0], mode, input_signature=signature)
        with tf.GradientTape() as tape:
            tape.watch(inputs[RANK])
            own = loss(forward(inputs[RANK]), RANK)
        assert_allclose(tape.gradient(own, inputs[RANK]), expected, 1e-6)


def check_gradients_are_adjoints():
    inputs = [[[1, 0, 0], [2, -3, 5]], [[1, 0, 4], [7, 2, -1]]]
    cases = [
        (
            lambda x, op=op: ttf.allreduce(x, op),
            lambda xs, op=op: getattr(tf, f"reduce_{op}")(xs, 0),
        )
        for op in ("sum", "mean", "prod", "min", "max")
    ]
    cases += [
        (lambda x: ttf.broadcast(x, 1), lambda xs: xs[1]),
        (lambda x: ttf.allgather(x, 1), lambda xs: tf.concat(xs, 1)),
        (lambda x: ttf.allgather(x, None), lambda xs: tf.reshape(xs, [-1])),
    ]
    for mode in MODES:
        for collective, serial in cases:
            _gradient_matches_serial(mode, collective, serial, inputs)
        _gradient_matches_serial(mode, ttf.allgather, tf.stack, [2, 3])


def check_the_gradient_of_an_uneven_allgather():
    inputs = [np.arange(4).reshape(2, 2), np.arange(6).reshape(3, 2)]
    for mode in MODES[:2]:
        signature = [tf.TensorSpec([None, 2])]
        _gradient_matches_serial(
            mode, ttf.allgather, lambda xs: tf.concat(xs, 0), inputs, signature
        )


def check_a_backward_function_keeps_its_order():
    def forward(xs):
        # Each rank's gradients become ready in another order.
        results = [ttf.allreduce(xs[0]), tf.function(lambda x: ttf.allreduce(x))(xs[1])]
        results.append(tf.cond(xs[2] > 0, lambda: ttf.allreduce(xs[2]), lambda: xs[2]))
        results.append(ttf.allreduce(xs[3]))
        sizes = [512, 128, 8, 1][:: 1 if RANK else -1]
        spread = [tf.fill([n, n], x) for n, x in zip(sizes, results, strict=True)]
        return [tf.reduce_mean(tf.nn.relu(square) * 10**i) for i, square in enumerate(spread)]

    xs = [tf.constant(1.0) for _ in range(4)]
    for mode in MODES[1:]:
        function = compiled(forward, mode)
        for _ in range(30):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                losses = function(xs)
            assert_allclose(tape.gradient(losses, xs), [2, 20, 200, 2000], 1e-2)


def check_gradients_through_control_flow():
    def gradient(x, steps):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(steps > 0, lambda: ttf.allreduce(x * x), lambda: x)
            _, y = tf.while_loop(
                lambda i, y: i < steps,
                lambda i, y: (i + 1, ttf.allreduce(y)),
                (0, y),
                maximum_iterations=2,
            )
        return tape.gradient(y, x)

    for mode in MODES:
        assert compiled(gradient, mode)(tf.constant(1.0 + RANK), tf.constant(2)) == 16 * (1 + RANK)


def check_reduce_scatter_has_numpys_result_and_the_serial_gradient():
    reducers = {
        "sum": tf.reduce_sum,
        "mean": tf.reduce_mean,
        "max": tf.reduce_max,
        "prod": tf.reduce_prod,
    }
    both = tf.constant(np.random.default_rng(0).integers(0, 4, (2, 5, 3)), tf.float32)
    weights = tf.reshape(tf.range(15.0), (5, 3))
    own = slice(3, 5) if RANK else slice(0, 3)
    for mode, (op, reduce) in itertools.product(MODES, reducers.items()):

        def step(x, op=op):
            with tf.GradientTape() as tape:
                tape.watch(x)
                rows = tnt.reduce_scatter({"x": x, "count": tf.range(5)}, op)
                loss = tf.reduce_sum(rows["x"] * weights[own])
            return rows, tape.gradient(loss, x)

        with tf.GradientTape() as tape:
            tape.watch(both)
            whole = reduce(both, 0)
            loss = tf.reduce_sum(whole * weights)
        rows, gradient = compiled(step, mode)(both[RANK])
        assert_allclose(rows["x"], whole[own])
        assert_allclose(gradient, tape.gradient(loss, both)[RANK])
        assert_array_equal(rows["count"], reduce(tf.constant([range(5)] * 2), 0)[own])
        assert rows["count"].dtype == (tf.float64 if op == "mean" else tf.int32)


def check_alltoall_sends_gradients_back():
    def step(x, splits=None):
        with tf.GradientTape() as tape:
            tape.watch(x)
            (rows, senders), counts = tnt.alltoall((x, tf.fill(tf.shape(x), RANK)), splits)
            loss = tf.reduce_sum(rows * (RANK + 1))
        return rows, senders, counts, tape.gradient(loss, x)

    x = tf.range(4.0) + 10 * RANK
    even = [[0, 1, 10, 11], [2, 3, 12, 13]][RANK], [0, 0, 1, 1], [2, 2], [1, 1, 2, 2]
    uneven = [
        ([0], [0], [1, 0], [1, 2, 2, 2]),
        ([1, 2, 3, 10, 11, 12, 13], [0] * 3 + [1] * 4, [3, 4], [2] * 4),
    ]
    splits = [0, 4] if RANK else [1, 3]
    any_rows = tf.function(
        step, input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32)]
    )
    cases = [(compiled(step, mode)(x), even) for mode in MODES]
    cases += [(f(x, s), uneven[RANK]) for f, s in [(step, splits), (any_rows, tf.constant(splits))]]
    for results, expected in cases:
        assert [result.numpy().tolist() for result in results] == list(expected)

    with pytest.raises(
        tf.errors.FailedPreconditionError, match=r"rank 1: .*splits add up to 5, but"
    ):
        any_rows(x, tf.constant([2, 2 + RANK]))
    with pytest.raises(tf.errors.OpError, match="Under XLA an allgather or alltoall needs"):
        compiled(ttf.alltoall, "xla")(tf.ones(2 + 2 * RANK))
    with pytest.raises(ValueError, match="under XLA an alltoall takes no splits"):
        compiled(lambda: ttf.alltoall(x, [2, 2]), "xla")()
    paired = ttf.alltoall(x, splits) if RANK else tnt.alltoall(x.numpy(), splits)
    assert_array_equal(paired[0], uneven[RANK][0])


def check_calls_that_cut_can_be_started():
    def step(x, splits):
        with tf.GradientTape() as tape:
            tape.watch(x)
            means = tnt.start(tnt.reduce_scatter, [x, tf.range(4)], "mean")
            exchange = tnt.start(tnt.alltoall, x, splits)
            (rows, counts), (mean, of_integers) = exchange.wait(), means.wait()
            loss = tf.reduce_sum(rows) * (RANK + 1) + tf.reduce_sum(mean)
        return rows, counts, mean, of_integers, tape.gradient(loss, x)

    x, means = tf.range(4.0) + 10 * RANK, [([5, 6], [0, 1]), ([7, 8], [2, 3])][RANK]
    even = [[[0, 1, 10, 11], [2, 3, 12, 13]][RANK], [2, 2], *means, [1.5, 1.5, 2.5, 2.5]]
    rows = [[0, 10], [1, 2, 3, 11, 12, 13]][RANK]
    uneven = [rows, [1 + 2 * RANK] * 2, *means, [1.5, 2.5, 2.5, 2.5]]
    cases = [(compiled(step, mode)(x, None), even) for mode in MODES]
    cases += [(f(x, [1, 3]), uneven) for f in (step, tf.function(step))]
    for results, expected in cases:
        assert [result.numpy().tolist() for result in results] == expected


def check_a_products_gradient_is_the_other_ranks_factor():
    factors = np.float32([[1e-30, 1e30, 0, 0, np.inf, np.inf], [1e-20, -1e20, 3, np.inf, 2, 0]])

    def gradients(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            whole, share = tnt.allreduce(x, "prod"), tnt.reduce_scatter(x, "prod")
        return tape.gradient(whole, x) / 2, tape.gradient(share, x)

    for mode in MODES:
        for gradient in compiled(gradients, mode)(tf.constant(factors[RANK])):
            assert_array_equal(gradient, factors[1 - RANK])
    for dtype, own, other in [(tf.float16, 300, 400), (tf.complex64, 1e-30j, 1e-20 + 1e-21j)]:
        pair = tf.constant([[own] * 2, [other] * 2], dtype)
        assert_allclose(gradients(pair[RANK])[0], tf.math.conj(pair[1 - RANK]), 1e-6)
