"""Data-parallel training in JAX, with the allreduce inside `jit`.

tntcomm run -n 2 examples/jax_training.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tntcomm as tnt

ROWS = 240


def own_loss(layers: Any, x: Any) -> Any:
    """This rank's share of the mean over all ranks' rows."""
    predicted = jnp.tanh(x @ layers["hidden"]) @ layers["output"]
    return jnp.sum((predicted - jnp.sin(x).sum(axis=1)) ** 2) / ROWS


def step(layers: Any, x: Any) -> Any:
    loss, gradients = tnt.allreduce(jax.value_and_grad(own_loss)(layers, x))
    return jax.tree.map(lambda weights, gradient: weights - 0.1 * gradient, layers, gradients), loss


def main() -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, 4))[tnt.get_rank() :: tnt.get_size()]
    layers = {"hidden": random.normal(size=(4, 32)) / 2, "output": np.zeros(32)}
    compiled = jax.jit(step)
    for number in range(201):
        layers, loss = compiled(layers, x)
        if number % 50 == 0 and tnt.get_rank() == 0:
            print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
