"""Merges what a step did on each rank to the metrics, the logs and the layers' own state."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm.keras._weighing import Weights, weighted
from tntcomm.keras._wrapping import note_call, overriding
from tntcomm.tf import _tf_private, allreduce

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
    """For one step. Metrics hold all ranks' samples before it, and again after it."""

    def __init__(self, model: keras.Model, weights: Weights, group: Group) -> None:
        self._model, self._weights, self._group = model, weights, group
        self._graph = tf.compat.v1.get_default_graph()
        self._merged = {key: _widened(v) for key, v in metric_variables(model).items()}
        self.is_stale = False  # a variable may have changed since they were merged
        self.own: dict[int, tf.Tensor] = {}  # what this rank added, by the variable's id

    def merge(self, others: Sequence[Any] = ()) -> list[tf.Tensor]:
        """Also return the means of `others` over the batch."""
        variables = metric_variables(self._model)
        with _tf_private.stop_recording():
            share, presence = self._weights.share(), self._weights.presence()
            added = [
                weighted(
                    _widened(variable) - self._merged.get(key, 0),
                    presence if variable.aggregation == "sum" else share,
                )
                for key, variable in variables.items()
            ]
            parts = [weighted(_widened(other), share) for other in others]
            totals, means = allreduce((added, parts), group=self._group)
            for (key, variable), own, total in zip(variables.items(), added, totals, strict=True):
                self._merged[key] = self._merged.get(key, 0) + total
                self.own[key] = self.own.get(key, 0) + own
                _store(variable, self._merged[key])
        self.is_stale = False
        return list(means)

    @contextlib.contextmanager
    def merging_before_results(self) -> Iterator[None]:
        """So the step's logs are global, under whatever names it returns them."""

        def merging(result: Callable[[], Any]) -> Callable[[], Any]:
            def merged_result() -> Any:
                note_call("result")
                if self.is_stale and tf.compat.v1.get_default_graph() is self._graph:
                    self.merge()
                return result()

            return merged_result

        with contextlib.ExitStack() as stack:
            for metric in metrics_of(self._model):
                if "result" not in vars(metric):
                    stack.enter_context(overriding(metric, result=merging(metric.result)))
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
