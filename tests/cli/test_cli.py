import os
import re
import signal
import subprocess
import sys

import pytest
from jobs import ROOT, TNTCOMM, command_line, needs_mpi, wait_until, write_script

import tntcomm as tnt


def test_version():
    assert command_line("--version").stdout == f"tntcomm {tnt.__version__}\n"


def test_run_passes_arguments_variables_and_status(tmp_path):
    source = """
        import os, sys, tntcomm as tnt
        sys.stdout.write(f"{tnt.allreduce(1)} {sys.argv[1:]} {os.environ['NOTE']}\\n")
        sys.stdout.flush()
        tnt.barrier()
        sys.exit(3)
    """
    script = write_script(tmp_path, source)
    job = command_line("run", "-n", 5, "-x", "NOTE=a b=c", "--tag-output", script, "-n", "x y")
    lines = [line for line in job.stdout.splitlines() if line.endswith("5 ['-n', 'x y'] a b=c")]
    assert (job.returncode, len(set(lines))) == (3, 5)


@needs_mpi
def test_run_ignores_another_librarys_launcher(tmp_path):
    stranger = tmp_path / "mpiexec"
    stranger.write_text("#!/bin/sh\necho 'HYDRA Open MPI Intel(R) MPI'")
    stranger.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    job = command_line("run", "-n", 2, "--dry-run", "echo", "a b", env=os.environ | {"PATH": path})
    assert job.stdout.endswith(" echo 'a b'\n")
    assert str(tmp_path) not in job.stdout


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_run_passes_signals_to_every_rank(tmp_path, number):
    source = f"""
        import pathlib, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [{int(number)}])  # before any thread starts
        import tntcomm as tnt
        rank = tnt.get_rank()
        pathlib.Path(f"ready-{{rank}}").touch()
        if signal.sigtimedwait([{int(number)}], 30):
            pathlib.Path(f"got-{{rank}}").touch()
    """
    command = [*TNTCOMM, "run", "-n", "2", write_script(tmp_path, source)]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL) as job:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        job.send_signal(number)
        job.wait(60)
    assert len(list(tmp_path.glob("got-*"))) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run -n 0 true", "1 or more ranks"),
        ("run -n 2", "name a script"),
        ("run -n 2 missing.py", "neither a Python script nor a command"),
        ("run -n 2 -x UNSET_VARIABLE true", "expected VAR=VALUE"),
        ("run -n 2 echo :", "lone ':'"),
        ("bench --max-bytes lots", "expected a size"),
        ("bench --min-bytes 1M --max-bytes 1K", "at most --max-bytes"),
        ("bench --collective scan --algorithm ring", "scan takes no algorithm"),
        ("bench --collective all -n 1", "send needs 2 ranks"),
        ("bench --collective all --plot", "one collective at a time"),
        ("bench --collective split --plot", "figures by size"),
        ("bench --rewrite --scaling", "does not go with"),
        ("bench --json /nowhere/figures.json", "cannot write to"),
        ("bench --plot figure.txt", ".png, .svg or .pdf"),
    ],
)
def test_bad_usage(words, message):
    job = command_line(*words.split())
    assert (job.returncode, message in job.stderr) == (2, True)


def test_run_needs_mpi_only_for_other_hosts(tmp_path):
    (tmp_path / "hosts").write_text("first.invalid\nsecond.invalid\n")
    without = os.environ | {"MPI4PY_LIBMPI": "/nowhere"}
    job = command_line("run", "-n", 2, "--hostfile", tmp_path / "hosts", "true", env=without)
    assert (job.returncode, "pip install mpich" in job.stderr) == (1, True)
    job = command_line("run", "-n", 2, "sh", "-c", "kill -9 $$", env=without)
    assert (job.returncode, "was killed by SIGKILL" in job.stderr) == (137, True)


def test_the_example_matches_its_serial_run():
    job = command_line("run", "-n", 3, ROOT / "examples" / "kmeans.py")
    assert (job.returncode, "the centres match" in job.stdout) == (0, True)


def test_the_halo_example_matches_its_serial_run():
    job = command_line("run", "-n", 3, ROOT / "examples" / "heat.py")
    assert (job.returncode, "bit for bit" in job.stdout) == (0, True)


def test_the_ranks_of_the_table_example_hold_one_table_between_them():
    job = command_line("run", "-n", 3, ROOT / "examples" / "shared_table.py", 100_000)
    assert (job.returncode, "1.0 copies" in job.stdout) == (0, True), job.stdout + job.stderr


def test_the_parameter_server_learns():
    job = command_line("run", "-n", 3, ROOT / "examples" / "parameter_server.py")
    assert float(job.stdout.rpartition(":")[2]) < 0.05


def test_the_preemptible_example_ignores_a_signal_that_arrives_as_it_exits(tmp_path):
    source = f"""
        import runpy, signal

        class Late:
            def __del__(self, send=signal.raise_signal, numbers=(signal.SIGUSR1, signal.SIGTERM)):
                for number in numbers:
                    send(number)

        late = Late()
        runpy.run_path({str(ROOT / "examples" / "preemptible.py")!r}, run_name="__main__")
    """
    script = write_script(tmp_path, source)
    assert command_line("run", "-n", 2, script, tmp_path / "run.npz", "--steps=1").returncode == 0


def test_the_preemptible_example_resumes_bit_for_bit_after_a_signal_to_one_rank(tmp_path):
    example = [sys.executable, ROOT / "examples" / "preemptible.py", "--pause=0.005", "--steps=200"]
    noting = ["sh", "-c", 'echo $$ >> pids; exec "$@"', "sh", *example, "run.npz"]
    command = [*TNTCOMM, "run", "-n", "2", *noting]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "starting at step 0\n"
        os.kill(int((tmp_path / "pids").read_text().split()[0]), signal.SIGUSR1)
        stopped_at = int(job.communicate(timeout=60)[0].split()[3].strip(";"))
    assert (job.returncode, 0 < stopped_at < 200) == (75, True)
    resumed, straight = (
        command_line("run", "-n", 2, *example, "--pause=0", tmp_path / name).stdout.splitlines()
        for name in ("run.npz", "straight.npz")
    )
    assert resumed == [f"starting at step {stopped_at}", straight[1]]


@pytest.mark.parametrize(
    ("offered", "variables", "expected"),
    [
        ("none pmi2 pmix", {}, r"env A=b srun --mpi=pmi[2x] --ntasks=4 .*task=3 --label true"),
        ("pmi2 pmix", {"SLURM_MPI_TYPE": "none", "SLURM_STEP_ID": "0"}, r"--mpi=pmi.*--overlap"),
        ("none", {}, r"mpiexec.* -n 4 true"),
        ("pmi2 pmix", {"SLURM_HET_SIZE": "2"}, "is heterogeneous"),
    ],
)
@needs_mpi
def test_run_in_an_allocation_words_its_command(tmp_path, offered, variables, expected):
    (tmp_path / "srun").write_text(f"#!/bin/sh\necho {offered}")
    (tmp_path / "srun").chmod(0o755)
    allocation = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_CPUS_PER_TASK": "3"}
    environment = os.environ | allocation | variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment["I_MPI_PMI_LIBRARY"] = "libpmi2.so"
    job = command_line("run", "--dry-run", "--tag-output", "-x", "A=b", "true", env=environment)
    assert re.search(expected, job.stdout + job.stderr)


def test_run_needs_a_rank_count_elsewhere():
    assert "give the number of ranks with -n" in command_line("run", "true").stderr
