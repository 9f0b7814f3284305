"""Runs the GPU tests in stages, the most basic first: `python stages.py [NUMBER ...]`.

Each stage is a run of pytest with this module as a plugin. A stage that fails or runs out of time
does not stop the next, and time that a stage leaves over goes to the next.
"""

import argparse
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from tntcomm import testing

HERE = Path(__file__).parent
_DEADLINE = "GPU_STAGE_DEADLINE"
_SECONDS_TO_REPORT = 8
_QUOTED_CHARACTERS = 1500


class Stage(NamedTuple):
    title: str
    seconds: float
    files: str
    prints_figures: bool = False  # so it runs alone, and its output is shown


STAGES = {
    1: Stage("two ranks and one NCCL allreduce", 40, "gpu_basics", prints_figures=True),
    2: Stage("the kernels and IPC", 80, "gpu_sanitizer gpu_arithmetic gpu_ipc declarations"),
    3: Stage(
        "streams and the frameworks",
        70,
        "gpu_torch gpu_jax gpu_xla gpu_tensorflow gpu_streams gpu_order containers dlpack jax "
        "torch",
    ),
    4: Stage(
        "every call on every path",
        70,
        "gpu_properties gpu_residence gpu_messages gpu_routes gpu_selection",
    ),
    5: Stage("abort, a killed peer and exit status", 50, "gpu_failures gpu_exit"),
    6: Stage("the GPU's benchmarks", 60, "gpu_benchmarks", prints_figures=True),
    7: Stage("the host's calls on many cores", 70, "many_cores", prints_figures=True),
}


@pytest.fixture(autouse=True)
def _jobs_end_before_the_deadline(monkeypatch):
    """A job that hangs then shows where each rank is."""
    import shared_jobs  # which is on the path only under pytest

    deadline = float(os.environ[_DEADLINE]) - _SECONDS_TO_REPORT
    if time.time() >= deadline:
        pytest.fail("not run, as the stage's time is up", pytrace=False)

    def run_in_time(run, function, ranks, *, timeout=60):
        return run(function, ranks, timeout=min(timeout, max(deadline - time.time(), 1)))

    for runner in (testing, shared_jobs):
        monkeypatch.setattr(runner, "run", functools.partial(run_in_time, runner.run))


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        output = report.capstdout[-_QUOTED_CHARACTERS:]
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{output}", flush=True)


def pytest_collectreport(report):
    pytest_runtest_logreport(report)


def paths(stage):
    return [next(HERE.parent.rglob(f"test_{name}.py")) for name in stage.files.split()]


def _stop(tests):
    """An interrupt lets each test end its job."""
    os.killpg(tests.pid, signal.SIGINT)
    try:
        tests.wait(3)
    except subprocess.TimeoutExpired:
        os.killpg(tests.pid, signal.SIGKILL)
        tests.wait()


def run_tests(files, deadline, prints_figures=False):
    """Return the verdict."""
    workers = max(len(os.sched_getaffinity(0)) // 4, 2)
    command = [sys.executable, "-u", "-m", "pytest", "-p", "stages", *files]
    command += ["--quiet", "--no-summary", "--tb=short", "-m", "not exhaustive"]
    command += ["--capture=no"] if prints_figures else [f"--numprocesses={workers}", "--dist=load"]
    folders = [str(HERE), str(HERE.parent / "support"), os.environ.get("PYTHONPATH")]
    search_path = os.pathsep.join(filter(None, folders))
    environment = os.environ | {_DEADLINE: str(deadline), "PYTHONPATH": search_path}
    tests = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        return "FAILED" if tests.wait(deadline - time.time()) else "passed"
    except subprocess.TimeoutExpired:
        return "RAN OUT OF TIME"
    finally:
        if tests.poll() is None:
            _stop(tests)


def run_stages(stages):
    """Return whether all passed."""
    deadline, verdicts = time.time(), []
    for number, stage in stages.items():
        started = time.time()
        deadline = max(deadline, started) + stage.seconds
        name = f"Stage {number}, {stage.title}"
        print(f"\n=== {name} (at most {deadline - started:.0f} s)", flush=True)
        verdict = run_tests(paths(stage), deadline, stage.prints_figures)
        verdicts.append((verdict, f"{name}: {verdict} after {time.time() - started:.0f} s"))
        print(f"=== {verdicts[-1][1]}", flush=True)
    print("", *(line for _, line in verdicts), sep="\n")
    return all(verdict == "passed" for verdict, _ in verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="default: all")
    numbers = parser.parse_args().numbers or STAGES
    if not set(numbers) <= set(STAGES):
        parser.error(f"the stages are numbered 1 to {len(STAGES)}")
    sys.exit(not run_stages({number: STAGES[number] for number in numbers}))


if __name__ == "__main__":
    main()
