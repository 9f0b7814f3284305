"""Merges the ranks' metrics into the results of one process that saw all their samples."""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.collectives import allreduce
from tntcomm._api.group import Group
from tntcomm.keras import _private
from tntcomm.tf._wrapping import is_keras_own, overriding


def is_numeric(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biuf"


def _wide(value: Any) -> Any:
    return np.array(value, float)


def _adds_up(metric: keras.Metric) -> bool:
    """Whether the state is of Keras's design, which is a sum over the samples."""
    return any(is_keras_own(type(metric), name) for name in ("update_state", "result"))


class Reading(NamedTuple):
    """A model's metrics on this rank, as they stood at the end of training or of validation."""

    logs: dict[str, Any]
    variables: list[Any]  # of the metrics that add up
    states: list[Any]
    others: list[keras.Metric]
    results: list[Any]  # of the others
    rows: float  # 0 if the model's own step does not count them
    batches: int


def read(model: keras.Model, batches: int) -> Reading:
    metrics = [x for metric in model.metrics for x in _private.members_of(metric)]
    variables = list({id(x): x for m in metrics if _adds_up(m) for x in m.variables}.values())
    results = [(each, each.result()) for each in metrics if not _adds_up(each)]
    results = [pair for pair in results if all(map(is_numeric, tf.nest.flatten(pair[1])))]
    tracker = _private.loss_tracker(model)
    return Reading(
        {name: _wide(x) for name, x in model.get_metrics_result().items() if is_numeric(x)},
        variables,
        [_wide(variable) for variable in variables],
        [metric for metric, _ in results],
        [tf.nest.map_structure(_wide, result) for _, result in results],
        0.0 if tracker is None else float(tracker.count.numpy()),
        batches,
    )


def merge(model: keras.Model, own: Reading, group: Group | None) -> dict[str, Any]:
    """Return the logs of all ranks' samples, under the names in `own.logs`."""
    states, rows, batches = allreduce((own.states, own.rows, own.batches), group=group)
    share = own.rows / rows if rows else own.batches / max(batches, 1)
    # The result of a rank without samples may be NaN.
    parts = tf.nest.map_structure(lambda x: x * share if share else np.zeros_like(x), own.results)
    with contextlib.ExitStack() as stack:
        for metric, mean in zip(own.others, allreduce(parts, group=group), strict=True):
            stack.enter_context(overriding(metric, result=functools.partial(lambda x: x, mean)))
        with keras.StatelessScope(list(zip(own.variables, states, strict=True))):
            results = model.get_metrics_result()
    return {name: _wide(results[name]) for name in own.logs}
