"""Chooses the way in which `tntcomm run` starts a job."""

import functools
import os
import shlex
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from tntcomm import _settings
from tntcomm._bootstrap import launch_env, losses
from tntcomm._bootstrap.stores import Folder
from tntcomm._launch import hostfile, launcher, processes, slurm, streams, torch_variables, ulfm
from tntcomm._launch.options import Options, UsageError
from tntcomm._launch.processes import Processes
from tntcomm._launch.starter import reset_signals
from tntcomm._launch.supervisor import supervise
from tntcomm._launch.verdict import Verdict
from tntcomm._launch.ways import OwnRanks, local_mpiexec


def _show(words: list[str]) -> None:
    """A variable may hold bytes that are no text."""
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(shlex.join(words)) + b"\n")


def _with_srun(options: Options, pmi: str) -> int:
    ranks, variables = options.ranks, options.variables
    words = functools.partial(
        slurm.command, pmi, ranks, per_node=options.n_per_node, tag_output=options.tag_output
    )
    if options.dry_run:
        _show(words(options.program, variables))
        return 0
    of_job = torch_variables.of_job(ranks, variables, slurm.allocated_nodes())
    program = processes.through_starter(options.program, of_job, torch_variables.to_copy(variables))
    environment = launch_env.without_launchers() | variables
    srun = shutil.which("srun")  # the environment's PATH is the ranks', and may not lead to it
    job = Processes(words(program, {}), [environment], executable=srun, stdin=None)
    return supervise(slurm.Srun(job))


def _with_mpiexec(options: Options, hosts: dict[str, int] | None, is_here: bool) -> int:
    ranks, variables = options.ranks, options.variables
    if options.survive:
        ulfm.check_library()
        variables = variables | {"MPI4PY_RC_FINALIZE": "0"}
    mpiexec = launcher.find_launcher()
    threads = processes.thread_variables(max(hosts.values()) if hosts else ranks, variables)
    words = functools.partial(
        mpiexec.command,
        ranks,
        variables=variables if is_here else threads | variables,
        hosts=hosts,
        with_ulfm=options.survive,
        tag_output=options.tag_output,
    )
    if options.dry_run:
        _show(words(options.program))
        return 0
    nodes = list(hosts or (slurm.allocated_nodes() if slurm.has_allocation() else ()))
    exact = {name: os.environ[name] for name in launcher.CHANGED_VARIABLES if name in os.environ}
    exact |= variables | torch_variables.of_job(ranks, variables, nodes)
    starter = functools.partial(
        processes.through_starter, options.program, exact, torch_variables.to_copy(variables)
    )
    environment = mpiexec.environment() | threads
    if options.survive:
        return supervise(ulfm.way(words(starter(mark=losses.MARK)), environment, ranks))
    # A launcher that may reach other hosts takes this process's place, as ssh needs the terminal.
    if not is_here or slurm.has_allocation():
        os.execve(mpiexec.path, words(starter()), environment)
    vendor = launcher.find_library().vendor
    if shortage := launcher.shortage_of_dev_shm(vendor, ranks):
        print("tntcomm:", ". ".join(shortage), file=sys.stderr)
    # Rank 0 opens the input itself, as launchers fail or hang on more than a pipe holds.
    job = Processes(words(starter(input_path=streams.share_input())), [environment])
    return supervise(local_mpiexec(vendor)(job))


def _without_mpi(options: Options) -> int:
    ranks = options.ranks
    if options.dry_run:
        why = "With --survive" if options.survive else "With no MPI library"
        print(f"# {why}, tntcomm itself starts {ranks} of:")
        _show(options.program)
        return 0
    variables = options.variables | torch_variables.of_job(ranks, options.variables)
    with tempfile.TemporaryDirectory(prefix="tntcomm-") as folder:
        environments = processes.rank_environments(ranks, Path(folder), variables)
        for rank, environment in enumerate(environments):
            environment |= torch_variables.of_own_rank(rank, ranks) | variables
        reader = streams.tag_lines if options.tag_output else None
        job = Processes(options.program, environments, reader, Folder(Path(folder)), stdin=None)
        return supervise(OwnRanks(job, Verdict(ranks) if options.survive else None))


def _place(options: Options) -> dict[str, int] | None:
    """Return the ranks on each host, unless that is left to the launcher."""
    ranks, per_node = options.ranks, options.n_per_node
    if options.hostfile:
        return hostfile.place(ranks, hostfile.read(options.hostfile), per_node)
    if not per_node:
        return None
    nodes = slurm.allocated_nodes() if slurm.has_allocation() else []
    placed = hostfile.place(ranks, dict.fromkeys(nodes or ["localhost"]), per_node)
    return placed if nodes else None


def run(options: Options) -> int:
    """Return the job's exit status."""
    reset_signals()
    takes_allocation = slurm.has_allocation() and not options.hostfile
    if takes_allocation and slurm.is_heterogeneous():
        raise UsageError(
            "this SLURM job is heterogeneous, and `run` would use only its first component; start "
            "the ranks with `srun --het-group=...`"
        )
    # ULFM needs Open MPI's own launcher.
    may_use_srun = takes_allocation and not options.survive and launcher.has_library()
    # A library that srun cannot start has an mpiexec that knows SLURM's allocations.
    if may_use_srun and (pmi := slurm.find_pmi(launcher.find_library())):
        return _with_srun(options, pmi)
    # Open MPI carries no variable to other hosts unless it is told to.
    settings = _settings.variables_in_environment() if options.hostfile else {}
    survival = {launch_env.SURVIVES: "1"} if options.survive else {}
    options = options._replace(variables=settings | options.variables | survival)
    hosts = _place(options)
    is_here = set(hosts or ()) <= {"localhost", socket.gethostname()}
    is_one_host = is_here and (not slurm.has_allocation() or slurm.is_only_node())
    if is_one_host and (options.survive or not launcher.has_library()):
        return _without_mpi(options)
    return _with_mpiexec(options, hosts, is_here)
