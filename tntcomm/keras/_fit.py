"""Has a plain model's `fit` start all ranks alike, and check after each epoch that they still are.

A `Model` does both by itself, so nothing here acts in one.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.collectives import allreduce
from tntcomm._api.group import Group
from tntcomm.keras import _drift, _hooks, _private, _sharing, _starting
from tntcomm.keras._private import Optimizer
from tntcomm.keras._sharing import Sharer, sharer_of, trained_by, without
from tntcomm.tf import _tape
from tntcomm.tf._wrapping import wrap


class GroupCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback of tntcomm's. It shows that the ranks of its group mean to train one model."""

    _group: Group | None = None
    _broadcasts = False

    def set_model(self, model: keras.Model) -> None:
        install()
        super().set_model(model)

    def _local_variables(self) -> list[Any]:
        return []

    def _before_first_step(self, has_new_variables: bool) -> None:
        """`fit` calls this when the model is built, and all callbacks have begun the batch."""

    def _before_epoch_end(self) -> None:
        """`fit` calls this before the `on_epoch_end` of any callback."""


@dataclasses.dataclass
class _Fit:
    # It is weak, so that a `fit` that ends before its first step leaves nothing due.
    callbacks: weakref.ref[keras.callbacks.CallbackList]
    has_started: bool = False


_fits = weakref.WeakKeyDictionary[keras.Model, _Fit]()
_started_models = weakref.WeakKeyDictionary[Sharer, weakref.WeakSet[keras.Model]]()


def _is_plain(model: Any) -> bool:
    is_twin = isinstance(getattr(type(model), "train_function", None), property)
    return isinstance(model, keras.Model) and not is_twin and _hooks.listener.get() is None


def _ours(callbacks: keras.callbacks.CallbackList | None) -> list[GroupCallback]:
    return [each for each in getattr(callbacks, "callbacks", ()) if isinstance(each, GroupCallback)]


def _distributed(model: keras.Model) -> list[tuple[Optimizer, Sharer]]:
    return [(x, sharer) for x in _sharing.optimizers_of(model) if (sharer := sharer_of(x))]


class _Start:
    """The broadcasts that are due before one step."""

    def __init__(self, model: keras.Model, callbacks: keras.callbacks.CallbackList | None) -> None:
        """`callbacks` is None outside `fit`, where only a model's first step counts."""
        self._model = model
        self._callbacks = [each for each in _ours(callbacks) if each._broadcasts]
        self._local = [x for each in self._callbacks for x in each._local_variables()]
        self._optimizers = [
            (optimizer, sharer)
            for optimizer, sharer in _distributed(model)
            if sharer.broadcasts
            and (callbacks is not None or model not in _started_models.get(sharer, ()))
        ]
        self._groups = [each._group for each in self._callbacks]
        self._groups += [sharer.call.group for _, sharer in self._optimizers]

    def on_any_rank(self, holds: bool) -> bool:
        """Return False if no broadcast is due."""
        for group in self._groups:
            holds = bool(allreduce(holds, "or", group=group))
        return holds and bool(self._groups)

    def broadcast(self, has_new_variables: bool, *, spares_weights: bool = False) -> None:
        """The callbacks come first, as their root need not be rank 0."""
        model = self._model
        for callback in self._callbacks:
            callback._before_first_step(has_new_variables)
        for optimizer, sharer in self._optimizers:
            _starting.build_optimizers_alike(model, [optimizer], sharer.call.group)
        copied: list[tuple[Group | None, Any]] = []
        for optimizer, sharer in self._optimizers:
            group = sharer.call.group
            done = [*self._local, *(x for its_group, x in copied if its_group == group)]
            weights = [] if spares_weights else _sharing.weights_to_share(model, optimizer, sharer)
            weights = without(weights, done)
            _starting.broadcast(model, [*weights, *optimizer.variables], 0, group)
            copied += [(group, each) for each in weights]
            _started_models.setdefault(sharer, weakref.WeakSet()).add(model)

    def step_unbuilt(self, step: Callable[[], Any]) -> Any:
        """Take a step that only running it can build, and raise if the ranks began it apart."""
        model = self._model
        self.broadcast(True, spares_weights=self.on_any_rank(_starting.has_unknown_rival(model)))
        for _, sharer in self._optimizers:
            sharer.in_step.assign(True)  # a broadcast in `apply` would hide the difference
        logs = step()
        layers = _private.all_layers(model)
        statistics = [x for each in layers if each.trainable for x in each.non_trainable_weights]
        frozen = [x for each in layers if not each.trainable for x in each.weights]
        exempt = [*self._local, *without(statistics, frozen)]
        advice = (
            "They began apart, and could not be broadcast before the first step, which creates "
            "variables and can only run eagerly. Build the model and all its optimizers first"
        )
        for callback in self._callbacks:
            _drift.check_weights(without(model.weights, exempt), callback._group, advice)
        for optimizer, sharer in self._optimizers:
            weights = _sharing.weights_to_share(model, optimizer, sharer)
            _drift.check_weights(without(weights, exempt), sharer.call.group, advice)
        return logs


class _Guard:
    """Stands in for a model's `train_function`."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._plain = model, model.train_function
        self._has_run = False

    def __call__(self, iterator: Iterator[Any]) -> Any:
        model, callbacks = self._model, None
        fit = _fits.get(model)
        # `train_on_batch` passes a generator, and its callers need not have callbacks on all ranks.
        if fit and not fit.has_started and isinstance(iterator, tf.data.Iterator):
            fit.has_started, callbacks = True, fit.callbacks()
        if (self._has_run and callbacks is None) or not _is_plain(model):
            return self._plain(iterator)
        start = _Start(model, callbacks)
        builds = start.on_any_rank(not self._has_run and _starting.needs_building(model))
        is_built = True
        if builds:
            batch = next(iterator)
            iterator = itertools.chain([batch], iterator)
            is_built = not start.on_any_rank(not _starting.build(model, batch))
        if is_built:
            start.broadcast(has_new_variables=builds)
            logs = self._plain(iterator)
        else:
            logs = start.step_unbuilt(lambda: self._plain(iterator))
        self._has_run = True
        return logs


def _guard(model: keras.Model) -> None:
    if _is_plain(model) and not isinstance(model.train_function, _Guard | None):
        model.train_function = _Guard(model)


def _check_alike(model: keras.Model, callbacks: list[GroupCallback]) -> None:
    local = [x for each in callbacks for x in each._local_variables()]
    distributed = _distributed(model)
    for optimizer, sharer in distributed:
        if shared := [x for x in without(trained_by(optimizer), local) if not sharer.is_local(x)]:
            _drift.check_rates(optimizer, sharer.call.group)
            advice = (
                f"Optimizer {optimizer.name!r} combines their gradients, so they began apart, some "
                "rank assigned them, or its settings differ. Broadcast the weights before "
                "training, and make each change to them or to the optimizer on all ranks"
            )
            _drift.check_weights(shared, sharer.call.group, advice)
    if not callbacks or distributed:
        return
    weights = without(model.trainable_weights, local)
    if any(map(_tape.has_seen, model.trainable_weights)):
        advice = (
            "A DistributedGradientTape combines their gradients, so they began apart, some rank "
            "assigned them, or the optimizer's learning rate or other settings differ. Broadcast "
            "the weights before training, and make each change on all ranks"
        )
        _drift.check_weights(list(filter(_tape.is_shared_by_job, weights)), None, advice)
    else:
        names = [each.name for each in _sharing.optimizers_of(model) if each.built]
        advice = (
            f"{type(callbacks[0]).__name__} is for ranks that train one model, but optimizer "
            f"{' and '.join(map(repr, names))} is not distributed. Wrap it in DistributedOptimizer "
            "whenever you compile, and load a saved model with tntcomm.keras.load_model or "
            "Horovod's load_model"
        )
        groups = [each._group or Group() for each in callbacks]
        _drift.check_weights(weights, min(groups, key=lambda group: group.size), advice)


def _make_train_function(plain: Any, model: keras.Model, *arguments: Any, **keywords: Any) -> Any:
    result = plain(model, *arguments, **keywords)
    _guard(model)
    return result


def _on_train_begin(plain: Any, callbacks: Any, *arguments: Any, **keywords: Any) -> None:
    plain(callbacks, *arguments, **keywords)
    if _is_plain(model := callbacks.model):
        _fits[model] = _Fit(weakref.ref(callbacks))
        _guard(model)  # its class may have a `make_train_function` of its own


def _on_epoch_end(plain: Any, callbacks: Any, *arguments: Any, **keywords: Any) -> None:
    model = callbacks.model
    fit = _fits.get(model) if _is_plain(model) else None
    if fit and fit.has_started and fit.callbacks() is callbacks:
        _check_alike(model, _ours(callbacks))
        for callback in _ours(callbacks):
            callback._before_epoch_end()
    plain(callbacks, *arguments, **keywords)


def install() -> None:
    wrap(keras.Model, "make_train_function", _make_train_function)
    wrap(keras.callbacks.CallbackList, "on_train_begin", _on_train_begin)
    wrap(keras.callbacks.CallbackList, "on_epoch_end", _on_epoch_end)
