"""Gives each rank the variables that torchrun would, so that PyTorch's `env://` finds its peers."""

import shlex
import socket
from collections.abc import Mapping, Sequence

from tntcomm._bootstrap import launch_env, processes

# Only a shell in the rank's own environment can read these. SLURM's come last, as an mpiexec in an
# allocation leaves them in place, with the values of its own helper processes.
_UNDER_LAUNCHERS = {
    "RANK": "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}",
    "LOCAL_RANK": "${OMPI_COMM_WORLD_LOCAL_RANK:-${MPI_LOCALRANKID:-$SLURM_LOCALID}}",
    "LOCAL_WORLD_SIZE": "${OMPI_COMM_WORLD_LOCAL_SIZE:-$MPI_LOCALNRANKS}",
}
_OWN_RANK = f"${{{launch_env.OWN_LAUNCH}%% *}}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _address(hosts: Sequence[str]) -> str:
    """Rank 0 is on the first host."""
    if len(hosts) < 2:
        return "127.0.0.1"
    return socket.gethostname() if hosts[0] == "localhost" else hosts[0]


def wrap(
    program: Sequence[str], ranks: int, given: Mapping[str, str], hosts: Sequence[str] | None
) -> list[str]:
    """Return a command that sets them, save those in `given`, and then runs the program.

    `hosts` is None where tntcomm starts the ranks itself, and may be empty for this host alone.
    """
    chosen = launch_env.without_launchers()
    own = {"RANK": _OWN_RANK, "LOCAL_RANK": _OWN_RANK, "LOCAL_WORLD_SIZE": str(ranks)}
    values = (own if hosts is None else _UNDER_LAUNCHERS) | {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": shlex.quote(chosen.get("MASTER_ADDR") or _address(hosts or ())),
        "MASTER_PORT": shlex.quote(chosen.get("MASTER_PORT") or str(_free_port())),
        launch_env.SETS_RANK: "1",
    }
    lines = [
        f"{name}={value}; export {name}" for name, value in values.items() if name not in given
    ]
    lines.append('[ -n "$LOCAL_WORLD_SIZE" ] || unset LOCAL_WORLD_SIZE')  # srun does not tell it
    return processes.in_shell("; ".join([*lines, 'exec "$@"']), "tntcomm", *program)
