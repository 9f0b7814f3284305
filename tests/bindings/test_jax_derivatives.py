"""Derivatives in the cases that random inputs do not reach."""

import functools

import numpy as np
import pytest
from jobs import resident_mib

import tntcomm as tnt
from tntcomm import _derivatives
from tntcomm._names import Call

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental.ode import odeint  # noqa: E402
from jax.scipy.sparse import linalg  # noqa: E402
from jax_jobs import assert_close, run_checks  # noqa: E402


def prefixes(xs, op):
    return [getattr(jnp, op)(xs[: rank + 1], axis=0) for rank in range(len(xs))]


def weighted(y, rank):
    return (jnp.sin(y + rank) * jnp.arange(1, y.size + 1).reshape(y.shape)).sum().real


def check_ties_zeros_and_complex_numbers(rank, size):
    inputs = jnp.array([[0.0, 2, 3, 0], [1.5, 2, 0, 0], [-1, 1, 0, 2]][:size])
    for op, xs in [("min", inputs), ("max", inputs), ("prod", inputs), ("prod", inputs + 1j)]:
        for call, serial in [
            (tnt.allreduce, lambda xs, op: [prefixes(xs, op)[-1]] * size),
            (tnt.scan, prefixes),
        ]:

            def own(x, call=call, op=op):
                return weighted(call((x, jnp.int32(1)), op)[0], rank)

            def whole(xs, serial=serial, op=op):
                return sum(map(weighted, serial(xs, op), range(size)))

            assert_close(jax.jit(jax.grad(own))(xs[rank]), jax.jit(jax.grad(whole))(xs)[rank])


def check_the_backward_pass_of_other_frameworks(rank, size):
    """JAX transposes `jvp` by itself, so it is an oracle for `vjp`."""
    from tntcomm.jax._transforms import _ARRAYS

    def run(call, x):
        options = {} if call.collective == "allgather" else {"op": call.op}
        return getattr(tnt, call.collective)(x, **options)

    x, gradient = jnp.asarray(np.random.default_rng(rank).normal(size=(2, 5)))
    for op in ("mean", "max", "prod"):
        result, backward = jax.vjp(functools.partial(tnt.scan, op=op), x)
        call = Call("scan", op=op)
        forward = _derivatives.Forward(call, rank, size, _ARRAYS, run, [x], [result], True)
        assert_close(_derivatives.vjp(forward, {0: gradient})[0], backward(gradient)[0])


def check_calls_inside_a_rule_of_ones_own(rank, size):
    @jax.custom_vjp
    def total(x):
        return tnt.allreduce(x)

    total.defvjp(lambda x: (tnt.allreduce(x), None), lambda _, g: (tnt.allreduce(g, "mean"),))
    step = jax.value_and_grad(lambda x: total(x).sum())
    for x in (2.0, np.full(1, 2.0), jnp.full(1, 2.0)):
        for value, gradient in (step(x), jax.jit(step)(x)):
            assert (value, value.dtype, gradient) == (2 * size, "float32", 1)


def check_the_jacobian_of_what_all_ranks_hold(rank, size):
    def f(x):
        return x + tnt.allreduce((1 + rank) * x**2)

    expected = 1 + 2 * sum(range(1 + size))
    assert jax.jacfwd(f)(1.0) == tnt.allreduce(jax.jacrev(f)(1.0), "mean") == expected


def check_a_logged_value_leaves_the_gradient_alone(rank, size):
    def loss(w):
        both = tnt.allreduce({"loss": ((w - 1) ** 2).sum(), "norm": jnp.linalg.norm(w)}, "mean")
        return both["loss"], (both["norm"], tnt.allgather(jnp.linalg.norm(w)))

    for wrap in (lambda f: f, jax.jit, jax.checkpoint):
        gradient, _ = jax.grad(wrap(loss), has_aux=True)(jnp.zeros(3))
        assert gradient.tolist() == [-2] * 3


def check_ranks_that_transform_a_call_differently_raise(rank, size):
    def uses_it_on_one_rank(x):
        total = tnt.allreduce(x)
        return x if rank else total

    def has_constants_in_turn(x):
        return sum(tnt.allreduce(x if turn == rank else 0.0) for turn in range(size))

    def gathers_on_its_own_axis(x):
        return tnt.allgather(x * jnp.ones((2, 2)), axis=min(rank, 1)).sum()

    for function in (uses_it_on_one_rank, has_constants_in_turn, gathers_on_its_own_axis):
        with pytest.raises(tnt.MismatchError, match=r"test_jax_derivatives.py:\d+"):
            jax.grad(function)(1.0)
    with pytest.raises(tnt.MismatchError, match="transform it alike"):
        jax.grad(uses_it_on_one_rank)(1.0)
    with pytest.raises(tnt.MismatchError, match="vmap of allreduce"):
        jax.vmap(lambda x, y: tnt.allreduce(x if rank else y), (0, None))(*jnp.ones((2, 2)))
    assert tnt.allreduce(1) == size


def check_a_call_on_constants_stays_in_its_scan(rank, size):
    def loss(w):
        def step(total, x):
            return total * w + tnt.broadcast(0.0 if rank else x), None

        return lax.scan(step, 1.0, jnp.arange(3.0))[0]

    assert jax.value_and_grad(loss)(2.0) == (12, 13)
    if jax.__version_info__ >= (0, 12, 2):
        assert jax.value_and_grad(jax.checkpoint(loss))(2.0) == (12, 13)
    elif rank:
        with pytest.raises(TypeError, match="out of a scan"):
            jax.make_jaxpr(jax.grad(jax.checkpoint(loss)))(2.0)


def check_a_constant_leaf_may_join_a_call_in_a_checkpointed_scan(rank, size):
    def loss(w):
        def step(x, _):
            total, count = tnt.allreduce((x * w, 1))
            return total / count, None

        return lax.scan(step, 1.0, length=2)[0]

    assert jax.value_and_grad(jax.checkpoint(loss))(3.0) == (9, 6)


def check_a_checkpoint_repeats_no_call(rank, size):
    def loss(x):
        return jnp.sin(tnt.allreduce(jnp.sin(x)))

    text = jax.jit(jax.grad(jax.checkpoint(loss))).lower(1.0).as_text()
    assert text.count("@tnt_collective") == 2


def check_a_stage_that_only_sends_gets_its_gradient(rank, size):
    def stage(w):
        y = tnt.sendrecv(3 * w, 1 if rank == 0 else None, 0 if rank == 1 else None)
        return 0.0 if y is None else y**2

    def scanned(f):
        return lambda w: lax.scan(lambda total, _: (total + f(w), None), 0.0, length=1)[0]

    checkpointed = jax.checkpoint(stage)
    for w, function in enumerate(
        [stage, checkpointed, jax.jit(checkpointed), scanned(checkpointed)]
    ):
        assert jax.grad(function)(1.0 + w) == (0 if rank else 18 * (1 + w))


def check_batched_loops_and_branches(rank, size):
    def doubled(x):
        return lax.while_loop(lambda x: tnt.allreduce(x.max(), "max") < 20, lambda x: 2 * x, x)

    x = jnp.array([[1.0, 0], [4, 1], [50, 2]]) / (1 + rank)
    assert_close(jax.vmap(doubled)(x), lax.map(doubled, x))
    assert_close(jax.vmap(jax.vmap(doubled))(x[None, :, :1])[0], lax.map(doubled, x[:, :1]))

    def either(other):
        return jax.vmap(lambda x: lax.cond(x > 2, tnt.allreduce, other, x))

    assert either(jnp.negative)(jnp.array([1.0, 3])).tolist() == [-1, 3 * size]
    with pytest.raises(TypeError, match="vmap runs every branch"):
        either(lambda x: tnt.allreduce(0 * x))(jnp.ones(2))


def check_custom_root(rank, size):
    def root(a, total, jacobian):
        return lax.custom_root(
            lambda x: total(a @ x) - 1,
            jnp.zeros(2),
            lambda f, x: jnp.linalg.solve(total(a), jnp.ones(2)),
            lambda g, y: jnp.linalg.solve(jacobian(g)(y), y),
        ).sum()

    parts = jnp.array([[[2.0, 1], [0, 1]], [[1, 0], [1, 3]], [[1, 2], [0, 1]]][:size])
    expected = size * jax.grad(root)(parts.sum(0), lambda x: x, jax.jacobian)
    assert_close(jax.grad(root)(parts[rank], tnt.allreduce, jax.jacfwd), expected)
    for wrap in (lambda f: f, jax.jit):
        with pytest.raises(TypeError, match=r"use jax\.jacfwd"):
            wrap(jax.grad(lambda a: root(a, tnt.allreduce, jax.jacobian)))(parts[rank])


def check_odeint(rank, size):
    def end(rate, total=tnt.allreduce):
        return odeint(lambda y, t, rate: total(rate * y), 1.0, jnp.arange(2.0), rate)[-1]

    assert_close(end(1 / size), np.e)
    assert_close(jax.grad(end)(1.0, lambda x: x), np.e)
    with pytest.raises(TypeError, match="grad cannot pass through odeint"):
        jax.make_jaxpr(jax.grad(end))(1.0)


def check_transforms_without_jit_compile_nothing(rank, size):
    def step(name):
        return jax.grad(lambda x: tnt.allreduce(x, name=name))(1.0)

    step("first")
    before = resident_mib()
    assert [step(f"step {i}") for i in range(100)] == [size] * 100
    assert resident_mib() - before < 30


def check_linear_solvers(rank, size):
    whole, b = jnp.asarray(np.random.default_rng(0).normal(size=(24, 4))), jnp.ones(4)
    own = whole[rank::size]

    def serial(rows):
        return jnp.linalg.solve(rows.T @ rows / len(rows), b)

    for solver in (linalg.cg, linalg.gmres, linalg.bicgstab):

        def solve(rows, solver=solver):
            def operator(v):
                total, count = tnt.allreduce((rows.T @ (rows @ v), len(rows)))
                return total / count

            return solver(operator, b)[0]

        found = jax.jit(lambda rows, solve=solve: jax.jvp(solve, (rows,), (rows**2,)))(own)
        assert_close(found, jax.jvp(serial, (whole,), (whole**2,)), 1e-3)
        with pytest.raises(TypeError, match="custom_linear_solve"):
            jax.make_jaxpr(jax.grad(lambda rows, solve=solve: solve(rows).sum()))(own)
    assert jnp.allclose(jax.grad(lambda b: linalg.gmres(lambda v: 2 * v, b)[0].sum())(b), 0.5)
    with pytest.raises(TypeError, match="not linear"):
        jax.linear_transpose(functools.partial(tnt.allreduce, op="max"), 1.0)(1.0)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_derivatives(ranks):
    run_checks(globals(), ranks)
