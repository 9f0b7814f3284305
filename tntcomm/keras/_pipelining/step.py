"""One partition's part in a step: its schedule, unrolled into one traced function."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tntcomm._frameworks import tensors
from tntcomm.keras import _batches, _hooks, _private
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._pipelining import private, schedule
from tntcomm.keras._pipelining.optimizers import OwnPart
from tntcomm.keras._pipelining.schedule import Action, Work
from tntcomm.keras._pipelining.stage import Pass, Stage
from tntcomm.keras._pipelining.weighing import Divisors, MicroWeights
from tntcomm.keras._sharding import Share
from tntcomm.keras._tally import Tally, average
from tntcomm.keras._weighing import StepWeights, weighted
from tntcomm.keras._wrapping import expecting
from tntcomm.tf import _tf_private


def _add(total: Any, gradient: Any) -> Any:
    if total is None or gradient is None:
        return gradient if total is None else total
    if isinstance(total, tf.IndexedSlices) and isinstance(gradient, tf.IndexedSlices):
        values = tf.concat([total.values, gradient.values], 0)
        indices = tf.concat([total.indices, gradient.indices], 0)
        return tf.IndexedSlices(values, indices, total.dense_shape)
    return tf.convert_to_tensor(total) + tf.convert_to_tensor(gradient)


class _Sweep:
    """One run through the schedule. Each action returns the tensors that the next must wait for."""

    def __init__(self, step: "PipelineStep", data: Any, count: int) -> None:
        self._step, self._data, self._count = step, data, count
        divisors = Divisors(step.model, step.stage.dry_run, step.weights, data)
        self._divisors = divisors if count > 1 else None
        self._passes: dict[int, Pass] = {}
        self.gradients: list[Any] = [None] * len(step.variables)
        self.outputs: list[Any] = []

    def perform(self, actions: list[Action]) -> None:
        methods: dict[Work, Callable[[int], Any]] = {
            Work.FORWARD: self._forward,
            Work.BACKWARD: self._backward,
            Work.FINISH_FORWARD: lambda index: self._finish(self._passes[index].sending),
            Work.FINISH_BACKWARD: lambda index: self._finish(self._passes[index].returning),
        }
        # Left to itself, TensorFlow would run all the forward passes that it can at once.
        earlier: list[Any] = []
        for work, index in actions:
            with tf.control_dependencies(earlier):
                done = methods[work](index)
            earlier = _batches.leaves(tf.nest.flatten(done, expand_composites=True)) or earlier

    def _finish(self, messages: list[Any]) -> None:
        while messages:
            messages.pop(0)()

    def _forward(self, index: int) -> Any:
        step, stage = self._step, self._step.stage
        data = _batches.piece(self._data, index, self._count)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        rows = _batches.rows_of(data)
        weights = MicroWeights(step.weights, rows, self._divisors)
        current = self._passes[index] = stage.begin(x)
        with _hooks.setting(_hooks.step, _hooks.Step(step.model, weights)):
            with current.tape if step.optimizer else contextlib.nullcontext():
                if step.optimizer:
                    current.tape.watch(current.received)
                added = stage.compute(current, training=step.optimizer is not None)
                outputs = stage.outputs(current) if stage.is_last else None
                if step.name != "predict_step":
                    self._score(current, weights, added, (x, y, outputs, sample_weight))
            stage.send(current)
            if stage.is_last and step.name != "predict_step":
                step.model.compute_metrics(x, y, outputs, sample_weight=sample_weight)
        current.values, current.masks = {}, {}
        if step.name == "predict_step":
            self.outputs.append(outputs)
        return current.sent, outputs

    def _score(self, current: Pass, weights: MicroWeights, added: list[Any], given: Any) -> None:
        """Each partition adds its own layers' losses; the last alone counts the samples."""
        model, is_last = self._step.model, self._step.stage.is_last
        terms = [tf.cast(tf.reduce_sum(loss), keras.config.floatx()) for loss in added]
        if is_last:
            weights.predictions = given[2]
            with expecting(*_hooks.calls_for_loss(model)):
                terms.append(private.compiled_loss(model, *given))
            weights.predictions = None
        if not terms:
            return
        loss, tracker = sum(terms[1:], terms[0]), _private.loss_tracker(model)
        if is_last:
            tracker.update_state(loss, sample_weight=weights.rows())
        else:
            tracker.total.assign_add(weighted(loss, weights.rows()))
        if self._step.optimizer:
            current.objective = model.optimizer.scale_loss(weighted(loss, weights.share()))

    def _backward(self, index: int) -> Any:
        current = self._passes[index]
        gradients = self._step.stage.backward(
            current, [*map(tensors.backing, self._step.variables)]
        )
        self.gradients = list(map(_add, self.gradients, gradients))
        current.sent, current.received = {}, {}
        return self.gradients


class PipelineStep:
    """A "train_step" returns logs, as does a "test_step"; a "predict_step" the outputs or None."""

    def __init__(
        self,
        model: keras.Model,
        name: str,
        stage: Stage,
        groups: StepGroups,
        micro_batches: int,
        variables: list[Any],
    ) -> None:
        """`variables` are those that this partition trains."""
        self.model, self.name, self.stage, self.variables = model, name, stage, variables
        self.weights, self._group = StepWeights(groups.peers), groups.whole
        self._micro_batches, self.optimizer = micro_batches, None
        if name == "train_step":
            self.optimizer = OwnPart(model.optimizer, set(map(id, variables)), groups)
        self._function: Any = self._run
        if not model.run_eagerly:
            self._function = tf.function(self._run, autograph=False, reduce_retracing=True)

    def _arguments(self, share: Share) -> tuple[Any, int]:
        """No micro-batch is empty, and every replica has as many."""
        return share.data, min(self._micro_batches, *filter(None, share.rows))

    def build(self, share: Share) -> None:
        if not self.model.run_eagerly:
            self._function.get_concrete_function(*self._arguments(share))

    def __call__(self, share: Share) -> Any:
        self.weights.set_rows(share.own_rows, sum(share.rows))
        result = self._function(*self._arguments(share))
        if self.name == "predict_step":
            _batches.check_outputs(result, share.data)
        return result

    def _run(self, data: Any, count: int) -> Any:
        _tf_private.shift_graph_seed(self._group.rank)
        sweep = _Sweep(self, data, count)
        if self.name == "predict_step":
            sweep.perform(schedule.inference(count))
            return _batches.join(sweep.outputs)
        tally, assigned = Tally(self.model, self.weights, self._group), set()
        with _hooks.setting(_hooks.listener, lambda variable: assigned.add(id(variable))):
            place = self.stage.place
            sweep.perform(
                schedule.training(*place, count) if self.optimizer else schedule.inference(count)
            )
        if self.optimizer:
            self.optimizer.apply(sweep.gradients, self.variables)
        if self.weights.group.size > 1:
            average(self.model, assigned, self.weights)
        tally.merge()
        return self.model.get_metrics_result()
