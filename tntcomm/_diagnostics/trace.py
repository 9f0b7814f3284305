"""Writes a timeline in the Trace Event format, which Perfetto opens.

Each rank adds its own events to the file, under a lock. That needs no collective, so a job that has
failed leaves a trace too.
"""

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tntcomm._arrays.description import read_call
from tntcomm._diagnostics import wording
from tntcomm._diagnostics.timeline import Timeline

_VERSION = 1
_ENDING = b"\n]}\n"


def _events(events: Any, groups: list[str], rank: int, origin: int, lost: int) -> Iterator[Any]:
    # The wall clock is the one that hosts keep in step.
    shift = time.time_ns() - time.monotonic_ns() - origin
    names = {call: wording.format_call(read_call(call)) for call in set(events["call"].tolist())}

    def label(kind: str, name: str, **ids: int) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": rank + 1, **ids, "args": {"name": name}}

    def track(group: int) -> int:
        """Viewers want these distinct across processes, and not 0."""
        return (rank + 1) * 10_000 + group % 10_000

    def span(name: str, group: int, start: int, end: int) -> dict[str, Any]:
        # Eighths of a microsecond are exact as floats, so no span ends after the one that holds it.
        start, end = (start + shift) // 125, (end + shift) // 125
        times = {"ts": start / 8, "dur": (end - start) / 8}
        return {"ph": "X", "name": name, "pid": rank + 1, "tid": track(group), **times}

    dropped = f" (without its first {lost:,} collectives)" * bool(lost)
    yield label("process_name", f"rank {rank}{dropped}")
    for group in set(events["group"].tolist()):
        yield label("thread_name", groups[group], tid=track(group))
    for group, sequence, length, failed, call, began, agreed, ended in events.tolist():
        details = {"collective": sequence, "bytes": length, "failed": bool(failed)}
        yield span(names[call], group, began, ended) | {"args": details}
        yield span("wait", group, began, agreed)
        yield span("transfer", group, agreed, ended)


def _append(path: Path, job: int, events: bytes) -> None:
    head = json.dumps({"otherData": {"version": _VERSION, "job": str(job)}})
    beginning = head.removesuffix("}").encode() + b', "traceEvents": [\n'
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        if file.read(len(beginning)) == beginning:
            file.seek(-len(_ENDING), os.SEEK_END)
            file.write(b",\n" + events + _ENDING)
        else:  # it is empty, or an earlier run's
            file.seek(0)
            file.truncate()
            file.write(beginning + events + _ENDING)


class Trace:
    """What a timeline records from now on.

    `origin` is a time in nanoseconds that is the same on all ranks, and tells this trace apart.
    """

    def __init__(self, timeline: Timeline, path: Path, origin: int) -> None:
        self._timeline, self._path, self._origin = timeline, path, origin
        self._began, self._earlier = time.monotonic_ns(), timeline.count

    def write(self, rank: int) -> None:
        count, held = self._timeline.count - self._earlier, self._timeline.latest()
        own, lost = held[held["began"] >= self._began], max(count - len(held), 0)
        events = _events(own, self._timeline.groups, rank, self._origin, lost)
        try:
            _append(self._path, self._origin, ",\n".join(map(json.dumps, events)).encode())
        except OSError as error:
            logging.getLogger("tntcomm").error("tntcomm: the trace was not written: %s", error)
