"""Makes a Keras optimizer combine the ranks' gradients before it applies them."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm._names import Call
from tntcomm.keras import _copying, _drift, _fit, _hooks, _jit, _normalization, _private
from tntcomm.keras._private import Optimizer
from tntcomm.keras._sharing import Sharer
from tntcomm.tf import _gating, _gradients, _tf_private, broadcast_variables
from tntcomm.tf._gradients import Undecided
from tntcomm.tf._wrapping import definers, is_keras_own, wrap

Apply = Callable[[Sequence[Any], Sequence[Any]], Any]

# The optimizers whose LossScaleOptimizer has looked for overflows, and is still in its `apply`.
_checked_for_overflow = weakref.WeakSet[Optimizer]()


def _gate(
    combined: Undecided, shape: tf.TensorShape, gradient: Any, update: _gating.Update
) -> None:
    """Update as a rank would that knew the gradient's kind; not at all if it is absent."""
    if isinstance(gradient, tf.IndexedSlices):
        dense = _gating.branch(update, lambda: tf.ensure_shape(gradient.values, shape))
        tf.cond(
            combined.is_dense, dense, lambda: _gating.when(combined.is_sparse, gradient, update)
        )
    else:
        _gating.when(combined.is_dense | combined.is_sparse, gradient, update)


def variables_to_update(optimizer: Optimizer, grads: Sequence[Any], given: Any) -> Any:
    """Read `apply`'s arguments, and build the optimizer. Return None if they do not tell."""
    if given is None:
        return _private.built_variables(optimizer) if optimizer.built else None
    variables = list(given)
    if len(grads):
        _private.build(optimizer, variables)
    return variables


def apply_combined(
    call: Call,
    outermost: Optimizer,
    apply: Apply,
    grads: Sequence[Any],
    variables: Any,
    distributor: "Distributor | None" = None,
    is_local: Callable[[Any], bool] = lambda variable: False,
) -> Any:
    """Combine the ranks' gradients and apply them. A distributor also keeps the ranks in step.

    `apply` gets None for the gradient of a local variable.
    """
    if outermost in _checked_for_overflow:  # a rank that found one would not have come here
        raise _tf_private.bypassed("LossScaleOptimizer.apply")
    variables = variables_to_update(outermost, grads, variables)
    if variables is None or len(grads) == 0:
        return apply(grads, variables)  # it does nothing, or explains
    shared = [None if is_local(variable) else variable for variable in variables]
    combined, kinds_differ = _gradients.combine(call, list(grads), shared)
    if distributor:
        # After the gradients have started on their way, or they would wait for the backward pass.
        distributor.broadcast_if(~distributor.in_step.read_value(), outermost)
    gates: dict[int, _gating.Gate] = {
        id(tensors.backing(variable)): functools.partial(_gate, gradient, variable.shape)
        for gradient, variable in zip(combined, variables, strict=True)
        if isinstance(gradient, Undecided)
        and not getattr(variable, "overwrite_with_gradient", False)  # it takes no update step
    }
    gradients = [each.slices if isinstance(each, Undecided) else each for each in combined]
    with _gating.gating(gates):
        result = apply(gradients, variables)
    if distributor and _tf_private.in_xla():
        # The ranks then compiled different programs, which XLA may have made round differently.
        distributor.broadcast_if(kinds_differ(), outermost)
    return result


def apply_alike(
    optimizer: Optimizer, group: Group, apply: Apply, grads: Sequence[Any], variables: Any
) -> Any:
    """Apply gradients that all ranks share. If the optimizer draws noise, rank 0's counts."""
    parts = _private.nested_optimizers(optimizer)
    if group.size == 1 or all(type(each).__module__.startswith("keras.") for each in parts):
        return apply(grads, variables)
    with _tf_private.noting_ops() as names:
        result = apply(grads, variables)
    if any(map(_tf_private.DRAW.fullmatch, names)):
        broadcast_variables(variables or _private.built_variables(optimizer), group=group)
    return result


class Distributor(Sharer):
    """Stands in for one optimizer's `apply`.

    It is an attribute of the instance, whose class stays Keras's own, so a saved model opens
    without tntcomm.
    """

    def __init__(self, optimizer: Optimizer, call: Call) -> None:
        super().__init__(call)
        self.options: Any = None  # all that it was made from
        self.is_of_copy = False  # so the user has not chosen these options for it, and may yet
        self._optimizer = optimizer
        self.is_applying = False  # the gradients are combined, perhaps by an outer optimizer

    def __call__(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None
    ) -> Any:
        apply = functools.partial(type(self._optimizer).apply, self._optimizer)
        return self.apply_as(self._optimizer, apply, grads, trainable_variables)

    def apply_as(
        self, outermost: Optimizer, apply: Apply, grads: Sequence[Any], variables: Any
    ) -> Any:
        if self.is_applying or _hooks.step.get():  # a `Model` combines them itself
            return apply(grads, variables)
        self.is_applying = True
        try:
            return self.update(outermost, apply, grads, variables)
        finally:
            self.is_applying = False

    def update(
        self, outermost: Optimizer, apply: Apply, grads: Sequence[Any], variables: Any
    ) -> Any:
        variables = variables_to_update(outermost, grads, variables)
        if len(grads):
            self.check_rates(outermost)
        return apply_combined(self.call, outermost, apply, grads, variables, self)

    def check_rates(self, outermost: Optimizer) -> None:
        """The first update is exempt, as a broadcast during or after it may set the rates."""
        _drift.check_rates(outermost, self.call.group, self.in_step.read_value())

    def broadcast_if(self, condition: tf.Tensor, outermost: Optimizer) -> None:
        def broadcast() -> None:
            variables = [*_private.built_variables(outermost), *outermost.variables]
            broadcast_variables(variables, group=self.call.group)
            self.in_step.assign(True)

        tf.cond(condition, broadcast, lambda: None)


def distributor_of(optimizer: Optimizer) -> Distributor | None:
    apply = _private.unscaled(optimizer).apply
    return apply if isinstance(apply, Distributor) else None


def compression_for_model(optimizer: Optimizer) -> str | None:
    """That is all that a `Model` takes from an optimizer that is already distributed."""
    distributor = distributor_of(optimizer)
    if distributor and distributor.call.op != "mean":
        raise ValueError(
            "Model gives the one-process result, so its optimizer cannot have op='sum'"
        )
    return distributor.call.compression if distributor else None


def _apply_scaled(
    plain: Any, optimizer: Optimizer, grads: Any, trainable_variables: Any = None
) -> Any:
    """Combine gradients before a LossScaleOptimizer looks for overflows.

    It skips its inner optimizer on a rank that overflowed. `compile` adds one by itself, which
    only its class can reach. Around any other optimizer it works as before.
    """
    distributor, apply = distributor_of(optimizer), functools.partial(plain, optimizer)
    try:
        if distributor is None:
            return apply(grads, trainable_variables)
        return distributor.apply_as(optimizer, apply, grads, trainable_variables)
    finally:
        _checked_for_overflow.discard(optimizer.inner_optimizer)


def _check_finite(plain: Any, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
    _checked_for_overflow.add(optimizer.inner_optimizer)
    return plain(optimizer, *arguments, **keywords)


def _update_step(plain: Any, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
    combiner = _hooks.step.get() or distributor_of(optimizer)
    if combiner and not combiner.is_applying:
        raise _tf_private.bypassed("Optimizer.apply")
    return plain(optimizer, *arguments, **keywords)


def install() -> None:
    """`check_finite` and `update_step` are wrapped only to see that they are called by `apply`."""
    wrap(keras.optimizers.LossScaleOptimizer, "apply", _apply_scaled)
    wrap(keras.optimizers.LossScaleOptimizer, "check_finite", _check_finite)
    for kind in definers(keras.optimizers.Optimizer, "update_step"):
        if is_keras_own(kind, "update_step"):
            wrap(kind, "update_step", _update_step)


def optimizer_of(given: Any) -> Optimizer:
    optimizer = keras.optimizers.get(given) if isinstance(given, str) else given
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"optimizer must be a Keras 3 optimizer or its name, not {given!r}")
    return optimizer


def distribute(
    optimizer: Optimizer,
    options: Any,
    make: Callable[[Optimizer], Distributor],
    is_copy: bool = False,
) -> None:
    """`make` also serves the optimizer's copies, and is pickled with them."""
    earlier = distributor_of(optimizer)
    if earlier and earlier.options == options:
        return
    if earlier and not earlier.is_of_copy:
        raise ValueError("this optimizer is already distributed, with other arguments")
    install()
    _jit.install()
    _fit.install()
    inner = _private.unscaled(optimizer)
    vars(inner)["apply"] = distributor = make(inner)
    distributor.options, distributor.is_of_copy = options, is_copy
    repeat = functools.partial(distribute, options=options, make=make, is_copy=True)
    _copying.remember(inner, _copying.Setup(repeat, distributor.call.group))


def DistributedOptimizer(
    optimizer: Optimizer | str,
    *,
    op: str = "mean",
    compression: str | None = None,
    group: Group | None = None,
) -> Optimizer:
    """Make `optimizer` apply the gradients of the whole group, and return it.

    The optimizer itself is changed, and keeps its class and state. Gradients are combined before
    loss scaling, clipping and accumulation see them. Each `fit` starts from rank 0's weights and
    optimizer state. Ranks whose learning rates differ get an error. A copy is distributed too.

    Args:
        optimizer: Any Keras optimizer, or its name.
        op: "mean" or "sum".
        compression: "fp16" or "bf16" sends dense gradients as 16-bit floats.
        group: The ranks that take part; by default, the whole job.
    """
    call = _gradients.reduction(op, compression, group)
    chosen = optimizer_of(optimizer)
    distribute(chosen, call, functools.partial(Distributor, call=call))
    return chosen


def load_model(
    path: str | os.PathLike[str],
    *,
    custom_objects: dict[str, Any] | None = None,
    op: str = "mean",
    compression: str | None = None,
    group: Group | None = None,
) -> keras.Model:
    """Load a `.keras` file on this rank, and make its optimizer a `DistributedOptimizer`.

    The file holds a plain optimizer, so give `op`, `compression` and `group` again. Its
    synchronized batch normalisations communicate again too.
    """
    model = keras.saving.load_model(path, custom_objects=custom_objects)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, op=op, compression=compression, group=group)
    _normalization.join(model, group)
    return model
