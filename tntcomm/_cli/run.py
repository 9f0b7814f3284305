"""Start a script or command on several ranks."""

import argparse
import contextlib
import os
import shutil
import sys
from pathlib import Path

from tntcomm._bootstrap import launch_env
from tntcomm._cli.arguments import rank_count
from tntcomm._launch import command, slurm
from tntcomm._launch.options import Options, UsageError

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


def execute(arguments: argparse.Namespace) -> int:
    launch_env.require_proc()
    program = _program(arguments.program)
    if ":" in program:
        raise UsageError("a launcher takes a lone ':' for the start of a second program")
    ranks = arguments.ranks or (slurm.allocated_tasks() if slurm.has_allocation() else None)
    if ranks is None:
        raise UsageError("give the number of ranks with -n")
    arguments.program, arguments.ranks = program, ranks
    arguments.variables = dict(arguments.variables)
    return command.run(Options(*(getattr(arguments, name) for name in Options._fields)))
