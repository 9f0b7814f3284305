"""Allocates the memory of `empty` and `share`: a part for each rank, in one file on each host."""

import collections
import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tntcomm._algorithms.topology import Hosts
from tntcomm._calls.prepare import run_own
from tntcomm._core import Communicator
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._names import Call
from tntcomm._runtime import free_memory, host_files, state
from tntcomm._transport import shm_segment
from tntcomm._transport.allocation import HUGE_PAGE_BYTES, Allocation

_MOST_BYTES = 1 << 62
_PIECE_BYTES = 64 << 20  # after each that has crossed the network, the waiting ranks see progress


class Claim(NamedTuple):
    """What a rank tells the others before any of them allocates."""

    bytes: int
    random: int


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit


def _in_pages(length: int) -> int:
    return min(_round_up(max(length, 1), mmap.PAGESIZE), _MOST_BYTES)


def own_claim(length: int) -> np.ndarray[Any, Any]:
    """Return a row to allgather."""
    return np.array([Claim(_in_pages(length), int.from_bytes(os.urandom(7)) + 1)], np.int64)


@contextlib.contextmanager
def _all_or_none(communicator: Communicator) -> Iterator[None]:
    """A rank that stops between two of these collectives must not leave the others waiting."""
    try:
        yield
    except BaseException:
        communicator.abandon()
        raise


def _check_limits(communicator: Communicator, length: int, what: str) -> None:
    """Collective. Call it once the ranks have met, as they may have just dropped other arrays."""
    with _all_or_none(communicator):
        own = state.current().membership.local_ranks[0], communicator.rank, length
        rows = np.array([(*own, *limit) for limit in free_memory.limits()], np.int64)
        rows = run_own(communicator, Call("allgather"), rows.reshape(-1, 5), step_of=what)
    under_limit = collections.defaultdict(list)
    for host, rank, needed, cgroup, free in rows.tolist():
        under_limit[host, cgroup].append((rank, needed, free))
    for (_, cgroup), entries in under_limit.items():
        ranks, needs, frees = zip(*entries, strict=True)
        if sum(needs) > min(frees):
            raise MemoryError(
                f"{what} needs {sum(needs) / 2**20:,.1f} MiB for {format_ranks(ranks)}, but the "
                f"{'cgroup' if cgroup else 'host'} has only {min(frees) / 2**20:,.1f} MiB free"
            )


def _lay_out(lengths: list[int]) -> tuple[list[int], int]:
    """Return where each part begins in the file, and the file's length. Gaps take no memory."""
    offsets, end = [], 0
    for length in lengths:
        offsets.append(_round_up(end, HUGE_PAGE_BYTES) if length >= HUGE_PAGE_BYTES else end)
        end = offsets[-1] + length
    return offsets, end


def _allocate(
    communicator: Communicator,
    claims: list[Claim],
    what: str,
    common_bytes: int = 0,
    may_detach: bool = True,
) -> tuple[Allocation, Hosts]:
    """Map this rank's part, or with `common_bytes` that much of all parts."""
    rank, hosts = communicator.rank, communicator.hosts
    neighbours = hosts.members[hosts.of[rank]]
    offsets, whole = _lay_out([claims[each].bytes for each in neighbours])
    offset, length = offsets[neighbours.index(rank)], claims[rank].bytes
    _check_limits(communicator, length, what)
    with _all_or_none(communicator):
        fallback = f"{what} gives each rank private memory"
        file, hosts = host_files.open_together(
            communicator, hosts, (0, whole), shm_segment.open_exported, fallback, what
        )
    allocation, error = None, 0
    with file or contextlib.nullcontext():
        if common_bytes and hosts.count > communicator.hosts.count:
            _check_limits(communicator, length if file else common_bytes, what)
        with _all_or_none(communicator):
            try:
                if file is None:
                    allocation = Allocation(-1, 0, 0, common_bytes or length, 0, False)
                else:
                    identity = claims[neighbours[0]].random
                    mapped = (0, whole, 0) if common_bytes else (offset, length, identity)
                    allocation = Allocation(file.fileno(), whole, *mapped, may_detach)
                    allocation.reserve(file.fileno(), offset, length)
            except OSError as failure:
                error = failure.errno or 1
            errors = run_own(communicator, Call("allgather"), error, step_of=what)
    if errors.any() or allocation is None:
        del allocation  # or the traceback would keep the memory
        failed = np.flatnonzero(errors).tolist()
        raise MemoryError(
            f"{what} could not get its memory on {format_ranks(failed)}: "
            f"{os.strerror(errors[failed[0]])}"
        )
    return allocation, hosts


def _read(rows: np.ndarray[Any, Any]) -> list[Claim]:
    return [Claim(*row) for row in rows.tolist()]


def own_part(
    communicator: Communicator, rows: np.ndarray[Any, Any], what: str
) -> np.ndarray[Any, Any]:
    """Collective. `rows` are all ranks' claims. Return this rank's bytes."""
    return _allocate(communicator, _read(rows), what)[0].view()


class Common:
    """Collective. Memory that all members on a host map, for `root` to fill and then to spread."""

    def __init__(self, communicator: Communicator, length: int, stays_writable: bool) -> None:
        self._communicator, self._length = communicator, length
        self._stays_writable = stays_writable
        neighbours = communicator.hosts.members[communicator.hosts.of[communicator.rank]]
        # Each rank makes some of the pages, which spreads them over the host's NUMA nodes.
        portion = _round_up(length, HUGE_PAGE_BYTES * len(neighbours)) // len(neighbours)
        with _all_or_none(communicator):
            claim = own_claim(min(portion, length - portion * neighbours.index(communicator.rank)))
            self._claims = _read(run_own(communicator, Call("allgather"), claim, step_of="share"))
        self._allocation, self._hosts = _allocate(
            communicator, self._claims, "share", _in_pages(length), stays_writable
        )

    @contextlib.contextmanager
    def filled_by(self, root: int) -> Iterator[np.ndarray[Any, Any]]:
        """Yield the bytes. After the block, each host has what the root has written in it."""
        data = self._allocation.view()[: self._length]
        with _all_or_none(self._communicator):
            yield data
            with self._senders(root) as (senders, senders_root):
                for start in range(0, max(self._length, 1), _PIECE_BYTES):
                    if senders:
                        piece = data[start : start + _PIECE_BYTES]
                        call = Call("broadcast", root=senders_root)
                        run_own(senders, call, piece, piece, step_of="share")
                    run_own(self._communicator, Call("barrier"), None, step_of="share")

    @contextlib.contextmanager
    def _senders(self, root: int) -> Iterator[tuple[Communicator | None, int]]:
        """Yield a communicator with one rank of each host, if this is one, and its root."""
        whole, hosts = self._communicator, self._hosts
        ranks = [root if root in members else members[0] for members in hosts.members]
        if hosts.count == 1 or whole.rank not in ranks:
            yield None, 0
        elif hosts.count == whole.size:
            yield whole, root
        else:
            name = f"the ranks that carry a share between the hosts of {whole.name}"
            in_job = [whole.ranks[rank] for rank in ranks]
            opened = state.current().factory.open(name, in_job, salt=self._claims[0].random)
            opened.timeout = whole.timeout
            with contextlib.closing(opened):
                yield opened, hosts.of[root]

    def seal(self) -> np.ndarray[Any, Any]:
        return self._allocation.seal(self._stays_writable)
