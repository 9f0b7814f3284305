"""The collectives as TensorFlow ops."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm._names import Call
from tntcomm.tf import _tf_private
from tntcomm.tf._collectives import exchange, run

_SEED_STATE_NAMES = ("seed_generator_state", "StateVar")  # of Keras, and of tf.random.Generator


def allreduce(
    x: Any,
    op: str = "sum",
    *,
    group: Group | None = None,
    algorithm: str = "auto",
    compression: str | None = None,
    name: str | None = None,
) -> Any:
    """`tntcomm.allreduce` as a differentiable op. Each array and number returns as a tensor."""
    return run(Call("allreduce", group, algorithm, op, compression, name=name), x)


def broadcast(
    x: Any,
    root: int = 0,
    *,
    group: Group | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Any:
    """`tntcomm.broadcast` as a differentiable op. No rank may pass None."""
    return run(Call("broadcast", group, algorithm, root=root, name=name), x)


def allgather(
    x: Any,
    axis: int | None = 0,
    *,
    group: Group | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Any:
    """`tntcomm.allgather` as a differentiable op. Under XLA the ranks' lengths must be equal."""
    return run(Call("allgather", group, algorithm, axis=axis, name=name), x)


def reduce_scatter(
    x: Any, op: str = "sum", *, group: Group | None = None, name: str | None = None
) -> Any:
    """`tntcomm.reduce_scatter` as a differentiable op."""
    return run(Call("reduce_scatter", group, op=op, name=name), x)


def alltoall(
    x: Any, splits: Any = None, *, group: Group | None = None, name: str | None = None
) -> Any:
    """`tntcomm.alltoall` as a differentiable op. `splits` may be a tensor.

    Under XLA it takes no `splits`. All ranks must then have equally many rows, and the number of
    ranks must divide that.
    """
    return exchange(Call("alltoall", group, name=name), x, splits)


def barrier(
    *, group: Group | None = None, algorithm: str = "auto", name: str | None = None
) -> None:
    """`tntcomm.barrier` as an op. It keeps its place among the other collectives."""
    run(Call("barrier", group, algorithm, name=name), None)


def _is_seed_state(variable: tf.Variable) -> bool:
    name = variable.name.partition(":")[0].rpartition("/")[2]
    return bool(variable.dtype.is_integer and name.startswith(_SEED_STATE_NAMES))


def assign_from_root(variables: Iterable[Any], root: int, group: Group | None) -> list[Any]:
    """Return the assignments, which a TF1 graph must run."""
    given = (
        variables
        if isinstance(variables, dict) or tensors.is_tensor(variables)
        else list(variables)
    )
    chosen = {}
    for index, variable in enumerate(map(tensors.backing, tf.nest.flatten(given))):
        if not isinstance(variable, tf.Variable):
            raise TypeError(
                f"entry {index} of variables is a {type(variable).__name__}, not a variable"
            )
        if not _is_seed_state(variable):
            chosen[index] = variable
    with _tf_private.stop_recording():
        values = broadcast(chosen, root, group=group)
    return [variable.assign(values[index]) for index, variable in chosen.items()]


def broadcast_variables(
    variables: Iterable[Any], root: int = 0, *, group: Group | None = None
) -> None:
    """Assign the root's values to TensorFlow or Keras variables, eagerly or inside `tf.function`.

    The state of random generators is skipped, so that ranks go on drawing different numbers.
    """
    assign_from_root(variables, root, group)
