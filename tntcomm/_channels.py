"""Opens channels: the members exchange tags and, on one host, map a segment together."""

import contextlib
import itertools
import logging
import mmap
import os
import weakref
import zlib
from collections.abc import Sequence

import numpy as np

from tntcomm import _core
from tntcomm._calls import run_own
from tntcomm._core import Communicator
from tntcomm._errors import CommError, MismatchError
from tntcomm._names import Call
from tntcomm._settings import Settings
from tntcomm._transport import segment
from tntcomm._transport.mpi import TAGS_PER_GROUP
from tntcomm._transport.startup import Membership

_MOST_CORES = 2048


class Channels:
    """The channels that this rank has open.

    MPI's tags are cut into blocks. A channel receives on a block from the lower half that this
    rank picks alone. Until the members know one another's, they meet on a block of the upper half
    that follows from their ranks.
    """

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self._membership = membership
        self._settings = settings
        self._half = (membership.largest_tag + 1) // TAGS_PER_GROUP // 2
        self._opened = itertools.count()
        self._by_block: weakref.WeakValueDictionary[int, Communicator]
        self._by_block = weakref.WeakValueDictionary()
        self._crowded = True  # the safe guess until the cores are counted
        self._crowded = len(membership.local_ranks) > self._count_cores()

    def open(self, name: str, ranks: Sequence[int], salt: int = 0) -> Communicator:
        """Collective over `ranks`. Openings on the same ranks may overlap if `salt` differs."""
        _core.reap_all()
        block = self._free_block()
        meeting = self._meet(f"the opening of {name}", sorted(ranks), salt)
        own = np.array(
            [[block * TAGS_PER_GROUP, self._membership.local_ranks[0], _checksum(ranks)]]
        )
        tags, hosts, orders = run_own(meeting, Call("allgather"), own).T.tolist()
        if len(set(orders)) > 1:
            raise MismatchError(
                f"the members of {name} list them in different orders; this rank has {list(ranks)}"
            )
        memory = self._share_memory(meeting) if len(set(hosts)) == 1 else None
        tag_of = dict(zip(meeting.ranks, tags, strict=True))
        own_rank = ranks.index(self._membership.rank)
        self._by_block[block] = opened = Communicator(
            name,
            ranks,
            own_rank,
            map(tag_of.__getitem__, ranks),
            memory,
            self._settings,
            self._crowded,
        )
        return opened

    def close_all(self) -> None:
        """Idle ones first: their peers may be the very ranks that an open request waits for."""
        with contextlib.ExitStack() as closing:  # last in, first out; and all, though one raises
            for communicator in sorted(self._by_block.values(), key=lambda each: not each.is_busy):
                closing.callback(communicator.close)

    def _free_block(self) -> int:
        if not self._half:  # a job of one rank sends no messages
            return next(self._opened)
        # Taking blocks in turn leaves time for a failed group's last messages to arrive.
        for _ in range(self._half):
            block = next(self._opened) % self._half
            if block not in self._by_block:
                return block
        raise CommError(f"this MPI library has tags for {self._half} open groups; close some")

    def _meet(self, name: str, ranks: Sequence[int], salt: int = 0) -> Communicator:
        block = self._half + _checksum([*ranks, salt]) % max(self._half, 1)
        return Communicator(
            name,
            ranks,
            ranks.index(self._membership.rank),
            [block * TAGS_PER_GROUP] * len(ranks),
            _private_memory() if len(ranks) == 1 else None,
            self._settings._replace(algorithm="auto"),
            self._crowded,
        )

    def _count_cores(self) -> int:
        """Count the cores that this host's ranks may use; launchers often bind each to its own."""
        allowed = np.zeros(_MOST_CORES, bool)
        allowed[[core % _MOST_CORES for core in os.sched_getaffinity(0)]] = True
        neighbours = self._meet("the start of the job", self._membership.local_ranks)
        return int(run_own(neighbours, Call("allreduce", op="or"), allowed).sum())

    def _share_memory(self, meeting: Communicator) -> mmap.mmap | None:
        if meeting.size == 1:
            return _private_memory()
        for make_file in segment.FILE_MAKERS:
            if meeting.rank == 0:
                with segment.offer(make_file, _core.segment_bytes(meeting.size)) as offered:
                    memory = _accept_together(meeting, offered)
            else:
                memory = _accept_together(meeting, b"")
            if memory is not None:
                return memory
        if meeting.rank == 0:
            logging.getLogger("tntcomm").warning(
                "tntcomm: no shared memory was to be had at %s; it will use slower MPI messages",
                meeting.name,
            )
        return None


def _checksum(numbers: Sequence[int]) -> int:
    return zlib.crc32(np.array(numbers).tobytes())


def _private_memory() -> mmap.mmap:
    return mmap.mmap(-1, _core.segment_bytes(1), mmap.MAP_PRIVATE)


def _accept_together(meeting: Communicator, offered: bytes) -> mmap.mmap | None:
    memory = segment.accept(run_own(meeting, Call("broadcast"), offered))
    return memory if run_own(meeting, Call("allreduce", op="and"), memory is not None) else None
