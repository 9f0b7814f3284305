"""Makes a call of the core as Horovod would: under a name, and with TensorFlow's errors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._errors import CommError
from tntcomm._frameworks import tensors
from tntcomm.compat.horovod._process_sets import ProcessSet, group_if_member, not_a_member
from tntcomm.tf import _tf_private
from tntcomm.tf._errors import as_op_error


class NotAMemberError(tf.errors.InvalidArgumentError, ValueError):  # type: ignore[misc]
    """Horovod's ops raise the first of these on a rank outside their process set."""


def group_of(process_set: ProcessSet) -> Group:
    group = group_if_member(process_set)
    if group is None:
        raise NotAMemberError(None, None, not_a_member(process_set))
    return group


@contextlib.contextmanager
def errors_of_an_op() -> Iterator[None]:
    try:
        yield
    except CommError as error:
        raise as_op_error(error) from None


def named(name: Any, value: Any, collective: Callable[[Any], Any]) -> Any:
    """The ranks compare dict keys, so calls under different names raise instead of pairing."""
    with errors_of_an_op():
        return collective(value) if name is None else collective({str(name): value})[str(name)]


def as_tensor(value: Any) -> tf.Tensor:
    return tf.convert_to_tensor(tensors.backing(value))


def scaled(x: Any, factor: float) -> Any:
    """For a tensor, IndexedSlices or None. Integers keep their dtype, rounded towards zero."""
    if x is None or (not tf.is_tensor(factor) and factor == 1):
        return x
    if isinstance(x, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(x.values, factor), x.indices, x.dense_shape)
    # A factor may lie outside float16's range, and still give a product within it.
    wide = tf.float64 if x.dtype.is_integer else tf.float32 if x.dtype.size == 2 else x.dtype
    by = tf.cast(tf.convert_to_tensor(factor, dtype_hint=wide), wide)
    return tf.cast(tf.cast(x, wide) * by, x.dtype)


def with_gradient_times(x: tf.Tensor, factor: float) -> tf.Tensor:
    if not x.dtype.is_floating or (tf.executing_eagerly() and not _tf_private.is_recorded(x)):
        return x
    return tf.custom_gradient(lambda y: (tf.identity(y), lambda up: scaled(up, factor)))(x)
