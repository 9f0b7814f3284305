"""Calls that JAX has compiled, beside mpi4jax's, on 2 ranks of one host.

Both libraries run in the same processes and take turns. Each rank computes with one thread.
"""

import functools
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

from turns import Step, Times, in_turns, table

import tntcomm as tnt
from tntcomm import testing

SIZES = (8, 128, 2 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
OTHER_SIZES = (8, 32 << 10, 4 << 20)
LEAVES, LEAF_FLOATS = 100, 64
MLP_WIDTH, MLP_LAYERS, BATCH = 256, 4, 8

Function = Callable[[Any], Any]


def pairs_of_calls() -> dict[str, tuple[Function, Function]]:
    """Each returns a value of its argument's shape, so that a loop can pass it on."""
    import mpi4jax
    from mpi4py import MPI

    other = 1 - tnt.get_rank()
    return {
        "allreduce": (tnt.allreduce, lambda x: mpi4jax.allreduce(x, MPI.SUM)),
        "broadcast": (tnt.broadcast, lambda x: mpi4jax.bcast(x, 0)),
        "allgather": (
            lambda x: tnt.allgather(x[None])[other],
            lambda x: mpi4jax.allgather(x)[other],
        ),
        "alltoall": (
            lambda x: tnt.alltoall(x)[0],
            lambda x: mpi4jax.alltoall(x.reshape(2, -1)).reshape(-1),
        ),
        "scan": (tnt.scan, lambda x: mpi4jax.scan(x, MPI.SUM)),
        "sendrecv": (
            lambda x: tnt.sendrecv(x, other, other),
            lambda x: mpi4jax.sendrecv(x, x, other, other),
        ),
    }


def in_a_loop(calls: tuple[Function, Function], x: Any) -> list[float]:
    """Return the seconds of one iteration. Each writes its input anew, as a real one does."""
    import jax

    size = sum(leaf.nbytes for leaf in jax.tree.leaves(x))
    count = max(8, min(4000, (128 << 20) // size))

    def loop(call: Function) -> Step:
        def body(_: Any, x: Any) -> Any:
            return call(jax.tree.map(lambda leaf: leaf.clip(-1, 1), x))

        return functools.partial(jax.jit(lambda x: jax.lax.fori_loop(0, count, body, x)), x)

    return [seconds / count for seconds in compare(*map(loop, calls))]


def _finish(step: Step) -> Any:
    return [leaf.block_until_ready() for leaf in sys.modules["jax"].tree.leaves(step())]


def compare(*steps: Step) -> list[float]:
    import jax

    ours, theirs = map(_finish, steps)
    assert all(map(jax.numpy.allclose, ours, theirs))
    return in_turns(*(functools.partial(_finish, step) for step in steps))


def training_step(allreduce: Function) -> Step:
    import jax
    import jax.numpy as jnp

    def loss(layers: Any, x: Any) -> Any:
        for weights, bias in layers:
            x = jnp.tanh(x @ weights + bias)
        return jnp.mean(x**2)

    def step(layers: Any, x: Any) -> Any:
        return jax.tree.map(lambda w, g: w - g / 8, layers, allreduce(jax.grad(loss)(layers, x)))

    layers = [(jnp.eye(MLP_WIDTH), jnp.zeros(MLP_WIDTH))] * MLP_LAYERS
    return functools.partial(
        jax.jit(step), layers, jnp.full((BATCH, MLP_WIDTH), 1.0 + tnt.get_rank())
    )


def time_jax() -> Times:
    import jax

    def floats(size: int) -> Any:
        return jax.numpy.full(size // 4, 1 / (1 + tnt.get_rank()), "float32")

    calls = pairs_of_calls()
    times = {
        f"{name} of {size:,} B": in_a_loop(pair, floats(size))
        for name, pair in calls.items()
        for size in (SIZES if name == "allreduce" else OTHER_SIZES)
    }
    of_trees: tuple[Function, Function] = (
        tnt.allreduce,
        functools.partial(jax.tree.map, calls["allreduce"][1]),
    )
    tree = [floats(4 * LEAF_FLOATS) for _ in range(LEAVES)]
    times[f"allreduce of {LEAVES} small leaves"] = in_a_loop(of_trees, tree)
    alone = (functools.partial(jax.jit(call), floats(8)) for call in calls["allreduce"])
    times["a jit of one small allreduce"] = compare(*alone)
    times["a training step"] = compare(*map(training_step, of_trees))
    return times


def main() -> None:
    os.environ["NPROC"] = "1"  # XLA starts this many threads
    ratios = list(table(testing.run, time_jax, "tntcomm", "mpi4jax").values())[: len(SIZES)]
    print(f"allreduce, geometric mean: {statistics.geometric_mean(ratios):.3g}")


if __name__ == "__main__":
    main()
