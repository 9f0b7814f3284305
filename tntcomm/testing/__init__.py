"""Runs your own code on several ranks, from a test."""

import io
import marshal
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import TypeVar

import cloudpickle

from tntcomm._bootstrap.launcher import find_launcher
from tntcomm._diagnostics.wording import format_ranks

__all__ = ["run"]

_T = TypeVar("_T")
_GRACE_SECONDS = 5
_QUOTED_CHARACTERS = 4000


def _dumps(function: Callable[[], object]) -> bytes:
    """As cloudpickle does, but keeping the file names that tracebacks need."""
    buffer = io.BytesIO()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> object:
            if isinstance(obj, CodeType):
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    Pickler(buffer).dump(function)
    return buffer.getvalue()


def run(function: Callable[[], _T], ranks: int, *, timeout: float = 60) -> list[_T]:
    """Call `function` on every rank of a fresh job, and return the results in rank order.

    The function may be a lambda or a closure; it and its results must be picklable. The ranks
    inherit this process's environment and `sys.path`. What they print goes to `sys.stdout` when
    the job has ended.

    Raises:
        RuntimeError: A rank raised or died. The message holds the first failure's traceback.
        TimeoutError: The job ran for `timeout` seconds. The message shows where each rank was.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    if not isinstance(ranks, int) or ranks < 1:
        raise ValueError(f"ranks must be a positive integer, not {ranks!r}")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    with tempfile.TemporaryDirectory(prefix="tntcomm-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((sys.path, _dumps(function))))
        status = _run_job(folder, ranks, timeout)
        output = (folder / "output").read_text(errors="replace")
        sys.stdout.write(output)

        failures = sorted(folder.glob("failure-*"))
        if failures:
            raise RuntimeError(failures[0].read_text())
        results = [folder / f"result-{rank}" for rank in range(ranks)]
        unfinished = [rank for rank, path in enumerate(results) if not path.exists()]
        who = format_ranks(unfinished) if unfinished else "the job"
        if status is None:
            raise TimeoutError(
                f"{who} did not finish within {timeout:g} s\n{_stacks(folder, ranks)}"
            )
        if status or unfinished:
            raise RuntimeError(
                f"{who} did not finish; the exit status was {status}\n"
                + _stacks(folder, ranks)
                + output[-_QUOTED_CHARACTERS:]
            )
        return [pickle.loads(path.read_bytes()) for path in results]


def _run_job(folder: Path, ranks: int, timeout: float) -> int | None:
    """Return the job's exit status, or None if its time ran out."""
    command = [sys.executable, "-P", "-u", "-m", "tntcomm.testing._worker", str(folder)]
    environment = dict(os.environ)
    if ranks > 1:
        launcher = find_launcher()
        command, environment = launcher.command(ranks, command, {}), launcher.environment()
    with (folder / "output").open("wb") as output:
        job = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        return job.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if job.poll() is None:
            _end_job(job, folder)


def _end_job(job: "subprocess.Popen[bytes]", folder: Path) -> None:
    """SIGQUIT makes each rank write down its stack and die, and the launcher follows."""
    ranks = [int(path.name.partition("-")[2]) for path in folder.glob("pid-*")]
    for stop in (signal.SIGQUIT, signal.SIGKILL):
        for pid in ranks:
            # A rank that has ended may have passed its number on to a stranger.
            try:
                if str(folder).encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, stop)
            except (FileNotFoundError, ProcessLookupError):
                continue
        if not ranks or stop == signal.SIGKILL:
            job.terminate()
        try:
            job.wait(_GRACE_SECONDS)
            return
        except subprocess.TimeoutExpired:
            continue
    job.kill()
    job.wait()


def _stacks(folder: Path, ranks: int) -> str:
    paths = [folder / f"stack-{rank}" for rank in range(ranks)]
    texts = [path.read_text() if path.exists() else "" for path in paths]
    return "".join(f"rank {rank}: {text}" for rank, text in enumerate(texts) if text)
