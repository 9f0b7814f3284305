"""Ranks that start late, die early or have children."""

import re
import subprocess
import sys

import pytest
from faults import run_script
from jobs import command_line, needs_mpi, require_mpi, write_script

RANK = """
import os, sys, time, tntcomm as tnt
from tntcomm._bootstrap.launch_env import launched_rank
rank = launched_rank()
"""
USERS_HOOK = "import sys; sys.excepthook = lambda kind, error, trace: print('my hook:', error)"
RAISE = """
if rank == 1:
    print("raised at", time.time())
    raise OSError("the disk is full")
tnt.init()
time.sleep(600)
"""


@pytest.mark.parametrize(
    "start",
    [
        "pass",
        "from mpi4py import MPI",
        "import mpi4py; mpi4py.rc.initialize = False; tnt.init()",
        "tnt.init(); import threading; threading.Thread(target=time.sleep, args=[600]).start()",
    ],
)
def test_an_uncaught_exception_ends_the_job(tmp_path, start):
    if start.endswith("MPI"):
        require_mpi()
    ended = run_script(tmp_path, RANK, start, RAISE)
    assert ended.status != 0
    assert "OSError: the disk is full" in ended.err
    assert ended.since("raised at") < 10


@pytest.mark.parametrize("order", [(USERS_HOOK, RANK), (RANK, "tnt.init()", USERS_HOOK)])
def test_the_users_own_hook_runs_too(tmp_path, order):
    ended = run_script(tmp_path, *order, RAISE)
    assert ended.status != 0
    assert ended.out.count("my hook: the disk is full") == 1


def test_an_error_that_was_caught_and_shown_ends_nothing(tmp_path):
    source = """
        def as_pytest_does():
            try:
                1 / 0
            except ZeroDivisionError:
                sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
                sys.excepthook(*sys.exc_info())

        tnt.init()
        as_pytest_does()
    """
    assert run_script(tmp_path, RANK, source).status == 0


@pytest.mark.parametrize(("flags", "status"), [(["-i"], 0), ([], 1)])
def test_the_hook_stays_out_of_interactive_and_one_rank_runs(flags, status):
    source = "import sys, tntcomm; tntcomm.init(); print(sys.excepthook is sys.__excepthook__); 1/0"
    job = subprocess.run(
        [sys.executable, "-P", *flags, "-c", source],
        input="",
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (job.returncode, job.stdout) == (status, "True\n")
    assert "abort" not in job.stderr.lower()


def test_an_interactive_rank_survives_an_exception(tmp_path):
    source = """
        import code
        tnt.init()
        sys.ps1 = ">>> "
        code.InteractiveConsole().push("1 / 0")
        print("sum", tnt.allreduce(1))
    """
    ended = run_script(tmp_path, RANK, source)
    assert (ended.status, ended.out.count("sum 2")) == (0, 2)


@needs_mpi
def test_a_rank_that_never_starts_the_job(tmp_path):
    source = """
        from mpi4py import MPI
        if rank == 0:
            tnt.init()
        elif MPI.get_vendor()[0] == "Open MPI":
            time.sleep(600)  # its launcher can hang if one rank aborts while another ends MPI
    """
    ended = run_script(tmp_path, RANK, source, TNTCOMM_STALL_WARNING=0.3, TNTCOMM_TIMEOUT=1)
    assert ended.status != 0
    assert "rank 0 waits: some rank has not started the job after 0.3 s" in ended.err
    assert "CommTimeoutError: some rank has not started the job after 1 s" in ended.err


@needs_mpi
@pytest.mark.exhaustive
def test_a_rank_that_never_starts_mpi(tmp_path):
    source = "time.sleep(600 * rank); tnt.init()"
    ended = run_script(tmp_path, RANK, source, TNTCOMM_STALL_WARNING=1, TNTCOMM_TIMEOUT=2)
    assert ended.status != 0
    assert re.findall(r"has not started (?:MPI|the job) after (\d) s", ended.err) == ["1", "2"]


def test_a_rank_exits_while_another_opens_a_group_with_it(tmp_path):
    ended = run_script(tmp_path, RANK, "tnt.init()\nif rank == 0: tnt.Group([0, 1])")
    assert ended.status != 0
    assert "PeerLostError: rank 1 exited or left the group before the opening of" in ended.err


@pytest.mark.exhaustive
def test_a_checkpoint_may_take_long_while_a_third_rank_is_stopped(tmp_path):
    source = """
        tnt.barrier()
        time.sleep(600 * (rank == 2))
        tnt.Group().timeout = 0.5
        try:
            tnt.barrier()
        except tnt.CommTimeoutError:
            time.sleep(6 * rank)
            print("saved", rank)
    """
    ended = run_script(tmp_path, RANK, source, ranks=3)
    assert ended.status != 0
    assert sorted(re.findall(r"saved (\d)", ended.out)) == ["0", "1"]
    assert "nothing has been heard from rank 2" in ended.err


@pytest.mark.exhaustive
def test_a_late_rank_that_shows_life_is_waited_for(tmp_path):
    source = """
        tnt.Group().timeout = 0.3
        time.sleep(rank)
        try:
            tnt.barrier()
        except tnt.CommError:
            time.sleep(6 * rank)
            print("saved", rank)
    """
    ended = run_script(tmp_path, RANK, source)
    assert (ended.status, ended.out.count("saved")) == (0, 2)


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.exhaustive)]
)
def test_pools_after_start_up(tmp_path, method):
    source = f"""
        import multiprocessing
        tnt.init()

        def work(_):
            try:
                return tnt.allreduce(1)
            except tnt.CommError as error:
                return tnt.get_rank(), tnt.get_size(), "cannot communicate" in str(error)

        if __name__ == "__main__":
            tnt.Barrier().start().wait()
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                assert pool.map(work, [0]) == [(rank, 2, True)]
            print("sum", tnt.allreduce(1, algorithm="ring"))
    """
    ended = run_script(tmp_path, RANK, source)
    assert (ended.status, ended.out.count("sum 2")) == (0, 2)


@needs_mpi
def test_another_librarys_launcher(tmp_path):
    """As such a launcher does, the wrapper tells the ranks nothing that their library reads."""
    wrapper = 'exec env -i OMPI_COMM_WORLD_SIZE=2 PATH="$PATH" HOME="$HOME" "$@"'
    script = write_script(tmp_path, "import tntcomm; tntcomm.barrier()")
    job = command_line("run", "-n", 2, "sh", "-c", wrapper, "sh", sys.executable, script)
    assert job.returncode != 0
    assert "LaunchError: 2 ranks were launched, but each started as a job of its own" in job.stderr


@pytest.mark.parametrize("options", ["size=1m", "ro"])
def test_a_tiny_or_read_only_dev_shm(tmp_path, options):
    """MPI has started by then, as its own needs are not ours to meet."""
    mount = f"mount -t tmpfs -o {options} none /dev/shm"
    isolated = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*isolated, "sh", "-c", mount], capture_output=True, timeout=60).returncode:
        pytest.skip("cannot make a mount namespace")
    source = f"""
        import numpy as np
        tnt.barrier()
        assert rank or os.system({mount!r}) == 0
        tnt.barrier()
        groups = [tnt.Group([0, 1])]
        del os.memfd_create
        groups.append(tnt.Group([0, 1]))
        print("sums", *[tnt.allreduce(np.ones(2**20), group=each).min() for each in groups])
    """
    ended = run_script(tmp_path, RANK, source, wrapper=isolated)
    assert (ended.status, ended.out.count("sums 2.0 2.0")) == (0, 2)
    assert ended.err.count("no shared memory was to be had") == 1


def test_a_rank_that_has_left_may_be_signalled_and_asked_for_its_rank(tmp_path):
    source = """
        import atexit, signal

        def stop(*_):
            if tnt.is_master_rank():
                time.sleep(1)
                print("saved")
            sys.exit(0)

        atexit.register(lambda: rank and print("last words of", tnt.get_rank()))
        signal.signal(signal.SIGUSR2, stop)
        processes = tnt.allgather(os.getpid())
        if rank == 0:
            time.sleep(1.8)
            for process in processes[::-1]:
                os.kill(process, signal.SIGUSR2)
    """
    ended = run_script(tmp_path, RANK, source, TNTCOMM_STALL_WARNING=0.3)
    assert (ended.status, sorted(ended.out.splitlines())) == (0, ["last words of 1", "saved"])
    assert ended.err.count("the job cannot end until it is left by rank 0") == 1


@pytest.mark.exhaustive
def test_ranks_that_timed_out_on_different_peers_end_the_job(tmp_path):
    source = """
        group = tnt.Group().split(rank % 2)
        group.timeout = 0.5
        time.sleep(600 * (rank > 1))
        try:
            tnt.barrier(group=group)
        except tnt.CommTimeoutError:
            sys.exit(1)
    """
    ended = run_script(tmp_path, RANK, source, ranks=4)
    assert ended.status != 0
    assert "nothing has been heard from ranks 2-3" in ended.err


def test_an_exception_in_a_with_block_does_not_wait_for_its_requests(tmp_path):
    source = """
        with tnt.Group([0, 1]) as group:
            if rank == 1:
                tnt.Barrier(group).start()
                raise OSError("the disk is full")
            tnt.barrier()
    """
    ended = run_script(tmp_path, RANK, source)
    assert ended.status != 0
    assert "OSError: the disk is full" in ended.err


FORK = """
import os, sys, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # since Python 3.12
tnt.barrier()
if (child := os.fork()) == 0:
    sys.exit(7)
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
from mpi4py import MPI
print(status, tnt.allreduce(1, algorithm="mpi"), MPI.COMM_WORLD.allreduce(1))
"""
OURS, MPI4PYS = "import tntcomm as tnt", "from mpi4py import MPI"


@needs_mpi
@pytest.mark.parametrize(
    ("start", "end", "status"),
    [
        (OURS, "", 7),
        (OURS, "MPI.Finalize()", 7),
        (f"{OURS}; {MPI4PYS}", "", 7),
        (f"import mpi4py; mpi4py.rc.initialize = False; {MPI4PYS}; {OURS}", "", 7),
        (f"{MPI4PYS}; {OURS}", "", 1),
        (f"{MPI4PYS}; {OURS}", "MPI.Finalize()", 1),
    ],
)
def test_a_forked_childs_exit_leaves_its_parents_mpi_running(tmp_path, start, end, status):
    ended = run_script(tmp_path, start, FORK, end)
    assert (ended.status, ended.out) == (0, f"{status} 2 2\n" * 2)
    assert ended.err.count("Import tntcomm before mpi4py.MPI") == 2 * (status == 1)


@needs_mpi
@pytest.mark.parametrize("end", ["pass", "MPI.Finalize()"])
@pytest.mark.parametrize("call", ["pass", "tnt.barrier()"])
def test_mpi_runs_until_the_programs_last_exit_handler(tmp_path, call, end):
    source = f"""
        import atexit

        @atexit.register
        def last():
            print(MPI.COMM_WORLD.allreduce(1))
            {end}

        {OURS}; {MPI4PYS}; {call}
    """
    ended = run_script(tmp_path, source)
    assert (ended.status, ended.out, ended.err) == (0, "2\n" * 2, "")


@needs_mpi
@pytest.mark.parametrize("total", ["tnt.allreduce(1)", "MPI.COMM_WORLD.allreduce(1)"])
def test_mpi_is_ended_though_an_exit_handler_has_started_it(tmp_path, total):
    source = f"""
        import atexit, time

        @atexit.register
        def last():
            {MPI4PYS}
            total = {total}
            time.sleep(MPI.COMM_WORLD.rank / 2)
            print(total)

        {OURS}
    """
    ended = run_script(tmp_path, source)
    assert (ended.status, ended.out, ended.err) == (0, "2\n" * 2, "")


@needs_mpi
def test_a_forked_childs_exit_leaves_a_lone_ranks_mpi_running(tmp_path):
    ended = run_script(tmp_path, OURS, MPI4PYS, FORK, ranks=1)
    assert (ended.status, ended.out, ended.err) == (0, "7 1 1\n", "")
