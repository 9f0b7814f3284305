"""How members on one host agree on who is left: the first proposal in a shared file holds.

The kernel appends one write at a time, and a rank that is stopped or killed holds no lock. So no
majority is needed: a rank that wakes reads the decision before it can make another.
"""

import contextlib
import fcntl
import json
import os
import threading
from typing import IO

from tntcomm._runtime.consensus import Members


class HostLog:
    def __init__(self, file: IO[bytes]) -> None:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        self._file, self._lock, self._read_bytes = file, threading.Lock(), 0
        self._decisions: dict[int, Members] = {}

    def propose(self, group: int, members: Members) -> None:
        # The first newline ends a line whose writer was killed half way.
        os.write(self._file.fileno(), f"\n{json.dumps([group, members])}\n".encode())

    def decision(self, group: int) -> Members | None:
        with self._lock:
            descriptor = self._file.fileno()
            unread = os.fstat(descriptor).st_size - self._read_bytes
            lines = os.pread(descriptor, unread, self._read_bytes).rpartition(b"\n")[0]
            self._read_bytes += len(lines)
            for line in lines.split(b"\n"):
                with contextlib.suppress(ValueError):
                    decided, members = json.loads(line)
                    self._decisions.setdefault(decided, tuple(members))
            return self._decisions.get(group)

    def close(self) -> None:
        self._file.close()
