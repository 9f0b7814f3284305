"""Finds out whether a step gives the result of one process, and refuses it if it does not.

Some rows of a batch go through the step twice, eagerly: whole, as in one process, and in two
uneven shares. Neither run changes the model.
"""

import functools
import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tntcomm._api.collectives import allreduce
from tntcomm._api.objects import allgather_object
from tntcomm._errors import CommError
from tntcomm.keras import _batches, _hooks, _optimizer, _private, _steps
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._observing import Key, Kind, Observer, jittered, title_of
from tntcomm.keras._rehearsal import Draws
from tntcomm.keras._sharding import Share
from tntcomm.keras._state import State
from tntcomm.keras._weighing import Weights, refusal
from tntcomm.tf import _tf_private

_FEWEST_ROWS, _MOST_ROWS = 7, 1024
# A trial takes more than the fewest rows until all layers' outputs hold this many numbers.
_BUDGET = 2**22
_TOLERANCE = 3e-4
_NUDGE, _ROUNDING = 1e-4, 2e-6  # fractions of a value
_SMALLEST = 1e-6  # a difference that counts


def _spread(data: Any, most: int) -> Any:
    """Return rows from all over the share, as its first ones may be of one class."""
    count = min(most, *(int(_batches.rows_of(leaf)) for leaf in _batches.leaves(data)))

    def of(leaf: Any) -> Any:
        if leaf is None:
            return None
        places = np.linspace(0, int(_batches.rows_of(leaf)) - 1, count).round().astype(np.int64)
        if not isinstance(leaf, tf.SparseTensor):
            return tf.gather(leaf, places)
        return _batches.join([_batches.take(leaf, place, place + 1) for place in places])

    return tf.nest.map_structure(of, data)


def _sample(share: Share, groups: StepGroups, most: int) -> Any:
    """Return the same rows on every rank. Shards of different lengths cannot be joined."""
    holders = np.flatnonzero(share.rows).tolist()
    quotas = dict(zip(holders, _batches.counts(most, len(holders)), strict=True))
    quota = quotas.get(groups.peers.rank) if groups.pipeline.rank == 0 else None
    own = _spread(share.data, quota) if quota else None
    pieces = [piece for piece in allgather_object(own, group=groups.whole) if piece is not None]
    forms = {tuple(str(x.shape[1:]) for x in _batches.leaves(piece)) for piece in pieces}
    return _batches.join(pieces) if len(forms) == 1 else pieces[0]


class _Alone(Weights):
    def total_divisor(self, own: tf.Tensor) -> tf.Tensor:
        return own

    def total(self, own: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return own


def _note_update(observer: Observer, optimizer: Any, grads: Any, variables: Any) -> None:
    observer.note_gradients(list(grads), list(variables or _private.built_variables(optimizer)))


class _WholeStep(_hooks.Step):
    observer: Observer

    def apply(self, optimizer: Any, plain: Any, grads: Any, variables: Any) -> None:
        _note_update(self.observer, optimizer, grads, variables)


class _SharedStep(_steps.Step):
    observer: Observer

    def _reduction(self, *optimizers: Any) -> Any:
        return super()._reduction()  # without compression, whose rounding the user has chosen

    def _check_update(self) -> None:
        """The step itself does that. It may update only every few batches."""

    def _update(self, optimizer: Any, plain: _optimizer.Apply, grads: Any, variables: Any) -> None:
        _note_update(self.observer, optimizer, grads, variables)


class _Trial:
    def __init__(self, step: Any, groups: StepGroups, data: Any) -> None:
        self._step, self._model, self._name = step, step.model, step.name
        self._group, self._data = groups.whole, data
        self._rows = int(_batches.rows_of(data))
        cut = min(self._rows // 2 + 1, self._rows - 1)
        self._counts = [cut, self._rows - cut, *[0] * (self._group.size - 2)]
        # Further ranks borrow the first one's rows, and give them no weight.
        self.own = range(cut, self._rows) if self._group.rank == 1 else range(cut)
        self.draws = Draws(self._group, self._rows)

    def _run_alone(self, observer: Observer, data: Any) -> None:
        model, rows = self._model, float(_batches.rows_of(data))
        weights = _Alone(self._group, tf.constant([rows] * 3, tf.float64))
        step = _WholeStep(model, self._name, weights, exact=False)
        step.observer, known = observer, len(model.weights)
        with observer.watching(has_metrics=self._name != "predict_step"):
            with _hooks.setting(_hooks.step, step):
                result = _tf_private.inlined(getattr(model, self._name))(data)
            _steps.check_no_new_weights(model, self._name, known)
            if self._name == "predict_step":
                _batches.check_outputs(result, data)
                observer.note_rows(Key(Kind.OUTPUT, "the output of predict_step"), result)
            else:
                observer.note_logs(result, "the logged value")

    def _run_together(self, observer: Observer, data: Any) -> None:
        model, group = self._model, self._group
        step = _SharedStep(model, self._name, group, State(model, group), exact=True, eager=True)
        step.observer = observer
        step.combines_at_tape &= not self._step.has_tape_in_loop
        share = Share(data, self._counts, self._counts[group.rank], self._counts)
        with observer.watching(has_metrics=self._name != "predict_step"):
            observer.note_logs(step(share)[0], "the logged value")
        kinds, weight = (Kind.ADDED_LOSS, Kind.GRADIENT), share.own_rows / self._rows
        keys = [key for key in observer.values if key.kind in kinds]
        parts = [observer.values[key] for key in keys]
        parts = [part * weight if weight else np.zeros_like(part) for part in parts]
        observer.values.update(zip(keys, allreduce(parts, group=group), strict=True))

    def whole(self, jitter: float = 0) -> Observer:
        observer = Observer(self._model, self.draws, self._rows, jitter=jitter, pads=False)
        if jitter:
            self.draws.rewind(range(self._rows))
        try:
            self._run_alone(observer, self._given(range(self._rows), jitter))
        except Exception as error:
            error.add_note(
                f"This was raised as tntcomm ran {self._name} eagerly on {self._rows} rows, to "
                "check that it can be shared out. Model(..., exact=False) leaves that check out."
            )
            raise
        return observer

    def shared(self, jitter: float = 0) -> Observer:
        observer = Observer(self._model, self.draws, len(self.own), jitter=jitter, pads=True)
        self.draws.rewind(self.own)
        run = self._run_alone if self._name == "predict_step" else self._run_together
        try:
            run(observer, self._given(self.own, jitter))
        except (tf.errors.InvalidArgumentError, IndexError, TypeError, ValueError) as error:
            if isinstance(error, CommError) or "tntcomm" in str(error):
                raise
            raise refusal(
                f"{self._name} works on {self._rows} rows, but fails on {len(self.own)} of them; "
                f"make it treat each sample alone{_advice_on_padding(self._model)}"
            ) from error
        return observer

    def _given(self, rows: range, jitter: float) -> Any:
        data = _batches.take(self._data, np.int64(rows.start), np.int64(rows.stop))
        return tf.nest.map_structure(functools.partial(jittered, jitter), data)


def _distance(one: Any, other: Any) -> float:
    if np.shape(one) != np.shape(other):
        return np.inf
    is_finite = np.isfinite(one)  # where one process overflows, there is nothing to match
    return float(np.nan_to_num(np.linalg.norm((one - other)[is_finite]), nan=np.inf))


def _differences(whole: Observer, shared: Observer, own: range) -> dict[Key, float]:
    """Return those that are too large to be rounding, as far as their own size tells."""
    sizes = {key: _distance(x, np.zeros_like(x)) for key, x in whole.values.items()}
    largest = max((size for key, size in sizes.items() if key.kind is Kind.GRADIENT), default=0)
    found = {}
    for key, expected in whole.values.items():
        got, fits = shared.values.get(key), whole.shapes.get(key) == shared.shapes.get(key)
        if key.kind is Kind.LAYER and not (
            fits and whole.calls[key.place[0]] == shared.calls[key.place[0]]
        ):
            continue  # it may be padded further, and masked
        if got is None or (key.kind is Kind.GRADIENT and not np.isfinite(got).all()):
            continue  # a scaled loss may overflow in a share alone
        rows = expected[own.start : own.stop] if key in whole.shapes else expected
        floor = whole.floors.get(key, _SMALLEST)
        if key.kind is Kind.GRADIENT:  # it may be zero but for the rounding of the others
            floor = 4 * whole.epsilon * largest
        distance = _distance(rows, got) if fits else np.inf
        if distance > max(_TOLERANCE, 4 * whole.epsilon) * sizes[key] + floor:
            found[key] = distance
    return found


def _advice_on_padding(model: keras.Model) -> str:
    return "".join(
        f". Note that {title_of(layer)} pads to the longest row that it sees; give it an "
        "output_sequence_length, or mask the padding with mask_zero=True"
        for layer in _private.all_layers(model)
        if _private.pads_text(layer)
    )


def check_layers(model: keras.Model) -> None:
    """Refuse those of Keras whose rows meet in ways that a few rows need not show."""
    for layer in _private.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise refusal(
                f"{title_of(layer)} is stateful, and its state cannot follow a batch that is cut "
                "over ranks; use DistributedOptimizer, with a batch for each rank"
            )
        if isinstance(layer, keras.layers.MelSpectrogram) and layer.power_to_db:
            raise refusal(
                f"{title_of(layer)} limits each sample by the loudest of the batch; apply it in "
                "the dataset, or pass power_to_db=False"
            )


def _check_noise(step: Any, draws: Draws, whole: Observer, groups: StepGroups) -> None:
    """The ranks average what they do to a weight, and an average of noise is weaker noise."""
    shapes = {tuple(weight.shape) for weight in step.model.weights if len(weight.shape)}
    own = [
        (shape, numbers)
        for shape, is_in_layer, numbers in draws.rowless
        if shape in (shapes & whole.assigned_shapes if is_in_layer else shapes)
    ]
    first, second, *_ = allgather_object(own, group=groups.whole)
    if first != second:
        raise refusal(
            f"{step.name} draws noise in the shape of a weight, {(first or second)[0][0]}, of "
            "which the ranks would take the mean; draw the same on every rank, as tf.random."
            "stateless_normal does with a seed that holds the optimizer's iterations"
        )


def check(step: Any, share: Share, groups: StepGroups) -> None:
    """Raise ValueError on every rank if the step's result depends on how a batch is cut."""
    data = _sample(share, groups, _FEWEST_ROWS)
    if (rows := int(_batches.rows_of(data))) < 2:
        return
    trial = _Trial(step, groups, data)
    whole = trial.whole()
    # More rows show more, such as a rare class or a loss of the hardest samples.
    size = allreduce(whole.size, "max", group=groups.whole)
    most = min(_BUDGET * rows // max(size, 1), _MOST_ROWS)
    if min(most, sum(share.rows)) > _FEWEST_ROWS:
        trial = _Trial(step, groups, _sample(share, groups, most))
        whole = trial.whole()
    found = _differences(whole, trial.shared(), trial.own)
    _check_noise(step, trial.draws, whole, groups)
    if not allreduce(bool(found), "or", group=groups.whole):
        return
    # Rounding may have tipped a ReLU. That does not recur once every value has moved a little.
    again = _differences(trial.whole(_NUDGE), trial.shared(_NUDGE), trial.own)
    # Or it may have grown through many layers, as it then does in the whole run too.
    rounded = trial.whole(_ROUNDING)
    culprits = [
        (list(Kind).index(key.kind), place, key.title)
        for place, key in enumerate(whole.values)
        if min(found.get(key, 0), again.get(key, 0))
        > 3 * _distance(whole.values[key], rounded.values.get(key))
    ]
    if everyones := [*itertools.chain(*allgather_object(culprits, group=groups.whole))]:
        kind, _, title = min(everyones)
        raise refusal(
            f"{title} changes when a batch is cut among the ranks, so {step.name} would not match "
            f"one process; {list(Kind)[kind].value}{_advice_on_padding(step.model)}"
        )
