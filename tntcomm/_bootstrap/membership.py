"""What a rank knows once it has joined a job, however that was started."""

from collections.abc import Callable
from typing import IO, Any, NamedTuple


class Membership(NamedTuple):
    """The defaults are those of a lone rank without MPI."""

    rank: int = 0
    size: int = 1
    local_ranks: tuple[int, ...] = (0,)  # on this host
    is_whole: bool = True  # it has all the launched processes, in their order
    suffix: str = ""  # tells it apart from other jobs of the same launch
    transport: Any = None
    largest_tag: int = 0
    open_offload: Callable[[int], object] | None = None
    mpi: Any = None
    comm: Any = None  # the job's own duplicate of the user's communicator
    # Each of this host's ranks locks the byte of its number in this file for as long as it lives.
    lock_file: IO[bytes] | None = None
    has_launcher: bool = True  # which ends all ranks if one fails
    survives: bool = False  # its launcher has been told to let the job outlive a rank

    def ranks_of(self, comm: Any) -> list[int]:
        """Return the job's rank for each member of `comm`; negative for one outside the job."""
        if self.mpi is None and type(comm).__module__.startswith("mpi4py"):
            raise ValueError(
                "this job does not run on MPI, so it has no use for a communicator; start it with "
                "`tntcomm run` or mpiexec, or list the members as in Group(ranks)"
            )
        check_communicator(self.mpi, comm)
        return translate_ranks(comm, self.comm)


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
