"""Check this installation, and say how to mend what is wrong."""

import argparse
import contextlib
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator

import tntcomm as tnt
from tntcomm import _settings
from tntcomm._bootstrap.launch_env import require_proc
from tntcomm._cli import checks
from tntcomm._cli.checks import NOTE, OK, PROBLEM, Finding
from tntcomm._launch.launcher import find_launcher, has_library
from tntcomm._launch.spawner import call_on_ranks

_SECONDS = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is a problem."


def _in_a_job(
    topic: str,
    check: Callable[[], Iterable[Finding]],
    remedy: str,
    ranks: int = 1,
    with_mpi: bool = True,
) -> list[Finding]:
    """A broken library may crash or hang whatever loads it."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            findings: list[list[Finding]] = call_on_ranks(
                lambda: list(check()), ranks, (), _SECONDS, with_mpi=with_mpi, merges_output=True
            )
    except (RuntimeError, TimeoutError) as error:
        return [Finding(PROBLEM, topic, f"the check failed:\n{error}", remedy)]
    return findings[0]


def _settings_findings() -> Iterator[Finding]:
    try:
        _settings.read_settings()
    except ValueError as error:
        yield Finding(PROBLEM, "settings", str(error), "Correct the variable, or unset it.")
        return
    for complaint in _settings.unknown_variables():
        yield Finding(NOTE, "settings", complaint)
    given = [f"{name}={value}" for name, value in _settings.variables_in_environment().items()]
    yield Finding(OK, "settings", " ".join(given) or "the defaults")


def _problem(topic: str, error: tnt.LaunchError) -> Finding:
    text, _, remedy = str(error).partition(". ")
    return Finding(PROBLEM, topic, text, remedy)


def _launcher_findings() -> Iterator[Finding]:
    if not has_library():
        yield Finding(OK, "launcher", "`tntcomm run` starts the ranks itself")
        return
    try:
        launcher = find_launcher()
    except tnt.LaunchError as error:
        yield _problem("launcher", error)
        return
    yield Finding(OK, "launcher", f"{launcher.path} belongs to that library")
    for stranger in launcher.strangers_on_path():
        yield Finding(
            PROBLEM,
            "launcher",
            f"{stranger}, the first of its name on PATH, belongs to another library",
            f"Start jobs with `tntcomm run`, or put {launcher.path.parent} first on PATH.",
        )


def _self_tests() -> Iterator[Finding]:
    os.environ.pop("TNTCOMM_TRACE", None)  # or it would overwrite the user's
    remedy = (
        "If `tntcomm run -n 2 python -m mpi4py.bench helloworld` fails too, mend MPI or install "
        "another. If not, report this as a bug of tntcomm."
    )
    yield from _in_a_job("self-test", checks.on_two_ranks, remedy, 2)
    if has_library():
        remedy = "Without MPI, ranks need shared memory and a writable folder for temporary files."
        last = _in_a_job("spawn", checks.on_two_ranks, remedy, 2, with_mpi=False)[-1]
        works = Finding(OK, "spawn", "2 ranks run without MPI, as under torchrun or in a pool")
        yield last if last.state == PROBLEM else works


def _findings() -> Iterator[Finding]:
    yield Finding(OK, "tntcomm", f"{tnt.__version__} on Python {sys.version.split()[0]}")
    settings = list(_settings_findings())
    yield from settings
    yield from checks.simd()
    try:
        require_proc()
    except tnt.LaunchError as error:
        yield _problem("/proc", error)
        return
    yield from checks.single_copies()
    library = _in_a_job("MPI library", checks.mpi_library, checks.INSTALL_HINT)
    yield from library
    launcher = list(_launcher_findings()) if library[0].state != PROBLEM else library
    yield from launcher if launcher is not library else ()
    yield from _in_a_job("GPU", checks.gpus, "Check the driver with `nvidia-smi`.")
    if importlib.util.find_spec("tensorflow"):
        remedy = "tntcomm's ops need TensorFlow 2.17 or later; install that, or tntcomm again."
        yield from _in_a_job("TensorFlow", checks.tensorflow_ops, remedy)
    else:
        yield Finding(NOTE, "TensorFlow", "not installed; the tf extra brings it")
    if PROBLEM in (settings[0].state, launcher[0].state):
        yield Finding(NOTE, "self-test", "not run, for the problem above")
    else:
        yield from _self_tests()


def execute(arguments: argparse.Namespace) -> int:
    problems = 0
    for finding in _findings():
        text = "\n".join(filter(None, (finding.text.rstrip(), finding.remedy)))
        print(
            f"{finding.state:8} {finding.topic:14}", text.replace("\n", "\n" + " " * 24), flush=True
        )
        problems += finding.state == PROBLEM
    print(f"{problems} problem{'s' * (problems > 1)} found." if problems else "No problem found.")
    return int(problems > 0)
