"""Merges what a step did on each rank to the metrics, the logs and the layers' own state."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm.keras import _hooks, _joining, _private, _rowwise
from tntcomm.keras._weighing import Weights, refusal, weighted
from tntcomm.tf import _tf_private, allreduce
from tntcomm.tf._wrapping import is_keras_own, note_call, overriding

# In float64, counts stay exact, and a value on which the ranks agree keeps its bits.
_WIDE = tf.float64
_FLOAT = float | np.floating


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Those too that an overridden `metrics` leaves out."""
    return list({id(m): m for m in (*keras.Model.metrics.fget(model), *model.metrics)}.values())


def metric_variables(model: keras.Model) -> dict[int, Any]:
    return {id(variable): variable for metric in metrics_of(model) for variable in metric.variables}


def _widened(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(tensors.backing(value)), _WIDE)


def _narrowed(wide: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(wide if dtype.is_floating else tf.round(wide), dtype)


def _store(variable: Any, wide: tf.Tensor) -> None:
    backing = tensors.backing(variable)
    backing.assign(_narrowed(wide, backing.dtype))


def _is_number(value: Any) -> bool:
    return bool(
        tf.is_tensor(value)
        and value.shape.rank == 0
        and (value.dtype.is_floating or value.dtype.is_integer)
    )


class Tally:
    """For one step. Metrics hold all ranks' samples before it, and again after it.

    Each rank adds its own rows to a metric that is a sum over them, and the ranks merge what they
    added. Any other metric of the model gets the whole batch on every rank.
    """

    def __init__(self, step: _hooks.Step, group: Group) -> None:
        self._step, self._model, self._group = step, step.model, group
        self._graph = tf.compat.v1.get_default_graph()
        self._merged: dict[int, tf.Tensor] = {}  # by the variable's id, as are the next two
        self._whole: set[int] = set()  # they need no merging
        self.own: dict[int, tf.Tensor] = {}  # what this rank added
        self.is_stale = False  # a variable may have changed since they were merged
        self._note_starts()

    def _note_starts(self) -> None:
        with contextlib.nullcontext() if tf.executing_eagerly() else self._graph.as_default():
            for key, variable in metric_variables(self._model).items():
                if key not in self._merged:
                    self._merged[key] = _widened(variable)

    def _changes(self, variables: dict[int, Any]) -> Iterator[tf.Tensor]:
        members = [x for metric in metrics_of(self._model) for x in _private.members_of(metric)]
        own = [x for x in members if not is_keras_own(type(x), "update_state")]
        may_be_infinite = {id(variable) for metric in own for variable in metric.variables}
        for key, variable in variables.items():
            now, before = _widened(variable), self._merged.get(key, 0)
            change = now - before
            yield (
                tf.where(now == before, tf.zeros([], _WIDE), change)
                if key in may_be_infinite
                else change
            )

    def merge(self, others: Sequence[Any] = ()) -> list[tf.Tensor]:
        """Also return the means of `others` over the batch."""
        variables = {k: v for k, v in metric_variables(self._model).items() if k not in self._whole}
        with _tf_private.stop_recording():
            share, presence = self._step.weights.share(), self._step.weights.presence()
            added = [
                weighted(change, presence if variable.aggregation == "sum" else share)
                for variable, change in zip(
                    variables.values(), self._changes(variables), strict=True
                )
            ]
            parts = [weighted(_widened(other), share) for other in others]
            totals, means = allreduce((added, parts), group=self._group)
            for (key, variable), own, total in zip(variables.items(), added, totals, strict=True):
                self._merged[key] = self._merged.get(key, 0) + total
                self.own[key] = self.own.get(key, 0) + own
                _store(variable, self._merged[key])
        self.is_stale = False
        return list(means)

    def _is_outermost(self, metric: keras.Metric, action: str) -> bool:
        is_outermost = tf.compat.v1.get_default_graph() is self._graph
        if not is_outermost and self._step.exact and self._group.size > 1:
            raise refusal(
                f"the step {action} metric {metric.name!r} inside a tf.cond, a loop or a "
                "tf.function with options, where the ranks cannot merge it; do so outside"
            )
        return bool(is_outermost)

    def _result(self, metric: keras.Metric, plain: Callable[[], Any]) -> Any:
        """So the step's logs are global, under whatever names it returns them."""
        note_call("result")
        if self.is_stale and self._is_outermost(metric, "reads"):
            self.merge()
        return plain()

    def _reset_state(self, metric: keras.Metric, plain: Callable[[], Any]) -> None:
        plain()
        if self._is_outermost(metric, "resets"):
            self._merged.update({id(each): _widened(each) for each in metric.variables})

    def _update_state(self, metric: keras.Metric, plain: Any, *given: Any, **named: Any) -> Any:
        y_true, y_pred, *_ = *given, *named.values(), None, None
        y_true, y_pred = named.get("y_true", y_true), named.get("y_pred", y_pred)
        is_compiled = isinstance(metric, _private.CompileMetrics)
        if is_compiled and not metric.built:
            metric.build(y_true, y_pred)
            self._note_starts()  # of the user's metric objects, which it lists only now
        if (
            not self._step.exact
            or metric not in _private.own_metrics(self._model)
            or not all(
                map(_joining.has_rows, keras.tree.flatten(y_pred if is_compiled else y_true))
            )
            or _rowwise.is_known_metric(metric, y_true, y_pred)
        ):
            return plain(*given, **named)
        owner = "one of the compiled metrics" if is_compiled else f"metric {metric.name!r}"
        given, named = _joining.joined((given, named), self._step.weights, owner)
        with _joining.noting_errors(owner), _hooks.setting(_hooks.step, None):
            result = plain(*given, **named)
        self._whole.update(map(id, metric.variables))
        return result

    @contextlib.contextmanager
    def watching(self, *methods: str) -> Iterator[None]:
        """Stand in for these methods of each metric."""
        with contextlib.ExitStack() as stack:
            for metric in metrics_of(self._model):
                stand_ins = {
                    name: functools.partial(
                        getattr(self, f"_{name}"), metric, getattr(metric, name)
                    )
                    for name in methods
                }
                stack.enter_context(overriding(metric, **stand_ins))
            yield

    def close(self, logs: Any) -> Any:
        """Return `logs` with their scalars averaged."""
        given = map(tensors.backing, tf.nest.flatten(logs))
        entries = [tf.constant(x, _WIDE) if isinstance(x, _FLOAT) else x for x in given]
        numbers = [index for index, entry in enumerate(entries) if _is_number(entry)]
        for index, mean in zip(numbers, self.merge([entries[i] for i in numbers]), strict=True):
            entries[index] = _narrowed(mean, entries[index].dtype)
        return tf.nest.pack_sequence_as(logs, entries)


def average(model: keras.Model, assigned: Collection[int], weights: Weights) -> None:
    """For the weights with these ids, such as a normalisation's moving statistics."""
    if chosen := [x for x in model.weights if id(x) in assigned and "float" in x.dtype]:
        parts = [weighted(_widened(variable), weights.share()) for variable in chosen]
        for variable, mean in zip(chosen, allreduce(parts, group=weights.group), strict=True):
            _store(variable, mean)
