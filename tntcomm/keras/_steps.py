"""A model's own `train_step` or `test_step`, run on one rank's share of a batch."""

from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm.keras import _batches, _hooks, _optimizer, _private
from tntcomm.keras._private import Optimizer
from tntcomm.keras._sharding import Share
from tntcomm.keras._state import State
from tntcomm.keras._tally import Tally, average
from tntcomm.keras._weighing import StepWeights
from tntcomm.keras._wrapping import expecting
from tntcomm.tf import _gradients, _tf_private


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


class Step(_hooks.Step):
    """Calling it returns the logs of the whole batch, and what this rank added to the metrics."""

    weights: StepWeights

    def __init__(self, model: keras.Model, name: str, group: Group, state: State) -> None:
        super().__init__(model, StepWeights(group))
        self._name, self._state = name, state
        self._assigned: set[int] = set()
        self._has_applied = False
        self._xla_rows: tuple[int, int] | None = None
        self._in_xla = uses_xla(model)
        _hooks.install()
        _optimizer.install()
        self._function: Any = self._run
        if not model.run_eagerly:
            self._function = tf.function(
                self._run,
                autograph=False,
                jit_compile=self._in_xla,
                reduce_retracing=not self._in_xla,
            )

    def _arguments(self, share: Share) -> tuple[Any, int | None]:
        return share.data, max(share.rows) if self._in_xla else None

    def build(self, share: Share) -> None:
        """Create every variable, but change none and send nothing."""
        if not self.model.run_eagerly:
            self._function.get_concrete_function(*self._arguments(share))
        elif not self.model.built and type(self.model).call is not keras.Model.call:
            self.model(keras.utils.unpack_x_y_sample_weight(share.data)[0])

    def __call__(self, share: Share) -> tuple[Any, dict[int, tf.Tensor]]:
        self.weights.set_rows(share.own_rows, sum(share.rows))
        return self._function(*self._arguments(share))  # type: ignore[no-any-return]

    def _run(self, data: Any, most_rows: int | None) -> tuple[Any, dict[int, tf.Tensor]]:
        model, tally = self.model, Tally(self.model, self.weights, self.weights.group)
        self._xla_rows = (_batches.leaves(data)[0].shape[0], most_rows) if most_rows else None
        weights_before = len(model.weights)
        _tf_private.shift_graph_seed(self.weights.group.rank)

        def note(variable: Any) -> None:
            tally.is_stale = True
            self._assigned.add(id(variable))

        with (
            _hooks.setting(_hooks.step, self),
            _hooks.setting(_hooks.listener, note),
            tally.merging_before_results(),
            expecting(*self._known_calls()),
        ):
            logs = _tf_private.inlined(model, self._name)(data)
        self._check(weights_before)
        average(model, self._assigned, self.weights)
        return tally.close(logs), tally.own

    def _known_calls(self) -> list[str]:
        """Return the wrapped functions that Keras's own step calls; none for the user's own."""
        model = self.model
        if not _hooks.keeps_keras_own(model, self._name):
            return []
        calls = ["update_state", *_hooks.calls_for_loss(model)]
        if _hooks.keeps_keras_own(model, "metrics", "compute_metrics", "get_metrics_result"):
            calls.append("result")
        if self._name == "train_step" and model.trainable_weights:
            calls.append("apply")
        return calls

    def _check(self, weights_before: int) -> None:
        model = self.model
        if model.run_eagerly and len(model.weights) != weights_before:
            raise ValueError(
                f"{self._name} created weights, so the ranks started from different ones; build "
                "the layers first, or leave run_eagerly off"
            )
        trained = set(map(id, model.trainable_weights))
        is_updated = self._has_applied or trained & self._assigned
        if self._name == "train_step" and trained and not is_updated:
            raise ValueError(
                "train_step was not seen to call a Keras optimizer, so the ranks would drift "
                "apart; if it does so in a tf.function, that must not have been traced before. "
                f"Otherwise tntcomm does not support {_tf_private.versions()}, and must be upgraded"
            )

    def apply(
        self, optimizer: Optimizer, plain: _optimizer.Apply, grads: Any, variables: Any
    ) -> Any:
        if self.is_applying:  # an outer optimizer has combined them
            return plain(grads, variables)
        self._has_applied = True
        self._state.used_optimizers[id(optimizer)] = optimizer
        compression = _optimizer.compression_for_model(optimizer)
        call = _gradients.reduction("sum", compression, self.weights.group)
        own = [self.weights.of_gradient(gradient) for gradient in grads]
        if self._xla_rows:
            own = [_padded(gradient, *self._xla_rows) for gradient in own]
        self.is_applying = True
        try:
            with _hooks.setting(_hooks.listener, None):
                return _optimizer.apply_combined(call, optimizer, plain, own, variables)
        finally:
            self.is_applying = False


class Prediction:
    """Keras's own function, as nothing in it communicates."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def build(self, share: Share) -> None:
        if not all(layer.built for layer in _private.all_layers(self._model)):
            self(share)

    def __call__(self, share: Share) -> Any:
        self._model.make_predict_function()
        outputs = self._model.predict_function([share.data])
        _batches.check_outputs(outputs, share.data)
        return outputs
