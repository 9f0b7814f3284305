"""What Horovod's tape and optimizer do to gradients before and after they are combined."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks.tensors import backing
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set, group_if_member
from tntcomm.compat.horovod.tensorflow._calling import scaled
from tntcomm.compat.horovod.tensorflow._options import ReduceOp, compression_name, op_name
from tntcomm.tf import _gradients


def trainable_weights(local_layers: Any) -> list[Any]:
    """For a layer, several, or None."""
    if local_layers is None:
        return []
    layers = list(local_layers) if isinstance(local_layers, Iterable) else [local_layers]
    for layer in layers:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"local_layers must be Keras layers, not {layer!r}")
        if not (layer.built or layer.weights):
            raise ValueError(f"local layer {layer.name!r} has no weights yet; build it first")
    return [weight for layer in layers for weight in layer.trainable_weights]


class Recipe:
    """On a rank outside the process set, gradients stay as they are."""

    def __init__(
        self,
        compression: Any,
        op: ReduceOp,
        process_set: ProcessSet,
        predivisor: float,
        *,
        sparse_as_dense: bool,
        scale_local_gradients: bool,
    ) -> None:
        is_global = process_set is global_process_set  # which may be used before init()
        group = None if is_global else group_if_member(process_set)
        self._is_member = is_global or group is not None
        self.call = _gradients.reduction(op_name(op), compression_name(compression), group)
        if not predivisor > 0:
            raise ValueError(f"gradient_predivide_factor must be positive, not {predivisor!r}")
        if predivisor != 1 and self.call.op != "mean":
            raise ValueError("gradient_predivide_factor needs op=Average")
        self._predivisor, self._sparse_as_dense = predivisor, sparse_as_dense
        self._scales_local = self._is_member and scale_local_gradients
        self._local: dict[int, Any] = {}

    def for_another(self) -> Self:
        """Return one with the same options, and no local variables."""
        other = copy.copy(self)
        other._local = {}
        return other

    def keep_local(self, source: Any) -> None:
        self._local[id(backing(source))] = source

    def is_registered(self, source: Any) -> bool:
        return id(backing(source)) in self._local

    def is_local(self, source: Any) -> bool:
        return not self._is_member or self.is_registered(source)

    def before(self, own: Sequence[Any]) -> list[Any]:
        if self._sparse_as_dense:
            own = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in own]
        return [scaled(gradient, 1 / self._predivisor) for gradient in own]

    def after(
        self, combined: Sequence[Any], own: Sequence[Any], sources: Sequence[Any]
    ) -> list[Any]:
        local_factor = 1 / (self.call.group or Group()).size if self._scales_local else 1
        return [
            scaled(mine, local_factor) if self.is_local(source) else scaled(ours, self._predivisor)
            for ours, mine, source in zip(combined, own, sources, strict=True)
        ]
