"""Averages and broadcasts TensorFlow's values: eagerly, in `tf.function` and in TF1 graphs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tntcomm.tf
from tntcomm._frameworks import tensors
from tntcomm.compat.ml_comm._team import Team
from tntcomm.tf import _order, _tf_private


def read(value: Any) -> Any:
    """Make a variable or IndexedSlices a tensor, and leave anything else."""
    if tensors.is_tensor(value) or isinstance(value, tf.IndexedSlices):
        return tf.convert_to_tensor(tensors.backing(value))
    return value


def is_symbolic(value: Any) -> bool:
    return tensors.is_tensor(value) and not tf.executing_eagerly()


def average_in_graph(values: list[Any], team: Callable[[], Team]) -> list[Any]:
    """The team is asked for when the graph runs, as programs configure it after building."""
    if _tf_private.in_xla():
        if team().blocking_steps is not None:
            raise ValueError("under XLA a team must stay synchronous; pass jit_compile=False")
        return list(tntcomm.tf.allreduce(values, "mean", group=team().group))
    given = [tf.convert_to_tensor(value) for value in values if value is not None]
    dtypes = [x.dtype if x.dtype.is_floating or x.dtype.is_complex else tf.float64 for x in given]

    def call() -> list[tf.Tensor]:
        return list(tf.numpy_function(lambda *arrays: team().average(list(arrays)), given, dtypes))

    averages = iter(map(tf.ensure_shape, _order.in_turn(call), [x.shape for x in given]))
    return [None if value is None else next(averages) for value in values]
