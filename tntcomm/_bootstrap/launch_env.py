"""Reads the launchers' variables, and hides them from a job that this process launches."""

import contextlib
import enum
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tntcomm._errors import LaunchError

OWN_LAUNCH = "_TNTCOMM_LAUNCH"  # the rank, the size, and the folder in which the ranks meet
SETS_RANK = f"{OWN_LAUNCH}_SETS_RANK"  # `tntcomm run` has set the variables that torchrun would
SURVIVES = f"{OWN_LAUNCH}_SURVIVES"  # the job is to outlive its ranks
PARENT_MARK = "_TNTCOMM_PARENT"  # see `children.py`
_MPI_SIZES = (
    *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"),
    *("FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE"),
)
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
# What an MPI library reads to find its launcher. Users' settings, such as OMPI_MCA_*, are not here.
_OF_MPI_LAUNCHERS = (
    *_MPI_SIZES,
    *("OMPI_COMM_WORLD_", "PMI_RANK", "PMI_FD", "PMI_PORT", "PMI_ID", "PMI_JOBID", "PMI_SPAWNED"),
    *("PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_URI", "PALS_RANKID", "PALS_LOCAL_SIZE"),
    *("MPI_LOCALNRANKS", "MPI_LOCALRANKID", "HYDI_CONTROL_FD"),
)
_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Kind(enum.Enum):
    OWN = "tntcomm"
    TORCHRUN = "torchrun"
    MPI = "mpi"


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    master: int = 0  # the first rank that is not lost


class Given(NamedTuple):
    """The arguments to `init` that take a launcher's place."""

    rank: int
    size: int
    store: object
    is_store_new: bool = True  # if not, earlier jobs may have left their keys in it


class Launch(NamedTuple):
    """What one launcher says of this process."""

    kind: Kind
    rank: int
    size: int  # 0 if it says only that there are several
    detail: str  # tells it from other launches; for our own launcher, the folder


def _number(variables: Mapping[str, str], *names: str, default: int = 0) -> int:
    texts = (variables.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), default)


def read_proc(name: str) -> bytes:
    try:
        return Path("/proc", name).read_bytes()
    except OSError as error:
        raise LaunchError(
            f"tntcomm needs /proc to start a job, but /proc/{name} cannot be read "
            f"({error.strerror}). Mount all of it in this container or sandbox, as with "
            "`mount -t proc proc /proc`."
        ) from None


def boot_id() -> str:
    return read_proc("sys/kernel/random/boot_id").decode().strip()


def require_proc() -> None:
    """A sandbox may show only the processes' folders, and MPICH aborts without the boot's id."""
    boot_id()


def _stat_field(process: int | str, index: int) -> int:
    """Counts from after the process's name, which may hold any bytes."""
    return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[index])


def parent_of(process: int) -> int:
    return _stat_field(process, 1)


def is_in_slurm_shell() -> bool:
    """Whether a shell from `srun --pty` has started this process, which is then no task."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    if "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ:
        return False
    require_proc()
    # The tasks of a further srun inherit the shell's variables, but not its terminal.
    terminal = _stat_field("self", 4)
    return terminal != 0


def _launches_in(variables: Mapping[str, str]) -> Iterator[Launch]:
    if own := variables.get(OWN_LAUNCH):
        rank_text, size_text, folder = own.split(" ", 2)
        yield Launch(Kind.OWN, int(rank_text), int(size_text), folder)
    # Other tools set RANK too, and mean other things by it.
    if "TORCHELASTIC_RUN_ID" in variables:
        rank, size = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
        yield Launch(Kind.TORCHRUN, rank, size, variables["TORCHELASTIC_RUN_ID"])
    rank, size = _number(variables, *_MPI_RANKS), _number(variables, *_MPI_SIZES)
    has_peers = _number(variables, *_MPI_RANKS[:-1]) or _number(variables, "PALS_LOCAL_SIZE") > 1
    if (size > 1 or (has_peers and not size)) and not is_in_slurm_shell():
        yield Launch(Kind.MPI, rank, size, variables.get("SLURM_STEP_ID", ""))


def _launches_of_ancestors() -> Iterator[list[Launch]]:
    """From the parent up, for as long as their first environments may be read."""
    require_proc()
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process:
            entries = os.fsdecode(Path(f"/proc/{process}/environ").read_bytes()).split("\0")
            yield list(_launches_in(dict(entry.partition("=")[::2] for entry in entries)))
            process = parent_of(process)


def find_launch() -> Launch | None:
    """Return the innermost: that whose variables the nearest ancestor lacks."""
    launches = list(_launches_in(os.environ))
    for inherited in _launches_of_ancestors() if len(launches) > 1 else ():
        if newer := [launch for launch in launches if launch not in inherited]:
            return newer[0]
    return launches[0] if launches else None


def launched_size() -> int:
    """Return how many ranks a launcher has started, or at least has; 1 if none did."""
    launch = find_launch()
    return 1 if launch is None else launch.size or max(launch.rank + 1, 2)


def launched_rank() -> int:
    launch = find_launch()
    return 0 if launch is None else launch.rank


def launched_place() -> Place | None:
    """An MPI launcher's variables do not tell all of it."""
    launch = find_launch()
    if launch is None or launch.kind is Kind.MPI:
        return None
    if launch.kind is Kind.OWN:
        return Place(launch.rank, launch.size, launch.rank, launch.size)
    return Place(*(_number(os.environ, name) for name in _OF_TORCHRUN))


def is_launch_inherited() -> bool:
    """Whether the parent process was started with the same launch's variables."""
    return find_launch() in next(_launches_of_ancestors(), [])


def survives() -> bool:
    """A torchrun inside such a job has its own way with losses."""
    launch = find_launch() if SURVIVES in os.environ else None
    return launch is not None and launch.kind is not Kind.TORCHRUN


def is_launched_by_mpi() -> bool:
    launch = find_launch()
    return launch is not None and launch.kind is Kind.MPI


def lacks_process_manager() -> bool:
    """Whether srun has started this process with nothing through which MPI could find its peers."""
    of_others = tuple(name for name in _OF_MPI_LAUNCHERS if not name.startswith("SLURM_"))
    has_some = any(name.startswith((*of_others, "I_MPI_PMI_LIBRARY")) for name in os.environ)
    return is_launched_by_mpi() and not has_some


def without_launchers() -> dict[str, str]:
    """Return the environment for a job that this process launches, and is no rank of."""
    are_a_launchers = "TORCHELASTIC_RUN_ID" in os.environ or SETS_RANK in os.environ
    of_torchrun = (*_OF_TORCHRUN, "MASTER_ADDR", "MASTER_PORT") if are_a_launchers else ()
    prefixes = (OWN_LAUNCH, PARENT_MARK, "TORCHELASTIC_", *_OF_MPI_LAUNCHERS)
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes) and name not in of_torchrun
    }


@contextlib.contextmanager
def posing_as_launcher(**variables: str) -> Iterator[None]:
    """Have MPI see these variables as it starts, and no launcher's."""
    hidden = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if name.startswith(_OF_MPI_LAUNCHERS)
    }
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(hidden)
