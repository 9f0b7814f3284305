"""Runs eager code so that it changes nothing, and draws the same numbers for the same rows."""

import contextlib
import contextvars
import copy
import re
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
_DRAW = re.compile(r"\w*(Uniform|Normal|Gamma|Poisson|Binomial|Multinomial)(Int|FullInt)?(V\d)?")
_PLAIN_DRAW = re.compile(r"(?!\w*Parameterized)\w*(Uniform|Normal)(V\d)?")  # it has no parameters
_OUTPUT = re.compile(r"PrintV2|Write\w*Summary")
_UPDATE = re.compile(r"Assign\w*VariableOp|Resource(?!Gather)\w+|RngReadAndSkip")
_ANY = re.compile("|".join(each.pattern for each in (_SHUFFLE, _DRAW, _OUTPUT, _UPDATE)))
_PLAIN_STATE = (int, float, list, dict, set, np.ndarray, np.generic)

_is_suspended = contextvars.ContextVar("is_suspended", default=False)


class Draws:
    """The random numbers of a run on all rows, which runs on some of the rows get again."""

    def __init__(self, group: Group, rows: int) -> None:
        self._group, self._rows = group, rows
        self._drawn: list[tuple[str, tf.Tensor]] = []
        self._own: range | None = None  # None while they are recorded
        self._count = 0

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

    def take(self, name: str, fresh: tf.Tensor) -> tf.Tensor:
        if self._own is None:
            return self._record(name, fresh)
        chosen = self._fitting(name, fresh, self._own)
        self._count += 1
        return fresh if chosen is None else chosen


@contextlib.contextmanager
def _restoring_attributes(model: keras.Model) -> Iterator[None]:
    """An eager step may keep its state in Python, as a metric does that lists its samples."""
    owners = [*_private.all_layers(model), *metrics_of(model)]
    owners += _private.members_of(_private.compiled_metrics(model))
    of_keras = _private.attributes_of_keras()
    saved = [
        (vars(owner), name, value, copy.copy(value) if isinstance(value, np.ndarray) else None)
        for owner in owners
        if not type(owner).__module__.startswith("keras.")
        for name, value in vars(owner).items()
        if name not in of_keras and isinstance(value, _PLAIN_STATE)
    ]
    contents = [
        (value, [*value.items()] if isinstance(value, dict) else [*value])
        for _, _, value, _ in saved
        if isinstance(value, list | dict | set)
    ]
    try:
        yield
    finally:
        for attributes, name, value, array in saved:
            attributes[name] = value if array is None else array
        for container, entries in contents:
            _private.refill(container, entries)


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    with _tf_private.stop_recording():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


class Rehearsal:
    def __init__(self, model: keras.Model, draws: Draws) -> None:
        self._model, self._draws = model, draws
        self._saved: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}  # by the id of the handle
        self._generators: set[int] = set()

    def _save(self, name: str, inputs: Any) -> None:
        for handle in inputs:
            if id(handle) not in self._saved and (dtype := _tf_private.dtype_of_variable(handle)):
                self._saved[id(handle)] = handle, _read(handle, dtype)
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
                if _DRAW.fullmatch(name):
                    return [tf.identity(self._draws.take(name, results[0]))]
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

        try:
            with (
                _restoring_attributes(self._model),
                tf.variable_creator_scope(create),
                _tf_private.intercepting(_ANY, self._perform),
            ):
                yield
        finally:
            for handle, before in self._saved.values():
                tf.raw_ops.AssignVariableOp(resource=handle, value=before)
