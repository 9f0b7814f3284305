"""One partition's part in a step: its schedule, unrolled into one traced function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tntcomm._frameworks import tensors
from tntcomm.keras import _batches, _hooks, _private, _rowwise
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._pipelining import private, schedule
from tntcomm.keras._pipelining.optimizers import OwnPart
from tntcomm.keras._pipelining.schedule import Action, Work
from tntcomm.keras._pipelining.stage import Pass, Stage, floats
from tntcomm.keras._pipelining.weighing import Divisors, MicroWeights
from tntcomm.keras._sharding import Share
from tntcomm.keras._tally import Tally, average
from tntcomm.keras._weighing import StepWeights, Weights, weighted
from tntcomm.tf import _tf_private
from tntcomm.tf._wrapping import expecting


def _add(total: Any, gradient: Any) -> Any:
    if total is None or gradient is None:
        return gradient if total is None else total
    if isinstance(total, tf.IndexedSlices) and isinstance(gradient, tf.IndexedSlices):
        values = tf.concat([total.values, gradient.values], 0)
        indices = tf.concat([total.indices, gradient.indices], 0)
        return tf.IndexedSlices(values, indices, total.dense_shape)
    return tf.convert_to_tensor(total) + tf.convert_to_tensor(gradient)


class Plan(NamedTuple):
    micro_batches: int
    exact: bool
    variables: list[Any]  # those that this partition trains
    unused: set[int]  # the ids of the weights that no loss depends on


def _concat(pieces: list[Any]) -> Any:
    """Join the micro-batches' outputs, with their masks and logits."""

    def join(*leaves: Any) -> Any:
        attached = _batches.join([_private.attached(leaf) for leaf in leaves])
        return _private.attach(_private.concat(leaves), attached)

    return keras.tree.map_structure(join, *pieces)


class _Sweep:
    """One run through the schedule. Each action returns the tensors that the next must wait for."""

    def __init__(self, step: "PipelineStep", data: Any, count: int) -> None:
        self._step, self._data, self._count = step, data, count
        divisors = Divisors(step.model, step.stage.dry_run, step.weights, data)
        self._divisors = divisors if count > 1 else None
        self._passes: dict[int, Pass] = {}
        self.gradients: list[Any] = [None] * len(step.plan.variables)
        self.outputs: list[Any] = []  # of each micro-batch, if they are needed together
        self.assigned: set[int] = set()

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

    def _note(self, weights: MicroWeights, variable: Any) -> None:
        self.assigned.add(id(variable))
        if any(variable is weight for weight in self._step.model.weights):
            weights.require_whole_share(f"the layer that assigns {variable.path!r}")

    def _forward(self, index: int) -> Any:
        step, stage = self._step, self._step.stage
        data = _batches.piece(self._data, index, self._count)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        weights = MicroWeights(
            step.weights, _batches.rows_of(data), self._divisors, exact=step.exact
        )
        current = self._passes[index] = stage.begin(x)
        scores = step.name != "predict_step"
        micro_step = _hooks.Step(step.model, step.name, weights, exact=step.exact)
        note = functools.partial(self._note, weights) if scores else None
        with _hooks.setting(_hooks.step, micro_step), _hooks.setting(_hooks.listener, note):
            with current.tape if step.optimizer else contextlib.nullcontext():
                if step.optimizer:
                    current.tape.watch(current.received)
                added = stage.compute(current, training=step.optimizer is not None)
                outputs = stage.outputs(current) if stage.is_last else None
                terms = [tf.cast(tf.reduce_sum(loss), keras.config.floatx()) for loss in added]
                if scores and stage.is_last and not step.pools_loss:
                    weights.predictions = outputs
                    terms.append(self._loss(x, y, outputs, sample_weight))
                    weights.predictions = None
                if scores and terms:
                    current.objective = self._score(weights, terms, counts=not step.pools_loss)
            stage.send(current)
            if scores and stage.is_last and not step.pools_metrics:
                step.model.compute_metrics(x, y, outputs, sample_weight=sample_weight)
        current.values, current.masks = {}, {}
        if not scores or step.pools_loss or step.pools_metrics:
            self.outputs.append(outputs)
        if step.pools_loss and stage.is_last and index == self._count - 1:
            self._score_together()
        return current.sent, outputs

    def _loss(self, *given: Any) -> tf.Tensor:
        with expecting(*_hooks.calls_for_loss(self._step.model)):
            return private.compiled_loss(self._step.model, *given)

    def _score(self, weights: Weights, terms: list[Any], *, counts: bool) -> tf.Tensor | None:
        """Each partition adds its own layers' losses; the last alone counts the samples."""
        model, loss = self._step.model, sum(terms[1:], terms[0])
        tracker = _private.loss_tracker(model)
        if counts and self._step.stage.is_last:
            tracker.update_state(loss, sample_weight=weights.rows())
        else:
            tracker.total.assign_add(weighted(loss, weights.rows()))
        objective = weighted(loss, weights.share())
        return model.optimizer.scale_loss(objective) if self._step.optimizer else None

    def _score_together(self) -> None:
        """Compute the loss of all micro-batches, and give each pass its outputs' gradients."""
        step = self._step
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._data)
        flat = [keras.tree.flatten(outputs) for outputs in self.outputs]
        sources = [
            floats(tf.nest.flatten([(x, _private.attached(x)) for x in own])) for own in flat
        ]
        with _hooks.setting(_hooks.step, step), tf.GradientTape() as tape:
            tape.watch(sources)
            loss = self._loss(x, y, _concat(self.outputs), sample_weight)
            objective = self._score(step.weights, [loss], counts=True)
        if not step.optimizer:
            return
        # The loss may also read weights itself.
        variables = [*map(tensors.backing, step.plan.variables)]
        of_outputs, direct = tape.gradient(objective, (sources, variables))
        self.gradients = list(map(_add, self.gradients, direct))
        for index, gradients in enumerate(of_outputs):
            # An output and its logits may also be another output, but have one gradient.
            pairs = {id(x): (x, g) for x, g in zip(sources[index], gradients, strict=True)}
            self._passes[index].scored = [pair for pair in pairs.values() if pair[1] is not None]

    def measure_together(self, tally: Tally) -> None:
        """Every partition does, so that all hold the metrics' state, whatever it is."""
        step = self._step
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._data)
        outputs = step.stage.spread_outputs(_concat(self.outputs) if step.stage.is_last else None)
        with _hooks.setting(_hooks.step, step), tally.watching("update_state"):
            step.model.compute_metrics(x, y, outputs, sample_weight=sample_weight)

    def _backward(self, index: int) -> Any:
        current, plan = self._passes[index], self._step.plan
        gradients = self._step.stage.backward(current, [*map(tensors.backing, plan.variables)])
        pairs = zip(plan.variables, gradients, strict=True)
        gradients = [None if id(variable) in plan.unused else each for variable, each in pairs]
        self.gradients = list(map(_add, self.gradients, gradients))
        current.sent, current.received, current.scored = {}, {}, []
        return self.gradients


class PipelineStep(_hooks.Step):
    """A "train_step" returns logs, as does a "test_step"; a "predict_step" the outputs or None."""

    weights: StepWeights
    has_tape_in_loop = False

    def __init__(
        self, model: keras.Model, name: str, stage: Stage, groups: StepGroups, plan: Plan
    ) -> None:
        weights = StepWeights(groups.peers, model, eager=model.run_eagerly)
        super().__init__(model, name, weights, exact=plan.exact)
        self.stage, self.plan, self._group, self.optimizer = stage, plan, groups.whole, None
        if name == "train_step":
            self.optimizer = OwnPart(model.optimizer, set(map(id, plan.variables)), groups)
        # A loss or a metric that may pool its rows gets the outputs of all micro-batches at once.
        self.pools_loss = self.pools_metrics = False
        self._function: Any = self._run
        if not model.run_eagerly:
            self._function = tf.function(self._run, autograph=False, reduce_retracing=True)

    def _find_pooling(self, data: Any) -> None:
        model, y = self.model, keras.utils.unpack_x_y_sample_weight(data)[1]
        losses, metrics = _private.compiled_losses(model), _private.compiled_metrics(model)
        self.pools_loss = not all(_rowwise.is_known_loss(loss, model.outputs) for loss in losses)
        self.pools_metrics = metrics and not _rowwise.is_known_metric(metrics, y, model.outputs)

    def _arguments(self, share: Share) -> tuple[Any, int]:
        """No micro-batch is empty, and every replica has as many."""
        return share.data, min(self.plan.micro_batches, *filter(None, share.rows))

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
        if self.exact:
            self._find_pooling(data)
        tally = Tally(self, self._group)
        if self.optimizer:
            sweep.perform(
                schedule.training(*self.stage.place, count, forward_first=self.pools_loss)
            )
            self.optimizer.apply(sweep.gradients, self.plan.variables)
        else:
            sweep.perform(schedule.inference(count))
        if self.pools_metrics:
            sweep.measure_together(tally)
        if self.weights.group.size > 1:
            average(self.model, sweep.assigned, self.weights)
        tally.merge()
        return self.model.get_metrics_result()
