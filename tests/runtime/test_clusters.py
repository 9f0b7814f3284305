"""Jobs across a real link between network namespaces, and under a real SLURM."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
import slurm_cluster
import virtual_hosts
from faults import WHOLE_LINES
from jobs import ROOT, command_line, is_running, needs, require_mpich, wait_until, write_script

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not virtual_hosts.are_possible(), reason="needs root and iproute2"),
]
START = f"""
    {WHOLE_LINES}
    import os, pathlib, signal, time
    import numpy as np
    import tntcomm as tnt
    rank, size = tnt.get_rank(), tnt.get_size()
"""


def script(folder, source):
    return write_script(folder, START + source)


@pytest.fixture
def hosts():
    require_mpich()
    with virtual_hosts.two_hosts() as made:
        yield made


@pytest.fixture(scope="module")
def cluster():
    require_mpich()
    if not slurm_cluster.is_installed():
        pytest.skip("needs slurmctld, slurmd and munge")
    with slurm_cluster.running() as running:
        yield running


class TestAcrossALink:
    @pytest.mark.parametrize("ranks", [(2, 2), (1, 3)], ids=str)
    def test_results_are_numpys_and_a_value_crosses_once(self, hosts, tmp_path, ranks):
        source = f"""
    sys.path[:0] = {[str(ROOT / "tests/support"), str(ROOT / "benchmarks")]}
    import properties, values, virtual_hosts
    properties.group_on = lambda path, preferred: tnt.Group()
    properties.routes = lambda name: properties.st.just(("", "auto"))
    for name in properties.PROPERTIES | properties.FURTHER_PROPERTIES:
        properties.check_property(name, values.Holder(), examples=20)
    x = np.ones(1 << 20)
    tnt.barrier()
    before = virtual_hosts.sent_bytes()
    assert (tnt.allreduce(x) == size).all()
    tnt.barrier()
    print(tnt.get_local_size(), round((virtual_hosts.sent_bytes() - before) / x.nbytes, 1))
        """
        command = hosts.command(ranks, script(tmp_path, source))
        job = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
        )
        assert job.returncode == 0, job.stderr
        assert sorted(job.stdout.splitlines()) == [f"{n} 1.0" for n in ranks for _ in range(n)]

    def test_a_share_crosses_once(self, hosts, tmp_path):
        source = f"""
    sys.path[:0] = {[str(ROOT / "benchmarks")]}
    import virtual_hosts
    x = np.arange(10_000_000)
    before = virtual_hosts.sent_bytes()
    tnt.barrier()
    assert np.array_equal(tnt.share(x if rank == 1 else None, root=1), x)
    print(tnt.get_local_size(), round((virtual_hosts.sent_bytes() - before) / x.nbytes, 1))
        """
        command = hosts.command((2, 3), script(tmp_path, source))
        job = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
        assert sorted(job.stdout.splitlines()) == ["2 1.0"] * 2 + ["3 0.0"] * 3, job.stderr

    def test_a_link_that_is_cut_in_mid_collective_ends_in_a_timeout(self, hosts, tmp_path):
        source = """
    tnt.Group().timeout = 3
    x = np.ones(40_000_000)
    tnt.barrier()
    pathlib.Path(f"began-{rank}").touch()
    try:
        tnt.allreduce(x)
    except tnt.CommError as error:
        pathlib.Path(f"draft-{rank}").write_text(f"{type(error).__name__}: {error}")
        os.rename(f"draft-{rank}", f"error-{rank}")
        """
        command = hosts.command((2, 2), script(tmp_path, source))
        with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL) as job:
            try:
                wait_until(lambda: len(list(tmp_path.glob("began-*"))) == 4, 60)
                time.sleep(1)  # of the 2.6 s that the data needs
                hosts.cut()
                wait_until(lambda: len(list(tmp_path.glob("error-*"))) == 4, 15)
                wait_until(lambda: job.poll() is not None, 40)
            finally:
                hosts.end_processes()
            assert job.wait(20) != 0
        for rank, others in enumerate(["2-3", "2-3", "0-1", "0-1"]):
            assert (
                (tmp_path / f"error-{rank}")
                .read_text()
                .startswith(
                    f"CommTimeoutError: ranks {others} arrived, but then took no part for 3 s"
                )
            )


class TestUnderSlurm:
    def test_run_uses_srun_with_the_right_pmi(self, cluster, tmp_path):
        source = """
    print(tnt.allreduce(rank), tnt.get_local_size(), *map(os.getenv, ("NOTE", "SLURM_STEP_ID")))
    tnt.barrier()
    sys.exit(3)
        """
        run = ("tntcomm", "run", "-x", "NOTE=a,b", "--tag-output", script(tmp_path, source))
        job = cluster.run("salloc", "-N2", "-n4", *run)
        assert sorted(job.stdout.splitlines()) == [f"{rank}: 6 2 a,b 0" for rank in range(4)]
        assert job.returncode == 3

    @pytest.mark.parametrize(
        ("options", "expected"),
        [(["-n", "2", "--n-per-node", "1"], [1] * 2), (["-n", "6"], [3] * 6)],
    )
    def test_fewer_and_more_ranks_than_tasks(self, cluster, tmp_path, options, expected):
        program = script(tmp_path, "    print(tnt.get_local_size())")
        job = cluster.run("salloc", "-N2", "-n4", "tntcomm", "run", *options, program)
        assert list(map(int, job.stdout.split())) == expected, job.stderr

    def test_run_sets_the_variables_that_pytorch_reads(self, cluster, tmp_path):
        source = """
    import os, socket
    found = [os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")]
    assert found == [str(rank), str(rank % 2), "4", tnt.broadcast_object(socket.gethostname())]
    """
        job = cluster.run("salloc", "-N2", "-n4", "tntcomm", "run", script(tmp_path, source))
        assert job.returncode == 0, job.stderr

    def test_plain_srun_works_and_without_a_pmi_says_why_not(self, cluster, tmp_path):
        program = sys.executable, script(tmp_path, "    print(tnt.allreduce(1))")
        assert cluster.run("srun", "-n4", "--mpi=pmi2", *program).stdout == "4\n" * 4
        job = cluster.run("srun", "-n4", "--mpi=none", *program)
        assert (job.stdout, "each started as a job of its own" in job.stderr) == ("", True)

    @pytest.mark.parametrize("plugin", ["none", "pmi2"])
    def test_in_a_shell_python_is_one_rank_and_run_starts_all(self, cluster, tmp_path, plugin):
        program = script(tmp_path, "    print('sum', tnt.allreduce(1))")
        commands = f"python {program}; tntcomm run {program} </dev/null; true"
        # The other tasks of an interactive shell end at once, as they have no input.
        shell = (
            "srun",
            "-n4",
            f"--mpi={plugin}",
            "--pty",
            "bash",
            "-c",
            f"! [ -t 0 ] || {{ {commands}; }}",
        )
        job = cluster.run(sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *shell)
        assert re.findall(r"sum (\d)", job.stdout) == ["1"] + ["4"] * 4, job.stdout

    @needs("torch")
    def test_without_a_pmi_the_ranks_join_through_pytorchs_store(self, cluster, tmp_path):
        source = f"""
        import os, torch, torch.distributed as dist, tntcomm.torch

        rank = int(os.environ["SLURM_PROCID"])
        dist.init_process_group("tntcomm", "file://{tmp_path}/store", rank=rank, world_size=4)
        dist.all_reduce(x := torch.ones(1))
        print(x.item(), tntcomm.get_local_size())
        """
        program = sys.executable, write_script(tmp_path, source)
        job = cluster.run("srun", "-N2", "-n4", "--mpi=none", *program)
        assert job.stdout == "4.0 2\n" * 4, job.stderr

    @needs("torch")
    def test_torchrun_wins_over_the_srun_that_has_started_it(self, cluster, tmp_path):
        meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
        # A namespace's name leads nowhere, so each agent is told its address.
        agent = "--nproc-per-node=3", "--local-addr=127.0.0.1", *meeting
        program = script(tmp_path, "    print(tnt.allreduce(1))")
        job = cluster.run("srun", "-N2", "-n2", "--mpi=pmi2", "torchrun", *agent, program)
        assert job.stdout == "3\n" * 6, job.stderr

    @pytest.mark.parametrize("fate", ["raise OSError('full')", "os.kill(os.getpid(), 9)"])
    def test_a_rank_that_dies_ends_the_job(self, cluster, tmp_path, fate):
        program = script(tmp_path, f"    if rank == 3: {fate}\n    tnt.barrier()")
        assert cluster.run("salloc", "-N2", "-n4", "tntcomm", "run", program).returncode != 0

    @pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
    def test_run_passes_signals_to_every_rank(self, cluster, tmp_path, number):
        source = f"""
    signal.signal({int(number)}, lambda *_: pathlib.Path(f"got-{{rank}}").touch())
    pathlib.Path(f"ready-{{rank}}").touch()
    while not pathlib.Path(f"got-{{rank}}").exists():
        time.sleep(0.01)
        """
        shell = f"echo $$ > pid; exec tntcomm run {script(tmp_path, source)}"
        with cluster.background(0, "salloc", "-N2", "-n4", "sh", "-c", shell, cwd=tmp_path) as job:
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 4, 60)
            os.kill(int((tmp_path / "pid").read_text()), number)
            assert job.wait(60) == 0
        assert len(list(tmp_path.glob("got-*"))) == 4

    def test_the_ranks_end_when_the_command_is_killed(self, cluster, tmp_path):
        source = """
    pathlib.Path(f"rank-{os.getpid()}").touch()
    time.sleep(600)
        """
        # The allocation outlasts the command, as its own end would end the ranks.
        shell = f"tntcomm run {script(tmp_path, source)} & echo $! > pid; "
        shell += "until [ -e seen ]; do sleep 0.1; done"
        with cluster.background(0, "salloc", "-N2", "-n4", "sh", "-c", shell, cwd=tmp_path) as job:
            try:
                wait_until(lambda: len(list(tmp_path.glob("rank-*"))) == 4, 60)
                os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
                ranks = [path.name.removeprefix("rank-") for path in tmp_path.glob("rank-*")]
                wait_until(lambda: not any(map(is_running, ranks)))
            finally:
                (tmp_path / "seen").touch()
            job.wait(60)

    @pytest.mark.parametrize("stop", ["scancel --signal=USR1", "scontrol requeue"])
    def test_the_sbatch_example_survives_preemption(self, cluster, tmp_path, stop):
        log, steps = tmp_path / "log", ("--steps", "600")
        submit = ("sbatch", "--parsable", "-o", log, "examples/preemptible.sbatch")
        job = cluster.run(*submit, tmp_path / "run.npz", *steps, cwd=ROOT).stdout.strip()
        wait_until(lambda: log.exists() and "starting at step 0" in log.read_text(), 60)
        cluster.run(*stop.split(), job)
        wait_until(lambda: cluster.run("squeue", "-h", "-o%T").stdout == "PENDING\n", 60)
        # The earlier step removes its PMI sockets late, and the restart's have the same names.
        wait_until(lambda: not list(cluster.hosts.folder.glob("spool-*/sock.pmi2.*")), 90)
        time.sleep(2)  # SLURM refuses a restart in the second that ended the earlier run
        cluster.run("scontrol", "update", f"job={job}", "StartTime=now")
        wait_until(lambda: "saved at step 600" in log.read_text(), 200)

        example = ROOT / "examples" / "preemptible.py"
        straight = command_line(
            "run", "-n", 4, example, tmp_path / "straight.npz", *steps, "--pause=0"
        )
        assert re.search(r"(?s)saved at step (\d+);.*starting at step \1\n", log.read_text())
        assert straight.stdout.splitlines()[-1] in log.read_text()
