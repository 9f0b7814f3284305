"""Finds a plain model's optimizers, and the weights that each keeps alike on several ranks."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tntcomm._frameworks.tensors import backing
from tntcomm._names import Call
from tntcomm.keras import _private
from tntcomm.keras._private import Optimizer
from tntcomm.keras._rowwise import keeps_keras_own
from tntcomm.tf import _tape, _tf_private


class Sharer:
    """What `fit` knows of the object that stands in for a distributed optimizer's `apply`."""

    broadcasts = True  # from rank 0, when training starts

    def __init__(self, call: Call) -> None:
        self.call = call
        with tf.init_scope(), tf.device("CPU"), _tf_private.plain_variables():
            # False until the first update, before which the ranks may differ.
            self.in_step = tf.Variable(False, trainable=False, name="tntcomm_in_step")

    def is_local(self, variable: Any) -> bool:
        return False


def sharer_of(optimizer: Optimizer) -> Sharer | None:
    apply = _private.unscaled(optimizer).apply
    return apply if isinstance(apply, Sharer) else None


def held_optimizers(layer: keras.Layer) -> Iterator[Optimizer]:
    """Yield those in the layer's own attributes, as a GAN holds two."""
    for held in vars(layer).values():
        held = list(held.values()) if isinstance(held, dict) else held
        for each in held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, keras.optimizers.Optimizer):
                yield each


def optimizers_of(model: keras.Model) -> list[Optimizer]:
    """Return those that the model's `train_step` may use, without the ones inside another."""
    compiled = getattr(model, "optimizer", None)
    found = [compiled] if isinstance(compiled, keras.optimizers.Optimizer) else []
    if not keeps_keras_own(model, "train_step"):
        found += [x for layer in _private.all_layers(model) for x in held_optimizers(layer)]
    inner = {id(x) for each in found for x in _private.nested_optimizers(each) if x is not each}
    return list({id(each): each for each in found if id(each) not in inner}.values())


def settings_of(optimizer: Optimizer) -> dict[str, str]:
    """Those that no variable holds, so that no broadcast makes them alike."""
    innermost = next(_private.nested_optimizers(optimizer))
    return {
        name: repr(value) * isinstance(value, bool | int | float | str | None)
        for name, value in (vars(innermost) | {"class": type(innermost).__name__}).items()
        if name[0] != "_" and name not in ("name", "built") and not callable(value)
    }


def trained_by(optimizer: Optimizer) -> list[Any]:
    return _private.built_variables(optimizer) if optimizer.built else []


def without(variables: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    left_out = {id(backing(each)) for each in others}
    return [each for each in variables if id(backing(each)) not in left_out]


def rivals_of(model: keras.Model, sharer: Sharer) -> list[Optimizer]:
    """Return the model's optimizers that do not start from the same rank as `sharer`."""

    def is_ally(other: Sharer | None) -> bool:
        return other is not None and other.broadcasts and other.call.group == sharer.call.group

    return [each for each in optimizers_of(model) if not is_ally(sharer_of(each))]


def weights_to_share(model: keras.Model, optimizer: Optimizer, sharer: Sharer) -> list[Any]:
    """Return all the model's weights, but for those that another optimizer trains in its way."""
    theirs = [
        variable
        for rival in rivals_of(model, sharer)
        for variable in without(trained_by(rival), trained_by(optimizer))
        if variable.trainable and not _tape.is_shared_by_job(variable)
    ]
    # A layer's statistics go with its trained weights.
    for layer in _private.all_layers(model) if theirs else []:
        is_part = layer is not model and layer.trainable_weights
        if is_part and not without(layer.trainable_weights, theirs):
            theirs += layer.non_trainable_weights
    return without([*model.weights, *without(trained_by(optimizer), model.weights)], theirs)
