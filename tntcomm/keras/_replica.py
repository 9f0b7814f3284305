"""One rank's part in data-parallel steps: it holds the whole model, and a share of each batch."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.collectives import allgather, allreduce
from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object
from tntcomm._errors import CommTimeoutError, PeerLostError
from tntcomm.keras import (
    _batches,
    _checking,
    _hooks,
    _joining,
    _normalization,
    _private,
    _rowwise,
    _together,
)
from tntcomm.keras._groups import step_groups_of
from tntcomm.keras._sharding import Share
from tntcomm.keras._state import State
from tntcomm.keras._steps import Prediction, Step
from tntcomm.keras._tally import metric_variables
from tntcomm.tf._errors import stands_for


def _join(own: Any, group: Group) -> Any:
    if isinstance(own, tf.Tensor) and own.dtype != tf.string:
        return allgather(own, group=group)
    return _private.concat(allgather_object(own, group=group))


class Replica:
    """Its steps are named "train_step", "test_step" and "predict_step"."""

    def __init__(
        self, model: keras.Model, group: Group, partitions: int = 1, *, exact: bool
    ) -> None:
        self.exact = exact and group.size > 1  # one rank is so as it stands
        self.model, self.group, self.groups = model, group, step_groups_of(group, partitions)
        self.state = self._new_state()
        self._steps: dict[str, Any] = {}
        self._traced_for: tuple[Any, ...] = ()
        self._plain_functions: dict[str, Any] = {}
        self._aligned_for: set[str] = set()
        self._taken = collections.Counter[str]()  # that each step has taken, if it is checked
        self._is_known: dict[str, bool] = {}  # whether each step so far needs no check
        self.own_metrics: dict[int, tf.Tensor] | None = None  # kept only while it is a dict
        _hooks.install()
        _normalization.adopt(model)
        if self.state.is_built_alike():
            self.state.align_weights()

    def _new_state(self) -> State:
        return State(self.model, self.group)

    def _new_step(self, name: str, share: Share) -> Any:
        if name == "predict_step":
            return Prediction(self.model)
        model, peers = self.model, self.groups.peers
        return Step(model, name, peers, self.state, exact=self.exact, eager=model.run_eagerly)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around each of the user's collective calls."""
        self.groups.follow_timeout(self.group)
        yield

    def together(self, action: Callable[[], Any]) -> dict[int, Any]:
        """For an action that may use all of the model."""
        return _together.together(self.group, action)

    def align_soon(self) -> None:
        """Before the next step, by when every variable exists."""
        self._aligned_for.clear()

    def check_soon(self) -> None:
        """Before the next training step, as the user may have changed what it reads."""
        self._taken.pop("train_step", None)

    def _step(self, name: str, share: Share) -> Any:
        # `make_train_function(force=True)` asks for a new trace.
        plain = getattr(self.model, name.replace("step", "function"))
        if plain is not None and plain is not self._plain_functions.get(name):
            self._plain_functions[name] = plain
            self._steps.pop(name, None)
        if name not in self._steps:
            if name != "predict_step":
                _hooks.check_assignments()
            self._steps[name] = self._new_step(name, share)
        return self._steps[name]

    def _prepare(self, name: str, share: Share) -> None:
        model, state = self.model, self.state
        traced_for = (_private.loss_tracker(model), model.run_eagerly, self.groups.whole)
        if traced_for != self._traced_for:
            self._traced_for = traced_for
            self._steps.clear()
            self._is_known.clear()
            self._taken.clear()
            state.used_optimizers.clear()
            self.align_soon()
        if name not in self._aligned_for:
            self._align(name, share)
        if not self._is_known[name] and sum(share.rows) > 1:
            # Again and again, as a term of the loss may be off at first.
            if str(self._taken[name] + 1).rstrip("0") == "1":
                self._check(name, share)
            self._taken[name] += 1

    def _check(self, name: str, share: Share) -> None:
        self._jointly(lambda: _checking.check(self._step(name, share), share, self.groups))

    def _align(self, name: str, share: Share) -> None:
        model, state = self.model, self.state
        is_first = name not in self._is_known
        if is_first:
            if self.exact:
                _together.together(self.group, lambda: _checking.check_layers(model))
            state.check_settings(with_optimizers=name == "train_step")
        # Before tracing too, as a trace holds what some layers derive from their weights.
        is_aligned, known = state.is_built_alike(), len(model.weights)
        if is_aligned:
            state.align_weights()
        _together.together(self.group, lambda: self._step(name, share).build(share))
        if not (is_aligned and known == len(model.weights)):
            state.align_weights()
        if name == "train_step":
            state.align_optimizers()
        if is_first:
            is_known = not self.exact or _rowwise.is_known_step(model, name)
            self._is_known[name] = allreduce(is_known, "and", group=self.group)
        self._aligned_for.add(name)

    def _take(self, name: str, share: Share) -> Any:
        return self._jointly(lambda: self._step(name, share)(share))

    def _jointly(self, action: Callable[[], Any]) -> Any:
        """If an action in the steps' groups fails on any rank, all raise, and may then go on."""
        result, error = _together.attempt(action)
        if error is not None:
            error = _joining.explained(error) if self.exact else error
            self.groups.leave()
            if stands_for(error, CommTimeoutError):
                raise error
        if allreduce(error is not None, "or", group=self.group):
            self.groups.leave()
            self.groups.open(self.group)
            is_echo = stands_for(error, PeerLostError)
            _together.report(self.group, None, None if is_echo else error)
            _together.report(self.group, None, error)
        return result

    def run(self, name: str, share: Share) -> Any:
        """Take a training or a test step, and return its logs."""
        self._prepare(name, share)
        logs, added = self._take(name, share)
        if self.own_metrics is not None:
            self.own_metrics = {key: self.own_metrics.get(key, 0) + x for key, x in added.items()}
        return logs

    def own_logs(self) -> dict[str, Any]:
        """The metrics of this rank's samples alone."""
        own = self.own_metrics or {}
        mapping = [
            (variable, tf.cast(own[key], variable.dtype))
            for key, variable in metric_variables(self.model).items()
            if key in own
        ]
        with keras.StatelessScope(mapping):
            results = self.model.get_metrics_result()
        return {name: x if np.ndim(x) else float(x) for name, x in results.items()}

    def predict(self, share: Share) -> Any:
        """Return the whole batch's outputs."""
        self._prepare("predict_step", share)
        outputs = self._take("predict_step", share)
        if not share.own_rows:
            outputs = _batches.take(outputs, 0, 0)
        return tf.nest.map_structure(lambda x: x if x is None else _join(x, self.group), outputs)
