"""Check this installation, and say how to mend what is wrong."""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import tntcomm as tnt
from tntcomm import _settings, testing
from tntcomm._bootstrap.launch_env import require_proc
from tntcomm._cli import checks
from tntcomm._cli.checks import NOTE, OK, PROBLEM, Verdict
from tntcomm._launch.launcher import ask, find_launcher, has_library

_SECONDS = 180
_MARK = "verdicts:"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is a problem."


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _in_a_process(topic: str, check: Callable[[], Iterator[Verdict]], remedy: str) -> list[Verdict]:
    """A broken library may crash or hang whatever loads it."""
    source = (
        f"import json; from {check.__module__} import {check.__name__} as check\n"
        f"print({_MARK!r} + json.dumps(list(check())))"
    )
    try:
        job = ask(sys.executable, "-P", "-c", source, seconds=_SECONDS)
    except subprocess.TimeoutExpired:
        return [Verdict(PROBLEM, topic, f"no answer within {_SECONDS} s", remedy)]
    if job.returncode or _MARK not in job.stdout:
        reason = _last_line(job.stderr) or f"the check ended with status {job.returncode}"
        return [Verdict(PROBLEM, topic, reason, remedy)]
    return [Verdict(*each) for each in json.loads(job.stdout.partition(_MARK)[2].splitlines()[0])]


def _settings_verdicts() -> Iterator[Verdict]:
    try:
        _settings.read_settings()
    except ValueError as error:
        yield Verdict(PROBLEM, "settings", str(error), "Correct the variable, or unset it.")
        return
    for complaint in _settings.unknown_variables():
        yield Verdict(NOTE, "settings", complaint)
    given = [f"{name}={value}" for name, value in _settings.variables_in_environment().items()]
    yield Verdict(OK, "settings", " ".join(given) or "the defaults")


def _problem(topic: str, error: tnt.LaunchError) -> Verdict:
    finding, _, remedy = str(error).partition(". ")
    return Verdict(PROBLEM, topic, finding, remedy)


def _launcher_verdicts() -> Iterator[Verdict]:
    if not has_library():
        yield Verdict(OK, "launcher", "`tntcomm run` starts the ranks itself")
        return
    try:
        launcher = find_launcher()
    except tnt.LaunchError as error:
        yield _problem("launcher", error)
        return
    yield Verdict(OK, "launcher", f"{launcher.path} belongs to that library")
    for stranger in launcher.strangers_on_path():
        yield Verdict(
            PROBLEM,
            "launcher",
            f"{stranger}, the first of its name on PATH, belongs to another library",
            f"Start jobs with `tntcomm run`, or put {launcher.path.parent} first on PATH.",
        )


def _self_test() -> Iterator[Verdict]:
    os.environ.pop("TNTCOMM_TRACE", None)  # or it would overwrite the user's
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            verdicts = testing.run(checks.on_two_ranks, 2, timeout=_SECONDS)[0]
        yield from verdicts
    except (RuntimeError, TimeoutError) as error:
        yield Verdict(
            PROBLEM,
            "self-test",
            f"a job of 2 ranks failed:\n{error}",
            "If `tntcomm run -n 2 python -m mpi4py.bench helloworld` fails too, mend MPI or "
            "install another. If not, report this as a bug of tntcomm.",
        )


def _spawn_test() -> Iterator[Verdict]:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            tnt.spawn(checks.on_two_ranks, 2, timeout=_SECONDS)
        yield Verdict(OK, "spawn", "2 ranks run without MPI, as under torchrun or in a pool")
    except (RuntimeError, TimeoutError) as error:
        remedy = "Without MPI, ranks need shared memory and a writable folder for temporary files."
        yield Verdict(
            PROBLEM, "spawn", f"a job of 2 ranks failed: {_last_line(str(error))}", remedy
        )


def _verdicts() -> Iterator[Verdict]:
    yield Verdict(OK, "tntcomm", f"{tnt.__version__} on Python {sys.version.split()[0]}")
    settings = list(_settings_verdicts())
    yield from settings
    yield from checks.simd()
    try:
        require_proc()
    except tnt.LaunchError as error:
        yield _problem("/proc", error)
        return
    yield from checks.single_copies()
    library = _in_a_process("MPI library", checks.mpi_library, checks.INSTALL_HINT)
    yield from library
    launcher = list(_launcher_verdicts()) if library[0].state != PROBLEM else library
    yield from launcher if launcher is not library else ()
    yield from _in_a_process("GPU", checks.gpus, "Check the driver with `nvidia-smi`.")
    if importlib.util.find_spec("tensorflow"):
        remedy = "tntcomm's ops need TensorFlow 2.17 or later; install that, or tntcomm again."
        yield from _in_a_process("TensorFlow", checks.tensorflow_ops, remedy)
    else:
        yield Verdict(NOTE, "TensorFlow", "not installed; the tf extra brings it")
    if PROBLEM in (settings[0].state, launcher[0].state):
        yield Verdict(NOTE, "self-test", "not run, for the problem above")
    else:
        yield from _self_test()
        yield from _spawn_test() if has_library() else ()


def execute(arguments: argparse.Namespace) -> int:
    problems = 0
    for verdict in _verdicts():
        text = "\n".join(filter(None, (verdict.finding.rstrip(), verdict.remedy)))
        print(
            f"{verdict.state:8} {verdict.topic:14}", text.replace("\n", "\n" + " " * 24), flush=True
        )
        problems += verdict.state == PROBLEM
    print(f"{problems} problem{'s' * (problems > 1)} found." if problems else "No problem found.")
    return int(problems > 0)
