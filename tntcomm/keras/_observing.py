"""Notes what a step computes, in a form that is small and can be compared."""

import collections
import contextlib
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import ml_dtypes
import numpy as np
import tensorflow as tf

from tntcomm._frameworks import tensors
from tntcomm.keras import _private
from tntcomm.keras._rehearsal import Draws, Rehearsal
from tntcomm.keras._tally import metric_variables
from tntcomm.tf._wrapping import overriding

Array = np.ndarray[Any, Any]
_LENGTH = 1021  # a prime, so that sums which cancel along an axis do not cancel here


class Kind(enum.Enum):
    """In the order in which one causes the next. The value is the remedy."""

    LAYER = "make it treat each sample alone"
    OUTPUT = "make the model treat each sample alone"
    ADDED_LOSS = "make it a mean over the samples, or compute it with a subclass of keras.Loss"
    GRADIENT = (
        "make the loss a mean over the samples, or compute it with a keras.Loss, and leave its "
        "gradients linear in it"
    )
    VARIABLE = "assign it a mean over the samples, or count them in a keras.metrics.Sum"
    LOG = "make it a mean over the samples, or pass it to compile() as a metric"


class Key(NamedTuple):
    kind: Kind
    title: str  # for the user
    place: tuple[int, ...] = ()


def is_numeric(value: Any) -> bool:
    is_dense = isinstance(value, tf.Tensor | np.ndarray | np.generic | int | float)
    return is_dense and np.asarray(value).dtype.kind not in "OSU"


def _as_array(value: Any) -> Array:
    array = np.asarray(value)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _fold(value: Any, rows: int = 1) -> Array:
    """Add up every so many of each row's numbers. That is linear, and misses no number."""
    flat = _as_array(value).reshape(rows, np.size(_as_array(value)) // rows)
    whole = flat.shape[1] // _LENGTH * _LENGTH
    folded = flat[:, :whole].reshape(rows, -1 if whole else 0, _LENGTH).sum(1, np.float64)
    folded[:, : flat.shape[1] - whole] += flat[:, whole:].astype(np.float64)
    return folded[:, : flat.shape[1]]  # type: ignore[no-any-return]


def _epsilon(dtype: tf.DType) -> float:
    finfo: Any = ml_dtypes.finfo
    return float(finfo(dtype.as_numpy_dtype).eps) if dtype.is_floating else 0.0


def jittered(by: float, x: Any) -> Any:
    """Change it by that fraction, alike in every row. Whole numbers may be labels, and stay."""
    if not (by and isinstance(x, tf.Tensor) and x.dtype.is_floating):
        return x
    pattern = np.cos(np.arange(x.shape[-1]) * 2.4) if x.shape.rank > 1 else 1.0
    factor = tf.constant(1 + max(by, 2 * _epsilon(x.dtype)) * pattern, x.dtype)
    return _private.attach(tf.where(x == tf.round(x), x, x * factor), _private.attached(x))


def title_of(layer: keras.Layer) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


class Observer:
    """Of one run on `rows` rows."""

    def __init__(
        self, model: keras.Model, draws: Draws, rows: int, *, jitter: float, pads: bool
    ) -> None:
        self._rehearsal = Rehearsal(model, draws)
        self._model, self._rows, self._jitter, self._pads = model, rows, jitter, pads
        self.values: dict[Key, Array] = {}
        self.shapes: dict[Key, tuple[int, ...]] = {}  # of one row, where there are rows
        self.floors: dict[Key, float] = {}  # differences that rounding alone explains
        self.calls = collections.Counter[int]()  # of each layer
        self.epsilon = _epsilon(tf.float32)  # of the coarsest dtype that a layer gave
        self.assigned_shapes: set[tuple[int, ...]] = set()  # of the model's weights
        self.size = 0  # of all the layers' outputs
        self._updates = 0

    def note_rows(self, key: Key, value: Any) -> None:
        for place, leaf in enumerate(keras.tree.flatten(value)):
            if is_numeric(leaf) and np.shape(leaf)[:1] == (self._rows,):
                own = key._replace(place=(*key.place, place))
                self.values[own], self.shapes[own] = _fold(leaf, self._rows), np.shape(leaf)[1:]
                self.size += np.size(leaf)
                self.epsilon = max(self.epsilon, _epsilon(tf.as_dtype(leaf.dtype)))

    def _call(self, index: int, layer: keras.Layer, plain: Any, *given: Any, **named: Any) -> Any:
        self._rehearsal.depth += 1
        try:
            outputs = plain(*given, **named)
        finally:
            self._rehearsal.depth -= 1
        if not tf.executing_eagerly():  # as inside `vectorized_map`
            return outputs
        if self._pads and _private.pads_text(layer):
            # Another batch may have a longer row, and that must change nothing.
            outputs = tf.pad(outputs, [[0, 0]] * (outputs.shape.rank - 1) + [[0, 1]])
        if self._jitter:
            outputs = keras.tree.map_structure(functools.partial(jittered, self._jitter), outputs)
        key = Key(Kind.LAYER, f"the output of {title_of(layer)}", (index, self.calls[index]))
        self.calls[index] += 1
        self.note_rows(key, outputs)
        return outputs

    def _add_loss(self, key: Key, plain: Any, loss: Any) -> None:
        plain(loss)
        if tf.executing_eagerly():
            self.values[key] += sum(_fold(each).sum() for each in keras.tree.flatten(loss))

    @contextlib.contextmanager
    def _watching_layers(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, layer in enumerate(_private.all_layers(self._model)):
                key = Key(Kind.ADDED_LOSS, f"what {title_of(layer)} passes to add_loss", (index,))
                self.values[key] = np.zeros(1)
                call = functools.partial(self._call, index, layer, layer.call)
                add_loss = functools.partial(self._add_loss, key, layer.add_loss)
                functools.update_wrapper(call, layer.call)
                stack.enter_context(overriding(layer, call=call, add_loss=add_loss))
            yield

    @contextlib.contextmanager
    def watching(self, *, has_metrics: bool) -> Iterator[None]:
        """Around the run, which it undoes."""
        with self._rehearsal.running():
            if has_metrics:
                self._model.reset_metrics()
            with self._watching_layers():
                yield
            self._note_variables()
            if has_metrics:
                self.note_logs(self._model.get_metrics_result(), "metric")
            else:
                self.values = {
                    k: x for k, x in self.values.items() if k.kind is not Kind.ADDED_LOSS
                }

    def note_gradients(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        self._updates += 1
        for place, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            title = f"the gradient of the loss for {getattr(variable, 'path', variable.name)!r}"
            dense = tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient)
            self.values[Key(Kind.GRADIENT, title, (self._updates, place))] = _fold(dense)

    def _note_variables(self) -> None:
        def by_handle(variables: Any) -> dict[int, Any]:
            return {id(tensors.backing(each).handle): each for each in variables}

        model = self._model
        weights = by_handle(model.weights)
        skipped = by_handle([*metric_variables(model).values(), *_private.seed_states(model)])
        for handle, before, now in self._rehearsal.changes():
            if handle not in skipped and is_numeric(now):
                name = repr(weights[handle].path) if handle in weights else f"of shape {now.shape}"
                key = Key(Kind.VARIABLE, f"what the step assigns to the weight {name}", (handle,))
                self.values[key] = _fold(now) - (_fold(before) if now.shape == before.shape else 0)
                if handle in weights and self.values[key].any():
                    self.assigned_shapes.add(tuple(now.shape))
                self.floors[key] = 2 * _epsilon(now.dtype) * float(np.linalg.norm(_fold(abs(now))))

    def note_logs(self, logs: Any, noun: str) -> None:
        for path, leaf in keras.tree.flatten_with_path(logs):
            if is_numeric(value := tf.convert_to_tensor(leaf) if tensors.is_tensor(leaf) else leaf):
                self.values[Key(Kind.LOG, f"{noun} {'/'.join(map(str, path))!r}")] = _fold(value)
