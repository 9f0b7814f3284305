"""What a rank does between leaving the job and ending MPI.

It tells ranks that still wait for it that it will not come, and waits until all have left, as
MPI_Finalize would. But it sleeps, and it does not wait for ever for a rank that it gave up on.
"""

import logging
import math
import time
from typing import Any

import numpy as np

from tntcomm._bootstrap import abort
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._errors import CommTimeoutError
from tntcomm._settings import Settings
from tntcomm._transport.control import ControlPlane

_SHORTEST_NAP, _LONGEST_NAP = 0.0002, 0.02
_QUIET_SECONDS = 6
_ANSWER_SECONDS = 1
_log = logging.getLogger("tntcomm")


class _Leaver:
    def __init__(self, mpi: Any, comm: Any, control: ControlPlane, settings: Settings) -> None:
        self._mpi, self._comm, self._control = mpi, comm, control
        self._failures = np.array([control.has_failure], np.int32)
        self._barrier: Any = None
        self._warning_after = settings.stall_warning or math.inf
        self._asked_after = math.inf
        self._has_warned = self._is_over = False
        self._last_to_wait_since: float | None = None

    def all_have_left(self) -> bool:
        if self._is_over:
            return True
        if self._control.answer_for_absence() and self._barrier is None:
            self._barrier = self._comm.Iallreduce(self._mpi.IN_PLACE, self._failures)
        if self._barrier is None or not self._barrier.Test():
            return False
        self._is_over = True
        if not self._failures[0]:  # or its last messages could reach the next communicator
            self._report_unreceived()
            self._comm.Free()
        return True

    def _report_unreceived(self) -> None:
        if count := self._control.unreceived:
            messages = "a message that was" if count == 1 else f"{count:,} messages that were"
            _log.warning("tntcomm: rank %d never received %s sent to it", self._comm.rank, messages)

    def has_suspects(self) -> bool:
        return bool(self._control.suspects())

    def watch(self, lingered: float) -> None:
        if self._asked_after == math.inf and (
            self.has_suspects() or lingered > self._warning_after
        ):
            self._asked_after = lingered
            self._control.ask_who_has_left()
        if self._asked_after == math.inf:
            return
        absent = set(range(self._comm.size)) - self._control.leavers
        suspects = self._control.others_suspects | self._control.suspects()
        if absent and self.has_suspects() and absent <= suspects.keys():
            self._check_grace(absent, max(suspects[rank] for rank in absent))
        elif absent and lingered > max(self._warning_after, self._asked_after) + _ANSWER_SECONDS:
            self._warn(f"the job cannot end until it is left by {format_ranks(absent)}")

    def _warn(self, text: str) -> None:
        if not self._has_warned and self._comm.rank == min(self._control.leavers):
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


def _forget_ended_jobs() -> None:
    _leavers[:] = [leaver for leaver in _leavers if not leaver.all_have_left()]


def leave(mpi: Any, comm: Any, control: ControlPlane, settings: Settings) -> None:
    """Does not wait, as the program may have more to do with the other ranks."""
    _leavers.append(_Leaver(mpi, comm, control, settings))
    _forget_ended_jobs()


def linger() -> None:
    """Return once every rank has left every job of this one's, or raise CommTimeoutError."""
    abort.flush_output()  # another rank may end the job
    started = time.monotonic()
    while _leavers:
        try:
            lingered = time.monotonic() - started
            time.sleep(min(max(lingered / 8, _SHORTEST_NAP), _LONGEST_NAP))
            _forget_ended_jobs()
            for leaver in _leavers:
                leaver.watch(lingered)
        except (SystemExit, KeyboardInterrupt):
            # The ranks that are still at work have had the same signal, and may be saving.
            if any(leaver.has_suspects() for leaver in _leavers):
                raise
