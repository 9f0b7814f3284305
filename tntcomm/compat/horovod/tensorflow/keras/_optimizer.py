"""Horovod's optimizer. Unlike tntcomm's own it broadcasts nothing, as the root is the user's."""

import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm import _tf_private
from tntcomm._arrays.tensors import backing
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set
from tntcomm.compat.horovod.tensorflow._options import Average, Compression, ReduceOp
from tntcomm.compat.horovod.tensorflow._recipe import Recipe
from tntcomm.keras import _normalization, _optimizer, _private
from tntcomm.keras._optimizer import Apply
from tntcomm.keras._private import Optimizer


def _zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
    with tf.init_scope(), _tf_private.plain_variables():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False)


class _Accumulator:
    """Sums this rank's gradients, so that only every few passes communicate."""

    def __init__(self, passes: int, *, averages: bool) -> None:
        self._passes, self._divisor = passes, passes if averages else 1
        self._taken: dict[tuple[int, ...], tf.Variable] = {}  # passes, for each list of variables
        self._sums: dict[int, tf.Variable] = {}

    def add(
        self,
        optimizer: Optimizer,
        grads: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
    ) -> None:
        keys = tuple(id(backing(variable)) for variable in variables)
        if keys not in self._taken:
            self._taken[keys] = _zeros([], tf.int64)
        for key, gradient, variable in zip(keys, grads, variables, strict=True):
            if gradient is not None:
                if key not in self._sums:
                    self._sums[key] = _zeros(variable.shape, gradient.dtype)
                self._sums[key].assign_add(tf.convert_to_tensor(gradient))

        def flush() -> None:
            sums = [self._sums.get(key) for key in keys]
            update([None if total is None else total / self._divisor for total in sums])
            for total in sums:
                if total is not None:
                    total.assign(tf.zeros_like(total))

        # Horovod counts every pass as a step, so its users' schedules are in batches.
        is_last = self._taken[keys].assign_add(1) % self._passes == 0
        tf.cond(is_last, flush, lambda: _private.count_step(optimizer))


class _Distributor(_optimizer.Distributor):
    def __init__(self, optimizer: Optimizer, recipe: Recipe, sums: _Accumulator | None) -> None:
        super().__init__(optimizer, recipe.call)
        self._recipe, self._sums = recipe, sums

    def update(
        self, outermost: Optimizer, apply: Apply, grads: Sequence[Any], variables: Any
    ) -> Any:
        variables = _optimizer.variables_to_update(outermost, grads, variables)
        if variables is None or len(grads) != len(variables):
            return apply(grads, variables)  # it does nothing, or explains

        def update_with(own: Sequence[Any]) -> Any:
            return _optimizer.apply_combined(
                self.call,
                outermost,
                lambda combined, _: apply(self._recipe.after(combined, own, variables), variables),
                self._recipe.before(own),
                variables,
                is_local=self._recipe.is_local,
            )

        if self._sums is None:
            return update_with(grads)
        return self._sums.add(outermost, grads, variables, update_with)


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
    passes = backward_passes_per_step
    if not (isinstance(passes, numbers.Integral) and passes > 0):
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    recipe = Recipe(
        compression,
        op,
        process_set,
        gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        scale_local_gradients=scale_local_gradients,
    )
    chosen = _optimizer.optimizer_of(optimizer)
    sums = _Accumulator(passes, averages=average_aggregated_gradients) if passes > 1 else None
    options = (recipe.call, passes, average_aggregated_gradients, gradient_predivide_factor)
    _optimizer.distribute(chosen, options, lambda inner: _Distributor(inner, recipe, sums))
    vars(chosen).setdefault("register_local_var", recipe.keep_local)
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
