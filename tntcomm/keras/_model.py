"""A Keras model that trains on all the ranks of a group."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import keras

from tntcomm._api.group import Group, check_group
from tntcomm.keras import _private, _saving
from tntcomm.keras._feed import Source
from tntcomm.keras._loops import Run, twin
from tntcomm.keras._replica import Replica
from tntcomm.keras._strategy import ParallelStrategy, divide


def _source(distribute: bool, micro_batch_size: int | None) -> Source:
    return Source(None, is_sharded=not distribute, micro_batch_size=micro_batch_size)


class Model(_private.Checkpointed):
    """Wraps a Keras model, so that the ranks share its work and get the result of one process.

    Every rank builds it, and calls the methods below. All other methods, `compile` included, are
    the wrapped model's. Weights and optimizer state start from rank 0's.

    Args:
        model: A Functional, Sequential or subclassed Keras model.
        parallel_strategy: `DATA` shares out each batch, `PIPELINING` gives each rank one of the
            partitions between the model's `SplitLayer`s, and `ALL` does both.
        micro_batches: Into how many pieces a pipeline cuts its share of a batch.
        group: The ranks that take part; by default, the whole job.
        exact: If False, batch normalisation, losses and metrics see one rank's rows alone, and a
            model that cannot match one process is not refused.
    """

    __slots__ = ("_replica",)
    _replica: Replica

    def __init__(
        self,
        model: keras.Model,
        parallel_strategy: ParallelStrategy = ParallelStrategy.ALL,
        micro_batches: int = 1,
        *,
        group: Group | None = None,
        exact: bool = True,
    ) -> None:
        check_group(group)
        replica = divide(model, parallel_strategy, micro_batches, exact, group or Group())
        object.__setattr__(self, "_replica", replica)

    @property
    def local(self) -> keras.Model:
        """The plain Keras model, with the same weights. It never communicates."""
        return self._replica.model

    def __getattr__(self, name: str) -> Any:
        if name == "_replica":
            raise AttributeError(name)
        return getattr(self.local, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.local, name, value)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.local(*arguments, **options)

    def __repr__(self) -> str:
        return f"tntcomm.Model({self.local!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tntcomm.Model cannot be copied or pickled, but its `local` model can")

    @contextlib.contextmanager
    def _twin(self, **sources: Any) -> Iterator[Any]:
        with self._replica.running():
            yield twin(Run(self._replica, **sources))

    def fit(
        self,
        *arguments: Any,
        tnt_distribute_dataset: bool = True,
        tnt_distribute_validation_dataset: bool = True,
        tnt_micro_batch_size: int | None = None,
        tnt_validation_micro_batch_size: int | None = None,
        **options: Any,
    ) -> keras.callbacks.History:
        """As Keras's `fit`. The batch size counts all ranks' samples, and all get the same history.

        Args:
            tnt_distribute_dataset: False if each rank passes its own part of the data.
            tnt_distribute_validation_dataset: The same for `validation_data`.
            tnt_micro_batch_size: One rank's part of a batch. For arrays it stands in for
                `batch_size`; other data is checked against it.
            tnt_validation_micro_batch_size: The same for validation.
        """
        data = _source(tnt_distribute_dataset, tnt_micro_batch_size)
        validation = _source(tnt_distribute_validation_dataset, tnt_validation_micro_batch_size)
        with self._twin(data=data, validation=validation) as model:
            return model.fit(*arguments, **options)

    def evaluate(
        self,
        *arguments: Any,
        tnt_distribute_dataset: bool = True,
        tnt_micro_batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """As Keras's `evaluate`, with the metrics of all the data on every rank. See `fit`."""
        data = _source(tnt_distribute_dataset, tnt_micro_batch_size)
        with self._twin(data=data) as model:
            return model.evaluate(*arguments, **options)

    def predict(
        self,
        *arguments: Any,
        tnt_distribute_dataset: bool = True,
        tnt_micro_batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """As Keras's `predict`, with all outputs on every rank. Rank 0's data comes first."""
        data = _source(tnt_distribute_dataset, tnt_micro_batch_size)
        with self._twin(data=data) as model:
            return model.predict(*arguments, **options)

    def train_on_batch(self, *arguments: Any, **options: Any) -> Any:
        """As Keras's. Every rank passes the whole batch."""
        with self._twin() as model:
            return model.train_on_batch(*arguments, **options)

    def test_on_batch(self, *arguments: Any, **options: Any) -> Any:
        """As Keras's. Every rank passes the whole batch."""
        with self._twin() as model:
            return model.test_on_batch(*arguments, **options)

    def predict_on_batch(self, x: Any) -> Any:
        """As Keras's. Every rank passes the whole batch."""
        with self._twin() as model:
            return model.predict_on_batch(x)

    def _write(self, save: Any, everywhere: bool, *arguments: Any, **options: Any) -> None:
        replica = self._replica
        write = functools.partial(_saving.write, save, *arguments, **options)
        with replica.running():
            replica.together(write if everywhere or replica.group.rank == 0 else lambda: None)

    def save(self, *arguments: Any, tnt_save_all_devices: bool = False, **options: Any) -> None:
        """As Keras's `save`, from rank 0. If it fails, all ranks raise and the old file stays.

        Args:
            tnt_save_all_devices: Have every rank write, each to the path that it gives.
        """
        self._write(self.local.save, tnt_save_all_devices, *arguments, **options)

    def save_weights(
        self, *arguments: Any, tnt_save_all_devices: bool = False, **options: Any
    ) -> None:
        """As Keras's `save_weights`, from rank 0. See `save`."""
        self._write(self.local.save_weights, tnt_save_all_devices, *arguments, **options)
