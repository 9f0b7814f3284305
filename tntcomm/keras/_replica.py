"""One rank's part in data-parallel steps: it holds the whole model, and a share of each batch."""

from typing import Any

import keras
import tensorflow as tf

from tntcomm._collectives import allgather
from tntcomm._group import Group
from tntcomm._objects import allgather_object
from tntcomm.keras import _batches, _hooks, _normalization, _private
from tntcomm.keras._dealer import Share
from tntcomm.keras._state import State
from tntcomm.keras._steps import Step
from tntcomm.keras._tally import metric_variables
from tntcomm.keras._together import together
from tntcomm.keras._weighing import Weights


def _join(own: Any, group: Group) -> Any:
    if isinstance(own, tf.Tensor) and own.dtype != tf.string:
        return allgather(own, group=group)
    return _private.concat(allgather_object(own, group=group))


class Replica:
    def __init__(self, model: keras.Model, group: Group) -> None:
        self.model, self.group, self.state = model, group, State(model, group)
        self._weights = Weights(group)
        self._steps: dict[str, Step] = {}
        self._compiled: tuple[Any, ...] = ()
        self._aligned_for: set[str] = set()
        self.own_metrics: dict[int, tf.Tensor] | None = None  # kept only while it is a dict
        _hooks.install()
        _normalization.adopt(model)
        if self.state.is_built_alike():
            self.state.align(with_optimizers=False)

    def align_soon(self) -> None:
        """Before the next step, by when every variable exists."""
        self._aligned_for.clear()

    def _step(self, name: str) -> Step:
        model = self.model
        compiled = (_private.compilation(model), model.run_eagerly, model.jit_compile)
        if compiled != self._compiled:
            self._compiled = compiled
            self._steps.clear()
            self.state.used_optimizers.clear()
            self.align_soon()
        if name not in self._steps:
            self._steps[name] = Step(model, name, self._weights, self.state)
        return self._steps[name]

    def _align_for(self, name: str, build: Any) -> None:
        if name not in self._aligned_for:
            together(self.group, build)
            self.state.align(with_optimizers=name == "train_step")
            self._aligned_for.add(name)

    def run(self, name: str, share: Share) -> Any:
        """Take a "train_step" or a "test_step", and return its logs."""
        step = self._step(name)
        self._align_for(name, lambda: step.build(share))
        logs, added = step(share)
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
        return {name: x if x.shape.rank else float(x) for name, x in results.items()}

    def predict(self, share: Share) -> Any:
        """Return the whole batch's outputs."""
        model = self.model
        model.make_predict_function()

        def build() -> None:
            if not all(layer.built for layer in _private.all_layers(model)):
                model.predict_function([share.data])

        self._align_for("predict_step", build)
        outputs = model.predict_function([share.data])
        given = int(_batches.rows_of(_batches.leaves(share.data)[0]))
        for leaf in _batches.leaves(outputs):
            if not leaf.shape.rank or (given and int(_batches.rows_of(leaf)) % given):
                raise ValueError(
                    f"an output of shape {leaf.shape} for {given} samples cannot be joined over "
                    "the ranks; use model.local.predict"
                )
        if not share.rows[self.group.rank]:
            outputs = _batches.take(outputs, 0, 0)
        return tf.nest.map_structure(lambda x: x if x is None else _join(x, self.group), outputs)
