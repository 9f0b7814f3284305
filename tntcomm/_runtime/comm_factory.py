"""Opens communicators: the members exchange tags and those on each host map a segment together."""

import collections
import contextlib
import hashlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tntcomm._algorithms.topology import Hosts
from tntcomm._bootstrap import cgroups
from tntcomm._bootstrap.membership import Membership
from tntcomm._calls.prepare import gather_callers, run_own
from tntcomm._core import Communicator
from tntcomm._diagnostics.timeline import Timeline
from tntcomm._diagnostics.wording import format_ranks, name_group
from tntcomm._engine.control import ControlPlane
from tntcomm._engine.requests import reap_all
from tntcomm._engine.work_queue import segment_bytes
from tntcomm._errors import CommError, MismatchError, with_ranks
from tntcomm._names import Call
from tntcomm._runtime import host_files
from tntcomm._runtime.host_log import HostLog
from tntcomm._runtime.spares import Spares
from tntcomm._runtime.tag_lease import NO_BLOCK, Lease
from tntcomm._settings import Settings
from tntcomm._transport import shm_segment
from tntcomm._transport.mapping import Mapping

_MOST_CORES = 2048
_MOST_GROUPS = 2048
_START = "the start of the job"
_log = logging.getLogger("tntcomm")


class Context(NamedTuple):
    """What all of a rank's communicators share."""

    settings: Settings
    control: ControlPlane | None
    open_offload: Callable[[int], object] | None = None  # given a creation tag
    survives: bool = False  # the job is to outlive a rank
    oversubscribed: bool = True  # the safe guess until the cores are counted


class CommFactory:
    """The communicators that this rank has open.

    To open one, its members run collectives in a *setup communicator*, which has no tags yet. Its
    identity follows from its members, and from how many groups they have opened before.
    """

    def __init__(self, membership: Membership, context: Context) -> None:
        self._membership = membership
        self._context = context
        self.spares = Spares()
        self._lock = threading.RLock()
        self._timeline: Timeline | None = None
        self._setups: collections.Counter[int] = collections.Counter()
        self._openings: dict[threading.Event, tuple[frozenset[int], int]] = {}
        self._by_identity: weakref.WeakValueDictionary[int, Communicator]
        self._by_identity = weakref.WeakValueDictionary()
        self._context = context._replace(oversubscribed=self._is_oversubscribed())

    def open(
        self, name: str, ranks: Sequence[int], salt: int = 0, timeout: float | None = None
    ) -> Communicator:
        """Collective over `ranks`. Openings on the same ranks pair in order, or by `salt`.

        `timeout` replaces the job's, for the opening and for the communicator.
        """
        timeout = self._context.settings.timeout if timeout is None else timeout
        identity = self._identify(sorted(ranks), salt)
        with (
            self._opening(ranks, salt) as overlaps,
            self.new_lease(identity + 1, len(ranks)) as lease,
        ):
            with self._setup_communicator(
                f"the opening of {name}", sorted(ranks), identity
            ) as setup:
                setup.timeout, offer = timeout, self.spares.offer()
                blocks, labels, orders, *offers = lease.agree(
                    setup, host_label(self._membership), digest(ranks), *offer.identities
                )
                block_of = dict(zip(setup.ranks, blocks, strict=True))
                refusal = self._refusal(setup, name, ranks, block_of, orders)
                if len(ranks) > 1 and not salt:  # only now, as the members may come far apart
                    refusal = _refuse_overlap(setup, name, overlaps.is_set()) or refusal
                memory = offer.choose(() if refusal else ranks, list(zip(*offers, strict=True)))
                if not (memory or refusal):
                    memory, labels = _share_memory(setup, labels)
            if refusal:
                lease.is_refused = True
                raise refusal
            label_of = dict(zip(setup.ranks, labels, strict=True))
            hosts = Hosts(label_of[rank] for rank in ranks)
            opened = self.assemble(
                name, ranks, [block_of[rank] for rank in ranks], hosts, memory, lease
            )
        opened.timeout = timeout
        return opened

    def new_lease(self, identity: int, size: int) -> Lease:
        reap_all()
        control = self._context.control if size > 1 else None
        return Lease(control, identity, may_open=self._is_below_limit())

    def assemble(
        self,
        name: str,
        ranks: Sequence[int],
        blocks: Sequence[int],
        hosts: Hosts,
        memory: Mapping | None,
        lease: Lease,
    ) -> Communicator:
        """For a group on which its members have agreed."""
        open_offload, tag = self._context.open_offload, lease.creation_tag
        opened = Communicator(
            name,
            ranks,
            ranks.index(self._membership.rank),
            blocks,
            hosts,
            memory,
            lease.group,
            self._context,
            open_offload(tag) if open_offload and tag else None,
        )
        opened.spares = self.spares if hosts.count == 1 else None
        with self._lock:
            self._by_identity[lease.group] = opened
        if self._timeline:
            opened.record_into(self._timeline)
        if opened.rank == 0 and _log.isEnabledFor(logging.INFO):
            _log.info("tntcomm: %s uses %s", name, _format_means(hosts))
        return opened

    def open_successor(self, shrunk: Communicator, ranks: Sequence[int]) -> Communicator:
        """Collective over `ranks`, the members that are left.

        A further loss may fail the opening on only some of them. Those get a communicator that has
        failed, so that all return the same members and can shrink again together.
        """
        name, salt = name_group(ranks), shrunk.identity
        try:
            return self.open(name, ranks, salt, shrunk.timeout)
        except CommError as error:
            identity = self._identify(sorted(ranks), salt) + 1
            failed = self._new_setup(name, ranks, identity)
            failed.timeout = shrunk.timeout
            failed.fail_with(error.with_traceback(None))
        with self._lock:
            self._by_identity[identity] = failed
        return failed

    def open_host_log(self) -> HostLog | None:
        """Collective over the ranks of this host. Return None if they can share no file."""
        ranks = self._membership.local_ranks
        with self._setup_communicator(_START, ranks, self._identify(ranks)) as setup:
            file, _ = host_files.open_together(
                setup, Hosts([0] * len(ranks)), (0, 0), shm_segment.open_exported, None
            )
        return HostLog(file) if file else None

    def leave_on_exception(self) -> None:
        for communicator in self._communicators():
            communicator.leave_on_exception()

    def record(self) -> Timeline:
        """Have all communicators, present and future, record their collectives from now on."""
        self._timeline = self._timeline or Timeline()
        for communicator in self._communicators():
            communicator.record_into(self._timeline)
        return self._timeline

    def gather_at_start(self, value: Any) -> Any:
        """Collective over the job."""
        return self._run_in_setup(_START, range(self._membership.size), Call("allgather"), value)

    def await_members(self, name: str, ranks: Sequence[int]) -> None:
        """Collective over `ranks`. It pairs in order with openings on the same ranks."""
        self._run_in_setup(f"the opening of {name}", sorted(ranks), Call("barrier"), None)

    def finish_traced_calls(self) -> None:
        for communicator in self._communicators():
            communicator.finish_traced_calls()

    def close_all(self) -> None:
        """All stop first: their peers may be the very ranks that an open request waits for."""
        communicators = self._communicators()
        with contextlib.ExitStack() as closing:  # all, though one raises
            closing.callback(self.spares.clear)
            for communicator in communicators:
                closing.callback(communicator.close)
                communicator.stop()

    def _communicators(self) -> list[Communicator]:
        with self._lock:
            return list(self._by_identity.values())

    def _is_below_limit(self) -> bool:
        if len(self._by_identity) < _MOST_GROUPS:
            return True
        return sum(not each.closed for each in self._communicators()) < _MOST_GROUPS

    @contextlib.contextmanager
    def _opening(self, ranks: Sequence[int], salt: int) -> Iterator[threading.Event]:
        """Yield an event that is set if another thread opens the same group meanwhile."""
        key, overlaps = (frozenset(ranks), salt), threading.Event()
        with self._lock:
            for other in [event for event, its_key in self._openings.items() if its_key == key]:
                other.set()
                overlaps.set()
            self._openings[overlaps] = key
        try:
            yield overlaps
        finally:
            with self._lock:
                del self._openings[overlaps]

    def _refusal(
        self,
        setup: Communicator,
        name: str,
        ranks: Sequence[int],
        block_of: dict[int, int],
        orders: list[int],
    ) -> Exception | None:
        if len(set(orders)) > 1:
            error = MismatchError(
                f"the members of {name} list them in different orders; this rank has "
                f"{list(ranks)}.{gather_callers(setup)}"
            )
            return with_ranks(error, np.compress(np.not_equal(orders, digest(ranks)), setup.ranks))
        if full := [rank for rank, block in block_of.items() if block == NO_BLOCK]:
            control = self._context.control
            limit = min(_MOST_GROUPS, control.blocks) if control else _MOST_GROUPS
            return ValueError(
                f"the limit of {limit:,} open groups has been reached on {format_ranks(full)}; "
                "close some, on all their members"
            )
        return None

    def _identify(self, ranks: Sequence[int], salt: int = 0) -> int:
        """Counting keeps a failed setup's messages from the next one."""
        if salt:
            return digest([*ranks, salt, 0])
        with self._lock:
            members = digest(ranks)
            self._setups[members] += 1
            return digest([members, self._setups[members]])

    def _new_setup(self, name: str, ranks: Sequence[int], identity: int) -> Communicator:
        return Communicator(
            name,
            ranks,
            ranks.index(self._membership.rank),
            None,
            Hosts(ranks),
            _private_memory() if len(ranks) == 1 else None,
            identity,
            self._context,
        )

    @contextlib.contextmanager
    def _setup_communicator(
        self, name: str, ranks: Sequence[int], identity: int
    ) -> Iterator[Communicator]:
        setup = self._new_setup(name, ranks, identity)
        try:
            yield setup
        except BaseException:
            setup.abandon()
            raise
        setup.close()

    def _run_in_setup(self, name: str, ranks: Sequence[int], call: Call, value: Any) -> Any:
        with self._setup_communicator(name, ranks, self._identify(ranks)) as setup:
            return run_own(setup, call, value)

    def _is_oversubscribed(self) -> bool:
        """Launchers often bind each rank to cores of its own, and a cgroup may limit their time."""
        allowed = np.zeros(_MOST_CORES, bool)
        allowed[[core % _MOST_CORES for core in os.sched_getaffinity(0)]] = True
        own = np.packbits(allowed)[None], *cgroups.cpu_quota()
        neighbours = self._membership.local_ranks
        masks, quotas, holders = self._run_in_setup(_START, neighbours, Call("allgather"), own)
        sharers = (holders == holders[:, None]).sum(axis=1)
        cores = np.unpackbits(np.bitwise_or.reduce(masks)).sum()
        return bool(len(neighbours) > cores or (sharers > quotas).any())


def _refuse_overlap(setup: Communicator, name: str, overlaps: bool) -> Exception | None:
    """Collective."""
    racers = np.compress(run_own(setup, Call("allgather"), overlaps), setup.ranks).tolist()
    if not racers:
        return None
    error = MismatchError(
        f"two threads opened {name} at once on {format_ranks(racers)}, so each might be matched "
        "with the wrong thread of another rank. Open the groups before you start the threads."
    )
    return with_ranks(error, set(racers) - {setup.ranks[setup.rank]})


def digest(numbers: Sequence[int]) -> int:
    return int.from_bytes(hashlib.blake2b(np.array(numbers).tobytes(), digest_size=7).digest())


def _private_memory() -> Mapping:
    return Mapping(segment_bytes(1)[1])


def host_label(membership: Membership) -> int:
    return membership.local_ranks[0]


def _format_means(hosts: Hosts) -> str:
    if hosts.count == len(hosts.ranks) > 1:
        return "MPI messages"
    return "shared memory" + f" on {hosts.count} hosts, and MPI messages" * (hosts.count > 1)


def _share_memory(setup: Communicator, labels: list[int]) -> tuple[Mapping | None, list[int]]:
    """Return this host's memory, and labels in which a host without any has fallen apart."""
    hosts = Hosts(labels)
    sizes = segment_bytes(len(hosts.members[hosts.of[setup.rank]]))
    memory, hosts = host_files.open_together(
        setup, hosts, sizes, shm_segment.attach, "it will use slower MPI messages"
    )
    if memory is None and not hosts.count == setup.size > 1:
        memory = _private_memory()
    return memory, hosts.of
