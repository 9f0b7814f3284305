"""Helpers for tests that run on several ranks."""

import functools
import re
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest

import tntcomm as tnt
from tntcomm import _launcher, testing
from tntcomm._transport import segment

ROOT = Path(__file__).parents[1]
PATHS = ("shared", "mpi")


def open_group(path, ranks=None):
    """Open a group that uses shared memory, or one that has none, as ranks on several hosts do."""
    ranks = range(tnt.get_size()) if ranks is None else ranks
    makers = segment.FILE_MAKERS if path == "shared" else ()
    with mock.patch.object(segment, "FILE_MAKERS", makers):
        group = tnt.Group(ranks)
    assert group._communicator.shares_memory == (path == "shared" or group.size == 1)
    return group


def on_ranks(ranks, timeout=60):
    """Make the decorated test run on every rank of a job."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            testing.run(lambda: body(**arguments), ranks, timeout=timeout)

        return test

    return decorate


def on_both_paths(ranks, timeout=60):
    """Run the decorated test with a shared-memory group, then with an MPI one, in the same job."""

    def decorate(body):
        def both():
            for path in PATHS:
                try:
                    body(open_group(path))
                except BaseException as error:
                    error.add_note(f"on the {path} path")
                    raise

        def test():
            testing.run(both, ranks, timeout=timeout)

        return test

    return decorate


def algorithms(group):
    return ["auto", "ring", "tree"] + ["shared"] * group._communicator.shares_memory


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.0002)


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def command_line(*words, timeout=120, **options):
    command = [sys.executable, "-P", "-m", "tntcomm", *map(str, words)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        **options,
    )


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def run_examples(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def require_mpich():
    if _launcher.find_launcher().family is not _launcher._MPICH:
        pytest.skip("uses a feature of MPICH")
