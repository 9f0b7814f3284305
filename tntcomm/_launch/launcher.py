"""Finds the launcher that belongs to the MPI library that mpi4py loads, and words its command.

Another library's launcher starts N jobs of one rank, so the first `mpiexec` on PATH will not do.
"""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tntcomm._bootstrap import launch_env
from tntcomm._bootstrap.startup import INSTALL_HINT
from tntcomm._errors import LaunchError
from tntcomm._launch import child_statuses, processes

# In a process of its own, because loading the library would change this one.
_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print("Cray MPICH" if "CRAY" in MPI.Get_library_version() else MPI.get_vendor()[0])
paths = [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")]
print(next((path for path in paths if path.rpartition("/")[2].startswith("libmpi")), "/"))
print(any(path.rpartition("/")[2].startswith("libpmix") for path in paths))
import ctypes
print(hasattr(ctypes.CDLL(MPI.__file__), "ompi_ftmpi_enabled"))
"""
_PROBE_SECONDS = 120
_MPICH_BYTES_PER_RANK = 5.2 * 2**20  # in /dev/shm; measured with MPICH 5.0 on UCX
# Launchers change these for their own ends, and so does `Launcher.environment`.
CHANGED_VARIABLES = ("PATH", "PWD", "LD_LIBRARY_PATH", "GFORTRAN_UNBUFFERED_PRECONNECTED")


class _Family(NamedTuple):
    names: tuple[str, ...]  # Debian installs several libraries side by side, with suffixes
    banners: tuple[str, ...]  # one of these is in the answer to --version
    tag_output: str
    hosts: str | None  # takes HOST:RANKS,HOST:RANKS


_OPEN_MPI = _Family(
    ("mpiexec.openmpi", "mpiexec"), ("Open MPI", "OpenRTE"), "--tag-output", "--host"
)
_INTEL_MPI = _Family(("mpiexec.hydra", "mpiexec"), ("Intel(R) MPI",), "-prepend-rank", None)
_MPICH = _Family(
    ("mpiexec.mpich", "mpiexec.hydra", "mpiexec"), ("HYDRA",), "-prepend-rank", "-hosts"
)
_FAMILIES = {"Open MPI": _OPEN_MPI, "Intel MPI": _INTEL_MPI}


class Library(NamedTuple):
    vendor: str
    path: Path
    has_pmix: bool
    has_ulfm: bool = False


class Launcher(NamedTuple):
    path: Path
    family: _Family

    def command(
        self,
        ranks: int,
        program: Sequence[str],
        variables: Mapping[str, str],
        *,
        hosts: Mapping[str, int] | None = None,
        tag_output: bool = False,
        with_ulfm: bool = False,
    ) -> list[str]:
        words = [str(self.path)]
        if hosts and self.family.hosts:
            words += [self.family.hosts, ",".join(f"{host}:{n}" for host, n in hosts.items())]
        if self.family is _OPEN_MPI:
            # By default it binds a rank to one core, which the rank's threads would have to share.
            words += ["--oversubscribe", "--bind-to", "none"]
            words += ["--allow-run-as-root"] * (os.geteuid() == 0)
            words += ["--with-ft", "ulfm"] * with_ulfm
        for name, value in variables.items():
            words += (
                ["-x", f"{name}={value}"] if self.family is _OPEN_MPI else ["-genv", name, value]
            )
        words += [self.family.tag_output] * tag_output
        # Open MPI takes some of the program's options for its own, and rewrites others.
        if self.family is _OPEN_MPI and any(word[:1] == "-" and word[2:] for word in program):
            program = processes.through_starter(program)
        if not hosts or self.family.hosts:
            return [*words, "-n", str(ranks), *program]
        for host, count in hosts.items():
            words += ["-n", str(count), "-host", host, *program, ":"]
        return words[:-1]

    def strangers_on_path(self) -> list[Path]:
        """Return the commands that a user might type, and that belong to another library."""
        found = map(Path, filter(None, map(shutil.which, ("mpiexec", "mpirun"))))
        return [path for path in found if not _belongs_to(path, self.family)]

    def environment(self) -> dict[str, str]:
        """Launchers look for their helper programs on PATH."""
        path = [os.environ.get("PATH", os.defpath), str(self.path.parent)]
        return launch_env.without_launchers() | {"PATH": os.pathsep.join(path)}


def shortage_of_dev_shm(vendor: str, ranks: int) -> tuple[str, str] | None:
    """Return what is amiss, and the remedy."""
    if vendor != "MPICH" or not Path("/dev/shm").is_dir():
        return None
    free, needed = shutil.disk_usage("/dev/shm").free, ranks * _MPICH_BYTES_PER_RANK
    if free >= needed:
        return None
    return (
        f"MPICH needs about {needed / 2**20:.0f} MiB of /dev/shm for {ranks} ranks, and may crash "
        f"as it starts, since only {free / 2**20:.0f} MiB are free",
        "Enlarge it, as with `docker run --shm-size=1g`, or remove the mpich_shm_* files of jobs "
        "that were killed. On one host you can also uninstall MPICH.",
    )


@child_statuses.kept()
def ask(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PROBE_SECONDS
    )


def _belongs_to(path: Path, family: _Family) -> bool:
    if not os.access(path, os.X_OK):
        return False
    answer = ask(path, "--version")
    return any(banner in answer.stdout + answer.stderr for banner in family.banners)


def _candidates(library: Path, names: Sequence[str]) -> Iterator[Path]:
    for prefix in library.parents[1:]:
        yield from (prefix / "bin" / name for name in names)
    yield from (Path(found) for name in names if (found := shutil.which(name)))


@functools.cache
def _probe() -> subprocess.CompletedProcess[str]:
    launch_env.require_proc()  # or the probe's failure would pass for a missing library
    return ask(sys.executable, "-P", "-c", _PROBE)


def has_library() -> bool:
    return _probe().returncode == 0


def find_library() -> Library:
    probe = _probe()
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"no MPI library can be loaded ({reason}). {INSTALL_HINT}")
    vendor, path, has_pmix, has_ulfm = probe.stdout.splitlines()[-4:]
    return Library(vendor, Path(path), has_pmix == "True", has_ulfm == "True")


@functools.cache
def find_launcher() -> Launcher:
    vendor, library, *_ = find_library()
    family = _FAMILIES.get(vendor, _MPICH)
    for path in _candidates(library, family.names):
        if _belongs_to(path, family):
            return Launcher(path, family)
    raise LaunchError(
        f"the MPI library is {vendor} ({library}), but its mpiexec is neither beside it nor on "
        "PATH. Put it on PATH, or start the job with your cluster's own launcher."
    )
