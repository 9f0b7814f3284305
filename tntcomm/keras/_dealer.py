"""Gives each rank its share of each step's batch, and ends the data on all ranks at once."""

import logging
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tntcomm._collectives import allgather, alltoall
from tntcomm._group import Group
from tntcomm._messages import name_ranks
from tntcomm._objects import broadcast_object
from tntcomm.keras import _batches
from tntcomm.keras._batches import Batch
from tntcomm.keras._together import attempt, report

_log = logging.getLogger("tntcomm")
_ENDED = -1


class Share(NamedTuple):
    # A rank without rows borrows another's, and gives them no weight: it must still take the step,
    # and many layers turn an empty batch into NaN.
    data: Any
    rows: list[int]  # of each rank


class Dealer:
    """Unless the data is sharded, its first reader's is the truth, which the others must match."""

    def __init__(self, group: Group, readers: list[int], *, is_sharded: bool) -> None:
        self._group, self._readers, self._is_sharded = group, readers, is_sharded

    def examine(self, data: Any) -> Batch:
        index, count = (0, 1) if self._is_sharded else (self._group.rank, self._group.size)
        return _batches.examine(data, index, count, is_compared=count > 1)

    def shares(self, batches: Iterator[Batch]) -> Iterator[Share]:
        while (share := self._deal(batches)) is not None:
            if any(share.rows):
                yield self._lend(share)

    def _read(self, batches: Iterator[Batch]) -> tuple[Batch, int, int] | None:
        batch = next(batches, None) if self._group.rank in self._readers else None
        if batch is None:
            return None
        rows = batch.rows.numpy().tolist()
        if len(set(rows)) > 1 and not self._is_sharded:
            raise ValueError(
                f"a batch cannot be cut, as its tensors have {rows} rows; give each rank its own "
                "data, with tnt_distribute_dataset=False"
            )
        return batch, rows[0], int(batch.fingerprint)

    def _deal(self, batches: Iterator[Batch]) -> Share | None:
        read, error = attempt(lambda: self._read(batches))
        batch, *own = read or (None, _ENDED, 0)
        news = allgather(np.array([[*own, error is not None]], np.int64), group=self._group)
        if news[:, -1].any():
            report(self._group, None, error)
        if self._is_sharded:
            rows = news[:, 0]
            return (
                None if rows.max() == _ENDED else Share(batch and batch.own, rows.clip(0).tolist())
            )
        self._drop_stray_readers(news)
        total = int(news[self._readers[0], 0])
        if total == _ENDED:
            return None
        is_read_by_all = len(self._readers) == self._group.size
        data = (batch and batch.own) if is_read_by_all else self._scatter(batch)
        return Share(data, _batches.counts(total, self._group.size))

    def _drop_stray_readers(self, news: np.ndarray[Any, Any]) -> None:
        first = self._readers[0]
        differs = (news[self._readers] != news[first]).any(axis=1)
        if not differs.any():
            return
        strays = np.compress(differs, self._readers).tolist()
        self._readers = np.compress(~differs, self._readers).tolist()
        if self._group.rank == first:
            _log.warning(
                "tntcomm: the batches of %s differ from those of rank %d, which from now on reads "
                "for all. If each rank has data of its own, pass tnt_distribute_dataset=False, or "
                "tnt_distribute_validation_dataset=False. If they only shuffle differently, the "
                "result is right, and a seed makes it quicker.",
                name_ranks([self._group.to_global_rank(rank) for rank in strays]),
                self._group.to_global_rank(first),
            )

    def _scatter(self, batch: Batch | None) -> Any:
        """Pickled, as strings, ragged and sparse tensors have no other way to travel."""
        size = self._group.size
        pieces = [b""] * size
        if batch is not None and self._group.rank == self._readers[0]:
            pieces = [pickle.dumps(_batches.piece(batch.whole, rank, size)) for rank in range(size)]
        joined = np.frombuffer(b"".join(pieces), np.uint8)
        received, _ = alltoall(joined, list(map(len, pieces)), group=self._group)
        return pickle.loads(received)

    def _lend(self, share: Share) -> Share:
        if all(share.rows):
            return share
        lender = next(rank for rank, rows in enumerate(share.rows) if rows)
        lent = broadcast_object(share.data, lender, group=self._group)
        return share if share.rows[self._group.rank] else Share(lent, share.rows)


def share_of(group: Group, item: Any) -> Share:
    """`train_on_batch` and its like hand over a whole batch."""
    if isinstance(item, Share):
        return item
    dealer = Dealer(group, list(range(group.size)), is_sharded=False)
    for share in dealer.shares(map(dealer.examine, [item])):
        return share
    raise ValueError("the batch is empty")
