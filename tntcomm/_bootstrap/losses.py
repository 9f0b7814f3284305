"""In a job that outlives its ranks: what they tell the launcher, and how that judges the job.

Ranks that our launcher has started report through its folder. Under mpiexec a report is a marked
line on standard error, the only thing that reaches `tntcomm run` from every host.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tntcomm._bootstrap import launch_env
from tntcomm._bootstrap.processes import GRACE_SECONDS, Processes, format_status
from tntcomm._bootstrap.stores import Folder

MARK = "\x1etntcomm-1"  # with the version of the reports
_TICK_SECONDS = 0.05
_NO_MASTER = (
    "the master was lost, so the job's result may not be saved. To give it a successor, shrink the "
    "group that holds all ranks."
)


class Report(NamedTuple):
    noticed: Iterable[int] = ()  # an error has named these as lost or late
    left_out: Iterable[int] = ()  # by a shrink; itself too, if it was
    silent: Iterable[int] = ()  # it has given up on these, and has not heard from them since
    master: Iterable[int] = (0,)  # the one rank that it takes for that


def send(rank: int, report: Report) -> None:
    text, launch = json.dumps([sorted(ranks) for ranks in report]), launch_env.find_launch()
    if launch and launch.kind is launch_env.Kind.OWN:
        Folder(Path(launch.detail)).put(f"losses.{rank}", text.encode())
    else:
        os.write(2, f"{MARK} {rank} report {text}\n".encode())


def format_loss(rank: int, status: int | None) -> str:
    stalled = "stalled or was cut off, and was ended with the job"
    return f"rank {rank} {stalled if status is None else format_status(status)}"


def _print_loss(rank: int, status: int | None) -> None:
    print(f"tntcomm: {format_loss(rank, status)}", file=sys.stderr, flush=True)


class Verdict:
    def __init__(self, ranks: int, tell: Callable[[int, int | None], None] = _print_loss) -> None:
        self._ranks, self._tell = range(ranks), tell
        self.statuses: dict[int, int] = {}  # in the order that the ranks ended
        self._reports: dict[int, Report] = {}
        self._only_silent_since: float | None = None
        self._ended_before_stop: set[int] | None = None

    def note_report(self, rank: int, text: bytes) -> None:
        self._reports[rank] = Report(*json.loads(text))

    def note_end(self, rank: int, status: int) -> None:
        self.statuses[rank] = status
        if status:
            self._tell(rank, status)

    def note_stop(self) -> None:
        """The user has signalled the job to stop, so a later death by a signal is no mere loss."""
        if self._ended_before_stop is None:
            self._ended_before_stop = set(self.statuses)

    def _ranks_in(self, field: str, reporters: Iterable[int]) -> set[int]:
        reports = (self._reports.get(rank, Report()) for rank in reporters)
        return {rank for report in reports for rank in getattr(report, field)}

    @property
    def unfinished(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self.statuses]

    def is_over(self) -> bool:
        """A rank that the others have given up on gets a few seconds after they have ended."""
        trusted = self.statuses.keys() - self._ranks_in("left_out", self._ranks)
        if not self._ranks_in("silent", trusted).issuperset(self.unfinished):
            return False
        self._only_silent_since = self._only_silent_since or time.monotonic()
        return not self.unfinished or time.monotonic() > self._only_silent_since + GRACE_SECONDS

    def tell_of_unfinished(self) -> None:
        for rank in self.unfinished:
            self._tell(rank, None)

    def failure(self) -> int:
        """Return 0 if the survivors have ended well, and else the status of one that has not.

        A rank is lost, and so no survivor, if it was killed or if one that ended well noticed. But
        the master saves the result, so one must have ended well.
        """
        left_out = self._ranks_in("left_out", self._ranks)
        well = [
            rank for rank, status in self.statuses.items() if not status and rank not in left_out
        ]
        lost = left_out | self._ranks_in("noticed", well)
        failed = {rank: status for rank, status in self.statuses.items() if status}
        killed = {rank for rank, status in failed.items() if status < 0}
        lost |= killed if self._ended_before_stop is None else killed & self._ended_before_stop
        unexcused = [status for rank, status in failed.items() if rank not in lost]
        if not well:
            return next(iter([*unexcused, *failed.values()]), int(bool(self.unfinished)))
        # The launcher itself has failed if it left ranks unfinished that nobody had given up on.
        given_up = lost | self._ranks_in("silent", self.statuses)
        if unexcused or not given_up.issuperset(self.unfinished):
            return next(iter(unexcused), 1)
        ended_well = self.statuses.keys() - failed.keys()
        if any(rank in self._ranks_in("master", [rank]) for rank in ended_well):
            return 0
        print(f"tntcomm: {_NO_MASTER}", file=sys.stderr, flush=True)
        return next(iter(failed.values()), 1)


def watch(job: Processes, folder: Path, verdict: Verdict, seconds: float) -> bool:
    """Wait for ranks that our launcher has started. Return False on a timeout."""
    deadline, store = time.monotonic() + seconds, Folder(folder)
    while not verdict.is_over():
        if time.monotonic() > deadline:
            return False
        job.wait(_TICK_SECONDS, ends_on_failure=False)
        for rank in verdict.unfinished:
            if (status := job.started[rank].returncode) is not None:
                verdict.note_report(rank, store.get(f"losses.{rank}") or b"[]")
                verdict.note_end(rank, status)
    verdict.tell_of_unfinished()
    return True
