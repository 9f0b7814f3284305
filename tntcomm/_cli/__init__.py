"""The `tntcomm` command."""

import argparse
import sys
from collections.abc import Sequence

import tntcomm
from tntcomm._cli import bench, doctor, run
from tntcomm._launch import starter
from tntcomm._launch.options import UsageError


def main(words: Sequence[str] | None = None) -> int:
    starter.restore_locale_variable()
    parser = argparse.ArgumentParser(
        prog="tntcomm", description=tntcomm.__doc__, allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"tntcomm {tntcomm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("run", run), ("bench", bench), ("doctor", doctor)):
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, parser=command)
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.execute(arguments)
    except UsageError as error:
        arguments.parser.error(str(error))
    except (RuntimeError, OSError) as error:
        print(f"tntcomm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
