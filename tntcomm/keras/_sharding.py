"""Gives each rank its share of each step's batch, and ends the data on all ranks at once."""

import logging
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tntcomm._api.collectives import allgather, alltoall
from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object, broadcast_object
from tntcomm._diagnostics.wording import format_ranks
from tntcomm.keras import _batches
from tntcomm.keras._batches import Batch
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._together import attempt, report

_log = logging.getLogger("tntcomm")
_ENDED = -1


class Share(NamedTuple):
    # A rank without rows borrows another's, and gives them no weight: it must still take the step,
    # and many layers turn an empty batch into NaN.
    data: Any
    rows: list[int]  # of each replica
    own_rows: int
    read_rows: list[int]  # of each rank's shard


class BatchSharder:
    """Unless the data is sharded, its first reader's is the truth, which the others must match.

    The ranks of a pipeline all get their replica's share: if they have shards, these joined.
    """

    def __init__(
        self, group: Group, groups: StepGroups, readers: list[int], *, is_sharded: bool
    ) -> None:
        self._group, self._groups = group, groups
        self._readers, self._is_sharded = readers, is_sharded
        self._replica, self._replicas = groups.peers.rank, groups.peers.size

    def examine(self, data: Any) -> Batch:
        index, count = (0, 1) if self._is_sharded else (self._replica, self._replicas)
        is_compared = self._group.size > 1 and not self._is_sharded
        return _batches.examine(data, index, count, is_compared=is_compared)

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
            return None if news[:, 0].max() == _ENDED else self._join(batch, news[:, 0].clip(0))
        self._drop_stray_readers(news)
        total = int(news[self._readers[0], 0])
        if total == _ENDED:
            return None
        is_read_by_all = len(self._readers) == self._group.size
        data = (batch and batch.own) if is_read_by_all else self._scatter(batch)
        rows = _batches.counts(total, self._replicas)
        return Share(data, rows, rows[self._replica], rows)

    def _join(self, batch: Batch | None, read: np.ndarray[Any, Any]) -> Share:
        data = batch.own if batch and read[self._group.rank] else None
        if self._groups.partitions > 1:
            shards = allgather_object(data, group=self._groups.pipeline)
            data = _batches.join([shard for shard in shards if shard is not None])
        rows = read.reshape(self._replicas, -1).sum(axis=1).tolist()
        return Share(data, rows, rows[self._replica], read.tolist())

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
                format_ranks([self._group.to_global_rank(rank) for rank in strays]),
                self._group.to_global_rank(first),
            )

    def _scatter(self, batch: Batch | None) -> Any:
        """Pickled, as strings, ragged and sparse tensors have no other way to travel."""
        pieces = [b""] * self._replicas
        if batch is not None and self._group.rank == self._readers[0]:
            count = self._replicas
            pieces = [pickle.dumps(_batches.piece(batch.whole, i, count)) for i in range(count)]
        pieces = [piece for piece in pieces for _ in range(self._groups.partitions)]
        joined = np.frombuffer(b"".join(pieces), np.uint8)
        received, _ = alltoall(joined, list(map(len, pieces)), group=self._group)
        return pickle.loads(received)

    def _lend(self, share: Share) -> Share:
        if all(share.rows):
            return share
        lender = next(replica for replica, rows in enumerate(share.rows) if rows)
        lent = broadcast_object(share.data, lender * self._groups.partitions, group=self._group)
        return share if share.own_rows else share._replace(data=lent)


def share_of(group: Group, groups: StepGroups, item: Any) -> Share:
    """`train_on_batch` and its like hand over a whole batch."""
    if isinstance(item, Share):
        return item
    sharder = BatchSharder(group, groups, list(range(group.size)), is_sharded=False)
    for share in sharder.shares(map(sharder.examine, [item])):
        return share
    raise ValueError("the batch is empty")
