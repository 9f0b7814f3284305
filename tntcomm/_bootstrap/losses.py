"""In a job that outlives its ranks: what they tell the launcher of their losses.

Ranks that our launcher has started report through its folder. Under mpiexec a report is a marked
line on standard error, the only thing that reaches `tntcomm run` from every host.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tntcomm._bootstrap import launch_env
from tntcomm._bootstrap.stores import Folder

MARK = "\x1etntcomm-1"  # with the version of the reports
GRACE_SECONDS = 5  # the launcher gives a rank this long to end, before it kills it


class Report(NamedTuple):
    noticed: Iterable[int] = ()  # an error has named these as lost or late
    left_out: Iterable[int] = ()  # by a shrink; itself too, if it was
    silent: Iterable[int] = ()  # it has given up on these, and has not heard from them since
    master: Iterable[int] = (0,)  # the one rank that it takes for that


def key_of(rank: int) -> str:
    return f"losses.{rank}"


def send(rank: int, report: Report) -> None:
    text, launch = json.dumps([sorted(ranks) for ranks in report]), launch_env.find_launch()
    if launch and launch.kind is launch_env.Kind.OWN:
        Folder(Path(launch.detail)).put(key_of(rank), text.encode())
    else:
        os.write(2, f"{MARK} {rank} report {text}\n".encode())
