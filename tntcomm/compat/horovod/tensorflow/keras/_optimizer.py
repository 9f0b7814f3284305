"""Horovod's optimizers, with the arguments that they have in its Keras modules."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from tntcomm.compat.horovod import tensorflow as hvd
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set
from tntcomm.compat.horovod.tensorflow._options import Average, Compression, ReduceOp
from tntcomm.compat.horovod.tensorflow._recipe import trainable_weights
from tntcomm.keras import _normalization
from tntcomm.keras._private import Optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """Make a Keras 3 optimizer apply the ranks' average gradient, and return it.

    With `backward_passes_per_step`, each rank sums that many gradients first, or with
    `average_aggregated_gradients` averages them. The optimizer's `register_local_var(variable)`
    keeps a variable's gradient on its rank.
    """
    return hvd.DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


def PartialDistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """As `DistributedOptimizer`, but the gradients of `local_layers` stay on their rank."""
    local = trainable_weights(local_layers)
    chosen = DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in local:
        chosen.register_local_var(variable)
    return chosen


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """Load a saved model on this rank, and make its optimizer a `DistributedOptimizer`."""
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    _normalization.join(model, None)
    return model
