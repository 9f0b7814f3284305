"""Stands in for `horovod.tensorflow.keras.callbacks`."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import tensorflow as tf

from tntcomm._frameworks.tensors import backing
from tntcomm._runtime import state
from tntcomm.compat import _support
from tntcomm.compat.horovod.tensorflow import _lacking
from tntcomm.keras import _fit, _private
from tntcomm.keras import callbacks as _ours

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(_ours.BroadcastVariables):
    """Gives every rank the root's weights and optimizer state, other than `local_variables`."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__(root_rank)
        self._local = list(local_variables or ())

    def register_local_var(self, var: Any) -> None:
        """Leave this variable as each rank has it."""
        self._local.append(var)

    def _local_variables(self) -> list[Any]:
        return self._local


class MetricAverageCallback(_ours.AverageMetrics):
    """Replaces each epoch's metrics with those of all ranks' samples."""

    def __init__(self, device: str = "") -> None:
        super().__init__()


def _multiply(variables: list[tf.Variable], factor: tf.Tensor) -> None:
    for variable in variables:
        variable.assign(variable * tf.cast(factor, variable.dtype))


class LearningRateScheduleCallback(_fit.GroupCallback):
    """Sets the learning rate to `initial_lr * multiplier`, from `start_epoch` until `end_epoch`.

    Args:
        initial_lr: The rate that is multiplied.
        multiplier: A number, or a function of the epoch.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first in which it no longer does.
        staircase: If False, the function is asked at every batch, with a fractional epoch.
        momentum_correction: Scale the optimizer's velocities by each change of the rate.
        steps_per_epoch: Needed only where Keras cannot tell it from the data.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr must be a number, not None")
        if not (callable(multiplier) or isinstance(multiplier, numbers.Real)):
            raise TypeError(f"multiplier must be a number or a function, not {multiplier!r}")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = multiplier if callable(multiplier) else lambda epoch: multiplier
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
        self._epoch = self._steps = 0
        self._multiply = tf.function(_multiply, autograph=False)

    def on_train_begin(self, logs: _Logs = None) -> None:
        own, self._steps = type(self).__name__, self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self._steps):
            raise ValueError(f"the data's length is unknown; give {own} steps_per_epoch")
        if _private.has_schedule(self.model.optimizer):
            raise ValueError(f"{own} cannot set a learning rate that follows a schedule")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        has_ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if has_ended or self._epoch < self.start_epoch or (self.staircase and batch):
            return
        optimizer, epoch = self.model.optimizer, self._epoch
        old = float(optimizer.learning_rate.numpy())
        new = self.initial_lr * self.multiplier(epoch + batch / self._steps if batch else epoch)
        optimizer.learning_rate = new
        # Horovod scales `momentum` for one step, to the same end; Keras 3 has traced it for good.
        if self.momentum_correction and old and (velocities := _private.velocities(optimizer)):
            self._multiply(list(map(backing, velocities)), tf.constant(new / old, tf.float64))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate.numpy())


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate batch by batch, from `initial_lr / size` up to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            size, done = state.get_size(), min((epoch + 1 / self._steps) / warmup_epochs, 1)
            return (1 + done * (size - 1)) / size

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch < (self.end_epoch or 0) <= epoch + 1 and state.is_master_rank():
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self.initial_lr:g}.")


def __getattr__(name: str) -> NoReturn:
    raise _support.missing(__name__, name, _lacking.ALTERNATIVES)
