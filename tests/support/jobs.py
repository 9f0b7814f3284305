"""Helpers for tests that run on several ranks."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import importlib.util
import logging
import os
import re
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest
import shared_jobs

import tntcomm as tnt
from tntcomm import testing
from tntcomm._arrays import pool
from tntcomm._launch import launcher
from tntcomm._names import SERVED_BY
from tntcomm._runtime import comm_factory, state
from tntcomm._runtime.spares import Spares
from tntcomm._transport import shm_segment

ROOT = Path(__file__).parents[2]
EXAMPLES = int(os.environ.get("EXAMPLES", "150"))
# Without -P, the checkout would hide the package that the environment has installed.
TNTCOMM = (sys.executable, "-P", "-m", "tntcomm")
PATHS = ("shared", "mpi")
BY_CMA = 4
# Each gives a rank's simulated host. On 7 ranks they hold 2, 2 and 3; or 4 and 3.
PLACEMENTS = {"blocks": lambda rank: min(rank // 2, 2), "interleaved": lambda rank: rank % 2}


def scaled(count):
    """Shorten a long run as much as the search for examples."""
    return count * EXAMPLES // 150


def open_group(path, ranks=None, preferred=None, **facts):
    """Open a group that is in shared memory, has none at all, or lies on simulated hosts.

    `preferred` stands for TNTCOMM_ALGORITHM, and `facts` for fields of the context.
    """
    ranks = range(tnt.get_size()) if ranks is None else ranks
    factory, host_of = state.current().factory, PLACEMENTS.get(path, lambda rank: 0)
    context = factory._context
    settings = context.settings._replace(algorithm=preferred or context.settings.algorithm)
    with (
        mock.patch.object(
            shm_segment, "FILE_MAKERS", () if path == "mpi" else shm_segment.FILE_MAKERS
        ),
        mock.patch.object(factory, "spares", factory.spares if path == "shared" else Spares()),
        mock.patch.object(comm_factory, "host_label", lambda member: host_of(member.rank)),
        mock.patch.object(factory, "_context", context._replace(settings=settings, **facts)),
    ):
        group = tnt.Group(ranks)
    hosts = len(ranks) if path == "mpi" else len(set(map(host_of, ranks)))
    assert group._communicator.shares_memory == (hosts == 1)
    return group


def all_paths():
    """Those that differ for this job."""
    return [*PATHS, *PLACEMENTS] if tnt.get_size() > 2 else list(PATHS)


def on_ranks(ranks, timeout=60, new_processes=False):
    """Make the decorated test run on every rank of a job.

    It needs `new_processes` if it tests a process's start, its exit, or all that it holds.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            runner = testing if new_processes else shared_jobs
            runner.run(lambda: body(**arguments), ranks, timeout=timeout)

        return test

    return decorate


def on_all_paths(ranks, timeout=60, new_processes=False):
    """Run the decorated test with a group on each path in turn, in the same job."""

    def decorate(body):
        def each():
            for path in all_paths():
                try:
                    body(open_group(path))
                except BaseException as error:
                    error.add_note(f"on the {path} path")
                    raise

        def test():
            on_ranks(ranks, timeout, new_processes)(each)()

        return test

    return decorate


def algorithms(group, collective="broadcast"):
    """Those of tntcomm's own that can run. What serves a broadcast serves all the core."""
    unusable = {"nccl", "mpi", *(() if group._communicator.shares_memory else ["shared"])}
    return [name for name in SERVED_BY if collective in SERVED_BY[name] and name not in unusable]


@dataclasses.dataclass
class forced_way(contextlib.ContextDecorator):
    """Each transfer that can then takes that way of `_native/tuner.h`. All ranks must do this."""

    way: int

    def __enter__(self):
        forced_ways().value = 1 << self.way

    def __exit__(self, *details):
        forced_ways().value = 0


def forced_ways():
    path = importlib.util.find_spec("tntcomm._native.libtntcomm").origin
    return ctypes.c_uint.in_dll(ctypes.CDLL(path), "tnt_forced_ways")


def distinct(array):
    """As `set`, which would take long over a large array."""
    return {array[0], *array[array != array[0]]}


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.0002)


@contextlib.contextmanager
def warnings_logged():
    messages = []
    with mock.patch.object(logging.lastResort, "emit", lambda r: messages.append(r.getMessage())):
        yield messages


def is_running(process):
    try:
        return bool(Path(f"/proc/{process}/cmdline").read_bytes())  # a zombie has none
    except OSError:
        return False


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def allocated_mib():
    """Unlike `resident_mib`, this leaves out memory that is only kept for reuse."""

    class Totals(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    gc.collect()
    pool.empty_pool()
    mallinfo2 = ctypes.CFUNCTYPE(Totals)(("mallinfo2", ctypes.CDLL(None)))
    counts = mallinfo2().counts
    mapped, in_heaps, in_small_objects = counts[4], counts[7], 64 * sys.getallocatedblocks()
    return (mapped + in_heaps + in_small_objects) / 2**20


def command_line(*words, timeout=120, **options):
    command = [*TNTCOMM, *map(str, words)]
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


def examples_in(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    examples = examples_in(page)
    assert examples
    for example in examples:
        exec(example, {})


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


def require_mpi():
    if not launcher.has_library():
        pytest.skip("needs an MPI library")


needs_mpi = pytest.mark.usefixtures("mpi_library")


def require_mpich():
    require_mpi()
    if launcher.find_launcher().family is not launcher._MPICH:
        pytest.skip("uses a feature of MPICH")
