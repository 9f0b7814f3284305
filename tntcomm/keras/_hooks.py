"""Wraps a few of Keras's functions, process-wide, so that a step of `Model` can act in them.

Whatever the user's `train_step` calls is reached this way. Outside such a step they work as before.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tntcomm.keras import _private
from tntcomm.keras._weighing import Weights


class Step:
    """What the hooks know of the step under way."""

    def __init__(self, model: keras.Model, weights: Weights) -> None:
        self.model, self.weights = model, weights

    def apply(self, optimizer: Any, plain: Callable[..., Any], grads: Any, variables: Any) -> Any:
        """In place of an optimizer's `apply`."""
        return plain(grads, variables)


step: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)
# Is told of each Keras variable that is assigned.
listener: contextvars.ContextVar[Callable[[Any], None] | None]
listener = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.cache
def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the plain function, and then its arguments."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(plain, *arguments, **keywords)

    setattr(owner, name, wrapped)


@functools.cache
def _in_steps(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def gated(plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        current = step.get()
        chosen = plain if current is None else functools.partial(wrapper, current, plain)
        return chosen(*arguments, **keywords)

    return gated


def _assign(plain: Callable[..., Any], variable: Any, *arguments: Any, **keywords: Any) -> Any:
    if tell := listener.get():
        tell(variable)
    return plain(variable, *arguments, **keywords)


def _apply(
    current: Step, plain: Any, optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    return current.apply(optimizer, functools.partial(plain, optimizer), grads, trainable_variables)


def _update_mean(
    current: Step, plain: Any, metric: keras.Metric, values: Any, sample_weight: Any = None
) -> Any:
    """A scalar is taken for a mean over this rank's rows."""
    # Keras weighs these by a static shape, which one rank's trace may know and another's not.
    if any(metric is tracker for tracker in _private.output_loss_trackers(current.model)):
        sample_weight = current.weights.rows()
    elif sample_weight is None and len(getattr(values, "shape", ())) == 0:
        sample_weight = current.weights.share()
    return plain(metric, values, sample_weight)


def _reduce_loss(
    current: Step,
    plain: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = plain(values, sample_weight, mask, reduction, dtype)
    if reduction == "sum":
        return current.weights.of_sum(loss)
    if loss.shape.rank:
        return current.weights.of_unreduced(loss)
    if reduction == "mean_with_sample_weight":
        mask = _private.losses.apply_mask(sample_weight, mask, loss.dtype, reduction)
    if mask is None:
        return loss
    return current.weights.of_mean(loss, tf.reduce_sum(tf.cast(mask, tf.float64)))


def _add_summed_activity(current: Step, plain: Any, layer: keras.Layer, loss: Any) -> Any:
    if layer.activity_regularizer is not None:
        loss = current.weights.of_sum(loss)
    return plain(layer, loss)


@functools.cache
def _sums_activity() -> bool:
    """Newer versions of Keras take an activity regulariser's mean over the batch."""
    layer = keras.layers.Identity(activity_regularizer=tf.reduce_sum, dtype="float32", name="probe")
    layer(tf.ones([2, 1]))
    return float(layer.losses[0]) == 2


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def install() -> None:
    """Call again before each trace, as the user may have defined another optimizer."""
    wrap(_private.Variable, "assign", _assign)
    wrap(keras.metrics.Mean, "update_state", _in_steps(_update_mean))
    wrap(_private.losses, "reduce_weighted_values", _in_steps(_reduce_loss))
    if _sums_activity():
        wrap(keras.Layer, "add_loss", _in_steps(_add_summed_activity))
    for kind in _with_subclasses(keras.optimizers.Optimizer):
        if kind is keras.optimizers.Optimizer or "apply" in vars(kind):
            wrap(kind, "apply", _in_steps(_apply))
