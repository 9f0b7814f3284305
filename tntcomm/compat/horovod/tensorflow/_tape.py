"""Horovod's gradient tape."""

from typing import Any

import tensorflow as tf

import tntcomm.tf
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set
from tntcomm.compat.horovod.tensorflow._options import Average, Compression, ReduceOp
from tntcomm.compat.horovod.tensorflow._recipe import Recipe, trainable_weights


class DistributedGradientTape(tntcomm.tf.DistributedGradientTape):
    """Wraps a `tf.GradientTape`, so that `gradient` gives the average over the ranks."""

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        super().__init__(gradtape)
        self._recipe = Recipe(
            compression,
            op,
            process_set,
            gradient_predivide_factor,
            sparse_as_dense=sparse_as_dense,
            scale_local_gradients=scale_local_gradients,
        )
        self._call = self._recipe.call

    def register_local_source(self, source: Any) -> None:
        """Keep a variable's gradient on this rank. Every rank registers the same ones."""
        self._recipe.keep_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        *arguments: Any,
        use_generic_names: bool = False,
        **keywords: Any,
    ) -> Any:
        """As `tf.GradientTape.gradient`, combined over the process set."""
        return super().gradient(target, sources, *arguments, **keywords)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, *arguments: Any, **keywords: Any
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """As `gradient`. Return (source, gradient) pairs: the local sources', and the others'."""
        gradients = self.gradient(target, sources, *arguments, **keywords)
        pairs = list(zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=True))
        local = [pair for pair in pairs if self._recipe.is_registered(pair[0])]
        return local, [pair for pair in pairs if not self._recipe.is_registered(pair[0])]

    def _is_local(self, source: Any) -> bool:
        return self._recipe.is_local(source)

    def _combine(self, own: list[Any], sources: list[Any]) -> list[Any]:
        return self._recipe.after(super()._combine(self._recipe.before(own), sources), own, sources)


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """As `DistributedGradientTape`, but the gradients of `local_layers` stay on their rank."""
    tape = DistributedGradientTape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in trainable_weights(local_layers):
        tape.register_local_source(variable)
    return tape
