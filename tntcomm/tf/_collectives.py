"""Nested values to and from the ops, eagerly, in a graph or under XLA."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tntcomm import _tf_private
from tntcomm._arrays import tensors
from tntcomm._names import Call
from tntcomm._sites import Traced
from tntcomm.tf import _adjoints, _ops, _xla

Tensors = list[tf.Tensor]


def _as_tensor(leaf: Any) -> tf.Tensor:
    if isinstance(leaf, bool | int | float | complex):
        leaf = np.array(leaf)  # as the core sends them; TensorFlow would pick 32 bits
    if not (tensors.is_tensor(leaf) or isinstance(leaf, np.ndarray | np.generic)):
        raise TypeError(
            f"is a {type(leaf).__name__}; a leaf must be a dense tensor, a variable, a NumPy array "
            "or a number, nested in dicts, lists and tuples"
        )
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError("is a masked array, whose mask would be lost")
    return tf.convert_to_tensor(tensors.backing(leaf))


class Collective:
    """One collective on one value."""

    def __init__(self, call: Call, x: Any, in_xla: bool | None = None) -> None:
        self.call = call
        self.inputs: Tensors = []
        # A gradient is traced later, outside the XLA context in which it will run.
        self.in_xla = _tf_private.in_xla() if in_xla is None else in_xla
        self.traced = Traced(call, x, self._stand_in, _ops.gpu())
        self._dtypes = [tf.as_dtype(dtype) for dtype in self.traced.dtypes]
        self._gathers = call.collective == "allgather"

    def _stand_in(self, leaf: Any) -> np.ndarray[Any, Any]:
        tensor = _as_tensor(leaf)
        dtype = tensors.numpy_dtype(tensor.dtype)
        if self.in_xla and not tensor.shape.is_fully_defined():
            raise ValueError(
                f"has shape {tensor.shape}, but under XLA it must be known when the function is "
                f"traced; fix it with tf.ensure_shape, or {_xla.REMEDY}"
            )
        if tensor.shape.rank is None and self.call.axis not in (0, None):
            raise ValueError(f"needs a known number of dimensions for axis {self.call.axis}")
        self.inputs.append(tensor)
        return np.empty((0,) * (tensor.shape.rank or 0), dtype)

    def _with_axis_first(self, inputs: Tensors) -> Tensors:
        if self._gathers and self.call.axis is None:
            return [tf.reshape(tensor, [-1]) for tensor in inputs]
        return [
            move_axis(x, max(axis, 0), 0) for x, axis in zip(inputs, self.traced.axes, strict=True)
        ]

    def _result_shape(self, sent: tf.Tensor) -> tf.TensorShape:
        if not self._gathers or sent.shape.rank is None:
            return sent.shape
        if sent.shape.rank == 0:
            return tf.TensorShape([self.traced.size])
        rows = sent.shape[0] * self.traced.size if self.in_xla else None
        return tf.TensorShape([rows]).concatenate(sent.shape[1:])

    def _shaped(self, sent: Tensors, results: Tensors) -> Tensors:
        if not tf.executing_eagerly():
            for source, result in zip(sent, results, strict=True):
                result.set_shape(self._result_shape(source))
        return [
            move_axis(x, 0, max(axis, 0)) for x, axis in zip(results, self.traced.axes, strict=True)
        ]

    def launch(self, inputs: Tensors, *, in_background: bool) -> Callable[[], Tensors]:
        """Take the group's next turn. Return a function, to be called once, for the results."""
        name, site, sent = self.call.collective, self.traced.site, self._with_axis_first(inputs)
        if self.in_xla:
            shapes = map(self._result_shape, sent)
            results = _xla.run(site, sent, list(map(tf.TensorSpec, shapes, self._dtypes)))
        elif in_background:
            ticket = _ops.start(name, site, sent, self._dtypes)
            return lambda: self._shaped(sent, _ops.finish(site, ticket, self._dtypes))
        else:
            results = _ops.run(name, site, sent, self._dtypes)
        return lambda: self._shaped(sent, results)

    def differentiably(self, compute: Callable[[Tensors], Tensors]) -> Any:
        """Return the results of `compute` in the value's structure, with their gradient."""
        if not any(map(_adjoints.is_differentiable, self.inputs)) or (
            tf.executing_eagerly() and not any(map(_tf_private.is_recorded, self.inputs))
        ):
            return self.traced.assemble(compute(self.inputs))

        def forward(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., list[tf.Tensor | None]]]:
            results = compute(list(inputs))
            site = _adjoints.Forward(self.call, self.traced, list(inputs), results, self._another)
            return results, lambda *upstream: _adjoints.adjoint(site, list(upstream))

        return self.traced.assemble(tf.custom_gradient(forward)(*self.inputs))

    def _another(self, call: Call, x: Any) -> Any:
        return run(call, x, self.in_xla)


def move_axis(tensor: tf.Tensor, source: int, target: int) -> tf.Tensor:
    if source == target:
        return tensor
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(target, source)
    return tf.transpose(tensor, order)


class Request:
    """What a plan's `start` returns for tensors that are traced or recorded."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._finish: Callable[[], Tensors] | None
        self._finish = collective.launch(collective.inputs, in_background=True)
        self._result: Any = None

    def done(self) -> bool:
        if not tf.executing_eagerly():
            raise TypeError("done() has no answer while a function is traced; call wait()")
        self.wait()  # the ops cannot be polled
        return True

    def wait(self) -> Any:
        if finish := self._finish:
            self._result = self._collective.differentiably(lambda _: finish())
            self._finish = None
        return self._result


def run(call: Call, x: Any, in_xla: bool | None = None) -> Any:
    collective = Collective(call, x, in_xla)
    return collective.differentiably(
        lambda inputs: collective.launch(inputs, in_background=False)()
    )


def start(call: Call, x: Any) -> Request:
    return Request(Collective(call, x))
