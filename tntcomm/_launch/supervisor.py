"""Starts, signals, waits for and ends a job. The policy is the same for every way to start one.

A job is over when all its processes have ended, or when one has failed and gives it its status. If
it is to outlive its ranks, a `Verdict` decides both instead.
"""

import functools
import math
import os
import signal
import sys
from typing import Any, Self

from tntcomm._bootstrap.losses import GRACE_SECONDS
from tntcomm._launch.processes import format_status
from tntcomm._launch.starter import PASSED_ON, die_with_parent
from tntcomm._launch.ways import STOPPING, Way

_TYPED = (signal.SIGINT, signal.SIGQUIT)
_JOB_CONTROL = (signal.SIGTSTP, signal.SIGCONT)
_MOST_INTERRUPTS = 2


class Supervisor:
    """Leaving its `with` block ends whatever still runs."""

    def __init__(self, way: Way) -> None:
        self._way, self._processes, self._verdict = way, way.processes, way.verdict
        self.stops: list[int] = []
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        try:
            if self._processes.running:
                self._way.end()
                self._processes.wait(GRACE_SECONDS)
        finally:
            self._processes.close()
        if self._verdict and self._has_ended:
            self._verdict.tell_of_unfinished()

    def run(self, seconds: float = math.inf, *, owns_process: bool = False) -> bool:
        """Start the job and wait until it is over. Return False on a timeout.

        If the job owns this process, it gets all its signals and dies with it. Otherwise it gets
        only a KeyboardInterrupt, and any thread may call this.
        """
        dying = functools.partial(die_with_parent, os.getpid(), self._way.ending)
        try:
            self._processes.start(not self._way.shares_terminal, dying if owns_process else None)
            if owns_process:
                self._take_signals()
            self._has_ended = self._processes.wait(seconds, until=self._is_over)
        except KeyboardInterrupt:
            self._way.send(signal.SIGINT)
            self._processes.wait(GRACE_SECONDS)
            raise
        # A launcher may outlast its ranks, and ranks that were told to stop may be saving.
        if not self._verdict.unfinished if self._verdict else self.stops:
            self._processes.wait(GRACE_SECONDS)
        return self._has_ended

    def _is_over(self) -> bool:
        self._way.collect_ends()
        return self._verdict.is_over() if self._verdict else self._processes.failure is not None

    def _take_signals(self) -> None:
        for number in (*(getattr(signal, name) for name in PASSED_ON), signal.SIGTSTP):
            is_shells_affair = self._way.shares_terminal and number in _JOB_CONTROL
            # A signal that `reset_signals` has left ignored, as under nohup, stays so.
            if not is_shells_affair and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: Any) -> None:
        if number in STOPPING:
            self.stops.append(number)
            if self._verdict:
                self._verdict.note_stop(number)
        has_arrived = self._way.shares_terminal and number in _TYPED and os.isatty(0)
        if self.stops.count(signal.SIGINT) > _MOST_INTERRUPTS:
            self._way.end()
        elif not has_arrived:
            self._way.send(number)
        if number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)


def supervise(way: Way) -> int:
    """Give this process to a job. Return the job's exit status, as a shell would report it."""
    with Supervisor(way) as supervisor:
        supervisor.run(owns_process=True)
    rank, status = way.processes.failure or (0, 0)
    if way.verdict:
        status = way.verdict.failure()
    elif status and len(way.processes.started) > 1:
        print(f"tntcomm: rank {rank} {format_status(status)}", file=sys.stderr)
    if not status and supervisor.stops.count(signal.SIGINT) > 1:
        status = -signal.SIGINT  # MPICH's launcher has then killed the ranks, but may report 0
    return status if status >= 0 else 128 - status
