"""TensorFlow's tensors and variables, and Keras's variables, as leaves.

TensorFlow is imported only once the user has imported it.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack, gpu
from tntcomm._arrays.kinds import Ended, Kind, Tracing, View
from tntcomm._names import CORE, Call, public_name
from tntcomm._settings import tensorflow_uses_nccl

GPU = "GPU"  # TensorFlow's name for the type of device
_WITH_GRADIENT = "allreduce, broadcast, allgather, reduce_scatter and alltoall"
RUN_AT_ONCE = "to run it just once, while the function is traced, put it under `tf.init_scope()`"


class TracedNumber:
    """Stands for a Python number in a graph. Its arithmetic is in `tf/_numbers.py`."""

    def __init__(self, value: Any) -> None:
        self.value = value  # a scalar tensor


def is_loaded() -> bool:
    return hasattr(sys.modules.get("tensorflow"), "inside_function")


def backing(value: Any) -> Any:
    """Return the TensorFlow variable or tensor behind a wrapper, and anything else as it is."""
    return value.value if _is_keras_variable(value) or isinstance(value, TracedNumber) else value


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
        type(value).__module__.startswith("tensorflow.") and hasattr(value, "backing_device")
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

    from tntcomm._frameworks import tf_private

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


def _select_gpu(tf: Any, choose: Callable[[int], int | None], hides_all: bool) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    if tf.config.get_visible_devices("GPU") != gpus:
        return
    index = choose(len(gpus))
    if index is not None or hides_all:
        try:
            tf.config.set_visible_devices([] if index is None else [gpus[index]], "GPU")
        except RuntimeError:
            logging.getLogger("tntcomm").warning(
                "tntcomm: TensorFlow had already started on all %d GPUs, so init() could not "
                "choose for it; call init() sooner",
                len(gpus),
            )


class TensorFlow(Kind):
    title, packages, traced_scope = "TensorFlow", ("tensorflow", "keras"), "tf.function"
    matches, backing = staticmethod(is_tensor), staticmethod(backing)
    receives_on_gpu = False
    ops: str

    def view(self, value: Any) -> View:
        """A symbolic tensor's has its form alone."""
        tf = sys.modules["tensorflow"]
        is_variable = isinstance(value, tf.Variable) or _is_keras_variable(value)
        value = backing(value)
        if tf.executing_eagerly():
            data, dtype, tracing = _view_eagerly(value)
            return View(data, dtype, False, is_variable, tracing)
        dtype = np.dtype(numpy_dtype(value.dtype))
        tracing = Tracing.SYMBOLIC if value.shape.is_fully_defined() else Tracing.SHAPELESS
        shape = [] if value.shape.rank is None else [length or 0 for length in value.shape]
        return View(np.broadcast_to(np.zeros((), dtype), shape), dtype, False, is_variable, tracing)

    def shortcut(self, value: Any) -> Any:
        from tntcomm._frameworks import tf_private

        return tf_private.shortcut(value)

    def wrap(self, data: Any, dtype: np.dtype[Any], like: Any) -> Any:
        if gpu.is_cupy(data):
            return _copy_from_cupy(data, dtype, like)
        tf, device = sys.modules["tensorflow"], None if like is None else backing(like).device
        with tf.device(device or "CPU"):
            return tf.convert_to_tensor(data)

    def receive(self, data: Any, dtype: np.dtype[Any]) -> Any:
        array = data.view(dtype)
        return self.wrap(array, dtype, None) if is_loaded() else array

    def follow_cupy(self, data: Any, dtype: np.dtype[Any], like: Any) -> None:
        gpu.current_stream(data.data.device_id).synchronize()

    def prepare_to_fill(self, value: Any, dtype: np.dtype[Any]) -> tuple[int, Any]:
        variable, tf = backing(value), sys.modules["tensorflow"]
        is_itself = isinstance(variable, tf.Variable) and numpy_dtype(variable.dtype) == dtype
        if not is_itself and (isinstance(value, tf.Variable) or _is_keras_variable(value)):
            raise TypeError(
                "is a variable that an autocast or stateless scope has replaced with a copy; make "
                "the call outside of that scope, or assign() the result yourself"
            )
        return 0, None

    def is_tracing(self) -> bool:
        """Under `tf.init_scope()`, TensorFlow is inside the function and yet runs eagerly."""
        tf: Any = sys.modules.get("tensorflow")
        return is_loaded() and not tf.executing_eagerly() and bool(tf.inside_function())

    def trace_probe(self) -> tuple[Any, str, Any]:
        if not is_loaded():
            raise ImportError("TensorFlow has not finished loading")
        from tntcomm._frameworks import tf_private

        return tf_private.graph_stack(), "stack", []

    def cannot_trace(self, call: str) -> TypeError:
        return TypeError(
            f"{call} cannot be used inside tf.function, as it has no op. Use the result of one of "
            f"{_WITH_GRADIENT}, or make the call outside; {RUN_AT_ONCE}"
        )

    def recorder(
        self, call: Call, communicator: Any, inputs: dict[int, Any], has_out: bool
    ) -> Callable[[Ended], None]:
        title = public_name(call.collective)
        if self.can_trace(call.collective, is_symbolic=False):
            title += " with out=" if has_out else " with text"

        def record(ended: Ended) -> None:
            if call.collective == "sendrecv":
                self._refuse_gradient(title, list(inputs.values()), ended.results)
                return
            for index, given in inputs.items():
                self._refuse_gradient(title, [given], [ended.results[index]])

        return record

    def _refuse_gradient(self, call: str, inputs: list[Any], results: list[Any]) -> None:
        from tntcomm._frameworks import tf_private

        def refuse(*_: Any) -> None:
            raise LookupError(
                f"a tape was asked for a gradient through the result of {call}, which has none. "
                f"{_WITH_GRADIENT} have one, without out= and text. To drop the gradient on "
                "purpose, pass tf.stop_gradient(x) to the call"
            )

        made = [backing(result) for result in results if is_tensor(result)]
        # A variable that is updated in place stays a starting point of gradients.
        updated = set(map(id, made))
        sources = [
            sys.modules["tensorflow"].convert_to_tensor(given)
            for given in map(backing, filter(is_tensor, inputs))
            if id(given) not in updated
        ]
        for result in made:
            if result.dtype.is_floating or result.dtype.is_complex:
                tf_private.tie(result, sources, refuse)

    def can_trace(self, collective: str, is_symbolic: bool) -> bool:
        has_op = collective in (*CORE, "reduce_scatter", "alltoall")
        if is_symbolic and not has_op:
            raise self.cannot_trace(public_name(collective))
        return has_op

    def trace(self, call: Call, x: Any, splits: Any, is_blocking: bool) -> Any:
        return importlib.import_module(self.ops).trace(call, x, splits, is_blocking)

    def gpu_selector(self) -> Callable[..., None]:
        return _select_gpu


KIND = TensorFlow()
