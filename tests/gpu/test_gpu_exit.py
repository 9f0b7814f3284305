"""A job that has used NCCL ends, and its exit status says whether it went well."""

import re
import textwrap
from pathlib import Path

import pytest
from gpu_jobs import stand_in_only
from jobs import ROOT, command_line, wait_until, write_script

pytestmark = pytest.mark.slow

PRELUDE = f"""
import contextlib, os, signal, sys, time
sys.path[:0] = {[str(ROOT / "tests" / folder) for folder in ("gpu", "support")]}
import numpy as np, tntcomm as tnt
from gpu_jobs import delay, plant, start, stream_held, to_gpu
cupy, rank = start(os.environ.get("TRANSPORT", "nccl")), tnt.get_rank()
x = to_gpu(np.ones(3))
tnt.allreduce(x).get()
delay(0)
"""


def run(folder, source, *options, ranks=2):
    script = write_script(folder, PRELUDE + textwrap.dedent(source))
    return command_line("run", *options, "-n", ranks, script, timeout=45)


def test_open_groups_and_unfinished_work_end_well(tmp_path):
    source = """
        groups = [tnt.Group([0, 1]), tnt.Group([1, 0])]
        delay(0.2)
        results = [tnt.allreduce(x, group=group) for group in groups]
        time.sleep(3 * rank)
    """
    job = run(tmp_path, source)
    assert (job.returncode, job.stderr) == (0, "")


def test_a_failure_that_no_call_raises_is_logged_and_fails_the_job(tmp_path):
    source = """
        other = tnt.Group([1, 0])
        tnt.Group().timeout = 1
        with stream_held() if rank == 1 else contextlib.nullcontext():
            tnt.allreduce(x, out=x)
            if rank == 0:
                x.get()
            tnt.barrier(group=other)
    """
    job = run(tmp_path, source)
    assert job.returncode != 0
    assert "collective 2 of the world group" in job.stderr
    assert "had already returned, and its results are not valid" in job.stderr


def end_rank_1_while_rank_0_waits(folder, statement):
    source = f"""
        open(f"{folder}/{{os.getpid()}}.pid", "w").close()
        held = stream_held()
        if rank == 1:
            held.__enter__()
        tnt.allreduce(x, out=x)
        tnt.barrier()
        if rank == 1:
            {statement}
        x.get()
        tnt.barrier()
        print("went on")
    """
    job = run(folder, source)
    assert job.returncode != 0
    assert "went on" not in job.stdout
    processes = [path.stem for path in folder.glob("*.pid")]
    assert len(processes) == 2
    wait_until(lambda: not any(Path("/proc", each, "exe").exists() for each in processes))
    return job


def test_a_killed_peer_ends_the_job(tmp_path):
    end_rank_1_while_rank_0_waits(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")


def test_a_peers_exception_ends_the_job(tmp_path):
    job = end_rank_1_while_rank_0_waits(tmp_path, "raise KeyError('the cause')")
    assert "KeyError: 'the cause'" in job.stderr


@pytest.mark.parametrize(
    "fate",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        "held.__enter__(); tnt.start(tnt.allreduce, x); time.sleep(0.5); os.kill(os.getpid(), 9)",
        "os.kill(os.getpid(), signal.SIGSTOP)",
    ],
    ids=["killed", "killed with work on its GPU", "stopped"],
)
@pytest.mark.parametrize("transport", ["nccl", "ipc"])
def test_survivors_go_on(tmp_path, monkeypatch, fate, transport):
    monkeypatch.setenv("TRANSPORT", transport)
    algorithm = "nccl" if transport == "nccl" else "auto"
    source = f"""
        group, other, held = tnt.Group(), tnt.Group([2, 1, 0]), stream_held()
        tnt.allreduce(x, group=other).get()
        tnt.barrier()
        if rank == 1:
            {fate}
        group.timeout = {2 if "STOP" in fate else 600}
        try:
            tnt.start(tnt.allreduce, x).wait()
        except (tnt.PeerLostError, tnt.CommTimeoutError) as error:
            assert error.ranks == (1,), error
            other.close()
            group = group.shrink()
        group.timeout = 600
        total = tnt.allreduce(x, group=group, algorithm="{algorithm}")
        sys.stdout.write(f"{{total.get().tolist()}}\\n")
    """
    job = run(tmp_path, source, "--survive", ranks=3)
    assert (job.returncode, job.stdout.count("[2.0, 2.0, 2.0]")) == (0, 2), job.stderr


@stand_in_only
def test_the_exit_waits_for_nccl(tmp_path):
    job = run(tmp_path, 'plant("milliseconds in ncclCommDestroy", 2500)')
    assert (job.returncode, job.stderr) == (0, "")


@stand_in_only
def test_the_job_fails_if_nccl_never_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("TNTCOMM_TIMEOUT", "4")
    job = run(tmp_path, 'plant("milliseconds in ncclCommDestroy", 600_000)')
    assert job.returncode != 0
    assert "NCCL did not shut down within 4 s" in job.stderr


def test_a_rank_that_stops_while_nccl_connects_is_named(tmp_path):
    source = """
        group = tnt.Group([0, 1])
        group.timeout = 2
        if rank == 1:
            from gpu_jobs import IS_REAL
            IS_REAL or plant("NCCL does not start")
            tnt.start(tnt.allreduce, x, group=group)
            time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGSTOP)
        tnt.allreduce(x, group=group).get()
        tnt.barrier(group=group)
    """
    job = run(tmp_path, source)
    assert job.returncode != 0
    assert re.search(r"CommTimeoutError: rank 1 (arrived|did not arrive)", job.stderr), job.stderr


@pytest.mark.parametrize("transport", ["nccl", "ipc"])
def test_a_handler_of_xla_reports_a_peer_that_was_killed(tmp_path, monkeypatch, transport):
    monkeypatch.setenv("TRANSPORT", transport)
    source = """
        from xla_calls import Compiled, XlaError
        call, held = Compiled("allreduce", [x]), stream_held()
        call([x], [x])[0].get()
        if rank == 1:
            held.__enter__()
            tnt.start(tnt.allreduce, [x])
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            print(call([x], [x])[0].get().tolist())
            call([x], [x])
        except XlaError as error:
            print(error.args[0])
        group = tnt.Group().shrink()
        print(Compiled("allreduce", [x], group)([to_gpu(np.ones(3))], [x])[0].get().tolist())
    """
    job = run(tmp_path, source, "--survive")
    *returned, error, last = job.stdout.splitlines()
    assert returned == ["[nan, nan, nan]"] * (transport == "nccl"), job.stderr
    assert error.startswith("tntcomm.PeerLostError: rank 1 died")
    assert (job.returncode, last) == (0, "[1.0, 1.0, 1.0]")


@pytest.mark.exhaustive
@stand_in_only
def test_a_handler_of_xla_ends_the_rank_if_a_launch_cannot_be_stopped(tmp_path):
    source = """
        from xla_calls import Compiled
        tnt.Group().timeout = 0.5
        plant("NCCL does not connect")
        plant("milliseconds in ncclCommAbort", 60_000)
        Compiled("broadcast", [x])([x], [x])
    """
    script = write_script(tmp_path, PRELUDE + textwrap.dedent(source))
    job = command_line("run", "-n", 2, script, timeout=90)
    assert job.returncode != 0
    assert "has been stuck in a call of NCCL for over 30 s" in job.stderr


@stand_in_only
def test_a_rank_that_sticks_in_a_call_of_nccl_ends_and_says_so(tmp_path):
    source = """
        tnt.Group().timeout = 60 if rank == 0 else 0.5
        plant("NCCL sticks", rank)
        tnt.allreduce(x).get()
    """
    job = run(tmp_path, source)
    assert job.returncode != 0
    assert "rank 1 has been stuck in a call of NCCL for over 0.5 s" in job.stderr


@stand_in_only
def test_a_job_that_is_to_survive_uses_the_mode_that_can_be_aborted_safely(tmp_path):
    source = """
        from gpu_jobs import count
        assert (count("blocking communicators"), count("non-blocking communicators")) == (0, 1)
    """
    job = run(tmp_path, source, "--survive")
    assert (job.returncode, job.stderr) == (0, "")
