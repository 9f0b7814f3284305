"""Nested values to and from the ops, eagerly, in a graph or under XLA."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tntcomm import _derivatives
from tntcomm._api.ffi.sites import Traced, refuse_call
from tntcomm._arrays import rows
from tntcomm._frameworks import tensors
from tntcomm._names import Call
from tntcomm._native.codes import TYPE_NAMES
from tntcomm.tf import _adjoints, _graphs, _numbers, _ops, _tf_private, _xla

Tensors = list[tf.Tensor]


def _as_tensor(leaf: Any) -> tf.Tensor:
    if isinstance(leaf, bool | int | float | complex):
        leaf = np.array(leaf)  # as the core sends them; TensorFlow would pick 32 bits
    if tensors.is_tensor(leaf):
        return tf.convert_to_tensor(tensors.backing(leaf))
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError("is a masked array, whose mask would be lost")
    is_numpys = isinstance(leaf, np.ndarray | np.generic)
    if is_numpys and leaf.dtype.name in TYPE_NAMES:
        return tf.convert_to_tensor(leaf.astype(leaf.dtype.newbyteorder("="), copy=False))
    title = f"NumPy array of {leaf.dtype}" if is_numpys else type(leaf).__name__
    remedy = f". Make the call outside, or {tensors.RUN_AT_ONCE}" * tensors.KIND.is_tracing()
    raise TypeError(
        f"is a {title}; a leaf must be a dense tensor, a variable, a NumPy array of numbers or a "
        f"number, nested in dicts, lists and tuples{remedy}"
    )


class Collective:
    """One collective on one value."""

    def __init__(self, call: Call, x: Any, in_xla: bool | None = None) -> None:
        self.call = call
        self.inputs: Tensors = []
        self._were_numbers: list[bool] = []
        self.keeps_numbers = False  # so that a Python number's result is a `Number`
        self._cuts = call.collective in ("reduce_scatter", "alltoall")
        # A gradient is traced later, outside the XLA context in which it will run.
        self.in_xla = _tf_private.in_xla() if in_xla is None else in_xla
        self.traced = Traced(
            tensors.KIND, call, x, self._stand_in, _ops.gpu(), location=_graphs.location()
        )
        self.traced.keep_with(call.group)
        _graphs.keep(self.traced.handle)
        self.ticket: tf.Tensor | None = None  # once it runs in the background
        self._dtypes = [tf.as_dtype(dtype) for dtype in self.traced.dtypes]
        self._gathers = call.collective == "allgather"

    def _stand_in(self, leaf: Any) -> Any:
        tensor = _as_tensor(leaf)
        dtype = tensors.numpy_dtype(tensor.dtype)
        if self.in_xla and not tensor.shape.is_fully_defined():
            raise ValueError(
                f"has shape {tensor.shape}, but under XLA it must be known when the function is "
                f"traced; fix it with tf.ensure_shape, or {_xla.REMEDY}"
            )
        if tensor.shape.rank is None and self.call.axis not in (0, None):
            raise ValueError(f"needs a known number of dimensions for axis {self.call.axis}")
        if tensor.shape.rank is None and self._cuts:
            raise ValueError("needs a known number of dimensions to be cut")
        self.inputs.append(tensor)
        self._were_numbers.append(_numbers.is_number(leaf))
        if self._were_numbers[-1] and tensor.dtype.is_integer:
            return 0  # so that an overflow raises, as it does for Python's ints outside a graph
        return np.empty((0,) * (tensor.shape.rank or 0), dtype)

    def _with_axis_first(self, inputs: Tensors) -> Tensors:
        if self._gathers and self.call.axis is None:
            return [tf.reshape(tensor, [-1]) for tensor in inputs]
        return [
            move_axis(x, max(axis, 0), 0) for x, axis in zip(inputs, self.traced.axes, strict=True)
        ]

    def _result_shape(self, sent: tf.Tensor) -> tf.TensorShape:
        if self.call.collective == "reduce_scatter":
            whole, rank, size = sent.shape[0], self.traced.rank, self.traced.size
            share = None if whole is None else len(range(rank, whole, size))
            return tf.TensorShape([share]).concatenate(sent.shape[1:])
        if not self._gathers or sent.shape.rank is None:
            return sent.shape
        if sent.shape.rank == 0:
            return tf.TensorShape([self.traced.size])
        joined = sent.shape[0] * self.traced.size if self.in_xla else None
        return tf.TensorShape([joined]).concatenate(sent.shape[1:])

    def _shaped(self, sent: Tensors, results: Tensors) -> Tensors:
        if not tf.executing_eagerly():
            for source, result in zip(sent, results, strict=True):
                result.set_shape(self._result_shape(source))
        return [
            move_axis(x, 0, max(axis, 0)) for x, axis in zip(results, self.traced.axes, strict=True)
        ]

    def launch(self, inputs: Tensors, *, in_background: bool) -> Callable[[], Tensors]:
        """Submit the collective. Return a function, to be called once, for the results."""
        sent = self._with_axis_first(inputs)
        shapes = map(self._result_shape, sent)
        finish = self._submit(sent, shapes, self._dtypes, in_background)
        return lambda: self._shaped(sent, finish())

    def _submit(
        self,
        sent: Tensors,
        shapes: Iterable[tf.TensorShape],
        dtypes: list[tf.DType],
        in_background: bool,
    ) -> Callable[[], Tensors]:
        name, site = self.call.collective, self.traced.site
        if self.in_xla:
            results = _xla.run(site, sent, list(map(tf.TensorSpec, shapes, dtypes)))
        elif in_background:
            # Until a call that cuts has ended, its inputs stand in for its results.
            held = [x.dtype for x in sent] if self._cuts else dtypes
            self.ticket = ticket = _ops.start(name, site, sent, held)
            finish = _ops.finish_on_host if self._cuts else _ops.finish
            return lambda: finish(site, ticket, dtypes)
        else:
            results = _ops.run(name, site, sent, dtypes)
        return lambda: results

    def run(self) -> Any:
        return self.differentiably(lambda inputs: self.launch(inputs, in_background=False)())

    def differentiably(self, compute: Callable[[Tensors], Tensors]) -> Any:
        """Return the results of `compute` in the value's structure, with their gradient."""
        if not any(map(_adjoints.is_differentiable, self.inputs)) or (
            tf.executing_eagerly() and not any(map(_tf_private.is_recorded, self.inputs))
        ):
            return self._assemble(compute(self.inputs))

        def forward(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., list[tf.Tensor | None]]]:
            results = compute(list(inputs))
            return results, _graphs.as_gradient(
                lambda *upstream: self._adjoint(list(inputs), results, list(upstream))
            )

        return self._assemble(tf.custom_gradient(forward)(*self.inputs))

    def _assemble(self, results: Tensors) -> Any:
        if self.keeps_numbers and not self._gathers:
            pairs = zip(results, self._were_numbers, strict=True)
            results = [_numbers.Number(x) if was_number else x for x, was_number in pairs]
        return self.traced.assemble(results)

    def _adjoint(self, inputs: Tensors, results: Tensors, upstream: Tensors) -> list[Any]:
        if not _derivatives.has_derivative(self.call):
            return [None] * len(inputs)
        traced, counts = self.traced, results[-1] if self.call.collective == "alltoall" else None
        forward = _derivatives.Forward(
            self.call, traced.rank, traced.size, _adjoints.ARRAYS, self._another, inputs, results,
            self.in_xla, traced.axes, counts,
        )  # fmt: skip
        gradients = _derivatives.vjp(forward, _adjoints.by_leaf(inputs, results, upstream))
        return list(map(_adjoints.shaped_like(inputs, gradients).get, range(len(inputs))))

    def _another(self, call: Call, x: Any, splits: Any = None) -> Any:
        call = call._replace(name=self.call.name and f"gradient of {self.call.name}")
        if call.collective == "alltoall":
            return exchange(call, x, splits, self.in_xla)[0]
        return run(call, x, self.in_xla)


class _Exchange(Collective):
    """An alltoall. Its op has the splits for a last input, and the counts for a last result."""

    def __init__(self, call: Call, x: Any, splits: Any, in_xla: bool | None) -> None:
        super().__init__(call, x, in_xla)
        try:
            self._splits = self._check(splits)
        except Exception as error:
            refuse_call(call, error)
            raise

    def _check(self, splits: Any) -> tf.Tensor:
        if self.in_xla and (
            splits is not None or any(x.shape[0] % self.traced.size for x in self.inputs)
        ):
            raise ValueError(
                "under XLA an alltoall takes no splits, and its rows must divide evenly among the "
                f"ranks; {_xla.REMEDY}"
            )
        if splits is None:
            return tf.constant(0, tf.int64)
        if not any(map(tensors.is_tensor, tf.nest.flatten(splits))):
            return tf.constant(rows.check_splits(splits, self.traced.size, None))
        given = tf.convert_to_tensor(splits)
        if not (given.dtype.is_integer and given.shape.is_compatible_with([None])):
            raise TypeError(f"splits must be a sequence of integers, not {splits!r}")
        return tf.cast(tf.reshape(given, [-1]), tf.int64)

    def launch(self, inputs: Tensors, *, in_background: bool) -> Callable[[], Tensors]:
        sent, dtypes = [*inputs, self._splits], [*self._dtypes, tf.int64]
        shapes = [x.shape if self.in_xla else [None, *x.shape[1:]] for x in inputs]
        shapes.append([self.traced.size])
        finish = self._submit(sent, shapes, dtypes, in_background)

        def shaped() -> Tensors:
            results = finish()
            for result, shape in zip(results, shapes, strict=True):
                result.set_shape(shape)
            return results

        return shaped

    def _assemble(self, results: Tensors) -> Any:
        return self.traced.assemble(results[:-1]), results[-1]


def move_axis(tensor: tf.Tensor, source: int, target: int) -> tf.Tensor:
    if source == target:
        return tensor
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(target, source)
    return tf.transpose(tensor, order)


class Request:
    """What `start` returns for tensors that are traced or recorded."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._finish: Callable[[], Tensors] | None
        self._finish = collective.launch(collective.inputs, in_background=True)
        self._result: Any = None

    def done(self) -> bool:
        if not tf.executing_eagerly():
            raise TypeError("done() has no answer while a function is traced; call wait()")
        return _ops.is_done(self._collective.ticket)

    def wait(self) -> Any:
        if finish := self._finish:
            self._result = self._collective.differentiably(lambda _: finish())
            self._finish = None
        return self._result


def run(call: Call, x: Any, in_xla: bool | None = None) -> Any:
    return Collective(call, x, in_xla).run()


def exchange(call: Call, x: Any, splits: Any, in_xla: bool | None = None) -> Any:
    return _Exchange(call, x, splits, in_xla).run()


def trace(call: Call, x: Any, splits: Any, is_blocking: bool) -> Any:
    """Serve a call of the core's functions or plans."""
    is_exchange = call.collective == "alltoall"
    collective = _Exchange(call, x, splits, None) if is_exchange else Collective(call, x)
    collective.keeps_numbers = tensors.KIND.is_tracing()
    return collective.run() if is_blocking else Request(collective)
