"""Start a script or command on several ranks."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path

from tntcomm import _settings
from tntcomm._cli import hostfile
from tntcomm._cli.arguments import UsageError, rank_count
from tntcomm._launcher import find_launcher


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise argparse.ArgumentTypeError(
            f"expected VAR=VALUE or a variable that is set, not {text!r}"
        )
    return name, value if equals else os.environ[name]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=rank_count, required=True, dest="ranks", help="how many ranks")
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
    if shutil.which(words[0]) is None:
        raise UsageError(f"{words[0]!r} is neither a Python script nor a command")
    return words


def execute(arguments: argparse.Namespace) -> int:
    program = _program(arguments.program)
    if ":" in program:
        raise UsageError("mpiexec takes a lone ':' for the start of a second program")
    variables, hosts = dict(arguments.variables), None
    listed = hostfile.read(arguments.hostfile) if arguments.hostfile else {"localhost": None}
    placed = hostfile.place(arguments.ranks, listed, arguments.n_per_node)
    if arguments.hostfile:  # Open MPI carries no variable to other hosts unless it is told to
        variables, hosts = _settings.variables_in_environment() | variables, placed
    launcher = find_launcher()
    command = launcher.command(
        arguments.ranks, program, variables, hosts=hosts, tag_output=arguments.tag_output
    )
    if arguments.dry_run:
        print(shlex.join(command))
        return 0
    # The launcher takes this process's place, and with it the signals and the exit status.
    return os.execve(command[0], command, launcher.environment())
