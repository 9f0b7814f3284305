"""TensorFlow's tensors and variables, and Keras's variables, as leaves.

TensorFlow is imported only once the user has imported it.
"""

import enum
import sys
from typing import Any

import numpy as np


class Tracing(enum.IntEnum):
    EAGER = 0
    RECORDED = 1  # by a gradient tape
    SYMBOLIC = 2  # has no data yet
    SHAPELESS = 3  # nor a known shape


def is_loaded() -> bool:
    return hasattr(sys.modules.get("tensorflow"), "inside_function")


def is_tracing() -> bool:
    return is_loaded() and bool(sys.modules["tensorflow"].inside_function())


def backing(value: Any) -> Any:
    """Return the TensorFlow variable behind one of Keras, and anything else as it is."""
    keras_variable: Any = getattr(sys.modules.get("keras"), "Variable", ())
    return value.value if isinstance(value, keras_variable) else value


def is_tensor(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return is_loaded() and isinstance(backing(value), tf.Tensor | tf.Variable)  # type: ignore[union-attr]


def numpy_dtype(dtype: Any) -> Any:
    if not (dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool):
        raise TypeError(f"is a tensor of dtype {dtype.name}, which tntcomm does not carry")
    return dtype.as_numpy_dtype


def view(value: Any) -> tuple[np.ndarray[Any, Any], Tracing, bool]:
    """Return an array of the value's data or at least its form, and whether it is a variable."""
    import tensorflow as tf

    from tntcomm import _tf_private

    value = backing(value)
    dtype, is_variable = numpy_dtype(value.dtype), isinstance(value, tf.Variable)
    if tf.executing_eagerly():
        # A variable's tensor shares its memory until the variable is next assigned.
        tensor = tf.convert_to_tensor(value)
        tracing = Tracing.RECORDED if _tf_private.is_recorded(tensor) else Tracing.EAGER
        return _tf_private.host_view(tensor), tracing, is_variable
    tracing = Tracing.SYMBOLIC if value.shape.is_fully_defined() else Tracing.SHAPELESS
    shape = [] if value.shape.rank is None else [length or 0 for length in value.shape]
    return np.broadcast_to(np.zeros((), dtype), shape), tracing, is_variable


def wrap(result: np.ndarray[Any, Any], like: Any = None) -> Any:
    import tensorflow as tf

    device = None if like is None else backing(like).device
    with tf.device(device or "CPU"):
        return tf.convert_to_tensor(result)


def assign(variable: Any, result: Any) -> None:
    variable.assign(result)
