"""Judges a job that outlives its ranks, by their statuses and their reports of losses."""

import json
import sys
import time
from collections.abc import Callable, Iterable

from tntcomm._bootstrap.losses import GRACE_SECONDS, Report
from tntcomm._launch.processes import format_status

_NO_MASTER = (
    "the master was lost, so the job's result may not be saved. To give it a successor, shrink the "
    "group that holds all ranks."
)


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
        self._stop = 0  # the first signal by which the user has told the job to stop
        self._ended_before_stop: set[int] = set()

    def note_report(self, rank: int, text: bytes) -> None:
        self._reports[rank] = Report(*json.loads(text))

    def note_end(self, rank: int, status: int) -> None:
        self.statuses[rank] = status
        if status:
            self._tell(rank, status)

    def note_stop(self, number: int) -> None:
        """The user has signalled the job to stop, so a later death by a signal is no mere loss."""
        if not self._stop:
            self._stop, self._ended_before_stop = number, set(self.statuses)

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
        lost |= killed & self._ended_before_stop if self._stop else killed
        unexcused = [status for rank, status in failed.items() if rank not in lost]
        # The launcher was stopped or failed if it left ranks unfinished that none had given up on.
        is_cut_short = set(self.unfinished) - lost - self._ranks_in("silent", self.statuses)
        if is_cut_short and self._stop:
            return -self._stop
        if not well:
            return next(iter([*unexcused, *failed.values()]), int(bool(self.unfinished)))
        if unexcused or is_cut_short:
            return next(iter(unexcused), 1)
        ended_well = self.statuses.keys() - failed.keys()
        if any(rank in self._ranks_in("master", [rank]) for rank in ended_well):
            return 0
        print(f"tntcomm: {_NO_MASTER}", file=sys.stderr, flush=True)
        return next(iter(failed.values()), 1)
