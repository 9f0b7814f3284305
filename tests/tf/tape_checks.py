"""DistributedGradientTape, on 2 ranks."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tf_jobs import MODES, compiled

import tntcomm as tnt
import tntcomm.tf as ttf

RANK = tnt.get_rank()


def gradients(mode, loss, sources, **options):
    def step():
        with ttf.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            value = loss()
        return tape.gradient(value, sources)

    return compiled(step, mode)()


def check_nested_sources_in_several_buckets():
    sources = {
        "a": [tf.Variable(np.full(size, 1.001)) for size in (1, 20, 3, 9)],
        "n": tf.Variable(1),
    }

    def loss():
        return sum(tf.reduce_sum(source**2) for source in sources["a"]) * (RANK + 1)

    for mode in MODES:
        for options, expected in [
            ({}, 3.003),
            ({"op": "sum"}, 6.006),
            ({"compression": "bf16"}, 3),
        ]:
            result = gradients(mode, loss, sources, **options)
            assert_allclose(np.concatenate(result["a"]), np.full(33, expected))
            assert result["n"] is None


def check_buckets_start_last_first_and_before_any_finishes():
    sources = [tf.Variable(tf.ones(size)) for size in (16, 17, 18)]

    @tf.function
    def function():
        return gradients("eager", lambda: sum(map(tf.reduce_sum, sources)), sources)

    ops = [op for op in function.get_concrete_function().graph.get_operations() if "Tnt" in op.type]
    assert [op.type for op in ops[1:]] == ["TntcommStartAllreduce"] * 3 + ["TntcommFinish"] * 3
    assert [op.inputs[0].shape[0] for op in ops[1:4]] == [18, 17, 16]


def check_a_tape_that_has_recorded():
    x = tf.constant(1.0 + RANK)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        loss = x**2
    tape = ttf.DistributedGradientTape(tape)
    assert (tape.gradient(loss, x), tape.gradient(loss, [x], tf.constant(2.0))) == (3, [6])
    assert tape.watched_variables() == ()
    with pytest.raises(ValueError, match="op='mean' or op='sum'"):
        ttf.DistributedGradientTape(tf.GradientTape(), op="max")


def check_unused_variables():
    used, partly, scalar, unused = (tf.Variable(x) for x in (1.0, [[1.0, 1.0]], 1.0, [1.0]))

    def loss():
        return used * 1 if RANK else used + 4 * tf.reduce_sum(partly) + 6 * scalar

    for mode in MODES:
        result = gradients(mode, loss, [used, partly, scalar, unused])
        assert [x.numpy().tolist() for x in result[:3]] == [1, [[2, 2]], 3]
        assert result[3] is None if mode == "eager" else result[3] == [0]


def check_sparse_gradients_stay_sparse():
    table = tf.Variable(tf.ones((5, 2)))

    def rows_gradient(mode, rows):
        own = rows[RANK]
        return gradients(
            mode,
            lambda: (
                tf.constant(0.0)
                if own is None
                else tf.reduce_sum(tf.gather(table, tf.constant(own, tf.int32)))
            ),
            table,
        )

    for mode, rows in [(m, r) for m in MODES[:2] for r in ([[0, 1, 1], [2]], [[0, 1, 1], []])] + [
        ("eager", [[0, 1, 1], None]),
        ("xla", [[0, 1], [1, 2]]),
    ]:
        result = rows_gradient(mode, rows)
        assert result.indices.numpy().tolist() == rows[0] + (rows[1] or [])
        assert_array_equal(result.values, np.full((len(result.indices), 2), 0.5))

    # In a graph, a rank with None gets a dense gradient, so the other's has no repeated row.
    result = rows_gradient("graph", [[0, 1, 1], None])
    assert_array_equal(tf.convert_to_tensor(result)[:, 0], [0.5, 1, 0, 0, 0])
    assert RANK or result.indices.numpy().tolist() == [0, 1]


def check_sparse_on_one_rank_and_dense_on_the_other():
    table = tf.Variable(tf.ones((3, 1)))

    def loss():
        return tf.reduce_sum(table * 1 if RANK else tf.gather(table, [1, 1]))

    for mode in MODES[:2]:
        assert_array_equal(
            tf.convert_to_tensor(gradients(mode, loss, table)), [[0.5], [1.5], [0.5]]
        )


def check_xla_refuses_unknown_rows_by_name():
    table = tf.Variable(tf.ones((3, 1)), name="words")

    def step(rows):
        return gradients("eager", lambda: tf.reduce_sum(tf.gather(table, rows)), table)

    function = compiled(step, "xla", input_signature=[tf.TensorSpec([None], tf.int32)])
    with pytest.raises(ValueError, match=r"gradient of words.* is sparse.*jit_compile=False"):
        function([1])


def assert_skips_as_a_plain_tape(mode, make_optimizer, *, new=keras.Variable, route=None):
    """One variable is used by both ranks, one by rank 0, and one only in a first, eager step."""

    def train(wrap, ranks, mode):
        both, partly, unused = variables = [new([1.0, 2.0]) for _ in range(3)]
        optimizer = make_optimizer()
        optimizer.apply([tf.ones(2)] * 3, variables)
        unused.assign([3.0, 4.0])

        def find():
            with wrap(tf.GradientTape()) as tape:
                used = [x for rank in ranks for x in ([both] if rank else [both, partly])]
                loss = sum(tf.reduce_sum(x * x) for x in used) / len(ranks)
            return tape.gradient(loss, variables)

        def step():
            optimizer.apply((route or (lambda find: find()))(find), variables)

        step = compiled(step, mode)
        for _ in range(2):
            step()
        return [x.numpy() for x in variables + optimizer.variables]

    serial = train(lambda tape: tape, [0, 1], "eager")
    for own, expected in zip(train(ttf.DistributedGradientTape, [RANK], mode), serial, strict=True):
        assert_allclose(own, expected, rtol=1e-5)


def adamw(**options):
    return keras.optimizers.AdamW(0.1, weight_decay=0.5, **options)


def clipped(find):
    return [None if each is None else tf.clip_by_norm(each, 1.0) for each in find()]


def check_an_optimizer_skips_a_variable_that_no_rank_used():
    assert_skips_as_a_plain_tape("graph", adamw, route=clipped)


@pytest.mark.slow
def check_each_optimizer_skips_it_by_any_route():
    optimizers = keras.optimizers
    for mode, make_optimizer in itertools.product(
        MODES[1:],
        [
            optimizers.Ftrl,
            lambda: optimizers.SGD(0.1, momentum=0.9, global_clipnorm=1.0, use_ema=True),
            lambda: optimizers.LossScaleOptimizer(adamw(), initial_scale=2.0),
            lambda: adamw(gradient_accumulation_steps=3),
        ],
    ):
        assert_skips_as_a_plain_tape(mode, make_optimizer)

    def constrained(value):
        variable = keras.Variable(value)
        variable.constraint = keras.constraints.MaxNorm(1)
        return variable

    for new in (tf.Variable, constrained):
        assert_skips_as_a_plain_tape("graph", adamw, new=new)
    for mode in MODES[:2]:
        assert_skips_as_a_plain_tape(mode, adamw, route=lambda find: tf.function(find)())


@pytest.mark.slow
def check_a_gradient_that_is_zero_or_was_added_still_counts():
    zero, added, other = variables = [keras.Variable(1.0) for _ in range(3)]
    optimizer = keras.optimizers.SGD(0.5, weight_decay=1.0)

    @tf.function
    def step():
        with ttf.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
            first, second = other * 1 if RANK else other + 0 * zero, added * 1
        found = tape.gradient(first, variables)
        tape.gradient(second, variables)
        optimizer.apply([found[0], found[1] + 0.5, found[2]], variables)

    step()
    assert [x.numpy() for x in variables] == [0.5, 0.25, 0]
