"""The weights of a micro-batch, whose loss is scaled before it is differentiated."""

from typing import Any

import keras
import tensorflow as tf

from tntcomm.keras import _batches, _hooks
from tntcomm.keras._pipelining import private
from tntcomm.keras._pipelining.dry_run import DryRun
from tntcomm.keras._weighing import Weights, refusal, weighted
from tntcomm.tf import _tf_private, allreduce


class _Recorder(Weights):
    def __init__(self, whole: Weights) -> None:
        super().__init__(whole.group, whole.counts)
        self.divisors: list[tf.Tensor] = []

    def of_mean(self, loss: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
        self.divisors.append(self.total_divisor(divisor))
        return loss


class Divisors:
    """What the means of a loss divide by in the whole batch, such as its unmasked tokens.

    The first backward pass needs them before the last forward one is done. They do not depend on
    the predictions, so they come from the loss of zeros, of which a graph computes nothing else.
    """

    def __init__(self, model: keras.Model, dry_run: DryRun, whole: Weights, data: Any) -> None:
        self._model, self._dry_run, self._whole, self._data = model, dry_run, whole, data
        self._known: list[tf.Tensor] = []

    def get(self, predictions: Any, index: int) -> tf.Tensor:
        if not self._known:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._data)
            recorder = _Recorder(self._whole)
            with (
                _tf_private.stop_recording(),
                keras.StatelessScope(),
                _hooks.setting(
                    _hooks.step, _hooks.Step(self._model, "train_step", recorder, exact=False)
                ),
            ):
                private.compiled_loss(self._model, x, y, self._zeros(x, predictions), sample_weight)
            self._known = recorder.divisors
        return self._known[index]

    def _zeros(self, x: Any, predictions: Any) -> Any:
        rows, zeros = _batches.rows_of(self._data), []
        for leaf in keras.tree.flatten(predictions):
            shape = tf.concat([[rows], tf.shape(leaf, tf.int64)[1:]], 0)
            zeros.append(tf.ensure_shape(tf.zeros(shape, leaf.dtype), [None, *leaf.shape[1:]]))
        self._dry_run.mask_outputs(zeros, x)
        return keras.tree.pack_sequence_as(predictions, zeros)


class MicroWeights(Weights):
    def __init__(
        self, whole: Weights, rows: tf.Tensor, divisors: Divisors | None, *, exact: bool
    ) -> None:
        """Without `divisors`, the micro-batch is this replica's whole share."""
        own = tf.cast(rows, tf.float64) * whole.presence()
        super().__init__(whole.group, tf.concat([[own], whole.counts[1:]], 0))
        self._divisors, self._means, self._exact = divisors, 0, exact
        self.predictions: Any = None  # set while their loss is computed

    def require_whole_share(self, owner: str) -> None:
        if self._divisors is not None and self._exact:
            raise refusal(
                f"{owner} needs the whole batch, but would see one micro-batch at a time; pass "
                "micro_batches=1"
            )

    def total_divisor(self, own: tf.Tensor) -> tf.Tensor:
        if self._divisors is None or self.predictions is None:
            self.require_whole_share("a masked or weighted loss inside a layer")
            return super().total_divisor(own)
        self._means += 1
        return self._divisors.get(self.predictions, self._means - 1)

    def total(self, own: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return allreduce(weighted(own, self.presence()), group=self.group, name=name)
