"""The processes of a job on this host: their commands, their output and their ends."""

import contextlib
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any

from tntcomm._bootstrap import cgroups, launch_env
from tntcomm._bootstrap.store_session import ENDED
from tntcomm._bootstrap.stores import Folder
from tntcomm._launch import starter

CHUNK_BYTES = 1 << 16
STACK_SIGNAL = signal.SIGRTMIN  # a worker answers it with its stack, and lives on
# Python runs handlers in the main thread alone, and a signal to another one does not wake that.
_TICK_SECONDS = 0.1
_LAST_OUTPUT_SECONDS = 2  # a child that outlives its rank may keep the pipe open for good
_MOST_EVENTS = 256
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Given a process's index and one of its pipes, it yields functions that pass the output on.
Reader = Callable[[int, BufferedReader, bool], Iterable[Callable[[], object]]]


def thread_variables(ranks_on_host: int, given: Mapping[str, str]) -> dict[str, str]:
    """Unless the user has chosen, divide the cores, or each rank's BLAS would use them all."""
    if ranks_on_host < 2 or any(name in given or name in os.environ for name in _THREAD_COUNTS):
        return {}
    return {"OMP_NUM_THREADS": str(max(cgroups.usable_cores() // ranks_on_host, 1))}


def rank_environments(ranks: int, folder: Path, given: Mapping[str, str]) -> list[dict[str, str]]:
    """For ranks that are to meet in `folder`."""
    common = launch_env.without_launchers() | thread_variables(ranks, given) | dict(given)
    return [common | {launch_env.OWN_LAUNCH: f"{rank} {ranks} {folder}"} for rank in range(ranks)]


def through_starter(
    program: Sequence[str],
    variables: Mapping[str, str] | None = None,
    copies: Mapping[str, str] | None = None,
    *,
    input_path: str = "",
    mark: str = "",
    ending: int = 0,
) -> list[str]:
    """Return a command that sets the variables in a rank, and then runs the program.

    Each of `copies` gets the value of the first set variable that it names, or is unset. Rank 0
    reads from `input_path`. With a `mark`, the program's status goes to standard error, after that.
    The program gets the signal `ending` if this process dies.
    """
    arguments = [
        *((starter.VARIABLE, f"{name}={value}") for name, value in (variables or {}).items()),
        *((starter.COPY, f"{name}={names}") for name, names in (copies or {}).items()),
        *[(starter.INPUT, input_path)] * bool(input_path),
        *[(starter.MARK, mark)] * bool(mark),
        *[(starter.PARENT, f"{os.getpid()}={ending:d}")] * bool(ending),
        *((starter.WORD, word) for word in program),
    ]
    # The brackets keep a launcher from taking a word for its own option, or stripping its quotes.
    words = [f"{kind}[{text}]" for kind, text in arguments]
    return [sys.executable, "-I", "-S", starter.__file__, *words]


def format_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}"


class Processes:
    def __init__(
        self,
        command: Sequence[str],
        environments: Sequence[Mapping[str, str]],
        reader: Reader | None = None,
        store: Folder | None = None,
        **options: Any,
    ) -> None:
        """There is one for each environment. With a `store`, they are ranks that meet there.

        `options` are those of `subprocess.Popen`, but only the first process gets its `stdin`.
        """
        self.started: list[subprocess.Popen[bytes]] = []
        self.running: set[int] = set()
        self.failure: tuple[int, int] | None = None  # the first: its process's index, and status
        self.store, self._reader = store, reader
        self._command, self._environments = command, environments
        output = subprocess.PIPE if reader else None
        self._options: dict[str, Any] = {"stdout": output, "stderr": output} | options
        self._events: queue.Queue[Callable[[], object]] = queue.Queue(_MOST_EVENTS)
        self._open_pipes = 0
        self._is_over = False

    def start(self, in_own_sessions: bool, prepare: Callable[[], None] | None) -> None:
        self._options.update(start_new_session=in_own_sessions, preexec_fn=prepare)
        for index, environment in enumerate(self._environments):
            stdin = self._options.pop("stdin", subprocess.DEVNULL)
            process = subprocess.Popen(self._command, env=environment, stdin=stdin, **self._options)
            self.started.append(process)
            self.running.add(index)
            threading.Thread(target=self._watch, args=[index], daemon=True).start()
            for pipe in filter(None, (process.stdout, process.stderr)):
                self._open_pipes += 1
                arguments = index, pipe, pipe is process.stderr
                threading.Thread(target=self._read, args=arguments, daemon=True).start()

    def close(self) -> None:
        """Kill those that still run, and pass the last output on."""
        self.send(signal.SIGKILL)
        self.wait()
        deadline = time.monotonic() + _LAST_OUTPUT_SECONDS
        while self._open_pipes and time.monotonic() < deadline:
            self._handle_event()
        self._is_over = True
        for _ in range(self._events.qsize()):
            self._handle_event()

    def _watch(self, index: int) -> None:
        """The process stays a zombie until its end is noted, so its number goes to no stranger."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.started[index].pid, os.WEXITED | os.WNOWAIT)
        self._events.put(lambda: self._note_end(index))

    def _read(self, index: int, pipe: BufferedReader, is_stderr: bool) -> None:
        assert self._reader
        with pipe:
            for event in self._reader(index, pipe, is_stderr):
                if self._is_over:
                    return
                self._events.put(event)
        self._events.put(self._note_closed_pipe)

    def _note_closed_pipe(self) -> None:
        self._open_pipes -= 1

    def _note_end(self, index: int) -> None:
        """Does nothing if the process still runs."""
        process = self.started[index]
        if index not in self.running:
            return
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
            if ended is None:
                return
            if ended.si_status:  # a process that has failed may not have ended its children
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        if status and self.failure is None:
            self.failure = index, status
        if self.store and len(self.running) == len(self.started):
            self.store.put(ENDED, f"rank {index} {format_status(status)}".encode())
        self.running.remove(index)

    def _handle_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            for index in list(self.running):  # an interrupt may have cost it its event
                self._note_end(index)
        else:
            event()

    def send(self, number: int, *, to_groups: bool = True) -> None:
        """With `to_groups`, it also reaches the children of each that has a session of its own."""
        for process in [each for each in self.started if each.returncode is None]:
            with contextlib.suppress(ProcessLookupError):
                is_for_group = to_groups and os.getpgid(process.pid) == process.pid
                (os.killpg if is_for_group else os.kill)(process.pid, number)

    def wait(self, seconds: float = math.inf, until: Callable[[], bool] = lambda: False) -> bool:
        """Pass output on until all have ended, or `until` holds. Return False on a timeout."""
        deadline = time.monotonic() + seconds
        while not until() and self.running:
            if time.monotonic() > deadline:
                return False
            self._handle_event()
        return True
