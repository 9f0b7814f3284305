"""Builds a plain model before its first step, and copies one rank's weights to the others."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object
from tntcomm.keras import _private, _sharing
from tntcomm.keras._private import Optimizer
from tntcomm.tf import broadcast_variables


def _unbuilt_layers(model: keras.Model) -> list[keras.Layer]:
    """A model that has a step of its own, but no `call`, is never built itself."""
    is_called = type(model).call is not keras.Model.call
    return [x for x in _private.all_layers(model) if not x.built and (is_called or x is not model)]


def has_unknown_rival(model: keras.Model) -> bool:
    """Whether a weight that must not be broadcast may yet turn out to have another optimizer."""
    sharers = filter(None, map(_sharing.sharer_of, _sharing.optimizers_of(model)))
    rivals = [x for each in sharers if each.broadcasts for x in _sharing.rivals_of(model, each)]
    if model.run_eagerly and type(model.optimizer) is keras.optimizers.RMSprop:
        # `compile` adds this one by default, and a GAN never uses it. An eager step is spared the
        # trace that would show so.
        rivals = [each for each in rivals if each is not model.optimizer]
    return not all(each.built for each in rivals)


def needs_building(model: keras.Model) -> bool:
    return bool(_unbuilt_layers(model)) or has_unknown_rival(model)


def _call(model: keras.Model, batch: Any) -> None:
    unbuilt = _unbuilt_layers(model)
    model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)
    for layer in unbuilt:
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()


def _trace(model: keras.Model, batch: Any) -> None:
    """The trace is dropped, as it holds what some layers derive from this rank's weights."""
    step = tf.function(
        lambda data: model.train_step(data), autograph=False, jit_compile=model.jit_compile
    )
    step.get_concrete_function(batch)


def build(model: keras.Model, batch: Any) -> bool:
    """Create the variables that a step on `batch` would. Return False if some may be missing."""
    batch = keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )
    if not model.run_eagerly:
        _trace(model, batch)
        return True
    # A step that runs eagerly may defy both attempts. If it is faulty, it raises when it runs.
    with contextlib.suppress(Exception):
        _call(model, batch)
    if not needs_building(model):
        return True
    with contextlib.suppress(Exception):
        _trace(model, batch)
        return True
    return False


def build_optimizers_alike(
    model: keras.Model,
    optimizers: Sequence[Optimizer],
    group: Group | None,
    build_one: Callable[[Optimizer, list[Any]], None] = _private.build,
) -> None:
    """Build those that some rank has built, as the root may have from a checkpoint."""
    weights = model.weights
    places = {id(weight): place for place, weight in enumerate(weights)}
    own = [[places.get(id(x)) for x in _sharing.trained_by(each)] for each in optimizers]
    for theirs in allgather_object(own, group=group):
        # If the ranks' models differ, the broadcast that follows shows how.
        for optimizer, trained in zip(optimizers, theirs, strict=False):
            if trained and all(place in range(len(weights)) for place in trained):
                build_one(optimizer, [weights[place] for place in trained])


def broadcast(model: keras.Model, variables: list[Any], root: int, group: Group | None) -> None:
    broadcast_variables(variables, root, group=group)
    refresh_normalizations(model)


def refresh_normalizations(model: keras.Model) -> None:
    for layer in _private.all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()  # it computes with copies of its weights
