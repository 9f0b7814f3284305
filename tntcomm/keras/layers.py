"""Layers for training on several ranks."""

from typing import Any

import keras

from tntcomm._group import Group
from tntcomm.keras import _normalization

__all__ = ["SyncBatchNormalization"]


def SyncBatchNormalization(*arguments: Any, group: Group | None = None, **options: Any) -> Any:
    """Return a batch normalisation that trains on the mean and variance of all ranks' samples.

    It is Keras's own `BatchNormalization` with `synchronized=True`, and takes its arguments, so a
    saved model opens without tntcomm.

    Args:
        group: The ranks that take part; by default, the whole job. In a `Model`, always its own.
    """
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be a tntcomm.Group or None, not {group!r}")
    layer = keras.layers.BatchNormalization(*arguments, synchronized=True, **options)
    _normalization.join(layer, group)
    return layer
