"""The limits that a container or a scheduler has set on this process."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_OWN = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def folders(controller: str) -> Iterator[tuple[Path, int]]:
    """Yield the process's cgroup and those above it, each with its version.

    A container sees only some of them, so the others' files are missing.
    """
    try:
        lines = os.fsdecode(_OWN.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        if not controllers or controller in controllers.split(","):
            for folder in (own, *own.parents):
                yield _ROOT / controllers / folder, 1 if controllers else 2


def cpu_quota() -> tuple[float, int]:
    """Return the tightest quota in cores, and its cgroup's inode."""
    quotas = [(math.inf, 0)]
    for folder, version in folders("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # "max" is no quota, and nor is -1
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
            quotas += [(quota / period, folder.stat().st_ino)] if quota > 0 else []
    return min(quotas)


def usable_cores() -> int:
    return max(int(min(len(os.sched_getaffinity(0)), cpu_quota()[0])), 1)
