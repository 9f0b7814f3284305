"""What Horovod's tape and optimizer do to gradients before and after they are combined."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tntcomm._arrays.tensors import backing
from tntcomm._group import Group
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set, group_if_member
from tntcomm.compat.horovod.tensorflow._calling import scaled
from tntcomm.compat.horovod.tensorflow._options import ReduceOp, compression_name, op_name
from tntcomm.tf import _gradients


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

    def keep_local(self, source: Any) -> None:
        self._local[id(backing(source))] = source

    def is_local(self, source: Any) -> bool:
        return not self._is_member or id(backing(source)) in self._local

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
