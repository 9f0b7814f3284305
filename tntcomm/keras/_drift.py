"""Refuses to train on when the ranks' learning rates or shared weights differ."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tntcomm.tf
from tntcomm._api.collectives import allgather, broadcast
from tntcomm._api.group import Group
from tntcomm._frameworks.tensors import backing
from tntcomm.keras import _private, _sharing
from tntcomm.keras._private import Optimizer
from tntcomm.tf import _order, _tf_private

# Devices and XLA's programs may round differently, and in the weights that adds up over the steps.
_RATE_TOLERANCE = 1e-5
_WEIGHT_TOLERANCE, _HALF_WEIGHT_TOLERANCE, _WEIGHT_FLOOR = 1e-3, 3e-2, 1e-6

_RATE_ADVICE = (
    "Set it alike on all ranks: give each the callbacks that change it, and put AverageMetrics "
    "before those that read the logs, such as ReduceLROnPlateau"
)


def _rates(optimizer: Optimizer) -> list[tf.Tensor]:
    return [
        tf.cast(backing(each.learning_rate), tf.float64)
        for each in _private.nested_optimizers(optimizer)
        if not (hasattr(each, "inner_optimizer") or hasattr(each, "optimizers"))
    ]


def check_rates(optimizer: Optimizer, group: Group | None, is_due: Any = True) -> None:
    """Raise on all ranks if their learning rates or other settings differ, also from a graph."""
    ranks, rates = group or Group(), _rates(optimizer)
    if ranks.size == 1 or not rates:
        return
    settings = zlib.crc32(repr(sorted(_sharing.settings_of(optimizer).items())).encode())
    with _tf_private.stop_recording():
        own = tf.stack([*rates, tf.constant(settings, tf.float64)])
        extremes = tntcomm.tf.allreduce(tf.stack([own, -own]), "max", group=group)
    highest, lowest = extremes[0], -extremes[1]
    differs = tf.reduce_any(highest - lowest > _RATE_TOLERANCE * tf.abs(highest)) & is_due
    highest, lowest = highest[:-1], lowest[:-1]
    fault = f"the learning rate or another setting of {optimizer.name!r} differs between the ranks"
    message = (
        f"{fault}, so their weights drift apart. {_RATE_ADVICE}. The lowest and highest rates are"
    )
    if tf.executing_eagerly():
        if differs:
            raise ValueError(f"{message} {lowest.numpy()} and {highest.numpy()}")
    elif _tf_private.in_xla():
        # XLA drops assertions, but calls with different names fail on all ranks and show the names.
        name = f"rank {ranks.rank}: the learning rate or a setting differs; set it alike on all"
        tf.cond(differs, lambda: tntcomm.tf.barrier(group=group, name=name), lambda: None)
    else:

        def refuse() -> list[tf.Tensor]:
            with tf.control_dependencies([tf.Assert(~differs, [message, lowest, highest])]):
                return [tf.identity(differs)]

        _order.in_turn(refuse)  # so that no rank has begun a later collective when it raises


def _has_drifted(variable: Any, group: Group | None) -> bool:
    own = np.asarray(backing(variable).numpy())
    first = broadcast(own, group=group)
    if np.array_equal(own, first):
        return False
    tolerance = _WEIGHT_TOLERANCE if own.itemsize > 2 else _HALF_WEIGHT_TOLERANCE
    own, first = (x.astype(np.promote_types(x.dtype, np.float32)) for x in (own, first))
    scale = np.max(np.abs(first), initial=0, where=np.isfinite(first))
    return not np.allclose(own, first, 0, tolerance * scale + _WEIGHT_FLOOR, equal_nan=True)


def check_weights(variables: Sequence[Any], group: Group | None, advice: str) -> None:
    """Raise on all ranks if some rank's values differ from rank 0's by more than rounding."""
    if not variables or (group or Group()).size == 1:
        return
    drifted = allgather(np.array([[_has_drifted(x, group) for x in variables]]), group=group)
    if drifted.any():
        places = np.flatnonzero(drifted.any(axis=0))
        first, ranks = variables[places[0]], np.flatnonzero(drifted.any(axis=1)).tolist()
        raise ValueError(
            f"the ranks' weights have drifted apart: {len(places)} of {len(variables)}, such as "
            f"{getattr(first, 'path', first.name)!r}, differ from rank 0's on ranks {ranks}. "
            f"{advice}"
        )
