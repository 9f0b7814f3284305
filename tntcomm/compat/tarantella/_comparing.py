"""Finds ranks whose datasets give different batches, by comparing each with its neighbours'.

Ranks may read unequal numbers of batches, so none can count on an answer. Each sends a note for
every batch, and compares whatever notes have come.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

import tntcomm as tnt
from tntcomm._runtime import state

Stream = tuple[int, ...]  # names one cut of one dataset alike on all ranks

_FIRST_BATCH_SECONDS = 3.0  # that a rank waits for its neighbours' first batch
_FAREWELL_SECONDS = 0.5  # that a leaving rank takes the notes that are on their way
_MOST_AHEAD = 256  # notes that a rank sends beyond those it has got, so that no send ever waits
_MOST_UNPAIRED = 10_000


class _Neighbour:
    def __init__(self, rank: int, group: tnt.Group) -> None:
        self.rank, self._group = rank, group
        self.is_present, self._ahead = True, 0
        self._request: tnt.Request | None = None

    def send(self, note: list[int]) -> None:
        """An empty note says that this rank is leaving."""
        if self.is_present and (self._ahead < _MOST_AHEAD or not note):
            self._ahead += 1
            with contextlib.suppress(tnt.PeerLostError):  # the program's own calls report a loss
                tnt.send(np.array(note, np.int64), self.rank, group=self._group)

    def receive(self) -> list[int]:
        """Return the next note that has come, or an empty one."""
        if not self.is_present:
            return []
        note: list[int] = []
        with contextlib.suppress(tnt.PeerLostError):
            self._request = self._request or tnt.start_recv(self.rank, group=self._group)
            if not self._request.done():
                return []
            note = self._request.wait().tolist()
        self._request, self._ahead, self.is_present = None, self._ahead - 1, bool(note)
        return note


class Comparer:
    """Serves all datasets of a job, from the threads of `tf.data`."""

    def __init__(self) -> None:
        group = tnt.Group(range(tnt.get_size()))
        ranks = {(group.rank + step) % group.size for step in (-1, 1)}
        self._neighbours = [_Neighbour(rank, group) for rank in sorted(ranks)]
        self.dataset_numbers = itertools.count()
        self._lock, self._is_calling = threading.RLock(), False
        self._passes: dict[Stream, int] = {}
        self._unpaired: dict[tuple[int, ...], int] = {}  # the fingerprint that came first
        self._differences: dict[Stream, str] = {}
        communicator: Any = group._communicator
        communicator.await_traced_calls = self._leave  # run before each call, and before closing

    def _pair(self, rank: int, note: list[int]) -> None:
        *stream, number, index, fingerprint = note
        key = (rank, *note[:-1])
        if key not in self._unpaired:
            self._unpaired[key] = fingerprint
            if len(self._unpaired) > _MOST_UNPAIRED:
                del self._unpaired[next(iter(self._unpaired))]
        elif self._unpaired.pop(key) != fingerprint:
            self._differences.setdefault(
                tuple(stream),
                f"batch {index} of pass {number} over the dataset differs between rank "
                f"{tnt.get_rank()} and rank {rank}",
            )

    def _exchange(self, note: list[int] | None = None) -> None:
        with self._lock:
            self._is_calling = True
            try:
                for neighbour in self._neighbours:
                    while theirs := neighbour.receive():  # first, as it may have left
                        self._pair(neighbour.rank, theirs)
                    if note:
                        self._pair(neighbour.rank, note)
                    if note is not None:
                        neighbour.send(note)
            finally:
                self._is_calling = False

    def _await(self, is_awaited: Callable[[int], bool], seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and any(
            each.is_present and is_awaited(each.rank) for each in self._neighbours
        ):
            time.sleep(0.001)
            self._exchange()

    def _leave(self) -> None:
        """A note to a rank that has left would be an error here, or a warning there."""
        with self._lock:
            if not self._is_calling:
                self._exchange([])
                self._await(lambda _: True, _FAREWELL_SECONDS)
                self._neighbours = []

    def compare(self, stream: Stream, number: Any, index: Any, fingerprint: Any) -> np.int64:
        """Return the number of the pass, which its first batch draws."""
        with self._lock:
            number = int(number) if index else self._passes.get(stream, 0)
            self._passes[stream] = max(self._passes.get(stream, 0), number + 1)
        if stream not in self._differences:  # after an error, later batches come with its index
            self._exchange([*stream, number, int(index), int(fingerprint)])
            self._exchange()  # so that of two notes that cross, one is seen
        if number == index == 0:
            self._await(lambda rank: (rank, *stream, 0, 0) in self._unpaired, _FIRST_BATCH_SECONDS)
        if difference := self._differences.get(stream):
            raise ValueError(
                f"{difference}, so cutting it would lose some samples and repeat others. Every "
                "rank must make the same Datasets in the same order, with the same seeds for "
                "shuffles, loaders and tf.random.set_seed. Apply random augmentation after "
                "distribute_dataset_across_ranks"
            )
        return np.int64(number)


_by_job: weakref.WeakKeyDictionary[Any, Comparer] = weakref.WeakKeyDictionary()


def comparer_for(size: int, rank: int) -> Comparer | None:
    """Return None unless those are this job's. The first call that gets one is collective."""
    if size == 1 or not state.is_running() or (size, rank) != (tnt.get_size(), tnt.get_rank()):
        return None
    if state.running not in _by_job:
        _by_job[state.running] = Comparer()
    return _by_job[state.running]
