"""The result of a collective on a Python number, in a graph."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tntcomm._frameworks import tensors


class Number(tensors.TracedNumber, tf.__internal__.types.Tensor):  # type: ignore[misc]
    """As a Python number does, it takes the dtype of the tensor that it meets.

    TensorFlow's own weak tensors do so only if NumPy's rules are switched on for the whole process.
    """

    __array_ufunc__ = None  # so that NumPy's operators leave it to this class

    @property
    def dtype(self) -> tf.DType:
        return self.value.dtype

    @property
    def shape(self) -> tf.TensorShape:
        return self.value.shape

    def __tf_tracing_type__(self, context: Any) -> Any:
        return self.value.__tf_tracing_type__(context)

    def __repr__(self) -> str:
        return f"Number({self.value!r})"

    def __bool__(self) -> bool:
        return bool(self.value)  # which raises TensorFlow's advice

    def __pos__(self) -> "Number":
        return self

    def __neg__(self) -> "Number":
        return Number(-self.value)

    def __abs__(self) -> "Number":
        return Number(abs(self.value))


def is_number(value: Any) -> bool:
    return type(value) in (int, float, complex, Number)


def _zero_like(number: Any) -> Any:
    return number.dtype.as_numpy_dtype(0).item() if isinstance(number, Number) else number


def _convert(number: Number, dtype: Any = None, name: Any = None, as_ref: bool = False) -> Any:
    value = number.value
    if dtype is None or dtype == value.dtype:
        return value
    tf.constant(_zero_like(number), dtype)  # which refuses what a Python number cannot become
    converted = tf.cast(value, dtype)
    if not dtype.is_integer:
        return converted
    fits = tf.cast(converted, value.dtype) == value
    with tf.control_dependencies([tf.Assert(fits, [value, f"does not fit in {dtype.name}"])]):
        return tf.identity(converted)


def _operator(apply: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    def method(number: Number, other: Any) -> Any:
        if is_number(other) or isinstance(other, bool | np.ndarray | np.generic):
            dtype = tf.as_dtype(np.result_type(_zero_like(number), _zero_like(other)))
            if apply is operator.pow and dtype.is_integer and type(other) is int and other < 0:
                dtype = tf.float64
        elif tensors.is_tensor(other):
            dtype = tensors.backing(other).dtype
        else:
            return NotImplemented
        pair = [tf.convert_to_tensor(each, dtype) for each in (number, other)]
        result = apply(*pair[:: -1 if is_reflected else 1])
        return Number(result) if is_number(other) and not result.dtype.is_bool else result

    return method


tf.register_tensor_conversion_function(Number, _convert)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _operator(getattr(operator, _name), False))
    setattr(Number, f"__r{_name}__", _operator(getattr(operator, _name), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _operator(getattr(operator, _name), False))
