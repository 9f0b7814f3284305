"""What `_derivatives.py` needs of TensorFlow."""

from typing import Any

import tensorflow as tf

from tntcomm._derivatives import Arrays, ByLeaf

ARRAYS = Arrays(
    arange=tf.range,
    astype=tf.cast,
    concatenate=tf.concat,
    conj=tf.math.conj,
    prod=tf.reduce_prod,
    reshape=tf.reshape,
    shape=tf.shape,
    size=tf.size,
    sum=tf.reduce_sum,
    take=tf.gather,
    where=tf.where,
    zeros=tf.zeros,
    zeros_like=tf.zeros_like,
    widen=lambda x: tf.cast(x, tf.complex128 if x.dtype.is_complex else tf.float64),
)


def is_differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def by_leaf(inputs: list[tf.Tensor], results: list[tf.Tensor], upstream: list[Any]) -> ByLeaf:
    """Return a dense gradient for the result of each input that has one."""
    given = {
        i: tf.zeros_like(results[i]) if upstream[i] is None else tf.convert_to_tensor(upstream[i])
        for i, tensor in enumerate(inputs)
        if is_differentiable(tensor)
    }
    return shaped_like(results, given)


def shaped_like(tensors: list[tf.Tensor], gradients: ByLeaf) -> ByLeaf:
    if not tf.executing_eagerly():
        for i, gradient in gradients.items():
            gradient.set_shape(tensors[i].shape)
    return gradients
