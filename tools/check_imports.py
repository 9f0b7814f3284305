"""Checks that imports point one way. It reads Cython too, which import linters do not."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A module may import from itself and from the lines below its own.
LAYERS = """
__main__
_cli
testing _rank compat
keras
tf
__init__ _launcher
_plans _collectives _messaging _objects _table
_sites
_dispatch
_group
_job
_joining
_channels _direct _selection _exit _leaving _lineage _trace
_lease
_calls
_options _requests
_core
_failures _routes
_engine _messages
_channel
_mail
_roll
_operation _arrays
_agreement _cuda
_hierarchy
_interpreter
_transport _algorithms _memory
_settings _abort
_timeline _watchdog _signals _location
_native _errors _names _tf_private
"""
DEPTHS = {name: depth for depth, line in enumerate(LAYERS.split("\n")) for name in line.split()}
STATEMENT = re.compile(
    r"^\s*(?:from tntcomm(?:\.(\w+))?\S* c?import (\([^)]*\)|.*)|c?import tntcomm(?:\.(\w+))?)",
    re.MULTILINE,
)


def imported_layers(source: str) -> Iterator[str]:
    for module, names, plain in STATEMENT.findall(source):
        if module or not names:
            yield module or plain or "__init__"
        else:
            yield from (
                name if name in DEPTHS else "__init__" for name in re.findall(r"\w+", names)
            )


def violations(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*")):
        if path.suffix not in (".py", ".pyi", ".pyx", ".pxd"):
            continue
        own = path.relative_to(package).parts[0].partition(".")[0]
        if own not in DEPTHS:
            yield f"{path}: give {own} a place in LAYERS"
            continue
        for other in imported_layers(path.read_text()):
            if other != own and DEPTHS.get(other, -1) <= DEPTHS[own]:
                yield f"{path}: {own} may not import {other}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or None)
