"""Stands in for `tarantella.data`."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tntcomm.compat.tarantella import _comparing, _private
from tntcomm.keras import _batches

__all__ = ["Dataset"]


def _compared(whole: tf.data.Dataset, compare: Callable[..., Any]) -> tf.data.Dataset:
    """Each iterator carries its own place, as several may be read at once."""

    def step(place: tuple[tf.Tensor, tf.Tensor], batch: Any) -> Any:
        fingerprint = _batches.examine(batch, 0, 1, is_compared=True).fingerprint
        # TensorFlow would refuse to save an iterator that has a stateful function.
        number = tf.numpy_function(compare, [*place, fingerprint], tf.int64, stateful=False)
        return (tf.reshape(number, []), place[1] + 1), batch

    return whole.scan((tf.constant(0, tf.int64),) * 2, step)


class Dataset:
    """Cuts a `tf.data.Dataset`, which every rank builds alike.

    If `num_ranks` and `rank` are the job's, every rank must make this too. Reading it then raises
    if the ranks' whole batches differ.

    Args:
        dataset: All the data.
        num_ranks: Into how many parts to cut each batch.
        rank: Which of them to take.
        shuffle_seed: For the shuffles that have no seed, so that all ranks see the same batches.
    """

    def __init__(
        self, dataset: tf.data.Dataset, num_ranks: int, rank: int, shuffle_seed: int = 42
    ) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(f"dataset must be a tf.data.Dataset, not {dataset!r}")
        if not 0 <= operator.index(rank) < operator.index(num_ranks):
            raise ValueError(f"rank must be from 0 to {num_ranks - 1}, not {rank}")
        self.dataset, self.num_ranks, self.rank = dataset, num_ranks, rank
        self.shuffle_seed = operator.index(shuffle_seed)
        self._comparer = _comparing.comparer_for(num_ranks, rank)
        self._number = next(self._comparer.dataset_numbers) if self._comparer else 0
        self._cuts = itertools.count()

    def distribute_dataset_across_ranks(
        self, user_micro_batch_size: int | None = None, is_training: bool = True
    ) -> tf.data.Dataset:
        """Return this rank's rows of each batch, cut as `numpy.array_split` cuts.

        Args:
            user_micro_batch_size: One rank's part of a batch. A dataset that is not batched needs
                it, and one that is must agree with it.
            is_training: If True, all ranks get equally many batches, so a part may be empty.
        """
        size, micro = _private.batch_size(self.dataset), user_micro_batch_size
        whole = _private.with_seeded_shuffles(self.dataset, self.shuffle_seed)
        if micro is None and size is None:
            raise ValueError("the dataset is not batched; batch it, or give user_micro_batch_size")
        if micro is not None and size is None:
            if operator.index(micro) < 1:
                raise ValueError(f"user_micro_batch_size must be positive, not {micro}")
            whole = whole.batch(micro * self.num_ranks)
        elif micro is not None and size not in (micro * self.num_ranks, _private.OF_ANY_SIZE):
            raise ValueError(
                f"micro-batches of {micro} on {self.num_ranks} ranks make a batch of "
                f"{micro * self.num_ranks}, but the dataset's have {size}"
            )
        if self._comparer:
            stream = (self._number, next(self._cuts), int(micro or 0))
            whole = _compared(whole, functools.partial(self._comparer.compare, stream))
        cut = functools.partial(_batches.piece, index=self.rank, count=self.num_ranks)
        own = whole.map(_batches.on_elements(whole, cut))
        has_rows = _batches.on_elements(own, lambda part: _batches.rows_of(part) > 0)
        return own if is_training else own.filter(has_rows)
