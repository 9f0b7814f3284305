"""Horovod's layer."""

from typing import Any

import tntcomm as tnt
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set, group_of


def SyncBatchNormalization(
    fused: bool = False, *, process_set: ProcessSet = global_process_set, **kwargs: Any
) -> Any:
    """Return a batch normalisation that trains on the mean and variance of all ranks' samples."""
    group = None if process_set is global_process_set else group_of(process_set)
    return tnt.keras.layers.SyncBatchNormalization(group=group, **kwargs)
