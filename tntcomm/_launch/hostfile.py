"""Reads hostfiles, in the styles of MPICH and Open MPI, and places ranks on their hosts."""

import re
from collections.abc import Mapping
from pathlib import Path

from tntcomm._launch.options import UsageError

_STYLES = "write HOST, HOST:SLOTS or HOST slots=SLOTS"
_HOST = re.compile(r"(\w[\w.-]*)(?::(\d{1,6}))?", re.ASCII)
_COUNT = re.compile(r"(slots|count|cpu|max[-_]slots)=(\d{1,6})", re.ASCII | re.IGNORECASE)


def _read_line(line: str) -> tuple[str, int | None]:
    first, *others = re.sub(r"\s*([=:])\s*", r"\1", line).split()
    host = _HOST.fullmatch(first)
    if not host:
        raise ValueError(f"{first!r} is not a host; {_STYLES}")
    slots = [int(host[2])] if host[2] else []
    limits: list[int] = []
    for word in others:
        count = _COUNT.fullmatch(word)
        if not count:
            raise ValueError(f"{word!r} is not understood; {_STYLES}, one host on each line")
        (limits if count[1].lower().startswith("max") else slots).append(int(count[2]))
    if len(set(slots)) > 1:
        raise ValueError("it gives two numbers of slots")
    return host[1], min(slots + limits, default=None)


def read(path: Path) -> dict[str, int | None]:
    """Return each host's slots, or None for a host that is listed once and without a number."""
    try:
        lines = path.read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {path}: {error.strerror}") from None
    hosts: dict[str, int | None] = {}
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise UsageError(f"{path}, line {number}: this is not UTF-8 text; save it as such")
        if not (text := line.partition("#")[0].strip()):
            continue
        try:
            host, slots = _read_line(text)
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if host in hosts:  # schedulers write a line for each slot
            slots = sum(1 if each is None else each for each in (hosts[host], slots))
        hosts[host] = slots
    if not hosts:
        raise UsageError(f"the hostfile {path} lists no host")
    return hosts


def place(ranks: int, hosts: Mapping[str, int | None], per_node: int | None) -> dict[str, int]:
    """Fill the hosts in order. Those without a number of slots share what the others leave."""
    room = {host: per_node if slots is None else slots for host, slots in hosts.items()}
    if per_node:
        room = {host: min(slots or 0, per_node) for host, slots in room.items()}
    open_hosts = [host for host, slots in room.items() if slots is None]
    spare = max(ranks - sum(slots or 0 for slots in room.values()), 0)
    if spare and not open_hosts:
        limited = f" at {per_node} for each host" if per_node else ""
        raise UsageError(f"the hosts have room for {ranks - spare} ranks{limited}, not {ranks}")
    for index, host in enumerate(open_hosts):
        room[host] = spare // len(open_hosts) + (index < spare % len(open_hosts))
    placed: dict[str, int] = {}
    for host, slots in room.items():
        if taken := min(slots or 0, ranks - sum(placed.values())):
            placed[host] = taken
    return placed
