import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jobs import is_running, wait_until, write_script

import tntcomm as tnt
from tntcomm import testing


def test_results_come_in_rank_order(capsys):
    factor = 10
    assert testing.run(lambda: print("hello") or factor * tnt.get_rank(), 3) == [0, 10, 20]
    assert capsys.readouterr().out.count("hello") == 3


def test_the_first_failure_is_reported():
    def job():
        if tnt.get_rank() == 2:
            raise KeyError("missing")
        tnt.barrier()

    with pytest.raises(
        RuntimeError, match=r"(?s)^rank 2 raised:.*test_testing.py.*KeyError: 'missing'"
    ):
        testing.run(job, 3)


def test_a_rank_that_dies_is_reported():
    def job():
        if tnt.get_rank() == 1:
            os.abort()
        time.sleep(600)

    with pytest.raises(
        RuntimeError, match=r"(?s)did not finish.*rank 1: Fatal Python error: Abort"
    ):
        testing.run(job, 2)


def test_a_job_that_hangs_is_ended(tmp_path):
    def hanging_job():
        (tmp_path / str(os.getpid())).touch()
        if tnt.get_rank() == 0:
            time.sleep(600)

    with pytest.raises(TimeoutError, match=r"(?s)rank 0 did not finish within 5 s.*in hanging_job"):
        testing.run(hanging_job, 2, timeout=5)
    commands = [Path("/proc", path.name, "cmdline") for path in tmp_path.iterdir()]
    assert [(path.exists() and path.read_bytes()) or None for path in commands] == [None, None]


@pytest.mark.parametrize("run", [testing.run, tnt.spawn])
def test_a_rank_that_is_slow_to_answer_still_shows_its_stack(run):
    def hanging_job():
        if tnt.get_rank() == 0:
            signal.raise_signal(signal.SIGSTOP)
        time.sleep(600)

    with pytest.raises(
        TimeoutError, match=r"(?s)rank 0: .*in hanging_job.*rank 1: .*in hanging_job"
    ):
        run(hanging_job, 2, timeout=4)


def test_the_ranks_end_with_their_caller(tmp_path):
    source = """
        import os, pathlib, signal, time
        from tntcomm import testing

        def job():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pathlib.Path(f"pid-{os.getpid()}").touch()
            time.sleep(60)

        testing.run(job, 2)
    """
    command = [sys.executable, write_script(tmp_path, source)]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": tmp_path}) as caller:
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
        caller.kill()
    ranks = [path.name.removeprefix("pid-") for path in tmp_path.glob("pid-*")]
    wait_until(lambda: not any(map(is_running, ranks)), seconds=10)


@pytest.mark.parametrize(("ranks", "timeout"), [(0, 1), (1.5, 1), (1, 0)])
def test_bad_arguments(ranks, timeout):
    with pytest.raises(ValueError, match="must be a positive"):
        testing.run(print, ranks, timeout=timeout)


@pytest.mark.parametrize("run", [testing.run, tnt.spawn])
def test_the_callers_blocked_signals_do_not_reach_the_job(run):
    def hanging_job():
        tnt.barrier()
        time.sleep(600)

    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        assert run(tnt.get_rank, 2, timeout=20) == [0, 1]
        with pytest.raises(TimeoutError, match="in hanging_job"):
            run(hanging_job, 2, timeout=4)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def test_a_missing_library_is_noticed_though_sigchld_is_ignored():
    source = (
        "import signal, tntcomm as tnt; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
        "assert tnt.testing.run(tnt.get_rank, 2) == [0, 1]"
    )
    environment = os.environ | {"MPI4PY_LIBMPI": "/nowhere"}
    subprocess.run([sys.executable, "-P", "-c", source], env=environment, check=True, timeout=90)


@pytest.mark.parametrize("run", [testing.run, tnt.spawn])
def test_a_forked_childs_exit_is_not_its_ranks(run):
    def job():
        tnt.barrier()
        if (child := os.fork()) == 0:
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), tnt.allreduce(1)

    assert run(job, 2, timeout=60) == [(7, 2)] * 2


def test_any_thread_may_run_a_job_without_a_time_limit():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(testing.run, tnt.get_rank, 2, timeout=math.inf).result(60) == [0, 1]
