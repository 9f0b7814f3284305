"""Runs a job for `tntcomm run`: passes signals and input on, and returns its exit status."""

import contextlib
import errno
import functools
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from tntcomm._bootstrap import launch_env, losses, processes
from tntcomm._bootstrap.processes import Processes
from tntcomm._bootstrap.starter import PASSED_ON
from tntcomm._cli import torch_variables

_STOPPING = {signal.SIGINT, signal.SIGTERM}
_CHUNK_BYTES = 1 << 16
_BACKGROUND_NAP_SECONDS = 0.2


def _exit_status(job: Processes) -> int:
    return processes.exit_status(job.failure[1] if job.failure else 0)


def _pass_signals_on(send: Callable[[int], None], suspend: int) -> None:
    def stop(*_: object) -> None:
        send(suspend)
        signal.raise_signal(signal.SIGSTOP)

    handlers = {getattr(signal, name): lambda number, _: send(number) for name in PASSED_ON}
    for number, handler in (handlers | {signal.SIGTSTP: stop}).items():
        processes.handle(number, handler)


def _tag_lines(rank: int, pipe: IO[bytes], is_stderr: bool) -> Iterator[Callable[[], None]]:
    def show(line: bytes) -> None:
        stream = (sys.stderr if is_stderr else sys.stdout).buffer
        stream.write(b"[%d] %b\n" % (rank, line.removesuffix(b"\n")))
        stream.flush()

    return (functools.partial(show, line) for line in pipe)


def run_ranks(
    ranks: int, program: Sequence[str], variables: Mapping[str, str], tag_output: bool
) -> int:
    """Start the ranks without MPI."""
    dying = functools.partial(processes.die_with_parent, os.getpid())
    signals: list[int] = []
    verdict = losses.Verdict(ranks)
    with (
        tempfile.TemporaryDirectory(prefix="tntcomm-") as folder,
        Processes(Path(folder), _tag_lines if tag_output else None) as job,
    ):
        for rank, environment in enumerate(
            processes.rank_environments(ranks, Path(folder), variables)
        ):
            environment |= torch_variables.of_own_rank(rank, ranks) | dict(variables)
            job.start(program, environment, preexec_fn=dying, **({} if rank else {"stdin": None}))

        def send(number: int) -> None:
            signals.append(number)
            job.send(signal.SIGKILL if signals.count(signal.SIGINT) > 2 else number)
            if number in _STOPPING:
                verdict.note_stop()
                job.send(signal.SIGCONT)  # or a stopped rank would never act on it

        # The kernel drops SIGTSTP in a session without a terminal.
        _pass_signals_on(send, suspend=signal.SIGSTOP)
        if launch_env.SURVIVES in variables:
            losses.watch(job, Path(folder), verdict, math.inf)
            return processes.exit_status(verdict.failure())
        job.wait()
        if job.failure and _STOPPING & set(signals):  # others may be saving
            job.wait(processes.GRACE_SECONDS, ends_on_failure=False)
    if job.failure and ranks > 1:
        rank, status = job.failure
        print(f"tntcomm: rank {rank} {processes.format_status(status)}", file=sys.stderr)
    return _exit_status(job)


def _copy_input(writing: int) -> None:
    # A job in the background then gets EIO from its terminal, and is not stopped.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(OSError), open(writing, "wb") as pipe:
        while True:
            try:
                chunk = os.read(0, _CHUNK_BYTES)
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EAGAIN):
                    return
                time.sleep(_BACKGROUND_NAP_SECONDS)
                continue
            if not chunk:
                return
            pipe.write(chunk)
            pipe.flush()


@contextlib.contextmanager
def _input_pipe() -> Iterator[int]:
    """Yield a pipe that gives this process's standard input, whatever kind of file that is."""
    reading, writing = os.pipe()
    if sys.stdin is None:  # it is closed, so the pipe may have taken its descriptor
        os.close(writing)
    else:
        threading.Thread(target=_copy_input, args=[writing], daemon=True).start()
    try:
        yield reading
    finally:
        os.close(reading)


def _children_of(parent: int) -> Iterator[int]:
    for process in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            if launch_env.parent_of(process) == parent:
                yield process


def run_launcher(
    command: Callable[[str], Sequence[str]],
    environment: Mapping[str, str],
    interrupts_children: bool,
) -> int:
    """For ranks on this host. `command` gives the launcher's words, given the input's path.

    With `interrupts_children`, the first Ctrl-C goes to the ranks and not to the launcher.
    """
    dying = functools.partial(processes.die_with_parent, os.getpid(), signal.SIGTERM)
    with _input_pipe() as stdin, Processes() as job:
        # Rank 0 opens the input itself, as launchers fail or hang on more than a pipe holds.
        job.start(command(f"/proc/{os.getpid()}/fd/{stdin}"), environment, preexec_fn=dying)
        (launcher,) = job.started

        def send(number: int) -> None:
            nonlocal interrupts_children
            ranks = []
            if number == signal.SIGINT and interrupts_children:
                interrupts_children, ranks = False, list(_children_of(launcher.pid))
            for process in ranks or [launcher.pid] * (launcher.returncode is None):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, number)

        _pass_signals_on(send, suspend=signal.SIGTSTP)
        job.wait()
    return _exit_status(job)
