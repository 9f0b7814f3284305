"""`tnt.spawn`, from scripts and from a notebook."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from jobs import is_running, needs, needs_mpi, wait_until, write_script

import tntcomm as tnt
from tntcomm._bootstrap import cgroups
from tntcomm._launch import processes

pytestmark = pytest.mark.no_mpi


def test_a_closure_runs_on_each_rank_without_mpi():
    scale = np.float32(10)

    def job(length, algorithm):
        total = tnt.allreduce(np.full(length, scale * tnt.get_rank()), algorithm=algorithm)
        tnt.finalize()
        again = tnt.allgather(tnt.get_local_rank()).tolist()
        with pytest.raises(ValueError, match="needs a job that runs on MPI"):
            tnt.barrier(algorithm="mpi")
        return tnt.get_rank(), total.min(), again, "mpi4py.MPI" in sys.modules

    results = tnt.spawn(job, 3, args=(500_000, "ring"), timeout=60)
    assert results == [(rank, 30, [0, 1, 2], False) for rank in range(3)]
    assert tnt.spawn(lambda: (tnt.get_size(), tnt.allreduce(2)), 1, timeout=60) == [(1, 2)]


def test_output_appears_while_the_job_runs(tmp_path):
    def job():
        print("café", tnt.get_rank())
        print("careful", file=sys.stderr)
        wait_until((tmp_path / "seen").exists)

    def show(text):
        shown.append(text)
        if "".join(shown).count("café") == 2:
            (tmp_path / "seen").touch()

    shown, errors = [], []
    with mock.patch.multiple(
        sys, stdout=mock.Mock(write=show), stderr=mock.Mock(write=errors.append)
    ):
        tnt.spawn(job, 2, timeout=60)
    assert sorted("".join(shown).splitlines()) == ["café 0", "café 1"]
    assert "".join(errors) == "careful\n" * 2


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (lambda: {}["absent"], r"(?s)^rank 1 raised:.*test_spawn.py.*KeyError: 'absent'"),
        (lambda: os.kill(os.getpid(), 9), "did not finish, as rank 1 was killed by SIGKILL"),
        (lambda: os._exit(0), "PeerLostError: rank 1 died, or ended without leaving the job"),
    ],
)
def test_the_rank_that_failed_is_named_and_the_others_are_ended(tmp_path, fate, message):
    def job():
        (tmp_path / str(os.getpid())).touch()
        tnt.barrier()
        [tnt.barrier, fate, lambda: time.sleep(600)][tnt.get_rank()]()

    with pytest.raises(RuntimeError, match=message):
        tnt.spawn(job, 3, timeout=60)
    assert [is_running(path.name) for path in tmp_path.iterdir()] == [False] * 3


def test_a_rank_that_ends_without_starting_the_job_is_named():
    def job():
        if os.environ["_TNTCOMM_LAUNCH"].startswith("0"):
            tnt.barrier()

    with pytest.raises(RuntimeError, match="rank 1 exited with status 0 before it had started"):
        tnt.spawn(job, 2, timeout=60)


def test_a_ranks_child_neither_holds_up_the_end_nor_outlives_a_failure(tmp_path):
    def job(fails):
        child = subprocess.Popen(["sh", "-c", "while echo tick; do sleep 0.1; done"])
        (tmp_path / str(child.pid)).touch()
        assert not fails

    assert tnt.spawn(job, 1, args=[False], timeout=60) == [None]
    with mock.patch.object(processes, "_LAST_OUTPUT_SECONDS", 600), pytest.raises(RuntimeError):
        tnt.spawn(job, 1, args=[True], timeout=60)
    wait_until(lambda: not any(is_running(path.name) for path in tmp_path.iterdir()))


@needs_mpi
def test_mpi4pys_world_of_one_is_refused_as_the_job():
    def job():
        from mpi4py import MPI

        with pytest.raises(tnt.LaunchError, match="COMM_WORLD holds only itself"):
            tnt.init(comm=MPI.COMM_WORLD)
        tnt.init(comm=MPI.COMM_SELF)
        return tnt.get_size()

    assert tnt.spawn(job, 2, timeout=60) == [1, 1]


def test_a_timeout_shows_where_the_ranks_are():
    def sleeping_job():
        time.sleep(600)

    with pytest.raises(
        TimeoutError, match=r"(?s)ranks 0-1 did not finish within 4 s.*sleeping_job"
    ):
        tnt.spawn(sleeping_job, 2, timeout=4)


UNGUARDED = """
    import os, pathlib, signal, time
    import tntcomm as tnt
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def job():
        rank = tnt.get_rank()
        try:
            pathlib.Path(f"pid-{os.getpid()}").touch()
            # Python notices a signal that comes as a sleep begins only after it.
            tnt.barrier() if rank else [time.sleep(0.1) for _ in range(6000)]
        finally:
            time.sleep(0.3 * rank)
            pathlib.Path(f"saved-{rank}").touch()

    tnt.spawn(job, 2)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_their_parent(tmp_path, number):
    command = [sys.executable, write_script(tmp_path, UNGUARDED)]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE) as parent:
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
        parent.send_signal(number)
        errors = parent.communicate(timeout=30)[1]
    ranks = [path.name.removeprefix("pid-") for path in tmp_path.glob("pid-*")]
    wait_until(lambda: not any(map(is_running, ranks)), seconds=5)
    if number == signal.SIGINT:
        assert (errors.split()[-1], len(list(tmp_path.glob("saved-*")))) == (
            b"KeyboardInterrupt",
            2,
        )


def test_a_rank_may_spawn_a_job_of_its_own_under_any_launchers_variables(monkeypatch):
    for name in ("PMI_SIZE", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_SIZE"):
        monkeypatch.setenv(name, "5")

    def inner():
        return tnt.allreduce(1), "WORLD_SIZE" in os.environ

    def outer():
        return tnt.allreduce(1), tnt.spawn(inner, 2) if tnt.get_rank() else None

    assert tnt.spawn(outer, 2, timeout=60) == [(2, None), (2, [(2, False)] * 2)]


def test_the_cores_are_divided_unless_the_user_has_chosen(monkeypatch):
    def threads():
        return os.environ.get("OMP_NUM_THREADS")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cgroups, "usable_cores", lambda: 7)
    assert tnt.spawn(threads, 2, timeout=60) == [None] * 2
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    assert tnt.spawn(threads, 2, timeout=60) == ["3"] * 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"function": 3}, TypeError, "must be callable"),
        ({"ranks": 0}, ValueError, "positive integer"),
        ({"timeout": -1}, ValueError, "positive number"),
        ({"args": np.ones(2)}, TypeError, r"such as \(x,\)"),
        ({"args": [threading.Lock()]}, TypeError, "must be picklable: .*lock"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tnt.spawn(**{"function": print, "ranks": 2} | arguments)


@needs("ipykernel")
def test_a_notebook(tmp_path):
    from jupyter_client import KernelManager

    def run(cell, on_text=lambda text: None):
        texts = []

        def note(message):
            content = message["content"]
            texts.append(content.get("text") or f"{content.get('ename')}: {content.get('evalue')}")
            on_text("".join(texts))

        client.execute_interactive(cell, output_hook=note, timeout=60)
        return "".join(texts)

    def interrupt_once_both_wait(text):
        if text.count("waiting") == 2 and not interrupts:
            interrupts.append(manager.interrupt_kernel())

    manager, interrupts = KernelManager(transport="ipc", ip=str(tmp_path / "kernel")), []
    manager.start_kernel()
    try:
        client = manager.blocking_client()
        client.start_channels()
        client.wait_for_ready(60)
        run("import os, time, tntcomm as tnt\nclass Sum(int): pass")
        run("def job(x):\n    return Sum(tnt.allreduce(6 // x))")
        assert "[4, 4] True" in run(
            "sums = tnt.spawn(job, 2, args=[3]); print(sums, type(sums[0]) is Sum)"
        )
        assert "return Sum(tnt.allreduce(6 // x))" in run("tnt.spawn(job, 2, args=[0])")
        cell = "tnt.spawn(lambda: print('waiting', os.getpid()) or time.sleep(600), 2)"
        text = run(cell, interrupt_once_both_wait)
        assert "KeyboardInterrupt" in text
        ranks = [part.split()[0] for part in text.split("waiting ")[1:]]
        assert [Path("/proc", rank).exists() for rank in ranks] == [False] * 2
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("setting", "threads"),
    [("signal.SIG_IGN", 0), ("signal.SIG_IGN", 2), ("reap", 0)],
    ids=["ignored", "ignored, in threads", "handled"],
)
def test_a_program_that_discards_its_childrens_statuses_gets_the_ranks(tmp_path, setting, threads):
    source = f"""
        import contextlib, os, signal, subprocess, time
        from concurrent.futures import ThreadPoolExecutor
        import tntcomm as tnt
        from tntcomm import testing

        def reap(*_):
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass

        def settings():
            lines = [line for line in open("/proc/self/status") if line[:6] in ("SigIgn", "SigBlk")]
            # Signals 32 and 33 are glibc's own, and it changes one as the first thread starts.
            return [int(line.split()[1], 16) & ~(0b11 << 31) for line in lines]

        def work(other):
            if tnt.get_rank():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(other, signal.SIGKILL)
                os._exit(3)
            time.sleep(600)

        def start(run):
            try:
                run(lambda other=other.pid: work(other), 2, timeout=20)
            except RuntimeError as error:
                return "status 0" not in str(error)

        signal.signal(signal.SIGCHLD, {setting})
        other, before = subprocess.Popen(["sleep", "60"]), settings()
        each = ThreadPoolExecutor({threads}).map if {threads} else map
        assert list(each(start, [tnt.spawn, testing.run])) == [True, True]
        assert (settings(), signal.getsignal(signal.SIGCHLD)) == (before, {setting})
        time.sleep(0.1)
        assert not os.path.exists(f"/proc/{{other.pid}}")  # it is no zombie
    """
    subprocess.run([sys.executable, write_script(tmp_path, source)], check=True, timeout=60)
