"""JAX's pytrees and random keys, and the models of Flax and Equinox, outside of `jit`."""

import dataclasses
import enum
import functools
import os
import sys
from unittest import mock

import numpy as np
import pytest
from jobs import needs, on_ranks

import tntcomm as tnt


@dataclasses.dataclass
class Box:
    item: object
    static: object = None


@dataclasses.dataclass
class Plain:
    item: object


class Holder:
    def __init__(self, held):
        self.held = held

    def __call__(self, x):
        return x


class Exporter(Holder):
    def __dlpack__(self, **options):
        return self.held.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.held.__dlpack_device__()


class Mode(enum.Enum):
    TRAIN, TEST = "train", "test"


def scaled_by(factor):
    return lambda x: factor * x


def import_jax():
    os.environ.update(JAX_PLATFORMS="cpu")
    import jax

    return jax


def assert_same(jax, found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(one) is type(other)
        if isinstance(one, jax.Array | np.ndarray):
            assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert np.all(np.asarray(one == other))


def copies_of_the_roots(own, has_static_data=True):
    """Yield rank 0's value as each call delivers it."""
    rank = tnt.get_rank()
    yield tnt.broadcast(own)
    yield tnt.TensorBroadcaster(own).start(None if rank else own).wait()
    yield tnt.recv(0, out=own) if rank else tnt.send(own, 1) or own
    if not has_static_data:
        yield tnt.broadcast(None if rank else own)
        yield tnt.recv(0) if rank else tnt.send(own, 1) or own
    yield tnt.broadcast(own, out=own)  # last, as it changes the lists and dicts in the value


def check_a_node_that_speaks_dlpack(jax, rank):
    jax.tree_util.register_pytree_node(
        Exporter, lambda node: ([node.held], None), lambda _, items: Exporter(*items)
    )
    own = Exporter(jax.numpy.ones(2))
    assert_same(jax, tnt.allreduce([own]), [Exporter(own.held + 1)])
    assert_same(jax, tnt.broadcast(None if rank else own), own)


def check_keys_move(jax, rank, impl):
    def keys_of(rank):
        return jax.random.split(jax.random.key(rank, impl=impl), (2, 4))

    own, roots, both = keys_of(rank), keys_of(0), [keys_of(0), keys_of(1)]
    stacked, joined = jax.numpy.stack(both), functools.partial(jax.numpy.concatenate, both)
    for index in (np.s_[:], np.s_[0, 0], np.s_[:0]):
        for result in copies_of_the_roots([own[index]], has_static_data=False):
            assert_same(jax, result, [roots[index]])
    half = roots[:, 2 * rank : 2 * rank + 2]
    for result, expected in [
        (tnt.allgather(own), joined()),
        (tnt.allgather(own, -1), joined(axis=-1)),
        (tnt.allgather(own[0, 0]), stacked[:, 0, 0]),
        (tnt.allgather(own[0, : rank + 1]), joined()[np.array([0, 2, 2]), np.array([0, 0, 1])]),
        (tnt.TensorAllgatherer(own).allgather(own), stacked.ravel()),
        (tnt.gather(own[0, 0]), None if rank else stacked[:, 0, 0]),
        (tnt.alltoall(own)[0], stacked[:, rank]),
        (tnt.scatter(own, axis=-1), half),
        (tnt.scatter(None if rank else own, axis=-1), half),
        (tnt.scatter(None if rank else own, axis=-1, out=own[:, :2]), half),
        (tnt.sendrecv(own, 1 - rank, 1 - rank), both[1 - rank]),
        (tnt.share(None if rank else own), roots),
    ]:
        assert_same(jax, result, expected)
    tnt.assert_identical(roots)
    with pytest.raises(tnt.MismatchError, match=r"x\[0\]"):
        tnt.assert_identical([own])


def check_keys_pair_with_their_data(jax, rank):
    key = jax.random.key(7)
    data = jax.random.key_data(key)
    own = data if rank else key
    assert_same(jax, tnt.broadcast(own), own)
    assert tnt.allgather(data[None] if rank else key).shape == ((2, 2) if rank else (2,))
    for sent in (key, data, key):  # their signatures are equal
        assert_same(jax, tnt.broadcast(None if rank else sent), sent)


def check_refused_keys(jax, rank):
    from jax.extend import random

    key = jax.random.key(0)
    keys = jax.random.split(key)
    for reduce in (tnt.allreduce, tnt.reduce, tnt.reduce_scatter, tnt.scan):
        with pytest.raises(TypeError, match=r"x\[0\] holds random keys, which cannot be reduced"):
            reduce([keys])
    for cut in (tnt.scatter, tnt.alltoall):
        with pytest.raises(ValueError, match="x is a scalar"):
            cut(key)
    with pytest.raises(ValueError, match="has 1 dimension, so no axis 1"):
        tnt.allgather(keys, 1)
    with pytest.raises(tnt.MismatchError):
        tnt.allgather(jax.random.key(0, impl="rbg") if rank else key)
    with pytest.raises(TypeError, match="assert_identical cannot be used inside"):
        jax.jit(tnt.assert_identical)(key)

    parts = {name: getattr(random.rbg_prng_impl, name) for name in ("seed", "split", "fold_in")}
    impl = random.define_prng_impl(key_shape=(4,), random_bits=None, name="own", **parts)
    assert_same(jax, tnt.broadcast(jax.random.key(rank, impl=impl)), jax.random.key(0, impl=impl))
    tnt.send(jax.random.key(0, impl=impl), rank)
    with pytest.raises(TypeError, match="generator is not one of JAX's own"):
        tnt.recv(rank)
    tnt.recv(rank, out=jax.random.key(1, impl=impl))
    tnt.send(key, rank)
    with mock.patch.dict(sys.modules):
        del sys.modules["jax"]
        with pytest.raises(TypeError, match="has not imported JAX"):
            tnt.recv(rank)
    assert_same(jax, tnt.recv(rank), key)


def unlike_pairs(jax):
    leaky = functools.partial(functools.partial, jax.nn.leaky_relu)
    return [
        (jax.nn.relu, jax.nn.tanh),
        (jax.nn.gelu, jax.nn.softmax),
        (jax.numpy.add, jax.numpy.multiply),
        (np.sin, np.cos),
        (lambda x: x + 1, lambda x: x - 1),
        (leaky(negative_slope=0.1), leaky(negative_slope=0.2)),
        (jax.numpy.float32, jax.numpy.bfloat16),
        (np.dtype("f4"), np.dtype("f2")),
        (Mode.TRAIN, Mode.TEST),
        ("batch", "model"),
        # In static data, only the pairs above can be told apart.
        (scaled_by(2), scaled_by(3)),
        (jax.jit(scaled_by(2)), jax.jit(scaled_by(3))),
        (jax.vmap(jax.nn.relu), jax.vmap(jax.nn.tanh)),
        (jax.nn.initializers.normal(1), jax.nn.initializers.normal(2)),
        (Holder("a"), Holder("b")),
        (Holder(abs).__call__, Holder(round).__call__),
        (object(), ...),
    ]


def check_leaves_that_stay(jax, rank):
    pairs = unlike_pairs(jax)
    staying = [pair[0] for pair in pairs]

    def holding(*numbers):
        return Box({"layers": [np.array(numbers), *staying], "last": Plain(staying[0])})

    for result in copies_of_the_roots(holding(rank)):
        assert_same(jax, result, holding(0))
    own = holding(1, rank)
    for result, expected in [
        (tnt.allreduce(own), holding(2, 1)),
        (tnt.allgather(own), holding(1, 0, 1, 1)),
        (tnt.alltoall(own)[0], holding(*([0, 1] if rank else [1, 1]))),
        (tnt.scatter(own, out=holding(5)), holding(1 - rank)),
    ]:
        assert_same(jax, result, expected)
    tnt.assert_identical(holding(1))

    for index, pair in enumerate(pairs):
        with pytest.raises(tnt.MismatchError, match=r"\.item\[0\] is "):
            tnt.allreduce(Box([pair[rank]]))
        if index < 10:
            with pytest.raises(tnt.MismatchError, match="static"):
                tnt.allreduce(Box(1, static=pair[rank]))
    with pytest.raises(tnt.MismatchError, match=r"(?s)item is jax\S*relu.*item is jax\S*tanh"):
        tnt.broadcast(Box(pairs[0][rank]))
    assert tnt.broadcast(Box(str(rank))).item == "0"

    tnt.send(Box(jax.nn.relu), rank)
    with pytest.raises(TypeError, match=r"does not travel \(jax\S*relu\); pass a value"):
        tnt.recv(rank)
    with pytest.raises(ValueError, match="tanh"):
        tnt.recv(rank, out=Box(jax.nn.tanh))
    tnt.recv(rank, out=Box(jax.nn.relu))


def check_no_data_stays(jax):
    from jax.experimental import sparse

    x = jax.numpy.ones(2)
    for leaf in [
        *map(Holder, [x, 1, [np.ones(1)], Holder({"a": 0.5}), {1}]),
        *[
            scaled_by(x),
            jax.jit(scaled_by(x)),
            jax.vmap(scaled_by(x)),
            functools.partial(max, x),
            lambda y=x: y,
        ],
        *[Holder(x).__call__, np.ones(2).sum, {1}, frozenset(), bytearray(1), range(2)],
        *[np.random.default_rng(0), iter([1]), (each for each in [1])],
    ]:
        with pytest.raises(TypeError, match=r"x\.item\[0\] is a .*keep this rank's old value"):
            tnt.broadcast(Box([leaf]))
    for leaf, remedy in [(jax.new_ref(x), r"ref\[\.\.\.\]"), (sparse.BCOO.fromdense(x), "todense")]:
        with pytest.raises(TypeError, match=remedy):
            tnt.broadcast(Box(leaf))
    for plain in ([abs], Plain(abs), [Box(abs), abs]):
        with pytest.raises(TypeError, match="a leaf must be a Python number"):
            tnt.broadcast(plain)


@needs("jax")
@on_ranks(2, 180, new_processes=True)  # it registers classes
def test_pytrees_and_keys():
    jax, rank = import_jax(), tnt.get_rank()
    jax.tree_util.register_dataclass(Box, ["item"], ["static"])
    check_a_node_that_speaks_dlpack(jax, rank)
    for impl in ("threefry2x32", "unsafe_rbg"):
        check_keys_move(jax, rank, impl)
    check_keys_pair_with_their_data(jax, rank)
    check_refused_keys(jax, rank)
    check_leaves_that_stay(jax, rank)
    check_no_data_stays(jax)


def check_model(jax, make, has_static_data=True):
    """`make` takes a seed. The copies get this rank's static data, so only its leaves change."""
    own, roots = make(tnt.get_rank()), make(0)
    arrays = [leaf for leaf in jax.tree.leaves(roots) if not callable(leaf)]
    for result in copies_of_the_roots(own, has_static_data):
        assert jax.tree.structure(result) == jax.tree.structure(own)
        assert_same(jax, [leaf for leaf in jax.tree.leaves(result) if not callable(leaf)], arrays)
        tnt.assert_identical(result)
    return result


def check_nnx(jax, optax):
    from flax import nnx

    def make(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        return nnx.Sequential(*layers, jax.nn.relu, nnx.Dropout(0.5, rngs=rngs))

    def make_optimizer(seed):
        return nnx.Optimizer(make(seed), optax.adam(0.1), wrt=nnx.Param)

    model, optimizer = check_model(jax, make), check_model(jax, make_optimizer)
    check_model(jax, nnx.Rngs)
    check_model(jax, lambda seed: nnx.List([jax.numpy.full(2, seed), nnx.Param(seed), 3]))
    check_model(jax, lambda seed: nnx.state(make(seed)), has_static_data=False)
    x = jax.random.normal(jax.random.key(tnt.get_rank()), (4, 2))
    gradients = nnx.grad(lambda model: model(x).sum())(model)
    mean = tnt.allreduce(gradients, "mean")
    assert jax.tree.structure(mean) == jax.tree.structure(gradients)
    optimizer.update(model, mean)
    tnt.assert_identical([nnx.state(model, nnx.Param), optimizer])


def check_linen(jax, optax):
    from flax import core, linen
    from flax.training.train_state import TrainState

    def make(seed):
        layer = linen.Dense(2)
        weights = core.freeze(layer.init(jax.random.key(seed), np.ones(2)))
        return TrainState.create(apply_fn=layer.apply, params=weights, tx=optax.adam(0.1))

    check_model(jax, make)
    check_model(jax, lambda seed: [make(seed).params, make(seed).opt_state], has_static_data=False)


def check_equinox(jax):
    import equinox as eqx

    class Net(eqx.Module):
        layers: list

        def __init__(self, seed, activation=jax.nn.relu):
            key = jax.random.key(seed)
            self.layers = [eqx.nn.Linear(2, 2, key=key), activation, eqx.nn.Dropout(), key]

    def make_with_state(seed):
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")

    assert check_model(jax, Net).layers[1] is jax.nn.relu
    check_model(jax, make_with_state)
    mlp = check_model(jax, lambda seed: eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)))
    assert_same(jax, tnt.allreduce(mlp, "mean"), mlp)
    with pytest.raises(tnt.MismatchError, match=r"layers\[1\] is jax\S*tanh"):
        tnt.broadcast(Net(0, jax.nn.tanh if tnt.get_rank() else jax.nn.relu))


@on_ranks(2, 180, new_processes=True)  # JAX reads its variables once
def run_flaxs_checks():
    jax = import_jax()
    import optax

    check_nnx(jax, optax)
    check_linen(jax, optax)


def test_flaxs_models():
    # A release of Flax may lag behind the newest JAX, whose private names it imports.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    run_flaxs_checks()


@needs("equinox")
@on_ranks(2, 180, new_processes=True)
def test_equinoxs_models():
    check_equinox(import_jax())
