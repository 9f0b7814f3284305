"""What tntcomm assumes of schedulers, of MPI and of Linux."""

import math
import os
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
from faults import run_script
from jobs import needs_mpi, on_ranks, open_group

import tntcomm as tnt
from tntcomm._bootstrap import cgroups, launch_env
from tntcomm._cli import checks
from tntcomm._launch import slurm
from tntcomm._launch.launcher import Library
from tntcomm._runtime import state

SUM = "import tntcomm; print(tntcomm.allreduce(1))"


def python(*words, **variables):
    command, environment = [sys.executable, "-P", "-c", *words], os.environ | variables
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({"FLUX_JOB_SIZE": "4"}, 4),
        ({"JSM_NAMESPACE_SIZE": "4", "PMIX_RANK": "1"}, 4),
        ({"PALS_RANKID": "3"}, 4),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}, 2),
        ({"PMIX_RANK": "1"}, 2),
        ({"PMIX_RANK": "0"}, 1),
        ({"RANK": "1", "WORLD_SIZE": "2"}, 1),
        ({"RANK": "1", "WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "none"}, 3),
    ],
)
def test_launchers_are_recognised(variables, size):
    with mock.patch.dict(os.environ, variables):
        assert launch_env.launched_size() == size


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PALS_RANKID": "1"}, "several ranks were launched, but"),
        ({"TORCHELASTIC_RUN_ID": "none"}, "this process was started by torchrun, but cannot join"),
    ],
)
def test_a_launcher_that_cannot_be_joined_gives_no_job_of_one(variables, message):
    job = python(SUM, **variables)
    assert (job.stdout, f"LaunchError: {message}" in job.stderr) == ("", True)


def test_a_program_in_the_shell_of_srun_is_a_job_of_one():
    shell = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}
    shell |= {"PMI_SIZE": "4", "PMI_RANK": "0", "PMI_FD": "99"}
    in_terminal = "import pty, sys; pty.spawn([sys.executable, '-P', '-c', sys.argv[1]])"
    assert python(in_terminal, SUM, **shell).stdout == "1\n"
    as_further_task = "import os; os.setsid(); from tntcomm._bootstrap.launch_env import *"
    assert python(f"{as_further_task}; print(launched_size())", **shell).stdout == "4\n"


@pytest.mark.parametrize(
    ("vendor", "path", "chosen", "expected"),
    [
        ("MPICH", "/home/cray/libmpi.so", "none", "pmi2"),
        ("MPICH", "/lib/libmpi.so", "pmix", "pmi2"),
        ("Open MPI", "/lib/libmpi.so", "pmix_v4", "pmix_v4"),
        ("Open MPI", "/lib/libmpi.so", "pmi2", "pmix"),
        ("Cray MPICH", "/lib/libmpi.so", "", "cray_shasta"),
    ],
)
def test_srun_gets_a_plugin_that_the_library_speaks(monkeypatch, vendor, path, chosen, expected):
    monkeypatch.setenv("SLURM_MPI_TYPE", chosen)
    listing = mock.Mock(stdout="none cray_shasta pmi2 pmix", stderr="")
    monkeypatch.setattr(slurm, "ask", lambda *command: listing)
    assert slurm.find_pmi(Library(vendor, path, has_pmix=False)) == expected


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 0.5),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, math.inf),
    ],
)
def test_a_cpu_quota_is_read(tmp_path, line, files, cores):
    for name, text in (files | {"own": line, "cpu,cpuacct/cpu.cfs_period_us": "100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    with mock.patch.multiple(cgroups, _OWN=tmp_path / "own", _ROOT=tmp_path):
        assert cgroups.cpu_quota()[0] == cores


@on_ranks(2)
def test_ranks_beyond_a_quota_count_as_oversubscribed():
    rank = launch_env.launched_rank()
    for quota, expected in [((1.5, 7), True), ((1.0, rank), False), ((2.0, 7), False)]:
        with (
            mock.patch.object(cgroups, "cpu_quota", return_value=quota),
            mock.patch("os.sched_getaffinity", return_value=range(64)),
        ):
            assert state.current().factory._context.oversubscribed == expected
        tnt.finalize()


def test_yama_gets_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_PTRACE_SCOPE", tmp_path / "scope")
    for scope, states in (("0", []), ("1", ["note"])):
        (tmp_path / "scope").write_text(scope + "\n")
        assert [finding.state for finding in checks.single_copies()] == states


@needs_mpi
def test_a_preloaded_profiler_sees_the_transports_calls(tmp_path):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdlib.h>
        typedef int Post(long, long, long, long, long, long, long);
        int sends;
        int MPI_Isend(long a, long b, long c, long d, long e, long f, long g) {
          sends++;
          void *library = dlopen(getenv("PROFILED"), RTLD_LAZY);
          return ((Post *)dlsym(library, "PMPI_Isend"))(a, b, c, d, e, f, g);
        }
    """
    (tmp_path / "profiler.c").write_text(source)
    profiler = tmp_path / "profiler.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", profiler, tmp_path / "profiler.c", "-ldl"], check=True
    )
    script = """
        import ctypes, os, tntcomm as tnt
        from mpi4py import MPI
        os.environ["PROFILED"] = MPI.__file__
        tnt.barrier(algorithm="ring")
        print(ctypes.c_int.in_dll(ctypes.CDLL(None), "sends").value > 0)
    """
    assert run_script(tmp_path, script, LD_PRELOAD=profiler).out == "True\n" * 2


@needs_mpi
@on_ranks(2, new_processes=True)
def test_a_funneled_mpi_is_called_by_the_main_thread_alone():
    import mpi4py

    def in_thread(call):
        def run():
            try:
                outcomes.append(call())
            except tnt.CommError as error:
                outcomes.append(str(error))

        outcomes = []
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
        return outcomes[0]

    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI

    if MPI.Query_thread() > MPI.THREAD_FUNNELED:
        return
    assert "only its main thread may start the job" in in_thread(tnt.init)
    first, second = open_group("mpi"), open_group("mpi")
    assert in_thread(lambda: tnt.allreduce(1)) == 2
    for call in (
        lambda: tnt.barrier(group=first),
        lambda: tnt.recv(1 - second.rank, group=second),
    ):
        assert "a thread other than the main one needed it" in in_thread(call)
    assert tnt.allreduce(1, algorithm="ring") == 2


@needs_mpi
@on_ranks(3, new_processes=True)
def test_no_control_message_is_under_way_when_the_communicator_is_freed():
    """Nothing waits for a small message's receive, so some are in MPI's hands at the end."""
    from tntcomm._bootstrap import shutdown

    group, control = open_group("mpi"), state.current()._control
    for _ in range(2000 * (group.rank > 0)):
        tnt.send(np.ones(500), 0, group=group)
    tnt.barrier()
    tnt.finalize()
    shutdown.linger()
    sent, received = tnt.allreduce(control.counts)
    assert sent == received > 4000


def test_a_process_whose_name_is_cut_within_a_character_has_a_parent(tmp_path):
    program = tmp_path / ("é" * 8)  # Linux keeps 15 bytes of it
    program.symlink_to("/bin/sh")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as child:
        assert launch_env.parent_of(child.pid) == os.getpid()


# With no real launcher, the job's abort would start MPI in vain.
LEAVE = "lambda *error: (sys.__excepthook__(*error), os._exit(1))"


@pytest.fixture
def without_proc():
    words = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /proc && exec "$@"', "sh"]
    if subprocess.run([*words, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("cannot make a mount namespace")
    return [*words, sys.executable, "-P"]


@pytest.mark.parametrize(
    ("words", "variables"),
    [
        (["-m", "tntcomm", "run", "-n2", "true"], {}),
        (["-m", "tntcomm", "run", "-n2", "--survive", "true"], {}),
        (["-m", "tntcomm", "bench"], {}),
        (["-m", "tntcomm", "doctor"], {}),
        (["-c", "import tntcomm as tnt; tnt.spawn(tnt.barrier, 2)"], {}),
        (["-c", "import tntcomm as tnt; tnt.testing.run(tnt.barrier, 2)"], {}),
        (["-c", f"import os, sys; sys.excepthook = {LEAVE}; {SUM}"], {"PMI_SIZE": "2"}),
        (["-c", SUM], {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}),
        (["-c", SUM], {"PMI_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}),
    ],
    ids=[
        "run",
        "survive",
        "bench",
        "doctor",
        "spawn",
        "testing",
        "mpiexec",
        "srun's shell",
        "nested",
    ],
)
def test_a_missing_proc_is_named_with_its_remedy(without_proc, words, variables):
    options = {"capture_output": True, "text": True, "env": os.environ | variables}
    job = subprocess.run([*without_proc, *words], timeout=60, **options)
    output = job.stdout + job.stderr
    assert (job.returncode, "mount -t proc" in output, "FileNotFound" in output) == (1, True, False)
    assert ("LaunchError" in output) == ("Traceback" in output) == (words[0] == "-c")


def test_a_rank_without_proc_tells_the_others_and_a_lone_one_needs_none(without_proc, tmp_path):
    source = "import sys, tntcomm; tntcomm.init(rank=int(sys.argv[1]), size=2, store=sys.argv[2])"
    options = {"capture_output": True, "text": True, "timeout": 60}
    lacking = subprocess.run([*without_proc, "-c", source, "1", tmp_path], **options)
    for job in (lacking, python(source, "0", tmp_path)):
        assert "LaunchError: rank 1 cannot start: tntcomm needs /proc" in job.stderr
    lone = "import tntcomm; print(tntcomm.share(tntcomm.allreduce(1)))"
    assert subprocess.run([*without_proc, "-c", lone], **options).stdout == "1\n"
