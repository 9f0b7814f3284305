"""Long-lived processes that run one test after another, as starting them takes most of a test.

Each test has a tntcomm job of its own in them, from `init` to `finalize`. They are ended once a
test has failed or changed them, and the next test starts new ones.
"""

import contextlib
import io
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

from tntcomm._bootstrap import launch_env
from tntcomm._launch import launcher
from tntcomm._launch.spawner import _Pickler

_SERVE = "import pathlib, sys, shared_rank; shared_rank.serve(pathlib.Path(sys.argv[1]))"
_SECONDS_TO_START_OR_END = 60
_MOST_IDLE_RANKS, _LEAST_FREE_KIB = 32, 8 << 20
_idle = {}  # the one that was used last comes last


def _command(ranks, folder):
    """Return what `tntcomm.testing.run` would start, and its environment."""
    program = [sys.executable, "-P", "-c", _SERVE, str(folder)]
    if ranks == 1:
        return program, launch_env.without_launchers()
    if not launcher.has_library():
        return [sys.executable, "-P", "-m", "tntcomm", "run", f"-n{ranks}", *program], os.environ
    mpiexec = launcher.find_launcher()
    return mpiexec.command(ranks, program, {}), mpiexec.environment() | {"OMP_NUM_THREADS": "1"}


class _Ranks:
    def __init__(self, size, own_variables):
        self.size, self._connections, self._processes = size, {}, []
        self._resources = contextlib.ExitStack()
        self._folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._output = self._resources.enter_context((self._folder / "output").open("ab+"))
        self._shown = 0
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(bytes(self._folder / "socket"))
        self._listener.listen(size)
        command, environment = _command(size, self._folder)
        environment = {name: environment[name] for name in environment.keys() - own_variables}
        paths = filter(None, [str(Path(__file__).parent), environment.get("PYTHONPATH")])
        self._launcher = subprocess.Popen(
            command,
            env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
        )

    def _connect(self):
        deadline = time.monotonic() + _SECONDS_TO_START_OR_END
        while len(self._connections) < self.size:
            if wait([self._listener], 0.1):
                connection = Connection(self._listener.accept()[0].detach())
                self._resources.enter_context(connection)
                self._connections[connection], process = connection.recv()
                # Unlike its number, this cannot come to mean another process.
                self._processes.append(os.pidfd_open(process))
                self._resources.callback(os.close, self._processes[-1])
            elif self._launcher.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the ranks did not start")

    def _signal(self, number):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(process, number)

    def _stacks(self):
        self._signal(signal.SIGQUIT)
        self._signal(signal.SIGCONT)
        time.sleep(1)
        paths = sorted(self._folder.glob("stack-*"))
        return "".join(f"rank {path.name.partition('-')[2]}: {path.read_text()}" for path in paths)

    def _answers(self, timeout):
        answers, waiting, deadline = {}, dict(self._connections), time.monotonic() + timeout
        while waiting:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                late = f"ranks {sorted(waiting.values())} did not finish within {timeout:g} s"
                raise TimeoutError(f"{late}\n{self._stacks()}")
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    answers[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    raise RuntimeError(f"rank {rank} died\n{self._stacks()}") from None
            if reports := [answer for answer in answers.values() if isinstance(answer, str)]:
                raise RuntimeError("\n".join(reports))
        return [answers[rank] for rank in range(self.size)]

    def _show_output(self):
        text = os.pread(self._output.fileno(), 1 << 24, self._shown)
        self._shown += len(text)
        print(text.decode(errors="replace"), end="")

    def call(self, function, variables, timeout):
        """Return each rank's result, and the changes that make the ranks unfit for another test."""
        try:
            self._connect()
            _Pickler(pickled := io.BytesIO()).dump(function)
            for connection in self._connections:
                connection.send((sys.path, variables, pickled.getvalue()))
            results, changes = zip(*self._answers(timeout), strict=True)
        except BaseException:
            self._show_output()  # first, as the launcher will complain of the kill
            self._kill()
            raise
        self._show_output()
        return list(map(pickle.loads, results)), set().union(*changes)

    def _kill(self):
        self._signal(signal.SIGKILL)
        self._launcher.terminate()
        self._launcher.wait(_SECONDS_TO_START_OR_END)
        self._resources.close()

    def end(self):
        try:
            for connection in self._connections:
                connection.send(None)
            if status := self._launcher.wait(_SECONDS_TO_START_OR_END):
                raise RuntimeError(f"the ranks' exit status was {status}\n{self._stacks()}")
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the ranks did not exit\n{self._stacks()}") from None
        finally:
            self._show_output()
            self._kill()


def _is_crowded():
    free = int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])
    return free < _LEAST_FREE_KIB or sum(job.size for job in _idle.values()) > _MOST_IDLE_RANKS


def run(function, ranks, *, timeout=60):
    """As `tntcomm.testing.run`, for a function that needs no new processes."""
    # These are read at `init`. Any other variable may have been read when the process started.
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TNTCOMM_") or name == "PYTEST_CURRENT_TEST"
    }
    kind = ranks, Path.cwd(), frozenset(os.environ.items() - variables.items())
    job = _idle.pop(kind, None) or _Ranks(ranks, variables)
    results, changes = job.call(function, variables, timeout)
    if changes:
        print(f"The ranks end with this test, which has changed: {', '.join(sorted(changes))}")
        job.end()
    else:
        _idle[kind] = job
    make_room(_is_crowded)
    return results


def make_room(is_needed=lambda: True):
    """End idle ranks, but not those of the last test, which the next is likely to want."""
    while len(_idle) > 1 and is_needed():
        _idle.pop(next(iter(_idle))).end()


def end_all():
    with contextlib.ExitStack() as ending:  # all, though one fails
        while _idle:
            ending.callback(_idle.popitem()[1].end)
