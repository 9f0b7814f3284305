"""Training on several ranks equals training on one."""

import numpy as np
import pytest
from jobs import ROOT, command_line, examples_in

import tntcomm as tnt
from tntcomm import testing

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax_jobs import assert_close  # noqa: E402

RANKS = [2, pytest.param(3, marks=pytest.mark.exhaustive)]
DATA = np.random.default_rng(0).normal(size=(8, 6, 4)).astype(np.float32)  # steps, rows, columns


def own(rows):
    return rows[..., tnt.get_rank() :: tnt.get_size(), :]


def train_with_flax():
    import optax
    from flax import nnx

    def train(batches, seed, share, average):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.tanh, nnx.Linear(8, 1, rngs=rngs))
        nnx.update(model, share(nnx.state(model)))
        optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            loss = nnx.value_and_grad(lambda m: jnp.mean((m(x)[:, 0] - x.sum(1)) ** 2))
            value, gradients = average(loss(model))
            optimizer.update(model, gradients)
            return value

        return [step(model, optimizer, x) for x in batches], nnx.state(model)

    together = train(own(DATA), tnt.get_rank(), tnt.broadcast, lambda x: tnt.allreduce(x, "mean"))
    alone = train(DATA, 0, lambda x: x, lambda x: x)
    assert_close(together, alone, 1e-4)
    assert alone[0][-1] < alone[0][0]


@pytest.mark.parametrize("ranks", RANKS)
def test_flax(ranks):
    # A release of Flax may lag behind the newest JAX, whose private names it imports.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    testing.run(train_with_flax, ranks, timeout=180)


def follow_the_manual():
    names = {}
    for example in examples_in(ROOT / "docs/jax.md"):
        exec(example, names)
    x, keras = DATA[0], names["keras"]

    def own_loss(rows):
        return names["least_squares"](rows, rows[:, 0] ** 2).sum() * (1 + tnt.get_rank())

    def losses(rows):
        solution = jnp.linalg.solve(rows.T @ rows, rows[:, 0] ** 2 @ rows)
        return solution.sum() * sum(range(1 + tnt.get_size()))

    rows = DATA.reshape(-1, 4)
    assert_close(jax.grad(own_loss)(own(rows)), own(jax.grad(losses)(rows)), 1e-3)

    def fitted(optimizer, x):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([4]), *map(keras.layers.Dense, (5, 1))])
        model.compile(optimizer(0.05), "mse")
        model.fit(x, x.sum(1), batch_size=len(x), epochs=3, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(fitted(names["AveragingAdam"], own(x)), fitted(keras.optimizers.Adam, x), 1e-4)
    with pytest.raises(ImportError, match="Keras on JAX"):
        _ = tnt.keras


@pytest.mark.parametrize("ranks", RANKS)
def test_the_manual_and_its_recipes(ranks):
    testing.run(follow_the_manual, ranks, timeout=180)


def test_the_example_trains_as_one_rank_does():
    jobs = [command_line("run", "-n", n, ROOT / "examples/jax_training.py") for n in (1, 2)]
    assert [job.returncode for job in jobs] == [0, 0], jobs[1].stderr
    alone, together = (
        [float(line.split()[-1]) for line in job.stdout.splitlines()] for job in jobs
    )
    assert together == pytest.approx(alone, abs=2e-4)
    assert together[-1] < together[0] / 5
