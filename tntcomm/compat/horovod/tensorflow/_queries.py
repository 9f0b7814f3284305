"""A rank's place, as int32 tensors. They are constants, fixed when a function is traced."""

import tensorflow as tf

from tntcomm._runtime import state
from tntcomm.compat.horovod import _process_sets


def rank_op(name: str | None = None) -> tf.Tensor:
    """Return `rank()` as a tensor."""
    return tf.constant(state.get_rank(), name=name)


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return the size of a process set as a tensor."""
    return tf.constant(_process_sets.with_id(process_set_id).size(), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return 1 as a tensor if this rank is in the process set, and otherwise 0."""
    return tf.constant(1 if _process_sets.with_id(process_set_id).included() else 0, name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return `local_rank()` as a tensor."""
    return tf.constant(state.get_local_rank(), name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return `local_size()` as a tensor."""
    return tf.constant(state.get_local_size(), name=name)
