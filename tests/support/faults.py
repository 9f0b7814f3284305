"""Runs a script as a user would, and checks that the job leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from jobs import TNTCOMM, wait_until, write_script

from tntcomm._launch.launcher import find_launcher, has_library

WHOLE_LINES = "import sys; sys.stdout.reconfigure(line_buffering=True, write_through=False)"


class Ended(NamedTuple):
    status: int
    out: str
    err: str
    at: float  # by time.time()

    def since(self, label):
        """Seconds from when the script printed `label` and the time, to the job's end."""
        return self.at - self.number(label)

    def number(self, label):
        return float(self.out.partition(f"{label} ")[2].split()[0])


def _processes_of(script):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.fsencode(script) in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def run_script(folder, *sources, ranks=2, deadline=60, wrapper=(), **variables):
    """Start the joined sources by plain `mpiexec python`, or without MPI by `tntcomm run`."""
    script = write_script(folder, "\n".join(map(textwrap.dedent, [WHOLE_LINES, *sources])))
    shared_files, environment = set(Path("/dev/shm").glob("tntcomm*")), os.environ
    command = [*TNTCOMM, "run", f"-n{ranks}", str(script)]
    if has_library():
        command = find_launcher().command(ranks, [sys.executable, str(script)], {})
        environment = find_launcher().environment()
    command = [*wrapper, *command]
    environment = environment | {name: str(value) for name, value in variables.items()}
    try:
        job = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=deadline,
        )
        ended = Ended(job.returncode, job.stdout, job.stderr, time.time())
        print(ended.out, ended.err)
        wait_until(lambda: not _processes_of(script), seconds=5)
    finally:
        for process in _processes_of(script):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
    assert set(Path("/dev/shm").glob("tntcomm*")) <= shared_files
    return ended
