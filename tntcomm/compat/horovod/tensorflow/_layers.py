"""Horovod's layer."""

from typing import Any

import keras

from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set, group_of
from tntcomm.keras import _copying, _normalization


@keras.saving.register_keras_serializable("tntcomm")
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """A batch normalisation that trains on the mean and variance of all ranks' samples.

    Where tntcomm has not been imported, a saved model opens with Keras's own layer in its place.
    """

    def __init__(
        self, fused: bool = False, *, process_set: ProcessSet = global_process_set, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"synchronized": True})
        if process_set is not global_process_set:
            _normalization.join(self, group_of(process_set))
        elif not _copying.setup_of(self):  # a clone has joined the original's process set
            _normalization.join(self, None)


# Keras looks a layer's class up by its registered name first, and then by these.
SyncBatchNormalization.__module__ = "keras.layers"
SyncBatchNormalization.__name__ = "BatchNormalization"
