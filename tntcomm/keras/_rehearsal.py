"""Runs eager code so that it changes nothing, and draws the same numbers for the same rows."""

import contextlib
import contextvars
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.collectives import broadcast
from tntcomm._api.group import Group
from tntcomm.keras import _hooks, _private
from tntcomm.keras._tally import metrics_of
from tntcomm.tf import _tf_private

_SHUFFLE = re.compile(r"(Random|Stateless)Shuffle")
_PLAIN_DRAW = re.compile(r"(?!\w*Parameterized)\w*(Uniform|Normal)(V\d)?")  # it has no parameters
_OUTPUT = re.compile(r"PrintV2|Write\w*Summary")
_UPDATE = re.compile(r"Assign\w*VariableOp|Resource(?!Gather)\w+|RngReadAndSkip|IteratorGetNext\w*")
_ANY = re.compile("|".join(each.pattern for each in (_SHUFFLE, _tf_private.DRAW, _OUTPUT, _UPDATE)))
_OWNERS = (keras.Layer, keras.Metric, keras.Loss)

_is_suspended = contextvars.ContextVar("is_suspended", default=False)


class Draws:
    """The random numbers of a run on all rows, which runs on some of the rows get again."""

    def __init__(self, group: Group, rows: int) -> None:
        self._group, self._rows = group, rows
        self._drawn: list[tuple[str, tf.Tensor]] = []
        self._own: range | None = None  # None while they are recorded
        self._count = 0
        # Of each draw that is not for rows: its shape, whether a layer drew it, and a hash of the
        # numbers that this rank would have got.
        self.rowless: list[tuple[tuple[int, ...], bool, int]] = []

    def rewind(self, own: range) -> None:
        self._own, self._count = own, 0

    def _record(self, name: str, fresh: tf.Tensor) -> tf.Tensor:
        # A loop over the rows draws once for each, so draws of one form must all be the same.
        alike = (
            self._fitting(name, fresh, range(self._rows)) if _PLAIN_DRAW.fullmatch(name) else None
        )
        chosen = broadcast(tf.stop_gradient(fresh), group=self._group) if alike is None else alike
        length = fresh.shape[0] if fresh.shape.rank else 0
        if length > self._rows and length % self._rows == 0:  # which row each is for is unknown
            chosen = tf.broadcast_to(chosen[:1], fresh.shape)
        self._drawn.append((name, chosen))
        return chosen

    def _fitting(self, name: str, fresh: tf.Tensor, own: range) -> tf.Tensor | None:
        for other, drawn in self._drawn[self._count : self._count + 1] + self._drawn:
            if (other, drawn.dtype, drawn.shape.rank) != (name, fresh.dtype, fresh.shape.rank):
                continue
            pairs = list(zip(drawn.shape, fresh.shape, strict=True))
            if all(had == want or had * len(own) == want * self._rows for had, want in pairs):
                starts = [own.start * (want < had == self._rows) for had, want in pairs]
                return tf.slice(drawn, starts, fresh.shape) if pairs else drawn
        return None

    def take(self, name: str, fresh: tf.Tensor, *, is_in_layer: bool) -> tf.Tensor:
        if self._own is None:
            return self._record(name, fresh)
        chosen = self._fitting(name, fresh, self._own)
        self._count += 1
        if self._count <= len(self._drawn) and self._drawn[self._count - 1][1].shape == fresh.shape:
            # In a graph, each rank has another seed for the stateful ops.
            is_stateless = name.startswith("Stateless")
            numbers = zlib.crc32(fresh.numpy().tobytes()) if is_stateless else self._group.rank
            self.rowless.append((tuple(fresh.shape), is_in_layer, numbers))
        return fresh if chosen is None else chosen


def _remember(value: Any, undo: contextlib.ExitStack, seen: set[int]) -> None:
    """An eager step may keep its state in Python, as a metric does that lists its samples."""
    if id(value) in seen:
        return
    seen.add(id(value))
    children: list[Any] = []
    if isinstance(value, np.ndarray) and value.flags.writeable:
        undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, dict):
        children = [*value.values()]
        undo.callback(_private.refill, value, [*value.items()])
    elif isinstance(value, list | set | tuple):
        children = [*value]
        if not isinstance(value, tuple):
            undo.callback(_private.refill, value, children)
    elif isinstance(value, _OWNERS) and not type(value).__module__.startswith("keras."):
        own = _own_attributes(value)
        children = [*own.values()]
        undo.callback(_put_back, value, own)
    for child in children:
        _remember(child, undo, seen)


def _own_attributes(owner: Any) -> dict[str, Any]:
    return {k: x for k, x in vars(owner).items() if k not in _private.attributes_of_keras()}


def _put_back(owner: Any, earlier: dict[str, Any]) -> None:
    """What it has built meanwhile stays, as Keras tracks that."""
    now = _own_attributes(owner)
    built = (*_OWNERS, _private.Variable, tf.Variable)
    if not any(
        isinstance(x, built)
        for name in now
        if now[name] is not earlier.get(name)
        for x in keras.tree.flatten(now[name])
    ):
        for name in now:
            del vars(owner)[name]
        vars(owner).update(earlier)


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    with _tf_private.stop_recording():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


class Rehearsal:
    def __init__(self, model: keras.Model, draws: Draws) -> None:
        self._model, self._draws = model, draws
        self._saved: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}  # by the id of the handle
        self._generators: set[int] = set()
        self._undo = contextlib.ExitStack()
        self.depth = 0  # of the layers' calls under way

    def _save(self, name: str, inputs: Any) -> None:
        for handle in inputs:
            if id(handle) not in self._saved and (dtype := _tf_private.dtype_of_variable(handle)):
                before = _read(handle, dtype)
                self._saved[id(handle)] = handle, before
                self._undo.callback(tf.raw_ops.AssignVariableOp, resource=handle, value=before)
        if name.startswith("IteratorGetNext"):
            with _tf_private.stop_recording():
                place = tf.raw_ops.SerializeIterator(
                    resource_handle=inputs[0], external_state_policy=2
                )
            self._undo.callback(
                tf.raw_ops.DeserializeIterator, resource_handle=inputs[0], serialized=place
            )
        if name == "RngReadAndSkip":
            self._generators.add(id(inputs[0]))

    def _perform(self, name: str, inputs: Any, run: Callable[[], Any]) -> Any:
        if _is_suspended.get():
            return run()
        if _OUTPUT.fullmatch(name):
            return None
        with _hooks.setting(_is_suspended, True):
            self._save(name, inputs)
            results = run()
            with _tf_private.stop_recording():
                if _SHUFFLE.fullmatch(name):
                    return [tf.reverse(inputs[0], [0])]  # which shows if it mixes the rows
                if _tf_private.DRAW.fullmatch(name):
                    return [
                        tf.identity(self._draws.take(name, results[0], is_in_layer=self.depth > 0))
                    ]
        return results

    def changes(self) -> Iterator[tuple[int, tf.Tensor, tf.Tensor]]:
        """Yield the id of each used variable's handle, with its values before and now."""
        for key, (handle, before) in [*self._saved.items()]:
            if key not in self._generators:
                yield key, before, _read(handle, before.dtype)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def create(plain: Callable[..., Any], **arguments: Any) -> Any:
            with _hooks.setting(_is_suspended, True):  # its first value stays
                return plain(**arguments)

        model = self._model
        with self._undo:
            parts = _private.all_layers(model), metrics_of(model), _private.given_to_compile(model)
            _remember(parts, self._undo, set())
            with tf.variable_creator_scope(create), _tf_private.intercepting(_ANY, self._perform):
                yield
