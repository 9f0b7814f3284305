"""Starts MPI through mpi4py, and learns where the job's ranks run."""

import atexit
import os
from typing import Any, NamedTuple

from tntcomm._errors import LaunchError

INSTALL_HINT = (
    "Load your cluster's MPI module, or install one with `pip install mpich` on a machine that has "
    "none."
)


class Membership(NamedTuple):
    comm: Any  # the job's own duplicate of the user's communicator
    rank: int
    size: int
    local_ranks: tuple[int, ...]  # on this host
    largest_tag: int


ALONE = Membership(None, 0, 1, (0,), 0)


def _from_launcher(variables: tuple[str, ...], default: int) -> int:
    texts = (os.environ.get(variable, "") for variable in variables)
    return next((int(text) for text in texts if text.isdecimal()), default)


def launched_size() -> int:
    """Return how many ranks a launcher says it started; 1 if none did."""
    return _from_launcher(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"), 1)


def launched_rank() -> int:
    return _from_launcher(("OMPI_COMM_WORLD_RANK", "PMI_RANK"), 0)


def load_mpi() -> Any:
    """Return `mpi4py.MPI`, started, or None if there is no library and no need for one."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launched_size() == 1:
            return None
        raise LaunchError(
            f"{launched_size()} ranks were launched, but no MPI library can be loaded. "
            + INSTALL_HINT
        ) from error
    if MPI.Is_finalized():
        raise LaunchError("MPI was finalized and cannot start again; leave MPI.Finalize() out")
    if not MPI.Is_initialized():
        MPI.Init_thread()
        atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())
    if MPI.COMM_WORLD.Get_size() == 1 < launched_size():
        raise LaunchError(
            f"{launched_size()} ranks were launched, but each started as a job of its own: the "
            f"launcher does not belong to the loaded library, {MPI.get_vendor()[0]}. Start the job "
            "with `tntcomm run`, or give srun a --mpi option that this library supports."
        )
    return MPI


def check_communicator(mpi: Any, comm: object) -> None:
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
    if not comm:
        raise ValueError("comm is null: it was freed, or this rank is not a member of it")


def translate_ranks(comm: Any, into: Any) -> list[int]:
    """Return the rank in `into` of each member of `comm`; negative for one that is not in it."""
    own, other = comm.Get_group(), into.Get_group()
    try:
        return list(own.Translate_ranks(None, other))
    finally:
        own.Free()
        other.Free()


def join(mpi: Any, comm: Any) -> Membership:
    """Collective over `comm`."""
    private = comm.Dup()
    private.Set_errhandler(mpi.ERRORS_RETURN)
    host = private.Split_type(mpi.COMM_TYPE_SHARED)
    local_ranks = tuple(sorted(translate_ranks(host, private)))
    host.Free()
    largest_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
    return Membership(private, private.Get_rank(), private.Get_size(), local_ranks, largest_tag)
