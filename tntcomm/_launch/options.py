"""What the user asks of `tntcomm run`."""

from pathlib import Path
from typing import NamedTuple


class UsageError(Exception):
    """The arguments parse, but make no sense together."""


class Options(NamedTuple):
    """The fields are named as the command's arguments are."""

    program: list[str]
    ranks: int
    variables: dict[str, str]
    hostfile: Path | None
    n_per_node: int | None
    tag_output: bool
    survive: bool
    dry_run: bool
