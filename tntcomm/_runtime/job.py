"""A running job: how a rank joins it and leaves it. It is imported only when one starts."""

import functools
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tntcomm import _settings
from tntcomm._arrays import pool
from tntcomm._bootstrap import abort, children, launch_env, losses, shutdown, startup
from tntcomm._bootstrap.launch_env import Given, Kind, Place
from tntcomm._bootstrap.losses import GRACE_SECONDS
from tntcomm._bootstrap.membership import Membership
from tntcomm._core import Communicator
from tntcomm._diagnostics.trace import Trace
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._engine import progress
from tntcomm._engine.control import ControlPlane
from tntcomm._errors import LaunchError
from tntcomm._names import VERSION
from tntcomm._runtime import shrinking
from tntcomm._runtime.comm_factory import CommFactory, Context
from tntcomm._runtime.host_log import HostLog
from tntcomm._settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_log = logging.getLogger("tntcomm")


def find_disagreement(by_rank: dict[int, dict[str, Any]]) -> str | None:
    """Return a sentence on the first setting whose values differ between these ranks."""
    for name in next(iter(by_rank.values())):
        holders: dict[Any, list[int]] = {}
        for rank, values in by_rank.items():
            holders.setdefault(values.get(name), []).append(rank)
        if len(holders) > 1:
            found = " and ".join(f"{x} on {format_ranks(ranks)}" for x, ranks in holders.items())
            return f"{name} must be the same on every rank, but is {found}"
    return None


def _join(
    given: "Intracomm | Given | None", settings: Settings, hook_exit: Callable[[Any], None]
) -> Membership:
    """The user's arguments win, and then the innermost launcher."""
    launch = launch_env.find_launch() if given is None else None
    if not isinstance(given, Given) and (launch is None or launch.kind is Kind.MPI):
        return startup.join(given, settings, hook_exit)
    from tntcomm._bootstrap import store_startup

    if launch:
        membership = store_startup.join_launch(launch, settings)
    else:
        assert isinstance(given, Given)
        membership = store_startup.join_given(given, settings)
    hook_exit(membership.mpi)
    return membership


def _silent_ranks(control: ControlPlane) -> set[int]:
    return {rank for rank, seconds in control.suspects().items() if seconds <= GRACE_SECONDS}


class Job:
    def __init__(
        self,
        given: "Intracomm | Given | None",
        began: int,
        hook_exit: Callable[[Any], None],
        arrival_timeout: float | None,
    ) -> None:
        """`began` is when the program did, by the wall clock. `hook_exit` is given MPI."""
        self.process = os.getpid()
        self.settings = _settings.read_settings()
        _settings.apply_log_level(self.settings.log_level)
        self.devices_per_node: int | None = None
        self.has_selected = False
        self.given = given if isinstance(given, Given) else None
        timeout = self.settings.timeout if arrival_timeout is None else arrival_timeout
        self.membership = _join(given, self.settings._replace(timeout=timeout), hook_exit)
        if self.given is None and launch_env.survives():
            self.membership = self.membership._replace(has_launcher=False, survives=True)
        transport, largest_tag = self.membership.transport, self.membership.largest_tag
        self._control = ControlPlane(transport, largest_tag) if transport else None
        rank, neighbours = self.membership.rank, self.membership.local_ranks
        self.place = Place(rank, self.membership.size, neighbours.index(rank), len(neighbours))
        if self._control and self.membership.lock_file:
            lingers = self.membership.has_launcher or self.membership.mpi is not None
            self._control.watch(self.membership.lock_file, neighbours, lingers)
        if self.membership.size > 1 or launch_env.launched_size() > 1:
            children.mark_children(self.place)
        if self.membership.size > 1:
            abort.install_hook(self.process)
        self._trace: Trace | None = None
        self.log: HostLog | None = None
        self._left_out: set[int] = set()
        self._remaining = set(range(self.membership.size))
        try:
            self._open(began)
        except BaseException:
            self._leave()
            raise

    def _open(self, began: int) -> None:
        membership = self.membership
        self.factory = CommFactory(
            membership,
            Context(self.settings, self._control, membership.open_offload, membership.survives),
        )
        self.log = self.factory.open_host_log()
        own = json.dumps([{"tntcomm's version": VERSION} | self.settings.to_agree_on(), began])
        gathered = self.factory.gather_at_start(np.frombuffer(f"{own}\n".encode(), np.uint8))
        settings, times = zip(*map(json.loads, gathered.tobytes().splitlines()), strict=True)
        if flaw := find_disagreement(dict(enumerate(settings))):
            raise LaunchError(f"{flaw}. `tntcomm run -x VAR=VALUE` sets a variable for all.")
        self._origins = itertools.count(min(times))  # one for each trace
        if self.settings.trace:
            self.start_trace(self.settings.trace)
        if self.membership.rank == 0:
            for complaint in _settings.unknown_variables():
                _log.warning("tntcomm: %s", complaint)
        _log.debug("tntcomm: rank %d is process %d", self.membership.rank, self.process)
        self.world = self.factory.open("the world group", range(self.membership.size))

    def start_trace(self, path: Path) -> None:
        self.finish_trace()
        path = path.with_stem(path.stem + self.membership.suffix)
        self._trace = Trace(self.factory.record(), path, next(self._origins))

    def finish_trace(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.write(self.membership.rank)

    def shrink(self, revoked: Communicator) -> Communicator:
        log = self.log if set(revoked.ranks) <= set(self.membership.local_ranks) else None
        note = functools.partial(self._note_shrink, set(revoked.ranks) >= self._remaining)
        ranks = shrinking.find_survivors(revoked, log, self.settings.stall_warning, note)
        if self._control:  # a member that was only late is no loss
            self._control.noticed.difference_update(ranks)
        return self.factory.open_successor(revoked, ranks)

    def _choose_master(self, lost: Iterable[int]) -> None:
        self._remaining.difference_update(lost)
        if (master := min(self._remaining, default=0)) != self.place.master:
            self.place = self.place._replace(master=master)
            children.mark_children(self.place)

    def _note_shrink(self, held_all: bool, left_out: list[int], silent: list[int]) -> None:
        self._left_out.update(left_out)
        if held_all or self.place.rank in left_out:
            self._choose_master(left_out)
        elif self._control:  # a rank that has only closed a lesser group goes on in the job
            self._choose_master([*silent, *filter(self._control.has_died, left_out)])
        for rank in silent:
            assert self._control
            self._control.give_up_on(rank, GRACE_SECONDS)
        # The launcher is told now, as this rank may be killed before it exits.
        if silent and self._control and self.membership.survives:
            self._report(losses.Report((), self._left_out, _silent_ranks(self._control)))

    def _report(self, report: losses.Report) -> None:
        if self.membership.is_whole:
            losses.send(self.membership.rank, report._replace(master=[self.place.master]))

    def _report_losses(self, control: ControlPlane) -> None:
        """Also stop waiting for silent ranks, as the launcher will end them."""
        control.answer_for_absence()
        silent = _silent_ranks(control)
        for rank in silent:
            control.count_as_dead(rank)
        silent.update(filter(control.has_died, range(self.membership.size)))
        self._report(losses.Report(control.noticed, self._left_out, silent))

    def leave_on_exception(self) -> None:
        """Fail the peers' calls. If the launcher will end them with this rank, let them save."""
        abort.limit_exit()
        self.finish_trace()
        if not self._control:
            return
        self._control.mark_raised()
        self.factory.leave_on_exception()
        if self.membership.survives:
            self._report_losses(self._control)
        progress.stop_progress_thread()  # Python's exit frees the memory that it reads
        shutdown.await_savers(self.membership, self._control, self.settings)

    def _leave(self) -> None:
        progress.stop_progress_thread()
        pool.empty_pool()
        if self.log:
            self.log.close()
        if self._control and self.membership.survives:
            self._report_losses(self._control)
        if self._control:
            shutdown.leave(self.membership, self._control, self.settings)

    def end(self) -> None:
        try:
            self.factory.close_all()
        finally:
            self._leave()
            self.finish_trace()
