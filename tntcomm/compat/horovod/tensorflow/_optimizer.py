"""Horovod's optimizer. Unlike tntcomm's own it broadcasts nothing, as the root is the user's."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from tntcomm._frameworks.tensors import backing
from tntcomm.compat.horovod._process_sets import ProcessSet, global_process_set
from tntcomm.compat.horovod.tensorflow._options import Average, Compression, ReduceOp
from tntcomm.compat.horovod.tensorflow._recipe import Recipe
from tntcomm.keras import _copying, _optimizer, _private
from tntcomm.keras._optimizer import Apply
from tntcomm.keras._private import Optimizer
from tntcomm.tf import _tf_private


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


class _Refusal:
    """Raises when a copy is set up, and before a pickle is written that could not be loaded."""

    def __call__(self, copy: Optimizer | None = None) -> NoReturn:
        raise TypeError(
            "an optimizer with local variables cannot be copied, as its copy would average them; "
            "wrap a new optimizer and register them with that, or save a .keras file"
        )

    __reduce__ = __call__


class _Distributor(_optimizer.Distributor):
    broadcasts = False

    def __init__(self, optimizer: Optimizer, recipe: Recipe, passes: int, averages: bool) -> None:
        super().__init__(optimizer, recipe.call)
        self._recipe = recipe.for_another()
        vars(optimizer)["register_local_var"] = self._keep_local
        self._sums = _Accumulator(passes, averages=averages) if passes > 1 else None

    def _keep_local(self, variable: Any) -> None:
        self._recipe.keep_local(variable)
        _copying.remember(self._optimizer, _copying.Setup(_Refusal(), None))

    def is_local(self, variable: Any) -> bool:
        return self._recipe.is_local(variable)

    def update(
        self, outermost: Optimizer, apply: Apply, grads: Sequence[Any], variables: Any
    ) -> Any:
        variables = _optimizer.variables_to_update(outermost, grads, variables)
        if variables is None or len(grads) != len(variables):
            return apply(grads, variables)  # it does nothing, or explains

        def update_with(own: Sequence[Any]) -> Any:
            if not all(map(self.is_local, variables)):
                self.check_rates(outermost)
                self.in_step.assign(True)
            return _optimizer.apply_combined(
                self.call,
                outermost,
                lambda combined, _: apply(self._recipe.after(combined, own, variables), variables),
                self._recipe.before(own),
                variables,
                is_local=self.is_local,
            )

        if self._sums is None:
            return update_with(grads)
        return self._sums.add(outermost, grads, variables, update_with)


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """As the Keras module's `DistributedOptimizer`, with the arguments in another order."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise NotImplementedError(
            "tntcomm cannot wrap an optimizer of TF1; give it one of Keras 3, or call allreduce on "
            "the gradients between compute_gradients and apply_gradients"
        )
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
    make = functools.partial(
        _Distributor, recipe=recipe, passes=passes, averages=average_aggregated_gradients
    )
    options = (recipe.call, passes, average_aggregated_gradients, gradient_predivide_factor)
    _optimizer.distribute(chosen, options, make)
    vars(chosen)["register_local_var"] = _private.unscaled(chosen).register_local_var
    return chosen
