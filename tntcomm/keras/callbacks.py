"""Callbacks for `fit` on several ranks. With a plain model, all ranks pass the same ones."""

import numbers
from typing import Any

import keras
import numpy as np

from tntcomm._api.collectives import allreduce
from tntcomm._api.group import Group
from tntcomm.keras import _private
from tntcomm.tf import broadcast_variables

__all__ = ["AverageMetrics", "BroadcastVariables", "Callback", "LearningRateWarmup"]

_Logs = dict[str, Any] | None


class BroadcastVariables(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights, frozen ones included, and optimizer state.

    It does so when training begins, and again before the first batch, as a later callback may have
    restored a checkpoint. If the model is not yet built, it does so after that batch.
    """

    def __init__(self, root: int = 0, *, group: Group | None = None) -> None:
        super().__init__()
        self._root, self._group = root, group
        self._is_due = False

    def _variables(self) -> list[Any]:
        return [*self.model.weights, *self.model.optimizer.variables]

    def _broadcast(self) -> bool:
        """Return False, and do nothing, if some rank's model is not yet built."""
        model, optimizer = self.model, self.model.optimizer
        lacks_model, has_optimizer = allreduce(
            (not model.built, optimizer.built), "or", group=self._group
        )
        if lacks_model:
            return False
        if has_optimizer:  # the root may, from a checkpoint
            _private.build(optimizer, model.trainable_variables)
        broadcast_variables(self._variables(), self._root, group=self._group)
        return True

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._is_due = True
        self._broadcast()

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._is_due = self._is_due and not self._broadcast()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._is_due = self._is_due and not self._broadcast()


class AverageMetrics(keras.callbacks.Callback):  # type: ignore[misc]
    """Replaces each epoch's metrics with their mean over the ranks.

    Put it before the callbacks that read them, such as EarlyStopping, so that all decide alike.
    """

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__()
        self._group = group

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is None:
            return
        arrays = {name: np.asarray(value) for name, value in logs.items()}
        numeric = {name: x.astype(float) for name, x in arrays.items() if x.dtype.kind in "biuf"}
        for name, mean in allreduce(numeric, "mean", group=self._group).items():
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateWarmup(keras.callbacks.Callback):  # type: ignore[misc]
    """Raises the learning rate batch by batch, from `learning_rate / size` to `learning_rate`.

    It goes by the epoch's number, so a run that resumes with `initial_epoch` carries on where it
    was. After the warm-up it leaves the rate alone.

    Args:
        learning_rate: The rate to reach, usually one process's rate times the number of ranks.
        warmup_epochs: How long that takes.
        steps_per_epoch: Needed only where Keras cannot tell it from the data.
        group: The ranks that count; by default, the whole job.
    """

    def __init__(
        self,
        learning_rate: float,
        warmup_epochs: float = 5,
        *,
        steps_per_epoch: int | None = None,
        group: Group | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("learning_rate", learning_rate), ("warmup_epochs", warmup_epochs)):
            if not (isinstance(value, numbers.Real) and value > 0):
                raise ValueError(f"{name} must be a positive number, not {value!r}")
        self._target, self._epochs = learning_rate, warmup_epochs
        self._given_steps, self._group = steps_per_epoch, group
        self._first_rate = self._steps = self._epoch = 0.0

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._steps = self._given_steps or self.params.get("steps")
        if not self._steps:
            raise ValueError(
                "the data's length is unknown; give LearningRateWarmup steps_per_epoch"
            )
        if _private.has_schedule(self.model.optimizer):
            raise ValueError(
                "LearningRateWarmup cannot set a learning rate that follows a schedule"
            )
        self._first_rate = self._target / (self._group or Group()).size

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch = epoch

    def _set_rate(self, epochs_done: float) -> None:
        share = min(epochs_done / self._epochs, 1)
        self.model.optimizer.learning_rate = self._first_rate + share * (
            self._target - self._first_rate
        )

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if self._epoch < self._epochs:
            self._set_rate(self._epoch + batch / self._steps)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if epoch < self._epochs:
            self._set_rate(epoch + 1)


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Wraps a Keras callback, to tell a `Model` how to run it. Its attributes stay readable.

    Args:
        callback: Any Keras callback.
        aggregate_logs: If False, its logs hold the metrics of this rank's samples alone.
        run_on_all_ranks: If False, it runs only on the first rank that has one of its class. By
            default that holds for Keras's callbacks that write files or show progress.
    """

    def __init__(
        self,
        callback: keras.callbacks.Callback,
        aggregate_logs: bool = True,
        run_on_all_ranks: bool | None = None,
    ) -> None:
        if isinstance(callback, Callback) or not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(f"a callback must be a plain Keras callback, not {callback!r}")
        super().__init__()
        self.callback = callback
        self.aggregate_logs, self.run_on_all_ranks = aggregate_logs, run_on_all_ranks

    def __getattr__(self, name: str) -> Any:
        if name == "callback":
            raise AttributeError(name)
        return getattr(self.callback, name)

    def set_model(self, model: keras.Model) -> None:
        raise TypeError("tntcomm's Callback is for a tntcomm.Model; pass the callback itself")
