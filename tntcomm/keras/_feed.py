"""Turns the data that each rank was given into what Keras's loops iterate over."""

import dataclasses
import inspect
import numbers
from collections.abc import Iterator
from typing import Any

import keras

from tntcomm._api.group import Group
from tntcomm.keras import _batches, _private
from tntcomm.keras._groups import StepGroups
from tntcomm.keras._sharding import BatchSharder, Share
from tntcomm.keras._together import check_alike, together

_DEFAULT_BATCH_SIZE = 32


@dataclasses.dataclass
class Source:
    """One rank's data, and the arguments that go with it."""

    x: Any
    y: Any = None
    sample_weight: Any = None
    class_weight: Any = None
    shuffle: Any = False
    batch_size: int | None = None
    steps: int | None = None
    is_sharded: bool = False
    micro_batch_size: int | None = None


def _own_batch_size(source: Source, group: Group) -> int | None:
    """Only arrays heed it."""
    size, micro = source.batch_size, source.micro_batch_size
    if micro is not None:
        if not (isinstance(micro, numbers.Integral) and micro > 0):
            raise ValueError(f"a micro-batch size must be a positive integer, not {micro!r}")
        if size not in (None, micro * group.size):
            raise ValueError(
                f"micro-batches of {micro} on {group.size} ranks make a batch of "
                f"{micro * group.size}, but batch_size is {size}"
            )
        size = micro * group.size
    if not (source.is_sharded and _private.are_arrays(source.x)) or (source.steps and not size):
        return size
    size = size or _DEFAULT_BATCH_SIZE
    if size < group.size:
        raise ValueError(
            f"batch_size counts all {group.size} ranks' samples, so {size} would leave some of "
            "their shards unread"
        )
    return _batches.counts(size, group.size)[group.rank]


def _unless_empty(x: Any) -> Any:
    """Keras refuses these when they are empty, but a shard may be."""
    if isinstance(x, keras.utils.PyDataset):
        return None if x.num_batches == 0 else x
    if inspect.isgenerator(x):
        first = next(x, None)
        return None if first is None else (batch for part in ([first], x) for batch in part)
    return x


class Feed(_private.DataAdapter):  # type: ignore[misc]
    """Building one, and taking each share from it, are collective."""

    def __init__(self, group: Group, groups: StepGroups, source: Source) -> None:
        self._adapter: Any = None
        self._dataset: Any = ()
        opened = together(group, lambda: self._open(group, groups, source))
        if not opened:
            raise ValueError("no rank was given any data")
        check_alike(group, {r: {"whether the data is sharded": o[0]} for r, o in opened.items()})
        self.is_sharded, self.steps, self._length, self._micro_batch_size = opened[min(opened)]
        if self.is_sharded:
            check_alike(group, {r: {"the number of steps": o[1]} for r, o in opened.items()})
            lengths = [each[2] for each in opened.values()]
            self._length = None if None in lengths else max(lengths)
        self._sharder = BatchSharder(group, groups, list(opened), is_sharded=self.is_sharded)
        together(group, self._prepare)

    def _open(self, group: Group, groups: StepGroups, source: Source) -> tuple[Any, ...] | None:
        x = _unless_empty(source.x)
        if x is None:
            return None
        self._adapter = _private.get_data_adapter(
            x,
            source.y,
            sample_weight=source.sample_weight,
            batch_size=_own_batch_size(source, group if source.is_sharded else groups.peers),
            steps_per_epoch=source.steps,
            shuffle=source.shuffle,
            class_weight=source.class_weight,
        )
        return source.is_sharded, source.steps, self._adapter.num_batches, source.micro_batch_size

    def _prepare(self) -> None:
        if self._adapter is not None:
            dataset = self._adapter.get_tf_dataset()
            self._dataset = dataset.map(_batches.on_elements(dataset, self._sharder.examine))

    def __iter__(self) -> Iterator[Share]:
        # At once, as each new iterator of a dataset moves its shuffling on.
        return map(self._checked, self._sharder.shares(iter(self._dataset)))

    def _checked(self, share: Share) -> Share:
        micro, self._micro_batch_size = self._micro_batch_size, None
        if micro and (
            max(share.read_rows) > micro or (max(share.read_rows) < micro and self._length != 1)
        ):
            raise ValueError(
                f"the micro-batch size is {micro}, but the data's first batch gives the ranks "
                f"{share.read_rows} samples; batch it otherwise, or leave the argument out"
            )
        return share

    def get_tf_dataset(self) -> "Feed":
        return self

    @property
    def num_batches(self) -> int | None:
        return self._length  # type: ignore[no-any-return]

    def on_epoch_begin(self) -> None:
        if self._adapter is not None:
            self._adapter.on_epoch_begin()

    def on_epoch_end(self) -> None:
        if self._adapter is not None:
            self._adapter.on_epoch_end()
