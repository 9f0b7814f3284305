"""Batch normalisation over the samples of all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm.keras import _copying, _hooks, _jit, _private
from tntcomm.tf import allreduce
from tntcomm.tf._wrapping import expecting, is_keras_own, wrap

Total = Callable[[tf.Tensor], tf.Tensor]


def _joint_moments(
    layer: keras.Layer, inputs: tf.Tensor, mask: Any, total: Total
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each rank centres its own rows, so float64 is needed only for one number a channel."""
    axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]
    if mask is None:
        rows = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), inputs.dtype)
        kept: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    else:
        unmasked = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        rows = tf.reduce_sum(tf.cast(unmasked, inputs.dtype), axes, keepdims=True)
        kept = functools.partial(tf.where, unmasked, y=tf.zeros([], inputs.dtype))
    own_mean = tf.math.divide_no_nan(tf.reduce_sum(kept(inputs), axes, keepdims=True), rows)
    spread = tf.reduce_sum(tf.square(kept(inputs - own_mean)), axes)
    count, centre, spread = (
        tf.cast(tf.reshape(x, [-1]), tf.float64) for x in (rows, own_mean, spread)
    )
    own = tf.stack([count + tf.zeros_like(centre), count * centre, spread + count * centre**2])
    count, linear, square = tf.unstack(total(own))
    mean = tf.math.divide_no_nan(linear, count)
    variance = tf.nn.relu(tf.math.divide_no_nan(square, count) - mean**2)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _is_joint(layer: keras.Layer, step: _hooks.Step) -> bool:
    return bool(layer.synchronized or (step.exact and step.weights.group.size > 1))


def _moments(plain: Callable[..., Any], layer: keras.Layer, inputs: tf.Tensor, mask: Any) -> Any:
    if (step := _hooks.step.get()) and _is_joint(layer, step):
        _copying.forget(layer)
        # Ranks that take different branches must not pair two layers. Their own names may differ.
        place = next((i for i, x in enumerate(_private.all_layers(step.model)) if x is layer), None)
        total = functools.partial(step.weights.total, name=f"normalisation in layer {place}")
        return _joint_moments(layer, inputs, mask, total)
    if setup := _copying.setup_of(layer):  # it communicates outside the steps of a `Model`
        total = functools.partial(allreduce, group=setup.group)
        return _joint_moments(layer, inputs, mask, total)
    return plain(layer, inputs, mask)


def _call(
    plain: Any, layer: keras.Layer, inputs: Any, training: Any = None, *more: Any, **keywords: Any
) -> Any:
    step, expected = _hooks.step.get(), []
    communicates = (step and _is_joint(layer, step)) or _copying.setup_of(layer)
    if (step or communicates) and training and layer.trainable:
        if communicates and is_keras_own(type(layer), _private.MOMENTS):
            expected.append(_private.MOMENTS)
        if step:
            expected.append("assign")  # which has the step average the moving statistics
    with expecting(*expected):
        return plain(layer, inputs, training, *more, **keywords)


def install() -> None:
    wrap(keras.layers.BatchNormalization, _private.MOMENTS, _moments)
    wrap(keras.layers.BatchNormalization, "call", _call)


def join(layer: keras.Layer, group: Group | None) -> None:
    """Have the synchronized normalisations in `layer` communicate whenever they train."""
    install()
    _jit.install()
    for each in _private.all_layers(layer):
        if isinstance(each, keras.layers.BatchNormalization) and each.synchronized:
            _copying.remember(each, _copying.Setup(functools.partial(join, group=group), group))


def adopt(model: keras.Model) -> None:
    """Have them communicate in the steps of a `Model` alone."""
    install()
    for layer in _private.all_layers(model):
        _copying.forget(layer)
