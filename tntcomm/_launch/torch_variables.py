"""Gives each rank the variables that torchrun would, so that PyTorch's `env://` finds its peers."""

import contextlib
import random
import socket
from collections.abc import Mapping, Sequence

from tntcomm._bootstrap import launch_env

# Only the rank's own environment has these. SLURM's come last, as an mpiexec in an allocation
# leaves them in place, with the values of its own helper processes.
_UNDER_LAUNCHERS = {
    "RANK": "OMPI_COMM_WORLD_RANK PMI_RANK SLURM_PROCID",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID SLURM_LOCALID",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS",  # srun does not tell it
}
_PORTS = range(20_000, 32_768)  # Linux's ephemeral ones begin above


def _free_port() -> int:
    """PyTorch binds it only later, so it must not be one that the system gives to other sockets."""
    ports = random.SystemRandom().sample(_PORTS, 100)
    for port in ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    return ports[0]  # only a program that uses PyTorch's store needs it


def _address(hosts: Sequence[str]) -> str:
    """Rank 0 is on the first host."""
    if len(hosts) < 2:
        return "127.0.0.1"
    return socket.gethostname() if hosts[0] == "localhost" else hosts[0]


def of_job(ranks: int, given: Mapping[str, str], hosts: Sequence[str] = ()) -> dict[str, str]:
    """Return those that all ranks share, save those in `given`. No `hosts` means this one alone."""
    chosen = launch_env.without_launchers()
    values = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": chosen.get("MASTER_ADDR") or _address(hosts),
        "MASTER_PORT": chosen.get("MASTER_PORT") or str(_free_port()),
        launch_env.SETS_RANK: "1",
    }
    return {name: value for name, value in values.items() if name not in given}


def of_own_rank(rank: int, ranks: int) -> dict[str, str]:
    """For a rank that tntcomm starts itself."""
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}


def to_copy(given: Mapping[str, str]) -> dict[str, str]:
    """For a rank that a launcher starts: the launchers' names for each, save those in `given`."""
    return {name: names for name, names in _UNDER_LAUNCHERS.items() if name not in given}
