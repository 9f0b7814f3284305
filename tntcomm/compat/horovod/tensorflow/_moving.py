"""The collectives that only move data."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

import tntcomm as tnt
from tntcomm._frameworks.tensors import backing
from tntcomm.compat._support import checking
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set, root_within
from tntcomm.compat.horovod.tensorflow._calling import (
    as_tensor,
    errors_of_an_op,
    group_of,
    named,
    with_gradient_times,
)
from tntcomm.tf._functions import assign_from_root


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """As `allgather`, for a list of tensors that travel together."""
    group = group_of(process_set)
    with checking("allgather", group):
        own = list(map(as_tensor, tensors))
    joined = named(name, own, lambda x: tnt.allgather(x, group=group))
    return [with_gradient_times(x, 1 / group.size) for x in joined]


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Join the ranks' tensors on the first axis. The backward pass averages over the ranks."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


def _broadcast(values: Iterable[Any], root_rank: int, name: Any, group: tnt.Group) -> Any:
    with checking("broadcast", group):
        own, root = list(map(as_tensor, values)), root_within(group, root_rank)
    return named(name, own, lambda x: tnt.broadcast(x, root, group=group))


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the root's tensor. The backward pass averages over the ranks."""
    group = group_of(process_set)
    return with_gradient_times(_broadcast([tensor], root_rank, name, group)[0], 1 / group.size)


def broadcast_(
    variables: Sequence[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Assign the root's values to the variables, and return those values."""
    group = group_of(process_set)
    with checking("broadcast", group):
        listed = list(variables)
        if strays := [each for each in listed if not hasattr(each, "assign")]:
            raise TypeError(f"variables holds a {type(strays[0]).__name__}, which is no variable")
    values = _broadcast(listed, root_rank, name, group)
    assignments = [backing(x).assign(value) for x, value in zip(listed, values, strict=True)]
    with tf.control_dependencies(assignments):
        return [tf.identity(value) for value in values]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """Assign the root's values to the variables, other than the state of random generators.

    In a TF1 graph it returns the op that does so.
    """
    group = group_of(process_set)
    with checking("broadcast", group):
        root = root_within(group, root_rank)
    assignments = assign_from_root(variables, root, group)
    return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(assignments)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's object. It travels pickled."""
    group = group_of(process_set)
    with checking("broadcast", group):
        root = root_within(group, root_rank)
    _check_name(name, group)
    with errors_of_an_op():
        return tnt.broadcast_object(obj, root, group=group)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return a list of every rank's object. They travel pickled."""
    group = group_of(process_set)
    _check_name(name, group)
    with errors_of_an_op():
        return tnt.allgather_object(obj, group=group)


def _check_name(name: str | None, group: tnt.Group) -> None:
    """A pickle has no form for the name to join, so the name goes first."""
    if name is not None:
        named(name, 0, lambda x: tnt.allreduce(x, group=group))


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r. With `splits`, also return the rows from each."""
    group = group_of(process_set)
    with checking("alltoall", group):
        own = as_tensor(tensor)
    with errors_of_an_op():
        received, counts = tnt.alltoall(
            own if name is None else {str(name): own}, splits, group=group
        )
    (rows,) = tf.nest.flatten(received)
    return rows if splits is None else (rows, tf.cast(counts, tf.int32))
