"""Callbacks for `fit` on several ranks. With a plain model, all ranks pass the same ones."""

import numbers
from typing import Any

import keras
import numpy as np

from tntcomm._api.collectives import allreduce
from tntcomm._api.group import Group
from tntcomm.keras import _fit, _hooks, _private, _readings, _sharing, _starting

__all__ = ["AverageMetrics", "BroadcastVariables", "Callback", "LearningRateWarmup"]

_Logs = dict[str, Any] | None


class BroadcastVariables(_fit.GroupCallback):
    """Gives every rank the root's weights, frozen ones included, and optimizer state.

    It does so when training begins, and again before the first batch, as a later callback may have
    restored a checkpoint. A model that is not yet built is first built from that batch.
    """

    _broadcasts = True

    def __init__(self, root: int = 0, *, group: Group | None = None) -> None:
        super().__init__()
        self._root, self._group = root, group
        self._is_due = False

    def _broadcast(self) -> None:
        model, optimizers = self.model, _sharing.optimizers_of(self.model)
        _starting.build_optimizers_alike(model, optimizers, self._group)
        variables = [*model.weights, *(x for each in optimizers for x in each.variables)]
        shared = _sharing.without(variables, self._local_variables())
        _starting.broadcast(model, shared, self._root, self._group)

    def _broadcast_if_built(self) -> bool:
        is_built = bool(allreduce(self.model.built, "and", group=self._group))
        if is_built:
            self._broadcast()
        return is_built

    def _before_first_step(self, has_new_variables: bool) -> None:
        if self._is_due or has_new_variables:
            self._broadcast()
        self._is_due = False

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._is_due = True
        self._broadcast_if_built()

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._is_due = self._is_due and not self._broadcast_if_built()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        """A loop of the user's own builds the model only in its first step."""
        self._is_due = self._is_due and not self._broadcast_if_built()


class AverageMetrics(_fit.GroupCallback):
    """Replaces each epoch's metrics with those of all ranks' samples, and other logs with means.

    Put it before the callbacks that read them, such as EarlyStopping, so that all decide alike.
    """

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__()
        self._group = group
        # Both are keyed by the prefix of the logs' names.
        self._batches = {"": 0, "val_": 0}
        self._readings: dict[str, _readings.Reading] = {}

    def _read(self, prefix: str) -> None:
        is_in_model = _hooks.listener.get() is not None
        is_compiled = getattr(self.model, "compiled", False)
        if is_compiled and not is_in_model and prefix not in self._readings:
            self._readings[prefix] = _readings.read(self.model, self._batches[prefix])

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._readings.clear()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._batches[""] = batch + 1

    def on_test_begin(self, logs: _Logs = None) -> None:
        if self._batches[""]:  # validation is about to reset the metrics
            self._read("")

    def on_test_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._batches["val_"] = batch + 1

    def on_test_end(self, logs: _Logs = None) -> None:
        if self._batches[""]:
            self._read("val_")

    def _before_epoch_end(self) -> None:
        self._read("")

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        readings, self._readings, self._batches = self._readings, {}, {"": 0, "val_": 0}
        if logs is None:
            return
        own = {name: np.array(x, float) for name, x in logs.items() if _readings.is_numeric(x)}
        merged, is_result = {}, dict.fromkeys(own, False)
        for prefix, reading in readings.items():
            for key, value in _readings.merge(self.model, reading, self._group).items():
                # A step or a callback may log something else under a metric's name.
                if (name := prefix + key) in own:
                    merged[name] = value
                    is_result[name] = np.array_equal(own[name], reading.logs[key], equal_nan=True)
        is_result = allreduce(is_result, "and", group=self._group)
        for name, mean in allreduce(own, "mean", group=self._group).items():
            value = merged[name] if is_result[name] else mean
            # A `Model`'s logs are global already, and their mean may differ in its last bit.
            if _hooks.listener.get() is None or not np.allclose(value, own[name], 1e-12, 0):
                logs[name] = value if value.ndim else float(value)


class LearningRateWarmup(_fit.GroupCallback):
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
