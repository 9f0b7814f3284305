"""A model's own `train_step` or `test_step`, run on one rank's share of a batch."""

import functools
import json
from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm._frameworks import tensors
from tntcomm._names import Call
from tntcomm.keras import _batches, _hooks, _optimizer, _private
from tntcomm.keras._private import Optimizer
from tntcomm.keras._rowwise import keeps_keras_own
from tntcomm.keras._sharding import Share
from tntcomm.keras._state import State
from tntcomm.keras._tally import Tally, average
from tntcomm.keras._weighing import StepWeights
from tntcomm.tf import _gradients, _tf_private
from tntcomm.tf._wrapping import expecting


def uses_xla(model: keras.Model) -> bool:
    """Keras turns XLA on where it sees a GPU, which is where the collectives cannot use it."""
    return bool(model.jit_compile and not tf.config.get_visible_devices("GPU"))


def _padded(gradient: Any, rows: int, most_rows: int) -> Any:
    """Under XLA, all ranks' sparse gradients must be as long. Zeros for a used row do no harm."""
    if not isinstance(gradient, tf.IndexedSlices) or not gradient.values.shape[0]:
        return gradient
    length, *inner = gradient.values.shape
    missing = 0 if length % rows else length // rows * (most_rows - rows)
    values = tf.concat([gradient.values, tf.zeros([missing, *inner], gradient.dtype)], 0)
    indices = tf.concat([gradient.indices, tf.tile(gradient.indices[:1], [missing])], 0)
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def check_no_new_weights(model: keras.Model, name: str, weights_before: int) -> None:
    if model.run_eagerly and len(model.weights) != weights_before:
        raise ValueError(
            f"{name} created weights, so the ranks started from different ones; build the layers "
            "first, or leave run_eagerly off"
        )


class Step(_hooks.Step):
    """Calling it returns the logs of the whole batch, and what this rank added to the metrics."""

    weights: StepWeights

    def __init__(
        self, model: keras.Model, name: str, group: Group, state: State, *, exact: bool, eager: bool
    ) -> None:
        super().__init__(model, name, StepWeights(group, model, eager=eager), exact=exact)
        self._is_eager = eager
        self._state = state
        self._assigned: set[int] = set()
        self._has_combined = False  # some gradients, at a tape or in an optimizer
        # The user's own step may do anything with its gradients before it applies them.
        self.combines_at_tape = exact and group.size > 1 and not keeps_keras_own(model, name)
        self.has_tape_in_loop = False
        self._combined: dict[int, Any] = {}  # the gradients that a tape returned so, by their ids
        self._first_rows: list[int] = []
        self._xla_rows: tuple[int, int] | None = None
        self._in_xla = uses_xla(model) and not eager
        _hooks.install()
        _optimizer.install()
        self._function: Any = self._run
        if not eager:
            self._function = tf.function(
                self._run,
                autograph=False,
                jit_compile=self._in_xla,
                reduce_retracing=not self._in_xla,
            )

    def _arguments(self, share: Share) -> tuple[Any, str]:
        """As in one process, the first trace knows the size of the batch, and later ones do not."""
        self._first_rows = self._first_rows or share.rows
        is_known = self._is_eager or self._in_xla or share.rows == self._first_rows
        # As text, since `tf.function` would look at each entry of a list in every step.
        return share.data, json.dumps(share.rows if is_known else [])

    def build(self, share: Share) -> None:
        """Create every variable, but change none and send nothing."""
        if not self._is_eager:
            self._function.get_concrete_function(*self._arguments(share))
        elif not self.model.built and type(self.model).call is not keras.Model.call:
            self.model(keras.utils.unpack_x_y_sample_weight(share.data)[0])

    def __call__(self, share: Share) -> tuple[Any, dict[int, tf.Tensor]]:
        self.weights.set_rows(share.own_rows, sum(share.rows))
        return self._function(*self._arguments(share))  # type: ignore[no-any-return]

    def _run(self, data: Any, known_rows: str) -> tuple[Any, dict[int, tf.Tensor]]:
        model, tally = self.model, Tally(self, self.weights.group)
        self.weights.static_rows = rows = json.loads(known_rows)
        if self._in_xla:
            self._xla_rows = _batches.leaves(data)[0].shape[0], max(rows)
        weights_before = len(model.weights)
        _tf_private.shift_graph_seed(self.weights.group.rank)

        def note(variable: Any) -> None:
            tally.is_stale = True
            self._assigned.add(id(variable))

        try:
            with (
                _hooks.setting(_hooks.step, self),
                _hooks.setting(_hooks.listener, note),
                tally.watching("update_state", "reset_state", "result"),
                expecting(*self._known_calls()),
            ):
                logs = _tf_private.inlined(getattr(model, self.name))(data)
        finally:
            self._combined.clear()
        check_no_new_weights(model, self.name, weights_before)
        self._check_update()
        average(model, self._assigned, self.weights)
        return tally.close(logs), tally.own

    def _known_calls(self) -> list[str]:
        """Return the wrapped functions that Keras's own step calls; none for the user's own."""
        model = self.model
        if not keeps_keras_own(model, self.name):
            return []
        calls = ["update_state", *_hooks.calls_for_loss(model)]
        if keeps_keras_own(model, "metrics", "compute_metrics", "get_metrics_result"):
            calls.append("result")
        if self.name == "train_step" and model.trainable_weights:
            calls.append("apply")
        return calls

    def _check_update(self) -> None:
        model = self.model
        trained = set(map(id, model.trainable_weights))
        is_updated = self._has_combined or trained & self._assigned
        if self.name == "train_step" and trained and not is_updated:
            raise ValueError(
                "train_step was not seen to call a Keras optimizer, so the ranks would drift "
                f"apart. If it does call one, tntcomm does not support {_tf_private.versions()}, "
                "and must be upgraded"
            )

    def _parts(self, gradients: Any) -> list[Any]:
        """What this rank adds to the serial gradients."""
        own = [self.weights.of_gradient(gradient) for gradient in gradients]
        return [_padded(gradient, *self._xla_rows) for gradient in own] if self._xla_rows else own

    def _reduction(self, *optimizers: Optimizer) -> Call:
        compression = next(filter(None, map(_optimizer.compression_for_model, optimizers)), None)
        return _gradients.reduction("sum", compression, self.weights.group)

    def combined(self, gradients: list[Any], sources: list[Any]) -> list[Any]:
        # In a loop they may be single samples', and the ranks need not make equally many turns.
        is_in_loop = _tf_private.is_in_loop()
        self.has_tape_in_loop |= is_in_loop
        if is_in_loop or not self.combines_at_tape:
            return gradients
        weights = {id(tensors.backing(weight)) for weight in self.model.weights}
        places = [
            place
            for place, source in enumerate(sources)
            # Eager steps may differ by rank in which gradients they have.
            if id(tensors.backing(source)) in weights
            and (gradients[place] is not None or tf.executing_eagerly())
        ]
        own = self._parts(gradients[place] for place in places)
        if any(map(_tf_private.is_recorded, _batches.leaves(tf.nest.flatten(own, True)))):
            # Another tape will differentiate them.
            totals = [x if x is None else self.weights.total(tf.convert_to_tensor(x)) for x in own]
        else:
            call = self._reduction(*self._state.optimizers())
            totals = _gradients.combine(call, own, [sources[place] for place in places]).gradients
        chosen = list(gradients)
        self._has_combined |= bool(places)
        for place, total in zip(places, totals, strict=True):
            chosen[place] = total.slices if isinstance(total, _gradients.Undecided) else total
            self._combined[id(chosen[place])] = chosen[place]
        return chosen

    def apply(
        self, optimizer: Optimizer, plain: _optimizer.Apply, grads: Any, variables: Any
    ) -> Any:
        if self.is_applying:  # an outer optimizer has combined them
            return plain(grads, variables)
        self._has_combined = self.is_applying = True
        self._state.used_optimizers[id(optimizer)] = optimizer
        try:
            with _hooks.setting(_hooks.listener, None):
                alike = functools.partial(
                    _optimizer.apply_alike, optimizer, self.weights.group, plain
                )
                return self._update(optimizer, alike, list(grads), variables)
        finally:
            self.is_applying = False

    def _update(
        self, optimizer: Optimizer, plain: _optimizer.Apply, grads: list[Any], variables: Any
    ) -> Any:
        call = self._reduction(optimizer)
        if self._combined and all(x is None or id(x) in self._combined for x in grads):
            return plain(grads, variables)
        # Combining changes none that is alike on all ranks already.
        return _optimizer.apply_combined(call, optimizer, plain, self._parts(grads), variables)


class Prediction:
    """Keras's own function, as nothing in it communicates."""

    name = "predict_step"

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def build(self, share: Share) -> None:
        if not all(layer.built for layer in _private.all_layers(self.model)):
            self(share)

    def __call__(self, share: Share) -> Any:
        self.model.make_predict_function()
        outputs = self.model.predict_function([share.data])
        _batches.check_outputs(outputs, share.data)
        return outputs
