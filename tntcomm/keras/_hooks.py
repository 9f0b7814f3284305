"""Wraps a few of Keras's functions, process-wide, so that a step of `Model` can act in them.

Whatever the user's `train_step` calls is reached this way. Outside such a step they work as before.
Where a step depends on one of them, it raises if Keras has not called it.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tntcomm.keras import _joining, _private, _rowwise
from tntcomm.keras._rowwise import keeps_keras_own
from tntcomm.keras._weighing import Weights
from tntcomm.tf import _tf_private
from tntcomm.tf._wrapping import definers, expecting, is_keras_own, wrap


class Step:
    """What the hooks know of the step under way."""

    def __init__(self, model: keras.Model, name: str, weights: Weights, *, exact: bool) -> None:
        self.model, self.name, self.weights, self.exact = model, name, weights, exact
        self.is_applying = False  # gradients that it has combined

    def combined(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        """In place of what a tape returns."""
        return gradients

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


def _gradient(
    current: Step, plain: Any, tape: Any, target: Any, sources: Any, *more: Any, **keywords: Any
) -> Any:
    gradients = plain(tape, target, sources, *more, **keywords)
    combined = current.combined(tf.nest.flatten(gradients), tf.nest.flatten(sources))
    return tf.nest.pack_sequence_as(gradients, combined)


def _call_function(current: Step, plain: Any, function: Any, *arguments: Any, **named: Any) -> Any:
    """The traces of the user's own `tf.function` may predate the step, and would outlive it."""
    if str(getattr(function, "__module__", "")).startswith(("keras.", "tensorflow.")):
        return plain(function, *arguments, **named)
    if tf.inside_function() and (fresh := _tf_private.copy_if_special(function)):
        return plain(fresh, *arguments, **named)
    return _tf_private.inlined(function)(*arguments, **named)


def _update_mean(
    current: Step, plain: Any, metric: keras.Metric, values: Any, sample_weight: Any = None
) -> Any:
    """A scalar is taken for a mean over this rank's rows."""
    # Keras weighs these by a static shape, which one rank's trace may know and another's not.
    if metric in _private.output_loss_trackers(current.model) and not tf.is_tensor(sample_weight):
        sample_weight = current.weights.in_output_loss()
    elif sample_weight is None and len(getattr(values, "shape", ())) == 0:
        sample_weight = current.weights.share()
    with expecting("assign"):  # which tells the step that the metrics must be merged again
        return plain(metric, values, sample_weight)


def _call_loss(current: Step, plain: Any, loss: keras.Loss, *arguments: Any, **named: Any) -> Any:
    model, y_pred = current.model, named.get("y_pred", arguments[1:2])
    # Keras descends the sum of unreduced losses. The user's own step is taken to average them.
    is_unreduced = loss.reduction in (None, "none")
    is_summed = is_unreduced and loss in _private.compiled_losses(model)
    is_summed = is_summed and keeps_keras_own(model, current.name, "compute_loss")
    if current.exact and is_summed == is_unreduced and not _rowwise.is_known_loss(loss, y_pred):
        arguments, named = _joining.joined(
            (arguments, named), current.weights, f"loss {loss.name!r}"
        )
        with _joining.noting_errors(f"loss {loss.name!r}"), setting(step, None):
            return plain(loss, *arguments, **named)
    with expecting(*[_private.REDUCE_LOSS] * is_keras_own(type(loss), "__call__")):
        result = plain(loss, *arguments, **named)
    is_outermost = inspect.unwrap(type(loss).__call__) is plain
    is_vector = is_summed and is_outermost and result.shape.rank
    return current.weights.with_whole_gradient(result) if is_vector else result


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
        return loss
    if reduction == "mean_with_sample_weight":
        mask = _private.losses.apply_mask(sample_weight, mask, loss.dtype, reduction)
    if mask is None:
        return loss
    return current.weights.of_mean(loss, tf.reduce_sum(tf.cast(mask, tf.float64)))


def check_assignments() -> None:
    """Check that the listener hears of the ways in which steps and callbacks assign variables."""
    layer, optimizer = keras.Layer(name="probe"), keras.optimizers.SGD(name="probe")
    weight = layer.add_weight(shape=(), initializer="zeros", dtype="float32", name="probe")
    for assign in (
        lambda: weight.assign_add(1.0),
        lambda: weight.assign_sub(1.0),
        lambda: layer.set_weights([weight.numpy()]),
        lambda: setattr(optimizer, "learning_rate", 1.0),
    ):
        with expecting("assign"):
            assign()


def calls_for_loss(model: keras.Model) -> list[str]:
    """Return the wrapped functions that the model's `compute_loss` is known to call."""
    losses = [x for x in keras.tree.flatten(getattr(model, "loss", None)) if x is not None]
    is_reduced_by_keras = any(
        not isinstance(loss, keras.Loss) or is_keras_own(type(loss), "__call__") for loss in losses
    )
    is_known = is_reduced_by_keras and keeps_keras_own(model, "compute_loss")
    return [_private.REDUCE_LOSS] if is_known else []


def install() -> None:
    """Call again before each trace, as the user may have defined another loss or optimizer."""
    wrap(_private.Variable, "assign", _assign)
    wrap(keras.metrics.Mean, "update_state", _in_steps(_update_mean))
    for module in _private.LOSS_MODULES:
        wrap(module, _private.REDUCE_LOSS, _in_steps(_reduce_loss))
    wrap(tf.GradientTape, "gradient", _in_steps(_gradient))
    wrap(_tf_private.Function, "__call__", _in_steps(_call_function))
    for kind in definers(keras.Loss, "__call__"):
        if kind is not _private.CompileLoss and inspect.isfunction(vars(kind)["__call__"]):
            wrap(kind, "__call__", _in_steps(_call_loss))
    for kind in definers(keras.optimizers.Optimizer, "apply"):
        wrap(kind, "apply", _in_steps(_apply))
