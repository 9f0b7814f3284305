"""Calls a function on each rank of a fresh job. `worker.py` is the other side."""

import codecs
import contextlib
import functools
import linecache
import locale
import logging
import marshal
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from tntcomm._bootstrap import launch_env
from tntcomm._bootstrap.stores import Folder
from tntcomm._diagnostics.wording import format_ranks
from tntcomm._errors import PeerLostError, with_ranks
from tntcomm._launch import child_statuses, processes
from tntcomm._launch.launcher import find_launcher, find_library, has_library
from tntcomm._launch.processes import CHUNK_BYTES, STACK_SIGNAL, Processes
from tntcomm._launch.supervisor import Supervisor
from tntcomm._launch.verdict import Verdict, format_loss
from tntcomm._launch.ways import OwnRanks, Way, local_mpiexec

_QUOTED_CHARACTERS = 4000
_STACK_SECONDS = 1


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> object:
        """cloudpickle would drop the file names that tracebacks need."""
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _write_call(path: Path, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    # A notebook's cells are in no file, and a rank's traceback is to show their lines too.
    cells = {
        name: entry
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None and not Path(name).exists()
    }
    with path.open("wb") as file:
        pickle.dump((sys.path, sys.argv, cells), file)
        try:
            _Pickler(file).dump((function, args))
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"function and args must be picklable: {error}") from error


class _WorkersOfMpiexec(Way):
    """The launcher stays in this process's group, so whatever ends a test run ends it too."""

    def __init__(self, processes: Processes, folder: Path) -> None:
        super().__init__(processes)
        self._folder = folder

    def send(self, number: int) -> None:
        """Each rank has left its number in the folder, as launchers pass on only some signals."""
        if number == signal.SIGINT:
            super().send(number)
            return
        for path in self._folder.glob("pid-*"):
            process = path.name.partition("-")[2]
            # A rank that has ended may have passed its number on to a stranger.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if bytes(self._folder) in Path(f"/proc/{process}/cmdline").read_bytes():
                    os.kill(int(process), number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        super().end()


class _Job:
    """Its ranks report through files in the folder."""

    def __init__(
        self, folder: Path, ranks: int, with_mpi: bool, merges_output: bool, survives: bool
    ) -> None:
        self._folder, self._ranks, self._with_mpi = folder, ranks, with_mpi
        self._merges_output, self._survives = merges_output, survives
        self._launcher = find_launcher() if with_mpi and ranks > 1 and has_library() else None
        self._last_output = ""
        self._losses: dict[int, str] = {}
        self._store = Folder(folder)

    def _read(self, _: int, pipe: BufferedReader, is_stderr: bool) -> Iterator[Callable[[], None]]:
        chunks = iter(functools.partial(pipe.read1, CHUNK_BYTES), b"")
        for text in codecs.iterdecode(chunks, locale.getpreferredencoding(), "replace"):
            yield functools.partial(self._show, text, is_stderr)

    def _show(self, text: str, is_stderr: bool) -> None:
        print(text, end="", file=sys.stderr if is_stderr else sys.stdout, flush=True)
        if is_stderr or self._merges_output:
            self._last_output = (self._last_output + text)[-_QUOTED_CHARACTERS:]

    def _way(self) -> Way:
        command = [sys.executable, "-P", "-m", "tntcomm._launch.worker", str(self._folder)]
        options = {"stderr": subprocess.STDOUT} if self._merges_output else {}
        if launcher := self._launcher:
            # The starter also unblocks the signals that the launcher needs.
            ending = local_mpiexec(find_library().vendor).ending
            words = launcher.command(self._ranks, command, {})
            words = processes.through_starter(words, ending=ending)
            environments = [launcher.environment() | processes.thread_variables(self._ranks, {})]
            job = Processes(words, environments, self._read, None, **options)
            return _WorkersOfMpiexec(job, self._folder)
        variables = {launch_env.SURVIVES: "1"} if self._survives else {}
        environments = processes.rank_environments(self._ranks, self._folder, variables)
        if self._with_mpi and self._ranks == 1:
            environments = [launch_env.without_launchers()]
        command.append(str(os.getpid()))
        job = Processes(command, environments, self._read, self._store, **options)
        return OwnRanks(job, Verdict(self._ranks, self._log) if self._survives else None)

    def _log(self, rank: int, status: int | None) -> None:
        self._losses[rank] = cause = self._first_raised([rank]) or format_loss(rank, status)
        logging.getLogger("tntcomm").warning("tntcomm: %s", cause)

    def _first_raised(self, ranks: Iterable[int]) -> str:
        """Each report begins with its time."""
        reports = filter(None, (self._store.get(f"failure.{rank}") for rank in ranks))
        return min(reports, default=b"").partition(b" ")[2].decode()

    def _outcome(self, rank: int) -> Any:
        if result := self._store.get(f"result.{rank}"):
            return pickle.loads(result)
        cause = self._losses.get(rank, f"rank {rank} exited without a result")
        return with_ranks(PeerLostError(cause), [rank])

    def run(self, timeout: float) -> list[Any]:
        way, ranks = self._way(), range(self._ranks)
        with Supervisor(way) as supervisor:
            has_ended = supervisor.run(timeout)
            unfinished = [rank for rank in ranks if not self._store.has(f"result.{rank}")]
            failure, raised = way.processes.failure, self._first_raised(ranks)
            if not has_ended:
                self._ask_for_stacks(way)
        if self._survives and has_ended and len(unfinished) < self._ranks:
            return list(map(self._outcome, ranks))
        who = format_ranks(unfinished) if unfinished else "the job"
        # A rank that was killed makes others raise, so it is the cause.
        was_killed = failure and not self._launcher and not self._first_raised([failure[0]])
        if raised and not was_killed and (has_ended or not self._survives):
            raise RuntimeError(raised)
        if not has_ended:
            raise TimeoutError(f"{who} did not finish within {timeout:g} s\n{self._stacks()}")
        if failure or unfinished:
            index, status = failure or (unfinished[0], 0)
            whose = "the launcher" if self._launcher else f"rank {index}"
            raise RuntimeError(
                f"{who} did not finish, as {whose} {processes.format_status(status)}\n"
                f"{self._stacks()}{self._last_output}"
            )
        return list(map(self._outcome, ranks))

    def _ask_for_stacks(self, way: Way) -> None:
        """No rank may end before all have answered, as a launcher would then kill the others."""
        way.send(STACK_SIGNAL)
        way.send(signal.SIGCONT)
        way.processes.wait(_STACK_SECONDS)

    def _stacks(self) -> str:
        paths = [self._folder / f"stack-{rank}" for rank in range(self._ranks)]
        texts = [path.read_text() if path.exists() else "" for path in paths]
        return "".join(f"rank {rank}: {text}" for rank, text in enumerate(texts) if text)


def call_on_ranks(
    function: Callable[..., Any],
    ranks: int,
    args: tuple[Any, ...] = (),
    timeout: float = math.inf,
    *,
    with_mpi: bool = False,
    merges_output: bool = False,
    survives: bool = False,
) -> list[Any]:
    """`with_mpi` starts it on MPI, if there is a library. Merged output goes to `sys.stdout`."""
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    if not hasattr(ranks, "__index__") or ranks.__index__() < 1:
        raise ValueError(f"ranks must be a positive integer, not {ranks!r}")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if ranks > 1:
        launch_env.require_proc()
    with tempfile.TemporaryDirectory(prefix="tntcomm-") as name, child_statuses.kept():
        _write_call(Path(name) / "call", function, args)
        return _Job(Path(name), int(ranks), with_mpi, merges_output, survives).run(timeout)
