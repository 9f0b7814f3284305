"""Hypothesis over the ops, with the core's strategies and NumPy's answers."""

import numpy as np
import properties
import tensorflow as tf
import values
from hypothesis import strategies as st
from tf_jobs import MODES, compiled
from value_strategies import forms, leaves
from values import data, map_leaves, pair_leaves

import tntcomm as tnt
import tntcomm.tf as ttf

EXAMPLES = properties.EXAMPLES // 2
CALLS = {
    "mode": st.sampled_from(MODES),
    "started": st.booleans(),
}
FORMS = forms(leaves(values.NUMERIC))


def verify(form, mode, own, call, expect, tolerance=lambda leaf: 0):
    """tf.function cannot sort keys of mixed types, so the tensors cross it as flat lists."""
    drawn = [leaf for leaf, _ in pair_leaves(form, form)]

    def flat_call(tensors):
        remaining = iter(tensors)
        return [x for _, x in pair_leaves(form, call(map_leaves(lambda _: next(remaining), form)))]

    results = compiled(flat_call, mode, autograph=False)([tf.constant(own(leaf)) for leaf in drawn])
    for leaf, result in zip(drawn, results, strict=True):
        values.assert_same(result.numpy(), expect(leaf), tolerance(leaf))
    return b"".join(result.numpy().tobytes() for result in results)


def allreduce(group, algorithm, mode, started, case):
    op, form = case
    algorithm = properties.usable(algorithm, op, form)

    def call(x):
        if started:
            return tnt.TensorAllreducer(x, group, op=op, algorithm=algorithm).start(x).wait()
        return ttf.allreduce(x, op, group=group, algorithm=algorithm)

    bits = verify(
        form,
        mode,
        lambda leaf: data(leaf, group.rank),
        call,
        lambda leaf: values.reduced([data(leaf, rank) for rank in range(group.size)], op),
        lambda leaf: values.tolerance(leaf, op, group.size),
    )
    return b"" if algorithm == "mpi" else bits


def broadcast(group, algorithm, mode, started, form, root):
    def call(x):
        if started:
            return tnt.TensorBroadcaster(x, root, group, algorithm=algorithm).start(x).wait()
        return ttf.broadcast(x, root, group=group, algorithm=algorithm)

    return verify(
        form, mode, lambda leaf: data(leaf, group.rank), call, lambda leaf: data(leaf, root)
    )


def allgather(group, algorithm, mode, started, form, axis):
    def piece(leaf, rank):
        return values.piece(leaf, rank, axis, uneven=mode != "xla")

    def call(x):
        if started:
            return tnt.TensorAllgatherer(x, group, axis=axis, algorithm=algorithm).start(x).wait()
        return ttf.allgather(x, axis, group=group, algorithm=algorithm)

    def expect(leaf):
        pieces = [piece(leaf, rank) for rank in range(group.size)]
        return np.concatenate(pieces, axis if leaf.shape else None)

    return verify(form, mode, lambda leaf: piece(leaf, group.rank), call, expect)


def search(check, **strategies):
    strategies["route"] = properties.routes(check.__name__)
    properties.check_together(check, st.fixed_dictionaries(CALLS | strategies), EXAMPLES)


def check_allreduce():
    search(allreduce, **properties.PROPERTIES["allreduce"][1])


def check_broadcast():
    search(broadcast, form=FORMS.filter(lambda form: form is not None), root=st.integers(0, 2))


def check_allgather():
    search(allgather, form=FORMS, axis=st.sampled_from([0, -1, None]))


def check_a_products_gradient_has_the_other_two_factors():
    factors = np.float32([[1e30, 1e-30, 0, np.inf], [1e30, 1e-5, 2, 3], [1e-30, 1e-5, 1e30, -2]])
    rank, upstream = tnt.get_rank(), np.float32(1e-25)

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            product = tnt.allreduce(x, "prod")
        return tape.gradient(product, x, tf.fill([4], upstream))

    expected = 3 * float(upstream) * np.delete(factors, rank, 0).prod(0, np.float64)
    for mode in MODES:
        result = compiled(gradient, mode)(tf.constant(factors[rank]))
        np.testing.assert_allclose(result, expected.astype(np.float32), 1e-6)
