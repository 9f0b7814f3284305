"""Jobs that outlive their ranks, and the time to save in those that do not."""

import contextlib
import os
import signal
import sys
import time

import chaos
import numpy as np
import pytest
from faults import WHOLE_LINES, run_script
from jobs import ROOT, command_line, examples_in, open_group, require_mpich, scaled, write_script

import tntcomm as tnt
from tntcomm._launch.verdict import Verdict

START = f"""
    {WHOLE_LINES}
    import os, signal, threading, time
    import tntcomm as tnt
    group, rank = tnt.Group(), tnt.get_rank()
    tnt.barrier()
"""
GO_ON = """
    try:
        tnt.barrier()
    except tnt.CommError as error:
        print("went on", error.ranks, tnt.allreduce(1, group=group.shrink()))
"""


def survive(folder, source, *options):
    return command_line("run", "--survive", "-n3", *options, write_script(folder, START + source))


@pytest.mark.no_mpi
@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 0 was killed by SIGKILL"),
        ("raise OSError('the disk is full')", "OSError: the disk is full"),
        ("sys.exit(3)", "rank 0 exited with status 3"),
        ("sys.exit()", "goes on without rank 0, which ended or left"),
    ],
)
def test_the_status_is_0_and_the_loss_is_logged(tmp_path, fate, cause):
    job = survive(tmp_path, f"    if rank == 0: {fate}" + GO_ON)
    assert (job.returncode, job.stdout, cause in job.stderr) == (0, "went on (0,) 2\n" * 2, True)


@pytest.mark.no_mpi
def test_the_first_survivor_is_the_master_also_after_finalize(tmp_path):
    source = """
    for lost in (0, 1):
        try:
            rank != lost or os.kill(os.getpid(), signal.SIGKILL)
            tnt.barrier(group=group)
        except tnt.PeerLostError:
            group = group.shrink()
        masters = tnt.allgather(tnt.is_master_rank(), group=group).tolist()
        assert masters == [True, False][: group.size], masters
    tnt.finalize()
    print(rank, tnt.is_master_rank())
    """
    job = survive(tmp_path, source)
    assert (job.returncode, job.stdout) == (0, "2 True\n"), job.stderr


@pytest.mark.no_mpi
@pytest.mark.parametrize(("killed", "status"), [(0, 137), (1, 0)])
def test_a_master_that_is_killed_as_it_saves_fails_the_job(tmp_path, killed, status):
    source = f"    rank != {killed} or os.kill(os.getpid(), signal.SIGKILL)"
    assert survive(tmp_path, source).returncode == status


@pytest.mark.no_mpi
def test_a_rank_that_raises_with_messages_under_way_does_not_crash(tmp_path):
    source = """
        import ctypes, time, numpy as np, tntcomm as tnt
        libc = ctypes.CDLL(None)  # a pause after Python's end gives a thread the time to crash
        getattr(libc, "__cxa_atexit")(libc.usleep, 200_000, None)
        with tnt.Group(range(3)) as group:
            for _ in range(200 * (group.rank == 1)):
                tnt.send(np.ones(1000), 0, group=group)
            1 / (group.rank - 1)
            time.sleep(0.5)
    """
    job = command_line("run", "--survive", "-n3", write_script(tmp_path, source))
    assert "rank 1 exited with status 1" in job.stderr


@pytest.mark.no_mpi
def test_a_job_whose_master_has_no_successor_fails(tmp_path):
    source = """
    if pair := group.split(None if rank == 1 else 0):
        rank or os.kill(os.getpid(), signal.SIGKILL)
        pair.shrink()
    print(tnt.is_master_rank())
    """
    job = survive(tmp_path, source)
    assert (job.returncode, job.stdout) == (137, "False\n" * 2)
    assert "the master was lost" in job.stderr


@pytest.mark.no_mpi
@pytest.mark.slow
@pytest.mark.parametrize("path", ["shared", "mpi"])
@pytest.mark.parametrize("fate", ["is killed", "raises", "raises in a block"])
def test_recv_any_reports_a_lost_sender_once_its_messages_are_taken(path, fate):
    count = 3 if fate == "is killed" else 200  # which is more than a channel holds

    def farm():
        group, taken = open_group(path), []
        group.timeout = 20
        for number in range(count if group.rank in (1, 2) else 0):
            tnt.send(np.full(1000, number), 0, group=group)
        tnt.barrier(group=group)
        if group.rank == 1:
            with group if fate == "raises in a block" else contextlib.nullcontext():
                return os.kill(os.getpid(), signal.SIGKILL) if fate == "is killed" else 1 / 0
        if group.rank == 2:
            return group.close()
        time.sleep(0.2)
        try:
            while True:
                x, sender = tnt.recv(0, group=group) if group.rank else tnt.recv_any(group=group)
                taken += [x[0]] * (sender == 1)
        except tnt.PeerLostError as error:
            return taken, error.ranks

    assert tnt.spawn(farm, 4, survive=True, timeout=60)[0] == (list(range(count)), (1,))


@pytest.mark.no_mpi
def test_a_rank_that_never_wakes_is_ended_with_the_job(tmp_path):
    job = survive(
        tmp_path,
        "    group.timeout = 0.5\n    rank or os.kill(os.getpid(), signal.SIGSTOP)" + GO_ON,
    )
    assert (job.returncode, job.stdout) == (0, "went on (0,) 2\n" * 2)
    assert "without rank 0, which did not answer in time" in job.stderr
    assert "rank 0 stalled or was cut off" in job.stderr


@pytest.mark.no_mpi
@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("    rank or os.kill(os.getpid(), 9)" + GO_ON + "    sys.exit(5 * (rank == 1))", 5),
        ("    rank or os.kill(os.getpid(), 9)\n    tnt.barrier()", 1),
        ("    os.kill(os.getpid(), 9)", 137),
        ("    group.timeout = 2\n    time.sleep(2.5 * (rank == 0))" + GO_ON + "    1 / rank", 1),
        ("    rank or (threading.Thread(target=time.sleep, args=[99]).start(), 1 / 0)", 1),
    ],
    ids=["a survivor fails", "nobody catches", "all are killed", "once late", "with a thread"],
)
def test_a_job_whose_survivors_fail_fails(tmp_path, source, status):
    assert survive(tmp_path, source).returncode == status


STOP_JOB = """
    tnt.barrier(group=survivors)
    rank == 1 and os.kill(os.getppid(), signal.SIGTERM)
    for _ in range(990):  # Python notices a signal that comes as a sleep begins only after it
        time.sleep(0.1)
"""


@pytest.mark.no_mpi
@pytest.mark.parametrize(
    ("fate", "ending", "status"),
    [
        ("SIGSTOP", STOP_JOB, 143),
        ("SIGKILL", "    signal.signal(signal.SIGTERM, lambda *_: sys.exit())" + STOP_JOB, 0),
        ("SIGSTOP", "    os.kill(os.getpid(), 9)", 137),
    ],
    ids=["terminated", "stopped in good order", "killed"],
)
def test_a_job_that_is_ended_after_a_loss(tmp_path, fate, ending, status):
    source = f"    group.timeout = 1\n    rank or os.kill(os.getpid(), signal.{fate})\n"
    assert (
        survive(tmp_path, f"{source}    survivors = group.shrink()\n{ending}").returncode == status
    )


@pytest.mark.no_mpi
def test_a_launcher_that_leaves_ranks_unfinished_fails_the_job():
    verdict = Verdict(2)
    verdict.note_end(0, 0)
    assert verdict.failure() == 1
    verdict.note_report(0, b"[[1], [], []]")
    assert verdict.failure() == 0


@pytest.mark.no_mpi
def test_closing_the_other_groups_brings_all_ranks_to_the_shrink():
    def on_rank():
        group = tnt.Group()
        row, column = group.split(group.rank // 2), group.split(group.rank % 2)
        tnt.barrier()
        if group.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tnt.PeerLostError):
            tnt.barrier(group=row), tnt.barrier(group=column)
        row.close()
        column.close()
        return group.shrink().ranks

    assert tnt.spawn(on_rank, 4, timeout=60, survive=True)[:3] == [(0, 1, 2)] * 3


@pytest.mark.no_mpi
def test_a_call_on_the_old_group_names_the_remedy(tmp_path):
    job = survive(tmp_path, "    rank or os.kill(os.getpid(), 9)" + GO_ON + GO_ON)
    assert job.stderr.count("has been shrunk. Pass the group that shrink returned as group=") == 2
    assert job.stderr.count("in place of the world group") == 4  # in each warning and each error


@pytest.mark.no_mpi
def test_spawn_lists_the_lost_ranks(caplog):
    def on_rank():
        group = tnt.Group()
        tnt.barrier()
        if group.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        survivors = group.shrink()
        if group.rank == 2:
            raise OSError("the disk is full")
        return survivors.shrink().ranks

    killed, first, raised, last = tnt.spawn(on_rank, 4, timeout=60, survive=True)
    assert (first, last, killed.ranks, raised.ranks) == ((1, 3), (1, 3), (0,), (2,))
    assert (type(killed), str(killed)) == (tnt.PeerLostError, "rank 0 was killed by SIGKILL")
    assert "OSError: the disk is full" in str(raised)
    assert "the disk is full" in caplog.text
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        tnt.spawn(lambda: 1 / 0, 2, timeout=60, survive=True)


@pytest.mark.no_mpi
def test_the_example_ends_with_the_serial_result():
    example = ROOT / "examples/surviving.py"
    job = command_line("run", "--survive", "-n4", example, "--kill", "0:50", "--kill", "2:120")
    assert (job.returncode, "ranks [1, 3] ended with the weights" in job.stdout) == (0, True)


@pytest.mark.no_mpi
def test_the_manuals_example(tmp_path):
    (source,) = examples_in(ROOT / "docs/surviving.md")
    job = command_line("run", "--survive", "-n3", write_script(tmp_path, source))
    assert (job.returncode, job.stdout) == (0, "ranks (0, 2) end with 4500\n")


def test_across_hosts_a_library_without_ulfm_is_refused(tmp_path):
    require_mpich()
    (tmp_path / "hosts").write_text("127.0.0.2\n127.0.0.3\n")
    job = survive(tmp_path, "", "--hostfile", tmp_path / "hosts", "--dry-run")
    assert (job.returncode, "needs Open MPI 5 with fault tolerance" in job.stderr) == (2, True)


SAVING = """
    if rank == 1:
        print("raised at", time.time())
        raise OSError("the disk is full")
    try:
        tnt.barrier()
    except tnt.PeerLostError as error:
        assert "rank 1 exited or left the group, on an uncaught exception" in str(error)
        if rank == 0:
            time.sleep(SECONDS)
            print("saved")
        raise
"""


@pytest.mark.parametrize(
    ("seconds", "grace", "has_saved", "limit"),
    [(0, "", True, 3.5), (5, "", True, 9), (600, 0, False, 9)],
)
def test_ranks_that_catch_a_peers_exception_get_time_to_save(
    tmp_path, seconds, grace, has_saved, limit
):
    source = START + SAVING.replace("SECONDS", str(seconds))
    ended = run_script(tmp_path, source, ranks=3, TNTCOMM_EXIT_GRACE=grace)
    assert (ended.status != 0, "saved" in ended.out) == (True, has_saved)
    assert ended.since("raised at") < limit
    assert has_saved or "TNTCOMM_EXIT_GRACE" in ended.err


def test_so_do_they_if_the_exception_closes_the_group_and_finalizes(tmp_path):
    source = """
    try:
        with tnt.Group([0, 1]) as pair:
            1 / rank
            try:
                tnt.barrier(group=pair)
            except tnt.PeerLostError:
                time.sleep(5)
                print("saved")
    finally:
        tnt.finalize()
    """
    ended = run_script(tmp_path, START + source)
    assert (ended.status != 0, ended.out.startswith("saved")) == (True, True)


@pytest.mark.no_mpi
def test_so_do_the_ranks_of_spawn(tmp_path):
    def on_rank():
        assert tnt.allreduce(1) + tnt.get_rank() == 2, "rank 1 fails"
        with pytest.raises(tnt.PeerLostError):
            tnt.barrier()
        (tmp_path / "saved").touch()

    with pytest.raises(RuntimeError, match="rank 1 fails"):
        tnt.spawn(on_rank, 2, timeout=60)
    assert (tmp_path / "saved").exists()


@pytest.mark.no_mpi
@pytest.mark.slow
@pytest.mark.parametrize("stops", [0, 0.4])
@pytest.mark.parametrize("by_messages", [False, True])
def test_chaos(tmp_path, by_messages, stops):
    chaos.run(tmp_path, 5 + by_messages, by_messages=by_messages, stops=stops)


@pytest.mark.no_mpi
@pytest.mark.exhaustive
def test_chaos_with_many_kills(tmp_path):
    kills, seed = 0, 99
    while kills < scaled(1000):
        seed += 1
        (folder := tmp_path / str(seed)).mkdir()
        kills += chaos.run(folder, seed, by_messages=seed % 3 == 0, stops=0.4 * (seed % 5 == 0))
    print(kills, "kills in", seed - 99, "jobs", file=sys.stderr)
