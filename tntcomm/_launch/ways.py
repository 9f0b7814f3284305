"""The ways to start a job's processes, and how a signal then reaches the ranks.

`slurm.py`, `ulfm.py` and `spawner.py` each have one more.
"""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from tntcomm._bootstrap import launch_env, losses
from tntcomm._launch.processes import Processes
from tntcomm._launch.verdict import Verdict

STOPPING = (signal.SIGINT, signal.SIGTERM)


class Way:
    """Unless a subclass differs, one launcher starts the ranks and passes signals on to them."""

    # It then stays in this process's group, so a terminal's signals reach it, and ssh can ask for
    # a password. A process with a session of its own gets each signal only from the supervisor.
    shares_terminal = True
    ending = signal.SIGTERM  # a launcher that is killed outright could leave its ranks behind

    def __init__(self, processes: Processes, verdict: Verdict | None = None) -> None:
        self.processes, self.verdict = processes, verdict

    def send(self, number: int) -> None:
        self.processes.send(number, to_groups=False)

    def end(self) -> None:
        self.processes.send(self.ending)

    def collect_ends(self) -> None:
        """Tell the verdict of the ranks that have ended, unless their output does that."""


class OwnRanks(Way):
    """Each process is a rank."""

    shares_terminal = False
    ending = signal.SIGKILL

    def send(self, number: int) -> None:
        # The kernel drops SIGTSTP in a session without a terminal.
        self.processes.send(signal.SIGSTOP if number == signal.SIGTSTP else number)
        if number in STOPPING:
            self.processes.send(signal.SIGCONT)  # or a stopped rank would never act on it

    def collect_ends(self) -> None:
        if self.verdict and (store := self.processes.store):
            for rank in set(self.verdict.unfinished) - self.processes.running:
                self.verdict.note_report(rank, store.get(losses.key_of(rank)) or b"[]")
                self.verdict.note_end(rank, self.processes.started[rank].returncode)


def _children_of(parent: int) -> Iterator[int]:
    for process in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            if launch_env.parent_of(process) == parent:
                yield process


class LocalHydra(Way):
    """The launcher of MPICH and Intel MPI, with all ranks on this host."""

    shares_terminal = False
    ending = signal.SIGKILL  # its proxy then kills the ranks, which could ignore a SIGTERM


class LocalOpenMpi(Way):
    shares_terminal = False

    def send(self, number: int) -> None:
        """Its launcher would answer these by killing the ranks, which may be saving their work."""
        ranks = list(_children_of(self.processes.started[0].pid)) if number in STOPPING else []
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)
        if not ranks:
            super().send(number)


def local_mpiexec(vendor: str) -> type[Way]:
    return LocalOpenMpi if vendor == "Open MPI" else LocalHydra
