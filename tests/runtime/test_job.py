"""How a job starts and ends, and the ways out of a wait."""

import os
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
from jobs import needs_mpi, on_all_paths, on_ranks

import tntcomm as tnt
from tntcomm import testing
from tntcomm._bootstrap.launch_env import launched_rank

NO_MPI = {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}


def python(source, **variables):
    environment = os.environ | variables
    return subprocess.run(
        [sys.executable, "-P", "-c", source],
        env=environment,
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_importing_and_building_plans_start_nothing():
    job = python(
        "import sys, tntcomm; tntcomm.TensorAllreducer([1]); tntcomm.Barrier()\n"
        "print({'mpi4py.MPI', 'ml_dtypes', 'rich', 'tensorflow'} & set(sys.modules))"
    )
    assert job.stdout == "set()\n"


def test_one_rank_needs_no_mpi():
    job = python(
        "import tntcomm as tnt; plan = tnt.TensorAllreducer(2, tnt.Group([0]), algorithm='ring')\n"
        "print(tnt.get_size(), plan.start(2).wait(), tnt.allgather(1.5))",
        **NO_MPI,
    )
    assert (job.stdout, job.stderr) == ("1 2 [1.5]\n", "")


def test_a_lone_python_inside_an_allocation_is_a_job_of_one():
    allocation = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_NPROCS": "4"}
    assert python("import tntcomm; print(tntcomm.allreduce(1))", **allocation).stdout == "1\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (NO_MPI | {"PMI_SIZE": "2"}, "LaunchError: 2 ranks were launched, but no MPI library"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "LaunchError: 4 ranks were launched, but"),
        ({"TNTCOMM_TIMEOUT": "1h"}, "TNTCOMM_TIMEOUT must be a number of seconds"),
        ({"TNTCOMM_FUSION_BYTES": "64M"}, "TNTCOMM_FUSION_BYTES must be a whole number"),
        ({"TNTCOMM_STALL_WARNING": "-1"}, "TNTCOMM_STALL_WARNING must be a number of seconds"),
        ({"TNTCOMM_LOG_LEVEL": "loud"}, "TNTCOMM_LOG_LEVEL must be 'debug', 'info', 'warning' or"),
        ({"TNTCOMM_TRACE": "/nowhere/t.json"}, "TNTCOMM_TRACE must name a file that can be"),
        ({"TNTCOMM_TIME_OUT": "9"}, "is ignored; did you mean 'TNTCOMM_TIMEOUT'?"),
        ({"TNTCOMM_LOG_LEVEL": "INFO"}, "tntcomm: the world group uses shared memory"),
        ({"TNTCOMM_ALGORITHM": "star"}, "TNTCOMM_ALGORITHM must be 'auto'"),
    ],
)
def test_a_job_that_was_started_wrongly(variables, message):
    assert message in python("import tntcomm; tntcomm.init()", **variables).stderr


@on_ranks(2)
def test_settings_come_from_the_environment():
    os.environ.update(TNTCOMM_TIMEOUT="0", TNTCOMM_ALGORITHM="tree")
    assert tnt.Group().timeout == 0
    with pytest.raises(tnt.MismatchError, match=r"rank 0: barrier\(algorithm='tree'\)"):
        tnt.barrier(algorithm="ring" if tnt.get_rank() else "auto")


@on_ranks(3)
def test_settings_that_must_agree_are_compared_at_start():
    for name, value, found in [
        ("TNTCOMM_ALGORITHM", "ring", "auto on ranks 0, 2 and ring on rank 1"),
        ("TNTCOMM_FUSION_BYTES", "9", "16777216 on ranks 0, 2 and 9 on rank 1"),
        ("TNTCOMM_TRACE", os.devnull, "unset on ranks 0, 2 and set on rank 1"),
    ]:
        with (
            mock.patch.dict(os.environ, {name: value} if launched_rank() == 1 else {}),
            pytest.raises(tnt.LaunchError, match=f"{name} must be the same .* but is {found}"),
        ):
            tnt.init()
    os.environ["TNTCOMM_TIMEOUT"] = str(100 + launched_rank())
    assert tnt.allreduce(1) == 3


@needs_mpi
@on_ranks(3, new_processes=True)
def test_init_on_a_communicator_and_again():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    comm = world.Split(world.rank > 0)
    plan = tnt.TensorAllreducer(1)
    tnt.init(2, comm=comm)
    tnt.init()
    tnt.init(2, comm=comm)
    assert (tnt.get_rank(), plan.start(1).wait()) == (comm.rank, comm.size)
    assert tnt.is_master_rank() == (world.rank < 2)
    for conflict in (
        lambda: tnt.init(4),
        lambda: tnt.init(comm=world),
        lambda: tnt.Group.from_mpi(world),
    ):
        with pytest.raises(ValueError, match=r"already runs|outside"):
            conflict()
    tnt.finalize()
    tnt.finalize()
    assert (plan.start(1).wait(), tnt.get_local_size(), tnt.get_local_rank()) == (3, 3, world.rank)


@needs_mpi
@on_ranks(2)
def test_the_users_own_messages_keep_moving():
    from mpi4py import MPI

    rank, data = tnt.get_rank(), np.full(1 << 20, tnt.get_rank())
    if rank == 0:
        request = MPI.COMM_WORLD.Irecv(data, MPI.ANY_SOURCE, MPI.ANY_TAG)
    else:
        MPI.COMM_WORLD.Send(data, 0)
    tnt.barrier()
    tnt.barrier(algorithm="ring")
    if rank == 0:
        request.Wait()
    assert set(data) == {1}


@needs_mpi
@on_ranks(2, new_processes=True)
def test_the_user_may_end_mpi():
    from mpi4py import MPI

    assert tnt.Barrier(algorithm="ring").start().wait() is None
    if tnt.get_rank() == 0:
        with pytest.raises(tnt.PeerLostError):
            tnt.barrier()
    MPI.Finalize()
    tnt.finalize()
    with pytest.raises(tnt.LaunchError, match="finalized"):
        tnt.init()


@on_all_paths(2)
def test_signal_handlers_run_during_a_wait(group):
    def raise_error(*_):
        raise KeyboardInterrupt

    if group.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: tnt.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    else:
        tnt.barrier()
    assert tnt.allreduce(1, group=group) == 2
    if group.rank == 0:
        signal.signal(signal.SIGALRM, raise_error)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            tnt.barrier(group=group)
        with pytest.raises(tnt.CommError, match="an interrupt ended a call"):
            tnt.barrier(group=group)
    tnt.barrier()


@on_ranks(2, new_processes=True)
def test_a_forked_child_cannot_disturb_its_parent():
    tnt.Barrier().start().wait()
    if (child := os.fork()) == 0:
        try:
            tnt.barrier()
        except tnt.CommError:
            tnt.finalize()
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    time.sleep(0.05 * tnt.get_rank())
    assert tnt.allreduce(1) == 2


def test_a_request_left_open_at_exit_is_finished():
    def job():
        x = np.ones(1_000_000)
        plan = tnt.TensorAllreducer(x, algorithm="ring")
        if tnt.get_rank() == 0:
            return plan.start(x) and None
        tnt.init()
        time.sleep(0.3)
        return set(plan.allreduce(x))

    assert testing.run(job, 2) == [None, {2}]


@on_ranks(2)
def test_an_interrupt_while_the_value_is_read_ends_the_group():
    class Interrupting(dict):
        def __getitem__(self, key):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if tnt.get_rank() else tnt.PeerLostError):
        tnt.allreduce(Interrupting(a=1) if tnt.get_rank() else {"a": 1})
    with pytest.raises(tnt.CommError):
        tnt.allreduce({"a": 100})


@on_ranks(2)
def test_a_leaver_with_an_open_request_still_leaves_its_other_groups():
    group = tnt.Group([0, 1])
    if tnt.get_rank() == 1:
        tnt.Barrier().start()
    else:
        with pytest.raises(tnt.PeerLostError):
            tnt.barrier(group=group)


def test_a_child_forked_before_any_job_is_a_job_of_one():
    job = python("import os, tntcomm\nif os.fork(): os.wait()\nelse: print(tntcomm.allreduce(3))")
    assert job.stdout == "3\n"


def test_a_child_forked_while_a_thread_starts_the_job_can_start_its_own(tmp_path):
    source = f"""
import os, pathlib, threading, time, tntcomm as tnt
store = pathlib.Path({str(tmp_path)!r})
def join(rank, size, name):
    tnt.init(rank=rank, size=size, store=store / name)
threading.Thread(target=join, args=(0, 2, "never complete"), daemon=True).start()
while not list(store.glob("*/*/*session")):
    time.sleep(0.01)
if not os.fork():
    import signal
    signal.alarm(10)
    join(0, 1, "own")
    os._exit(tnt.allreduce(7))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(source).stdout == "7\n"
