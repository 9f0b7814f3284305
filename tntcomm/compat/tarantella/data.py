"""Stands in for `tarantella.data`."""

import functools
import operator

import tensorflow as tf

from tntcomm.compat.tarantella import _private
from tntcomm.keras import _batches

__all__ = ["Dataset"]


class Dataset:
    """Cuts a `tf.data.Dataset`, which every rank builds alike, without communicating.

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
        cut = functools.partial(_batches.piece, index=self.rank, count=self.num_ranks)
        own = whole.map(_batches.on_elements(whole, cut))
        has_rows = _batches.on_elements(own, lambda part: _batches.rows_of(part) > 0)
        return own if is_training else own.filter(has_rows)
