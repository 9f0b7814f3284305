"""The private names of Keras that tntcomm relies on in the `fit` of a plain model."""

import keras
from keras.src.trainers import compile_utils


def named_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return the metrics that each give a log, in place of the container that `compile` made."""
    found = []
    for metric in model.metrics:
        if not isinstance(metric, compile_utils.CompileMetrics):
            found.append(metric)
        elif metric.built:
            outputs = filter(None, (*metric._flat_metrics, *metric._flat_weighted_metrics))
            found += [each for output in outputs for each in output.metrics]
    return found
