"""Start a script or command on several ranks."""

import argparse
import contextlib
import functools
import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

from tntcomm import _settings
from tntcomm._bootstrap import launch_env, losses, processes
from tntcomm._bootstrap.launcher import (
    find_launcher,
    find_library,
    has_library,
    variables_to_restore,
)
from tntcomm._bootstrap.starter import reset_signals
from tntcomm._cli import checks, hostfile, slurm, supervising, surviving, torch_variables
from tntcomm._cli.arguments import UsageError, rank_count

_HEAD_BYTES = 256


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise argparse.ArgumentTypeError(
            f"expected VAR=VALUE or a variable that is set, not {text!r}"
        )
    return name, value if equals else os.environ[name]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        type=rank_count,
        dest="ranks",
        help="how many ranks; in a SLURM allocation, by default its tasks",
    )
    parser.add_argument(
        "--hostfile",
        type=Path,
        metavar="FILE",
        help="where to start them: HOST, HOST:SLOTS or HOST slots=SLOTS on each line",
    )
    parser.add_argument(
        "--n-per-node", type=rank_count, metavar="K", help="at most this many on each host"
    )
    parser.add_argument(
        "-x",
        type=_variable,
        action="append",
        default=[],
        dest="variables",
        metavar="VAR=VALUE",
        help="set a variable in every rank's environment; may be repeated",
    )
    parser.add_argument("--tag-output", action="store_true", help="mark each line with its rank")
    parser.add_argument(
        "--survive", action="store_true", help="let the other ranks go on when one is lost"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the launcher's command only")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="script.py or a command, and its arguments"
    )


def _program(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("name a script or a command to run")
    if words[0].endswith(".py") and Path(words[0]).is_file():
        return [sys.executable, *words]
    if (path := shutil.which(words[0])) is None:
        raise UsageError(f"{words[0]!r} is neither a Python script nor a command")
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if not head.startswith(b"#!") and b"\0" not in head:  # Linux runs no such script itself
            return ["/bin/sh", path, *words[1:]]
    return words


def _show(words: list[str]) -> None:
    """A variable may hold bytes that are no text."""
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(shlex.join(words)) + b"\n")


def _with_srun(arguments: argparse.Namespace, ranks: int, program: list[str], pmi: str) -> int:
    variables = dict(arguments.variables)
    words = functools.partial(
        slurm.command, pmi, ranks, per_node=arguments.n_per_node, tag_output=arguments.tag_output
    )
    if arguments.dry_run:
        _show(words(program, variables))
        return 0
    of_job = torch_variables.of_job(ranks, variables, slurm.allocated_nodes())
    program = processes.through_starter(program, of_job, torch_variables.to_copy(variables))
    return slurm.run(words(program, {}), launch_env.without_launchers() | variables)


def _without_srun(arguments: argparse.Namespace, ranks: int, program: list[str]) -> int:
    variables, hosts = dict(arguments.variables), None
    if arguments.hostfile:  # Open MPI carries no variable to other hosts unless it is told to
        variables = _settings.variables_in_environment() | variables
        hosts = hostfile.place(ranks, hostfile.read(arguments.hostfile), arguments.n_per_node)
    elif arguments.n_per_node:
        nodes = slurm.allocated_nodes() if slurm.has_allocation() else []
        placed = hostfile.place(ranks, dict.fromkeys(nodes or ["localhost"]), arguments.n_per_node)
        hosts = placed if nodes else None
    is_here = set(hosts or ()) <= {"localhost", socket.gethostname()}
    is_one_host = is_here and (not slurm.has_allocation() or slurm.is_only_node())
    if is_one_host and (arguments.survive or not has_library()):
        return _without_mpi(arguments, ranks, program)
    if arguments.survive:
        surviving.check_library()
        variables |= {launch_env.SURVIVES: "1", "MPI4PY_RC_FINALIZE": "0"}
    launcher = find_launcher()
    threads = processes.thread_variables(max(hosts.values()) if hosts else ranks, variables)
    words = functools.partial(
        launcher.command,
        ranks,
        variables=variables if is_here else threads | variables,
        hosts=hosts,
        with_ulfm=arguments.survive,
        tag_output=arguments.tag_output,
    )
    if arguments.dry_run:
        _show(words(program))
        return 0
    nodes = list(hosts or (slurm.allocated_nodes() if slurm.has_allocation() else ()))
    exact = variables_to_restore() | variables | torch_variables.of_job(ranks, variables, nodes)
    starter = functools.partial(
        processes.through_starter, program, exact, torch_variables.to_copy(variables)
    )
    environment = launcher.environment() | threads
    if arguments.survive:
        return surviving.run(words(starter(mark=losses.MARK)), ranks, environment)
    # A launcher that may reach other hosts takes this process's place, as ssh needs the terminal.
    if not is_here or slurm.has_allocation():
        os.execve(launcher.path, words(starter()), environment)
    if shortage := checks.shortage_of_dev_shm(find_library().vendor, ranks):
        print(f"tntcomm: {shortage.finding}. {shortage.remedy}", file=sys.stderr)
    return supervising.run_launcher(
        lambda path: words(starter(input_path=path)),
        environment,
        interrupts_children=not launcher.passes_interrupts_on,
    )


def _without_mpi(arguments: argparse.Namespace, ranks: int, program: list[str]) -> int:
    if arguments.dry_run:
        why = "With --survive" if arguments.survive else "With no MPI library"
        print(f"# {why}, tntcomm itself starts {ranks} of:")
        _show(program)
        return 0
    variables = dict(arguments.variables) | (
        {launch_env.SURVIVES: "1"} if arguments.survive else {}
    )
    variables |= torch_variables.of_job(ranks, variables)
    return supervising.run_ranks(ranks, program, variables, arguments.tag_output)


def execute(arguments: argparse.Namespace) -> int:
    launch_env.require_proc()
    reset_signals()
    program = _program(arguments.program)
    if ":" in program:
        raise UsageError("a launcher takes a lone ':' for the start of a second program")
    is_allocated = slurm.has_allocation()
    ranks = arguments.ranks or (slurm.allocated_tasks() if is_allocated else None)
    if ranks is None:
        raise UsageError("give the number of ranks with -n")
    # A library that srun cannot start has an mpiexec that knows SLURM's allocations.
    takes_allocation = is_allocated and not arguments.hostfile
    if takes_allocation and slurm.is_heterogeneous():
        raise UsageError(
            "this SLURM job is heterogeneous, and `run` would use only its first component; start "
            "the ranks with `srun --het-group=...`"
        )
    may_use_srun = takes_allocation and not arguments.survive  # ULFM needs Open MPI's own launcher
    if may_use_srun and has_library() and (pmi := slurm.find_pmi(find_library())):
        return _with_srun(arguments, ranks, program, pmi)
    return _without_srun(arguments, ranks, program)
