"""Starts ranks with `srun`, inside a SLURM allocation."""

import os
import re
import shutil
import signal
from collections.abc import Mapping, Sequence

from tntcomm._launch.launcher import Library, ask
from tntcomm._launch.ways import Way


def has_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ and shutil.which("srun") is not None


def is_heterogeneous() -> bool:
    return os.environ.get("SLURM_HET_SIZE", "1") != "1"


def is_only_node() -> bool:
    """Whether the allocation is just the host that this process runs on, and not a login node."""
    return os.environ.get("SLURM_JOB_NUM_NODES") == "1" and "SLURMD_NODENAME" in os.environ


def allocated_tasks() -> int | None:
    text = os.environ.get("SLURM_NTASKS", "")
    return int(text) if text.isdecimal() else None


def allocated_nodes() -> list[str]:
    return ask("scontrol", "show", "hostnames").stdout.split()


def _spoken_by(library: Library) -> Sequence[str]:
    if library.vendor == "Cray MPICH":
        return ("cray_shasta", "pmi2")
    if library.vendor == "Intel MPI":  # only once it has been told of SLURM's library
        path = os.environ.get("I_MPI_PMI_LIBRARY", "")
        return [name for name in ("pmi2", "pmix") if f"lib{name}" in path]
    return ("pmix",) if library.vendor == "Open MPI" or library.has_pmix else ("pmi2",)


def find_pmi(library: Library) -> str | None:
    """Return the plugin through which this library's ranks find one another, if srun has one."""
    # srun itself sets this in a shell that it starts, to "none" or the site's default.
    chosen = os.environ.get("SLURM_MPI_TYPE", "")
    if chosen.partition("_v")[0] in _spoken_by(library):
        return chosen
    answer = ask("srun", "--mpi=list")
    offered = re.findall(r"\w+", answer.stdout + answer.stderr)
    return next((name for name in _spoken_by(library) if name in offered), None)


def _step_name() -> str:
    return f"tntcomm-{os.getpid()}"


def command(
    pmi: str,
    ranks: int,
    program: Sequence[str],
    variables: Mapping[str, str],
    *,
    per_node: int | None,
    tag_output: bool,
) -> list[str]:
    words = ["env", *(f"{name}={value}" for name, value in variables.items())] * bool(variables)
    words += ["srun", f"--mpi={pmi}", f"--ntasks={ranks}", f"--job-name={_step_name()}"]
    words += ["--export=ALL", "--kill-on-bad-exit=1", "--disable-status"]
    if ranks > (allocated_tasks() or 0):
        words.append("--overcommit")
    elif cores := os.environ.get("SLURM_CPUS_PER_TASK"):  # some versions do not pass it on
        words.append(f"--cpus-per-task={cores}")
    words += [f"--ntasks-per-node={per_node}"] * bool(per_node)
    words += ["--overlap"] * ("SLURM_STEP_ID" in os.environ)  # or it would wait for this step's end
    return [*words, *["--label"] * tag_output, *program]


def _terminate_ranks() -> bool:
    listing = ask(
        "squeue", "--steps", "--noheader", "-o", "%i %j", "-j", os.environ["SLURM_JOB_ID"]
    )
    steps = re.findall(rf"^(\S+) {_step_name()}$", listing.stdout, re.MULTILINE)
    return bool(steps) and not ask("scancel", "--signal=TERM", *steps).returncode


class Srun(Way):
    def send(self, number: int) -> None:
        """srun answers a SIGTERM of its own by killing the ranks outright."""
        if number != signal.SIGTERM or not _terminate_ranks():
            super().send(number)
