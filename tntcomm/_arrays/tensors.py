"""TensorFlow's tensors and variables, and Keras's variables, as leaves.

TensorFlow is imported only once the user has imported it.
"""

import enum
import sys
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack, gpu
from tntcomm._settings import tensorflow_uses_nccl

GPU = "GPU"  # TensorFlow's name for the type of device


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
    return value.value if _is_keras_variable(value) else value


def _is_keras_variable(value: Any) -> bool:
    # Up to Keras 3.6, `keras.Variable` is a subclass that layers do not use.
    return isinstance(value, getattr(sys.modules.get("keras.src.backend"), "Variable", ()))


def is_tensor(value: Any) -> bool:
    if not is_loaded():
        return False
    tf = sys.modules["tensorflow"]
    # Weak tensors and mirrored values pass on a tensor's methods. Through DLPack, that tensor
    # would seem mutable.
    return isinstance(backing(value), tf.Tensor | tf.Variable) or (
        type(value).__module__.startswith("tensorflow.") and hasattr(value, "__dlpack_device__")
    )


def numpy_dtype(dtype: Any) -> Any:
    if not (dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool):
        remedy = "tf.bitcast it to integers" if dtype.is_quantized else "pass a tensor of numbers"
        if dtype.name == "string":
            remedy = "move it with broadcast_object or allgather_object"
        raise TypeError(
            f"is a tensor of dtype {dtype.name}, which tntcomm does not carry; {remedy}"
        )
    return dtype.as_numpy_dtype


def gpu_ordinal(index: int) -> int:
    """Return CUDA's number for a GPU. TensorFlow counts only those that it was told to see."""
    import tensorflow as tf

    return int(tf.config.get_visible_devices(GPU)[index].name.rpartition(":")[2])


def _place_on_gpu(tensor: Any) -> tuple[int, int] | None:
    """Return an eager tensor's device in DLPack's terms, if the data is to stay there."""
    kind, index = tensor.backing_device.split(":")[-2:]
    if kind != GPU or not tensorflow_uses_nccl():
        return None
    return dlpack.CUDA if kind == "GPU" else dlpack.CPU, int(index)


class _Exporter:
    """TensorFlow waits for the GPU as it exports a tensor, so it needs no stream."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return sys.modules["tensorflow"].experimental.dlpack.to_dlpack(self._tensor)


def _view_eagerly(value: Any) -> tuple[Any, np.dtype[Any], Tracing]:
    import tensorflow as tf

    from tntcomm._arrays import tf_private

    # A variable's tensor shares its memory until the variable is next assigned.
    tensor = tf.convert_to_tensor(value)
    if tf.is_symbolic_tensor(tensor):
        raise TypeError(
            "is a symbolic tensor from a graph, which has no values here; return it from its "
            "tf.function, and pass what that returns"
        )
    dtype = np.dtype(numpy_dtype(tensor.dtype))  # a variable that casts itself has another
    tracing = Tracing.RECORDED if tf_private.is_recorded(tensor) else Tracing.EAGER
    if place := _place_on_gpu(tensor):
        exported = dlpack.Relabelled(_Exporter(tensor), (dlpack.CUDA, gpu_ordinal(place[1])))
        return gpu.from_dlpack(exported), dtype, tracing
    try:
        return tf_private.host_view(tensor), dtype, tracing
    except tf.errors.UnimplementedError as error:
        raise TypeError(
            "is a tensor that lies on several devices; pass the parts that dtensor.unpack() "
            "gives, or relayout it to be replicated"
        ) from error


def view(value: Any) -> tuple[Any, np.dtype[Any], Tracing, bool]:
    """Return an array of the value's data or at least its form, and whether it is a variable."""
    import tensorflow as tf

    is_variable = isinstance(value, tf.Variable) or _is_keras_variable(value)
    value = backing(value)
    if tf.executing_eagerly():
        return *_view_eagerly(value), is_variable
    dtype = np.dtype(numpy_dtype(value.dtype))
    tracing = Tracing.SYMBOLIC if value.shape.is_fully_defined() else Tracing.SHAPELESS
    shape = [] if value.shape.rank is None else [length or 0 for length in value.shape]
    return np.broadcast_to(np.zeros((), dtype), shape), dtype, tracing, is_variable


def _copy_from_cupy(data: Any, dtype: np.dtype[Any], like: Any) -> Any:
    """CuPy's pool would reuse the memory of a dropped tensor that queued kernels still read."""
    import tensorflow as tf

    gpu.current_stream(data.data.device_id).synchronize()
    place = _place_on_gpu(tf.convert_to_tensor(backing(like)))
    as_type = dtype.name if dtype.name in dlpack.ML_TYPES else None
    exported = dlpack.Relabelled(data, place, as_type=as_type)
    shared = tf.experimental.dlpack.from_dlpack(exported.__dlpack__(stream=-1))
    with tf.device(shared.device):
        copied = tf.raw_ops.Snapshot(input=shared)
    _Exporter(copied).__dlpack__()  # waits for the copy
    return copied


def wrap(result: Any, dtype: np.dtype[Any], like: Any = None) -> Any:
    import tensorflow as tf

    if gpu.is_cupy(result):
        return _copy_from_cupy(result, dtype, like)
    device = None if like is None else backing(like).device
    with tf.device(device or "CPU"):
        return tf.convert_to_tensor(result)


def check_assignable(variable: Any, read_as: np.dtype[Any]) -> None:
    variable = backing(variable)
    is_itself = isinstance(variable, sys.modules["tensorflow"].Variable)
    if not is_itself or numpy_dtype(variable.dtype) != read_as:
        raise TypeError(
            "is a variable that an autocast or stateless scope has replaced with a copy; make the "
            "call outside of that scope, or assign() the result yourself"
        )


def assign(variable: Any, result: Any) -> None:
    variable.assign(result)
