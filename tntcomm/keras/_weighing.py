"""Makes what one rank computes count for its part of the whole batch.

With `share` a rank's fraction of the samples, each rank's loss is made such that the sum of
`share * loss` is the serial loss. Gradients and logged values are then summed with that weight.
"""

from typing import Any

import keras
import tensorflow as tf

from tntcomm._api.group import Group
from tntcomm.keras import _private
from tntcomm.tf import _tf_private, allreduce


def refusal(cause_and_remedy: str) -> ValueError:
    return ValueError(
        f"{cause_and_remedy}. To accept a result that differs from that of one process, pass "
        "exact=False to tntcomm's Model"
    )


def weighted(x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Borrowed rows have no weight, and then not even their NaNs count."""
    return tf.math.multiply_no_nan(x, tf.cast(weight, x.dtype))


def _with_gradient_times(x: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tf.custom_gradient(lambda y: (tf.identity(y), lambda up: weighted(up, factor)))(x)


class Weights:
    """A rank's weights in the step under way.

    `counts` holds its rows, the whole batch's, and what that batch weighs in an output's loss.
    """

    def __init__(self, group: Group, counts: Any) -> None:
        self.group, self.counts = group, counts
        self.static_rows: list[int] = []  # of each rank, if the trace is for these alone

    def require_whole_share(self, owner: str) -> None:
        """Raise if this rank's rows come in several pieces."""

    def rows(self) -> tf.Tensor:
        return self.counts[0]

    def presence(self) -> tf.Tensor:
        return tf.sign(self.rows())

    def share(self) -> tf.Tensor:
        return self.counts[0] / self.counts[1]

    def _per_share(self, x: Any) -> tf.Tensor:
        return tf.math.divide_no_nan(tf.cast(x, tf.float64), self.share())

    def of_sum(self, loss: tf.Tensor) -> tf.Tensor:
        """For a loss that is the sum of the samples'."""
        return weighted(loss, self._per_share(1))

    def with_whole_gradient(self, own: tf.Tensor) -> tf.Tensor:
        """For rows whose gradient is that of the serial loss already, and must count in full."""
        return _with_gradient_times(own, self._per_share(1))

    def in_output_loss(self) -> tf.Tensor:
        return self.share() * self.counts[2]

    def _own_divisor(self, divisor: tf.Tensor) -> tf.Tensor:
        return weighted(tf.stop_gradient(divisor), self.presence())

    def total_divisor(self, own: tf.Tensor) -> tf.Tensor:
        return allreduce(self._own_divisor(own), group=self.group)

    def of_mean(self, loss: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
        """For a mean over something other than the samples, such as unmasked tokens."""
        part = tf.math.divide_no_nan(self._own_divisor(divisor), self.total_divisor(divisor))
        return weighted(loss, self._per_share(part))

    def total(self, own: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """Sum over the ranks, with the gradient of the serial loss."""
        sent = self.with_whole_gradient(weighted(own, self.presence()))
        return _with_gradient_times(allreduce(sent, group=self.group, name=name), self.share())

    def of_gradient(self, gradient: Any) -> Any:
        if not isinstance(gradient, tf.IndexedSlices):
            return None if gradient is None else weighted(gradient, self.share())
        values = weighted(gradient.values, self.share())
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)


class StepWeights(Weights):
    """They are a variable, so that one trace serves batches of every size."""

    def __init__(self, group: Group, model: keras.Model, *, eager: bool) -> None:
        self._model, self._is_eager, self._known = model, eager, (1, 1, 1)
        self._first_total = 0
        with tf.init_scope(), _tf_private.plain_variables():
            super().__init__(group, tf.Variable(self._known, dtype=tf.float64, trainable=False))

    def set_rows(self, own: int, total: int) -> None:
        """Keras weights an output's loss by the batch's size only where its trace knows that."""
        self._first_total = self._first_total or total
        reads_eagerly = _private.READS_BATCHES_EAGERLY and self._model.steps_per_execution == 1
        is_known = reads_eagerly and total == self._first_total
        counts = own, total, total if is_known or self._is_eager else 1
        if counts != self._known:
            self._known = counts
            self.counts.assign(counts)
