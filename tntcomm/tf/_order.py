"""Keeps the ops in program order, which is how the ranks pair them."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from tntcomm.tf import _sessions, _tf_private


@functools.cache
def _variable() -> tf.Variable:
    with tf.init_scope(), tf.device("CPU"), _tf_private.plain_variables():
        variable = tf.Variable(0.0, trainable=False, name="tntcomm_order")
    _tf_private.order_backward_functions(variable)
    return variable


@contextlib.contextmanager
def next_turn() -> Iterator[tf.Tensor]:
    """Yield the *token*: the handle of a float32 scalar, whose users TensorFlow runs in order."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        _tf_private.check_backward_order()
        yield _tf_private.capture(_variable().handle)
    else:
        with _sessions.next_turn() as token:
            yield token


def _fence() -> tf.Operation:
    with next_turn() as token:
        return tf.raw_ops.AssignVariableOp(resource=token, value=0.0)


def in_turn(build: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Give a place among the collectives to graph ops that take no token."""
    with tf.control_dependencies([_fence()]):
        results = build()
    with tf.control_dependencies(results):
        after = _fence()
    with tf.control_dependencies([after]):
        return [tf.identity(result) for result in results]
