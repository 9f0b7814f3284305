"""`--survive` on two network namespaces, under Open MPI."""

import signal
import subprocess

import chaos
import pytest
import virtual_hosts
from faults import WHOLE_LINES
from jobs import ROOT, require_mpi, wait_until, write_script

from tntcomm._bootstrap import losses
from tntcomm._launch import launcher

pytestmark = pytest.mark.skipif(not virtual_hosts.are_possible(), reason="needs root and iproute2")
LOOP = f"""
    {WHOLE_LINES}
    import os, pathlib, signal
    import numpy as np
    import tntcomm as tnt
    group, rank, x = tnt.Group(), tnt.get_rank(), np.ones(100_000)
    group.timeout = TIMEOUT
    try:
        for step in range(10**9):
            assert tnt.allreduce(x).min() == 4
            if step == 5:
                pathlib.Path(f"began-{{rank}}").touch()
                FATE
    except tnt.CommError as error:
        print("noticed", rank, error.ranks)
    try:
        survivors = group.shrink()
    except tnt.PeerLostError as error:
        pathlib.Path(f"out-{{rank}}").write_text(str(error))
        raise
    print("went on", survivors.ranks, tnt.allreduce(x, group=survivors).min())
"""


@pytest.fixture
def hosts():
    require_mpi()
    if not launcher.find_library().has_ulfm:
        pytest.skip("needs Open MPI with ULFM")
    with virtual_hosts.two_hosts() as made:
        yield made


def run(hosts, folder, ranks, *program, cuts=False, sends=None):
    command = hosts.command(ranks, "--survive", *program)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as job:
        try:
            if cuts or sends:
                wait_until(lambda: len(list(folder.glob("began-*"))) == 4, 60)
                hosts.cut() if cuts else job.send_signal(sends)
            out, err = job.communicate(timeout=60)
        finally:
            hosts.end_processes()
    print(out, err)
    assert losses.MARK not in err
    return job.returncode, out, err


def loop(folder, fate="pass", timeout=0):
    return write_script(folder, LOOP.replace("FATE", fate).replace("TIMEOUT", str(timeout)))


@pytest.mark.parametrize(
    ("victim", "fate", "cause"),
    [
        (0, "os.kill(os.getpid(), 9)", "rank 0 was killed by SIGKILL"),
        pytest.param(
            3, "os.kill(os.getpid(), 9)", "rank 3 was killed", marks=pytest.mark.exhaustive
        ),
        pytest.param(2, "1 / 0", "ZeroDivisionError", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_that_ends_is_the_one_blamed(hosts, tmp_path, victim, fate, cause):
    status, out, err = run(hosts, tmp_path, (2, 2), loop(tmp_path, f"rank == {victim} and {fate}"))
    others = tuple(rank for rank in range(4) if rank != victim)
    assert (status, out.count(f"went on {others} 3.0"), cause in err) == (0, 3, True)
    assert out.count(f" ({victim},)\n") + out.count(" ()\n") == 3


@pytest.mark.exhaustive
def test_a_stopped_rank(hosts, tmp_path):
    script = loop(tmp_path, "rank == 2 and os.kill(os.getpid(), signal.SIGSTOP)", timeout=2)
    status, out, err = run(hosts, tmp_path, (2, 2), script)
    assert (status, out.count("went on (0, 1, 3) 3.0"), "rank 2 stalled" in err) == (0, 3, True)


@pytest.mark.exhaustive
def test_after_a_cut_link_the_majority_goes_on(hosts, tmp_path):
    status, out, _ = run(hosts, tmp_path, (3, 1), loop(tmp_path, timeout=2), cuts=True)
    assert (status, out.count("went on (0, 1, 2) 3.0")) == (0, 3)
    assert "a shrink takes 3 of its 4 members" in (tmp_path / "out-3").read_text()


@pytest.mark.exhaustive
def test_after_a_cut_link_neither_half_goes_on(hosts, tmp_path):
    status, out, _ = run(hosts, tmp_path, (2, 2), loop(tmp_path, timeout=2), cuts=True)
    assert (status, "went on" in out, len(list(tmp_path.glob("out-*")))) == (1, False, 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_is_told_to_stop_ends_with_that_signal(hosts, tmp_path, number):
    assert run(hosts, tmp_path, (2, 2), loop(tmp_path), sends=number)[0] == 128 + number


@pytest.mark.exhaustive
def test_the_example(hosts, tmp_path):
    program = ROOT / "examples/surviving.py", "--kill", "0:50", "--kill", "3:120"
    status, out, _ = run(hosts, tmp_path, (2, 2), *program)
    assert (status, "ranks [1, 2] ended with the weights" in out) == (0, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(10))
def test_chaos(hosts, tmp_path, seed):
    def command(ranks, program):
        return hosts.command((ranks // 2, ranks - ranks // 2), "--survive", *program)

    chaos.run(tmp_path, seed, by_messages=True, command=command)
