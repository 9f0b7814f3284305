"""Lets one partition use its part of the model's optimizer."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm.keras import _optimizer, _private
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._pipelining import private
from tntcomm.keras._private import Optimizer
from tntcomm.tf import _gradients, allreduce
from tntcomm.tf._wrapping import expecting


def slots_of(optimizer: Optimizer) -> list[tuple[Any, Any]]:
    """Pair each variable that the optimizer keeps for one of the model's with that one."""
    return [
        (slot, variable)
        for each in _private.nested_optimizers(optimizer)
        for slots in private.slot_lists(each).values()
        for slot, variable in zip(slots, _private.built_variables(each), strict=True)
        if slot is not None
    ]


def _check_divisible(optimizer: Optimizer) -> None:
    inner = _private.unscaled(optimizer)
    paired = {id(slot) for slot, _ in slots_of(optimizer)}
    if hasattr(inner, "optimizers") or any(x.ndim and id(x) not in paired for x in inner.variables):
        raise ValueError(
            f"{type(inner).__name__} does not keep its state in one list for each kind, so it "
            "cannot be divided among partitions; use another optimizer, or ParallelStrategy.DATA"
        )


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _clip_globally(limit: float, group: Group, gradients: Sequence[Any]) -> list[Any]:
    squares = [tf.cast(tf.reduce_sum(tf.square(_values(x))), tf.float32) for x in gradients]
    norm = tf.sqrt(allreduce(tf.add_n(squares), group=group))
    scale = limit * tf.minimum(1 / norm, 1 / limit) + (norm - norm)  # NaN if the norm is infinite
    return [x * tf.cast(scale, x.dtype) for x in gradients]  # dense from here on, as in Keras


class OwnPart:
    """A view of the optimizer that shares its variables, but knows only this partition's.

    It also has a *spare* variable with a gradient of zero. So a partition with nothing to train
    still counts steps and joins the clipping, and can be told of another's overflow.
    """

    def __init__(self, optimizer: Optimizer, own: Collection[int], groups: StepGroups) -> None:
        _check_divisible(optimizer)
        self._pipeline, self._peers = groups.pipeline, groups.peers
        self._compression = _optimizer.compression_for_model(optimizer)
        self._spare = _private.Variable("zeros", (), name="spare")
        self._view = private.view_of(optimizer, own, self._spare)
        innermost = next(_private.nested_optimizers(self._view))
        if limit := innermost.global_clipnorm:
            private.clip_with(innermost, functools.partial(_clip_globally, limit, self._pipeline))
        self._clips = bool(limit)
        self._skips_steps = innermost is not self._view or innermost.gradient_accumulation_steps

    def _apply_combined(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        spare = tf.zeros([], self._spare.dtype)
        if isinstance(self._view, keras.optimizers.LossScaleOptimizer):
            finite = [
                tf.reduce_all(tf.math.is_finite(_values(x))) for x in gradients if x is not None
            ]
            is_finite = allreduce(tf.reduce_all([True, *finite]), "and", group=self._pipeline)
            spare = tf.where(is_finite, spare, float("nan"))
        # A trace takes every branch, but an eager step may skip the update and its clipping.
        must_clip = self._clips and not (self._skips_steps and tf.executing_eagerly())
        with expecting(*[private.CLIP] * must_clip):
            self._view.apply([*gradients, spare], [*variables, self._spare])

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        if self._peers.size == 1:
            self._apply_combined(gradients, variables)
        else:
            call = _gradients.reduction("sum", self._compression, self._peers)
            apply = functools.partial(
                _optimizer.apply_alike, self._view, self._peers, self._apply_combined
            )
            _optimizer.apply_combined(call, self._view, apply, gradients, variables)
