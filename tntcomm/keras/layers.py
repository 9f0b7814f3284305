"""Layers for training on several ranks."""

from typing import Any

import keras

from tntcomm._api.group import Group, check_group
from tntcomm.keras import _normalization, _private

__all__ = ["SplitLayer", "SyncBatchNormalization"]


def SyncBatchNormalization(*arguments: Any, group: Group | None = None, **options: Any) -> Any:
    """Return a batch normalisation that trains on the mean and variance of all ranks' samples.

    It is Keras's own `BatchNormalization` with `synchronized=True`, and takes its arguments, so a
    saved model opens without tntcomm.

    Args:
        group: The ranks that take part; by default, the whole job. A `Model` uses its own group.
    """
    check_group(group)
    layer = keras.layers.BatchNormalization(*arguments, synchronized=True, **options)
    _normalization.join(layer, group)
    return layer


@keras.saving.register_keras_serializable("tntcomm")
class SplitLayer(keras.layers.Identity):  # type: ignore[misc]
    """Marks where a `Model` may cut the graph into partitions. It passes its input on unchanged.

    A saved model keeps its cuts where `tntcomm.keras` has been imported, and opens without them
    anywhere else.
    """

    def __init__(self, *, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name or _private.auto_name("SplitLayer"), **options)


# Keras looks a layer's class up by its registered name first, and then by these.
SplitLayer.__module__, SplitLayer.__name__ = "keras.layers", "Identity"
