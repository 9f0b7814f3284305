"""Collectives inside JAX's transforms. The checks share a job, as the import takes seconds."""

import dataclasses
import functools

import numpy as np
import pytest
from jobs import ROOT, command_line, run_examples

import tntcomm as tnt
from tntcomm import testing

jax = pytest.importorskip("jax")
jnp = jax.numpy


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["label"])
@dataclasses.dataclass
class Layer:
    w: object
    label: object = "dense"


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, *items, static=None):
        self.items, self.static = items, static

    def tree_flatten(self):
        return self.items, self.static

    @classmethod
    def tree_unflatten(cls, static, items):
        return cls(*items, static=static)


@dataclasses.dataclass(frozen=True)
class Plain:
    x: object


def assert_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def check_registered_nodes_are_containers(rank, size):
    total = tnt.allreduce(Box(Layer(jnp.ones(2), jnp.tanh), None, Plain(1), static=[1]))
    layer, nothing, plain = total.items
    assert (layer.w.tolist(), layer.label, nothing, plain) == (
        [size] * 2,
        jnp.tanh,
        None,
        Plain(size),
    )
    sent = Box(Layer(np.arange(2)), static=("a", 1))
    assert_close(tnt.broadcast(None if rank else sent), sent)
    state = Layer(jnp.ones(()))
    assert tnt.allreduce(state, out=state) is state
    assert state.w == size
    with pytest.raises(tnt.MismatchError, match=r"Layer of w and static \('1',\)"):
        tnt.allreduce(Layer(1.0, str(rank)))
    state.norm = 1.0
    with pytest.raises(TypeError, match="attribute norm"):
        tnt.allreduce(state)
    unit = dataclasses.make_dataclass("Unit", ["name"], frozen=True)
    assert tnt.allreduce(Box(1.0, static=unit("km"))).items == (size,)
    with pytest.raises(tnt.MismatchError, match="name='km'"):
        tnt.allreduce(Box(1.0, static=unit("km" if rank else "m")))
    with pytest.raises(TypeError, match=r"x\[<flat index 0>\]\.w is a str"):
        tnt.allreduce(Box(Layer("text")))
    if rank:
        with pytest.raises(TypeError, match="Layer, which this rank cannot build"):
            tnt.broadcast(None)
    else:
        tnt.broadcast(Layer(1.0, jnp.tanh))


def check_traced_calls_equal_eager_ones_and_pair_with_them(rank, size):
    x = {
        "a": jnp.arange(6.0).reshape(2, 3) * rank,
        3: Layer(jnp.int8(rank)),
        None: jnp.bfloat16(rank),
    }
    for name, argument in [
        *(("allreduce", op) for op in ("sum", "mean", "max", "or")),
        ("broadcast", size - 1),
        *(("allgather", axis) for axis in (0, -1, None)),
    ]:
        function = getattr(tnt, name)
        expected = function(x, argument)

        def traced(a, function=function, argument=argument):
            return list(function(x | {"a": a}, argument).values())

        found = (jax.jit(traced) if rank else traced)(x["a"])
        assert_close(
            jax.tree.map(np.float32, found), jax.tree.map(np.float32, list(expected.values()))
        )
    assert jax.jit(lambda x: tnt.allreduce(Plain(x)).x)(1.0) == size
    assert jax.jit(lambda: tnt.jax.allreduce(1))() == size
    assert jax.jit(tnt.TensorAllreducer(x["a"]).allreduce)(jnp.ones((2, 3))).min() == size


def check_calls_keep_their_order_and_run_though_unused(rank, size):
    @jax.jit
    def step(x):
        tnt.allreduce(x[0] @ x, name="first")
        tnt.barrier(name="second")
        jax.lax.scan(lambda carry, _: (carry, tnt.broadcast(x[0, 0], name="third")), 0, length=2)

    x, slow = jnp.ones((600, 600)), jax.jit(lambda x: x @ x @ x)
    for _ in range(3):
        if rank == 0:
            step(slow(x))  # returns before it runs, as its input is not ready
        else:
            tnt.allreduce(x[0], name="first")
            tnt.barrier(name="second")
            for _ in range(2):
                tnt.broadcast(x[0, 0], name="third")
        tnt.barrier(name="last")


def check_gradients_are_those_of_the_sum_of_losses(rank, size):
    inputs = jnp.array([[[0.0, 2, 3]], [[1.5, 2, 0]], [[-1, 1, 0]]][:size])
    for collective, serial, values in [
        *(
            (
                functools.partial(tnt.allreduce, op=op),
                functools.partial(getattr(jnp, op), axis=0),
                inputs,
            )
            for op in ("sum", "mean", "min", "max", "prod")
        ),
        (functools.partial(tnt.allreduce, op="prod"), lambda xs: xs.prod(0), inputs + 1j),
        (functools.partial(tnt.broadcast, root=1), lambda xs: xs[1], inputs),
        (functools.partial(tnt.allgather, axis=1), lambda xs: jnp.concatenate(xs, 1), inputs),
        (functools.partial(tnt.allgather, axis=None), jnp.ravel, inputs),
        (tnt.allgather, jnp.ravel, inputs[:, 0, 0]),
    ]:

        def loss(y, rank):
            return (jnp.sin(y + rank) * jnp.arange(1, y.size + 1).reshape(y.shape)).sum().real

        def own(x, collective=collective):
            return loss(collective((x, jnp.int32(1)[None, None]))[0], rank)

        def whole(xs, serial=serial):
            return sum(loss(serial(xs), each) for each in range(size))

        expected = jax.jit(jax.grad(whole))(values)[rank]
        assert_close(jax.jit(jax.grad(own))(values[rank]), expected)
    assert jax.grad(jax.grad(lambda x: tnt.allreduce(x) ** 2))(1.0) == 2 * size**2


def check_training_equals_serial(rank, size):
    random = np.random.default_rng(0)
    data = random.normal(size=(20, 6, 4)).astype(np.float32)
    start = [Layer(random.normal(size=shape).astype(np.float32)) for shape in ((4, 8), (8,))]

    def loss(layers, x):
        return jnp.mean((jnp.tanh(x @ layers[0].w) @ layers[1].w - x.sum(1)) ** 2)

    def train(gradient, batches):
        def step(layers, x):
            return jax.tree.map(lambda w, g: w - 0.05 * g, layers, gradient(layers, x)), None

        return jax.jit(lambda layers: jax.lax.scan(step, layers, batches)[0])(start)

    serial, own = train(jax.grad(loss), data), data[:, rank::size]
    assert_close(train(lambda *both: tnt.allreduce(jax.grad(loss)(*both), "mean"), own), serial)

    def through_scan(x):
        return jax.lax.scan(lambda y, _: (jnp.sin(tnt.allreduce(y, "mean")), None), x, length=3)[0]

    assert_close(jax.grad(through_scan)(0.5), jax.grad(lambda x: jnp.sin(jnp.sin(jnp.sin(x))))(0.5))


def check_what_cannot_be_traced_raises(rank, size):
    for function, error, words in [
        (lambda x: tnt.reduce(x), TypeError, "reduce cannot be used inside JAX's jit"),
        (lambda x: tnt.send(x, 0), TypeError, "messages cannot be used inside JAX's jit"),
        (lambda x: tnt.start(tnt.allreduce, x), TypeError, "request cannot be started"),
        (lambda x: tnt.allreduce(x, out=x), TypeError, "out= cannot be used"),
        (lambda x: tnt.allreduce([x > 0]), TypeError, r"x\[0\] is bool, which has no sum"),
        (lambda x: tnt.allreduce([x, jax.random.key(0)]), TypeError, r"x\[1\].*key_data"),
        (lambda x: tnt.broadcast([x, "text"]), TypeError, r"x\[1\] is a str"),
        (lambda x: tnt.allreduce([x, np.int64(2**32)]), ValueError, r"x\[1\] does not fit"),
        (lambda x: tnt.broadcast(x, size), ValueError, "root"),
        (lambda x: tnt.jax.broadcast(None), TypeError, "must pass a value"),
        (jax.vmap(tnt.allreduce), ValueError, "vmap"),
    ]:
        with pytest.raises(error, match=words):
            jax.jit(function)(jnp.ones(2))
    assert jax.jit(lambda: tnt.broadcast(None if rank else 5))() == 5  # while tracing, once


def check_errors_at_run_time_name_the_traced_line(rank, size):
    with pytest.raises(RuntimeError, match=r"(?s)MismatchError.*test_jax_traced.py:\d+"):
        jax.jit(lambda x: tnt.allreduce(x))(jnp.ones(1 + rank)).block_until_ready()
    with pytest.raises(RuntimeError, match="needs equal shapes"):
        jax.jit(tnt.allgather)(jnp.ones(1 + rank**3)).block_until_ready()


def check_no_tracer_is_kept(rank, size):
    with jax.checking_leaks():
        assert jax.jit(jax.grad(lambda x: tnt.allreduce(Layer(x)).w))(1.0) == size


def check_64_bits_pass_a_callback_in_another_thread(rank, size):
    with jax.enable_x64(True):
        late = jax.jit(lambda x: (x @ x @ x)[0, :2])(jnp.ones((600, 600)))
        totals = jax.jit(tnt.allreduce)([late + 2**-20, late.astype(int) << 32, late * 1j])
        assert [each[0].item() / size for each in totals] == [
            600**2 + 2**-20,
            600**2 << 32,
            600**2 * 1j,
        ]


def check_the_manual(rank, size):
    run_examples(ROOT / "docs/jax.md")


def run_checks():
    for name, check in globals().items():
        if name.startswith("check_"):
            check(tnt.get_rank(), tnt.get_size())
    x, step = jnp.ones((600, 600)), jax.jit(tnt.allreduce)
    step(x @ x), step(x @ x)
    tnt.finalize()  # which must wait for those


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_transforms(ranks):
    testing.run(run_checks, ranks, timeout=240)


def test_the_example_trains_as_one_rank_does():
    jobs = [command_line("run", "-n", n, ROOT / "examples/jax_training.py") for n in (1, 2)]
    assert [job.returncode for job in jobs] == [0, 0], jobs[1].stderr
    alone, together = (
        [float(line.split()[-1]) for line in job.stdout.splitlines()] for job in jobs
    )
    assert together == pytest.approx(alone, abs=2e-4)
    assert together[-1] < together[0] / 5
