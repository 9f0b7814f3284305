"""A team: a group that averages gradients, and may answer one step late."""

import copy
import logging
import time
from typing import Any

import tntcomm as tnt

_log = logging.getLogger("tntcomm.ml_comm")


def _show_timings() -> None:
    _log.setLevel(logging.INFO)
    if not _log.hasHandlers():  # Python's last resort shows nothing below a warning
        _log.addHandler(logging.StreamHandler())


class Team:
    def __init__(self, number: int) -> None:
        self.number, self.group = number, tnt.Group(range(tnt.get_size()))
        self._request: tnt.Request | None = None
        self.configure(None, 0)

    def configure(self, blocking_steps: int | None, report_every: int) -> None:
        """With None, every step blocks. Counting starts over."""
        if self._request is not None:
            self._request.wait()
        self.blocking_steps, self._report_every = blocking_steps, report_every
        self._plan: tnt.TensorAllreducer | None = None
        self._request, self._steps, self._seconds = None, 0, 0.0
        if report_every:
            _show_timings()

    def _average_late(self, gradients: list[Any]) -> list[Any]:
        """The last step that blocks gives its average twice: at once, and at the next step."""
        earlier = self._request
        plan = self._plan or tnt.TensorAllreducer(gradients, self.group, op="mean")
        try:
            self._request = plan.start(copy.deepcopy(gradients))  # the caller reuses its arrays
        except ValueError as error:
            error.add_note(f"Team {self.number} answers one step late; give each list its own.")
            raise
        self._plan = plan
        if earlier is None:
            return list(copy.deepcopy(self._request.wait()))
        return list(earlier.wait())

    def average(self, gradients: list[Any]) -> list[Any]:
        began = time.perf_counter()
        if self.blocking_steps is None or self._steps + 1 < self.blocking_steps:
            averages: list[Any] = tnt.allreduce(gradients, "mean", group=self.group)
        else:
            averages = self._average_late(gradients)
        self._steps += 1
        self._seconds += time.perf_counter() - began
        if self._report_every and self._steps % self._report_every == 0:
            mean, self._seconds = self._seconds / self._report_every, 0.0
            if self.group.rank == 0:
                _log.info(
                    "tntcomm: team %d, step %d: gradients took %.3f ms a step",
                    *(self.number, self._steps, mean * 1e3),
                )
        return averages
