"""What a rank does between leaving the job and its exit.

It tells ranks that still wait for it that it will not come, and waits until all have left, as
MPI_Finalize would. But it sleeps, and it does not wait for ever for a rank that it gave up on.
"""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tntcomm._bootstrap import abort
from tntcomm._bootstrap.membership import Membership
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._engine.control import ControlPlane
from tntcomm._errors import CommTimeoutError
from tntcomm._settings import Settings

_SHORTEST_NAP, _LONGEST_NAP = 0.0002, 0.02
_QUIET_SECONDS = 6
_ANSWER_SECONDS = 1
_MOST_ROUNDS = 100
_kept: list[object] = []  # until the process ends
_log = logging.getLogger("tntcomm")


class _MpiBarrier:
    """It repeats until no control message is under way, as MPI may abort on one that is left."""

    def __init__(self, membership: Membership, control: ControlPlane) -> None:
        self._mpi, self._comm, self._control = membership.mpi, membership.comm, control
        self._request: Any = None
        self._totals = self._last_totals = np.zeros(0, np.uint32)
        self._rounds = 0
        self._gives_up_at = math.inf
        _kept.append(membership.lock_file)  # or a peer that is still here would think it dead

    @property
    def has_met(self) -> bool:
        return self._rounds > 0

    def is_passed(self, is_quiet: bool) -> bool:
        if self._control.knows_of_death():
            return self._has_given_up()
        if self._request is None and is_quiet:
            self._totals = np.array([self._control.has_failure, *self._control.counts], np.uint32)
            self._request = self._comm.Iallreduce(self._mpi.IN_PLACE, self._totals)
        if self._request is None or not self._request.Test():
            return False
        failures, sent, received = self._totals
        is_drained = sent == received and np.array_equal(self._totals, self._last_totals)
        self._request, self._last_totals, self._rounds = None, self._totals, self._rounds + 1
        if is_drained and not failures:  # or its last messages could reach the next communicator
            _report_unreceived(self._comm.rank, self._control)
            self._comm.Free()
        return bool(is_drained or failures or self._rounds == _MOST_ROUNDS)

    def _has_given_up(self) -> bool:
        """MPI can end only with all its ranks, so the others are told to exit without that."""
        if self._gives_up_at == math.inf:
            abort.is_aborting, self._gives_up_at = True, time.monotonic() + _ANSWER_SECONDS
            _kept.append(self)  # MPI may yet write to its buffer
            self._control.ask_who_has_left()
        return time.monotonic() > self._gives_up_at


class _LocalBarrier:
    """Without a launcher a rank waits for none, as one of its peers may be waiting for its exit."""

    has_met = False

    def __init__(self, membership: Membership, control: ControlPlane) -> None:
        self._membership, self._control = membership, control

    def is_passed(self, is_quiet: bool) -> bool:
        membership, control = self._membership, self._control
        if membership.has_launcher or control.owed_messages:
            transport, ranks = membership.transport, range(membership.size)
            if is_quiet or control.knows_of_death():
                transport.mark_left()
            if not all(transport.has_left(rank) or control.has_died(rank) for rank in ranks):
                return False
            control.answer_for_absence()
        if not control.has_failure:
            _report_unreceived(membership.rank, control)
        control.stop_watching()
        return True


class _SurvivorsBarrier:
    """Under ULFM a rank's exit is a failure to its peers, who may then lose its last messages."""

    has_met = False

    def __init__(self, membership: Membership, control: ControlPlane) -> None:
        self._ranks, self._control = range(membership.size), control
        control.ask_who_has_left()

    def is_passed(self, is_quiet: bool) -> bool:
        control = self._control
        gone = control.leavers | control.others_suspects.keys()
        return all(rank in gone or control.has_died(rank) for rank in self._ranks)


class _Pace:
    """MPI moves only a few messages between two naps, so there are none while any move."""

    def __init__(self, *controls: ControlPlane) -> None:
        self._controls, self._moved_at = controls, time.monotonic()
        self._counts: list[tuple[int, int, int]] = []

    def nap(self) -> None:
        counts = [(control.owed_messages, *control.counts) for control in self._controls]
        if counts != self._counts:
            self._counts, self._moved_at = counts, time.monotonic()
        idle = time.monotonic() - self._moved_at
        if idle < _SHORTEST_NAP:
            os.sched_yield()
        else:
            time.sleep(min(max(idle / 8, _SHORTEST_NAP), _LONGEST_NAP))


def _deliver(control: ControlPlane, gives_up: Callable[[], bool], lock: Any) -> None:
    pace = _Pace(control)
    while True:
        with lock:
            if gives_up() or control.answer_for_absence():
                return
            control.knows_of_death()  # nothing is owed to a rank that has died
        pace.nap()


def _report_unreceived(rank: int, control: ControlPlane) -> None:
    if count := control.unreceived:
        messages = "a message that was" if count == 1 else f"{count:,} messages that were"
        _log.warning("tntcomm: rank %d never received %s sent to it", rank, messages)


class _Leaver:
    def __init__(self, membership: Membership, control: ControlPlane, settings: Settings) -> None:
        self._membership, self.control, self._settings = membership, control, settings
        over_mpi = _SurvivorsBarrier if membership.survives else _MpiBarrier
        self._barrier = (over_mpi if membership.mpi else _LocalBarrier)(membership, control)
        self._warning_after = settings.stall_warning or math.inf
        self._asked_after = math.inf
        self._has_warned = self._is_over = False
        self._last_to_wait_since: float | None = None
        self._lock = threading.Lock()  # so that nothing is sent once the barrier is passed

    def all_have_left(self) -> bool:
        with self._lock:
            if not self._is_over and self._barrier.is_passed(self.control.answer_for_absence()):
                self._is_over = True
        return self._is_over

    def deliver(self) -> None:
        """Send what this rank owes, as the program may work or idle for long before it exits."""
        _deliver(self.control, lambda: self._is_over or abort.is_aborting, self._lock)

    def await_savers(self) -> None:
        await_savers(self._membership, self.control, self._settings, self.all_have_left)

    def has_suspects(self) -> bool:
        return not self._membership.survives and bool(self.control.suspects())

    def watch(self, lingered: float) -> None:
        if self._barrier.has_met:
            return
        if self._asked_after == math.inf and (
            self.has_suspects() or lingered > self._warning_after
        ):
            self._asked_after = lingered
            self.control.ask_who_has_left()
        if self._asked_after == math.inf:
            return
        others = set(range(self._membership.size)) - self.control.leavers
        absent = {rank for rank in others if not self.control.has_died(rank)}
        suspects = self.control.others_suspects | self.control.suspects()
        if absent and self.has_suspects() and absent <= suspects.keys():
            self._check_grace(absent, max(suspects[rank] for rank in absent))
        elif absent and lingered > max(self._warning_after, self._asked_after) + _ANSWER_SECONDS:
            self._warn(f"the job cannot end until it is left by {format_ranks(absent)}")

    def _warn(self, text: str) -> None:
        if not self._has_warned and self._membership.rank == min(self.control.leavers):
            self._has_warned = True
            _log.warning("tntcomm: %s", text)

    def _check_grace(self, absent: set[int], grace: float) -> None:
        """The clock starts once all others have left, as they may be saving their work."""
        self._last_to_wait_since = self._last_to_wait_since or time.monotonic()
        waited = time.monotonic() - self._last_to_wait_since
        silence = f"nothing has been heard from {format_ranks(absent)} since a collective failed"
        if waited > grace:
            raise CommTimeoutError(f"{silence}, and all other ranks have left; ending the job")
        if waited > _QUIET_SECONDS:
            self._warn(f"{silence}; the job will be ended after {grace:g} s, or by an interrupt")


_leavers: list[_Leaver] = []
os.register_at_fork(after_in_child=_leavers.clear)


def _forget_ended_jobs() -> None:
    _leavers[:] = [leaver for leaver in _leavers if not leaver.all_have_left()]


def leave(membership: Membership, control: ControlPlane, settings: Settings) -> None:
    """Does not wait, as the program may have more to do with the other ranks."""
    leaver = _Leaver(membership, control, settings)
    _leavers.append(leaver)
    _forget_ended_jobs()
    mpi = membership.mpi  # below this thread level, closing each group has waited for its messages
    if control.owed_messages and (mpi is None or mpi.Query_thread() == mpi.THREAD_MULTIPLE):
        # No thread may start while Python exits, and `linger` then delivers.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=leaver.deliver, name="tntcomm", daemon=True).start()


def await_savers(
    membership: Membership,
    control: ControlPlane,
    settings: Settings,
    all_have_left: Callable[[], bool] = lambda: False,
) -> None:
    """For a rank that dies of an exception, after which its launcher may end the job.

    Without such a launcher, it only gives its last messages a few seconds to arrive.
    """
    if membership.has_launcher:
        abort.limit_exit(abort.EXIT_SECONDS + settings.exit_grace)
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            _wait_for_savers(membership, control, settings, all_have_left)
        abort.limit_exit()
    elif control.owed_messages:
        abort.limit_exit(abort.EXIT_SECONDS)
        deadline = time.monotonic() + abort.EXIT_SECONDS
        _deliver(control, lambda: time.monotonic() > deadline, contextlib.nullcontext())


def await_savers_of_left_job() -> None:
    """The same for a rank whose exception has passed a `finally` that called `finalize`."""
    for leaver in _leavers[-1:]:
        leaver.await_savers()


def _wait_for_savers(
    membership: Membership,
    control: ControlPlane,
    settings: Settings,
    all_have_left: Callable[[], bool],
) -> None:
    """Wait a few seconds for ranks to notice, and then for those that have, as they may save."""
    started, has_warned, pace = time.monotonic(), False, _Pace(control)
    control.ask_who_has_left()
    while not all_have_left():
        control.answer_for_absence()
        waited, others = time.monotonic() - started, set(range(membership.size)) - control.leavers
        running = {rank for rank in others if not control.has_died(rank)}
        is_late = waited > abort.EXIT_SECONDS
        if not running or (is_late and not running & control.savers):
            return
        savers = format_ranks(running & control.savers)
        if is_late and waited > settings.exit_grace:
            _log.error("tntcomm: the time for %s to end is up; see TNTCOMM_EXIT_GRACE", savers)
            return
        if is_late and not has_warned:
            has_warned = True
            _log.warning(
                "tntcomm: rank %d has failed, and gives %s up to %g s to save and end",
                *(membership.rank, savers, settings.exit_grace),
            )
        pace.nap()


def linger() -> None:
    """Return once every rank has left every job of this one's, or raise CommTimeoutError."""
    abort.flush_output()  # another rank may end the job
    started, pace = time.monotonic(), _Pace(*(leaver.control for leaver in _leavers))
    while _leavers:
        try:
            lingered = time.monotonic() - started
            pace.nap()
            _forget_ended_jobs()
            for leaver in _leavers:
                leaver.watch(lingered)
        except (SystemExit, KeyboardInterrupt):
            # The ranks that are still at work have had the same signal, and may be saving.
            if any(leaver.has_suspects() for leaver in _leavers):
                raise
