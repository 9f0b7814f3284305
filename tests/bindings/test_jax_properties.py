"""Transforms around each call equal the same function of all ranks' data in one process."""

import functools

import numpy as np
import properties
import pytest
from hypothesis import strategies as st

import tntcomm as tnt
from tntcomm import testing

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

OPS = st.sampled_from(["sum", "mean", "min", "max", "prod"])
IDENTITIES = {"sum": 0, "prod": 1, "min": np.inf, "max": -np.inf}


def reduced(rows, op):
    if not len(rows):
        return jnp.full(rows.shape[1:], IDENTITIES[op], rows.dtype)
    return getattr(jnp, op)(rows, axis=0)


def neighbours(rank, size, step, is_ring):
    """Return a sendrecv's dest and source."""
    peers = rank + step, rank - step
    return [peer % size if is_ring or 0 <= peer < size else None for peer in peers]


def sent_to(xs, rank, step, is_ring):
    source = neighbours(rank, len(xs), step, is_ring)[1]
    return None if source is None else xs[source]


def gathered(xs, rank, axis):
    return xs.reshape(-1) if axis is None or xs.ndim == 1 else jnp.concatenate(xs, axis)


# Each gives one rank's result, from a row for each rank.
SERIAL = {
    "allreduce": lambda xs, rank, op: reduced(xs, op),
    "broadcast": lambda xs, rank, root: xs[root],
    "allgather": gathered,
    "reduce_scatter": lambda xs, rank, op: jnp.array_split(reduced(xs, op), len(xs))[rank],
    "alltoall": lambda xs, rank: jnp.concatenate([jnp.array_split(x, len(xs))[rank] for x in xs]),
    "scan": lambda xs, rank, op, exclusive: reduced(xs[: rank + (not exclusive)], op),
    "sendrecv": sent_to,
}


def distributed(name, x, group, **options):
    if name == "sendrecv":
        return tnt.sendrecv(x, *neighbours(group.rank, group.size, **options), group=group)
    result = getattr(tnt, name)(x, group=group, **options)
    return result[0] if name == "alltoall" else result


@st.composite
def calls(draw, name):
    size = tnt.get_size()
    least = int(name in ("reduce_scatter", "alltoall"))
    shape = draw(st.lists(st.integers(1, 4), min_size=least, max_size=2))
    options = {
        "allreduce": {"op": OPS},
        "broadcast": {"root": st.integers(0, size - 1)},
        "allgather": {"axis": st.sampled_from([0, -1, None])},
        "reduce_scatter": {"op": OPS},
        "alltoall": {},
        "scan": {"op": OPS, "exclusive": st.booleans()},
        "sendrecv": {"step": st.integers(-1, 1), "is_ring": st.booleans()},
    }[name]
    options = draw(st.fixed_dictionaries(options))
    if options.get("exclusive") and options["op"] == "mean":
        options["op"] = "sum"
    return name, tuple(shape), options


def value_of(x):
    """Beside the leaf that counts, one is a constant, and one has an infinite slope."""
    return {"x": x, "constant": np.ones(x.shape, np.int32), "logged": jnp.sqrt(x - x)}


def absorbed(x, result, rank):
    """Return something of the shape of `x`, which depends on each element of the result."""
    if result is None:
        return jnp.sin(x)
    weights = np.cos(np.arange(result.size) + rank).reshape(result.shape)
    return jnp.sin(x + (jnp.tanh(result / 2 + rank) * weights).sum())


def batched(f):
    return lambda x: jax.vmap(f, -1, -1)(jnp.stack([x, jnp.cos(x)], -1)) @ np.array([1.0, 0.5])


def scanned(f):
    return lambda x: lax.scan(lambda y, step: (f(y * step), None), x, np.array([1.0, 0.7]))[0]


def two_losses(y):
    return jnp.stack([jnp.sin(y).sum(), jnp.cos(2 * y).sum()])


# Each turns a function that keeps its argument's shape into another.
TRANSFORMS = {
    "jit": jax.jit,
    "scan": scanned,
    "vmap": batched,
    "grad": lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum()),
    "jacrev": lambda f: lambda x: jax.jacrev(lambda x: two_losses(f(x)))(x).sum(0),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),))[1],
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(jnp.sin(x))),
    "cond": lambda f: lambda x: lax.cond(jnp.isfinite(np.float32(1)), f, jnp.cos, x),
}


def check_composition(group, call, transforms, seed):
    (name, shape, options), size = call, group.size
    # A rank at the end of a chain cannot tell that its neighbour ignores a leaf.
    is_logged = name != "sendrecv" or options["is_ring"]

    def own(x):
        value = value_of(x) if is_logged else {"x": x}
        result = distributed(name, value, group, **options)
        return absorbed(x, result and result["x"], group.rank)

    def whole(xs):
        results = [SERIAL[name](xs, rank, **options) for rank in range(size)]
        return jnp.stack(list(map(absorbed, xs, results, range(size))))

    for transform in transforms:
        own, whole = TRANSFORMS[transform](own), TRANSFORMS[transform](whole)
    xs = np.random.default_rng(seed).normal(size=(size, *shape))
    np.testing.assert_allclose(own(xs[group.rank]), jax.jit(whole)(xs)[group.rank], 1e-7, 1e-9)
    return b""


def search(name):
    jax.config.update("jax_enable_x64", True)
    properties.check_together(
        check_composition,
        st.fixed_dictionaries(
            {
                "route": properties.routes(
                    name if name != "sendrecv" else "scan", ["shared", "mpi"]
                ),
                "call": calls(name),
                "transforms": st.lists(st.sampled_from(list(TRANSFORMS)), min_size=1, max_size=4),
                "seed": st.integers(0, 999),
            }
        ),
        examples=properties.EXAMPLES // 2,
        takes_algorithm=False,
    )


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", SERIAL)
def test_compositions_equal_one_process(name, ranks):
    testing.run(functools.partial(search, name), ranks, timeout=900)
