"""Each kind of failure, on each path and for each way of waiting, in a job of its own."""

import importlib.util
import itertools
import re

import pytest
from faults import run_script
from jobs import PATHS

SETUP = """
import os, signal, sys, time
import numpy as np
import tntcomm as tnt
from tntcomm._transport import shm_segment

if {path!r} == "mpi":
    shm_segment.FILE_MAKERS = ()
group = tnt.Group()
if tnt.get_size() == 3:
    if tnt.get_rank() == 1:
        sys.exit()
    group = tnt.Group([0, 2])
r, x = group.rank, np.ones(100_000, np.float32)
plan = tnt.TensorAllreducer(x, group)
way, errors = {way!r}, tnt.CommError
if way == "blocking":
    call = lambda: plan.allreduce(x)
elif way == "request":
    call = lambda: plan.start(x).wait()
else:
    import tensorflow as tf
    step, errors = tf.function(plan.allreduce, jit_compile=way == "xla"), tf.errors.OpError
    call = lambda: step(x).numpy()
group.timeout = 0
call()
call()
"""
QUICK = (("shared", "blocking", 2), ("mpi", "request", 3))


def _cases():
    lacks_tf = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TF")
    for path, way, ranks in itertools.product(PATHS, ("blocking", "request", "op", "xla"), (2, 3)):
        is_quick = (path, way, ranks) in QUICK
        marks = [pytest.mark.exhaustive] * (not is_quick) + [lacks_tf] * (way in ("op", "xla"))
        if (way, ranks) not in (("op", 2), ("xla", 3)):
            yield pytest.param((path, way, ranks), marks=marks, id=f"{path}-{way}-{ranks}")


@pytest.fixture(params=list(_cases()))
def job(request, tmp_path):
    """On 3 ranks the group is a subgroup. The script's `r` is the rank in it."""
    path, way, ranks = request.param

    def run(source, **variables):
        setup = SETUP.format(path=path, way=way)
        return run_script(tmp_path, setup, source, ranks=ranks, deadline=120, **variables)

    run.rank_1 = "rank 1" + " (rank 2 of the job)" * (ranks == 3)
    return run


def test_a_rank_raises(job):
    ended = job("""
        if r == 1:
            print("raised at", time.time())
            raise OSError("the disk is full")
        call()
    """)
    assert ended.status != 0
    assert re.search(r"(?s)Traceback.*OSError: the disk is full", ended.err)
    assert ended.since("raised at") < 5


def test_a_rank_exits(job):
    ended = job("""
        if r == 1:
            sys.exit(0)
        started = time.time()
        for _ in range(2):
            try:
                call()
            except errors as error:
                print(type(error).__name__, error)
        print("took", time.time() - started)
    """)
    assert ended.status == 0
    assert ended.out.count(f"{job.rank_1} exited or left the group before collective 3 of") == 2
    assert "PeerLostError" in ended.out
    assert ended.number("took") < 5


def test_a_rank_is_slow(job):
    source = """
        time.sleep(3 * r)
        print("sum", call()[-1])
    """
    ended = job(source, TNTCOMM_STALL_WARNING=1)
    assert (ended.status, ended.out.count("sum 2.0")) == (0, 2)
    for seconds in (1, 2):
        warning = (
            rf"tntcomm: {re.escape(job.rank_1)} did not arrive within {seconds} s at collective 3 "
            r"of the .*\. Waiting in allreduce\(sum\)( at \S+script.py:\d+)?: rank 0\."
        )
        assert len(re.findall(warning, ended.err)) == 1


def test_a_rank_is_stopped_for_good(job, tmp_path):
    ended = job(f"""
        if r == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        group.timeout = 0.5
        try:
            call()
        except errors as error:
            print(type(error).__name__, error)
            np.save({str(tmp_path / "checkpoint")!r}, x)
    """)
    assert "CommTimeoutError" in ended.out
    assert f"{job.rank_1} did not arrive within 0.5 s, so collective 3 of" in ended.out
    assert (tmp_path / "checkpoint.npy").stat().st_size > 400_000
    assert re.search(r"nothing has been heard from rank [12] since .* ending the job", ended.err)
    assert ended.status != 0


def test_a_rank_is_killed(job):
    ended = job("""
        if r == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        call()
        print("went on")
    """)
    assert ended.status != 0
    assert "went on" not in ended.out


def test_a_signal_arrives_during_a_wait(job):
    ended = job("""
        import threading

        def send(number):
            global sent
            sent = time.time()
            os.kill(os.getpid(), number)

        signal.signal(signal.SIGTERM, lambda *_: print("SIGTERM after", time.time() - sent))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGINT):
            if r == 0:
                threading.Timer(0.7, send, [number]).start()
            time.sleep(2 * r)
            try:
                print("sum", call()[-1])
            except KeyboardInterrupt:
                print("SIGINT after", time.time() - sent)
            except errors as error:
                print(error)
        try:
            call()
        except errors as error:
            print(error)
    """)
    assert ended.status == 0
    assert max(ended.number("SIGTERM after"), ended.number("SIGINT after")) < 1
    assert ended.out.count("sum 2.0") == 2
    assert "an interrupt ended a call" in ended.out
    assert "rank 0 exited or left the group, on an interrupt, before collective 4" in ended.out


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("tnt.TensorAllreducer(x[: r + 1], group).start(x[: r + 1])", "ranks disagree"),
        ("tnt.start_recv(1 - r, out=x, group=group); tnt.send(1, 1 - r, group=group)", "out"),
    ],
)
def test_a_request_that_failed_long_before_the_end_is_reported(job, start, cause):
    ended = job(f"""
        {start}
        time.sleep(0.3)
        for _ in range(3):
            plan.start(x).wait()
    """)
    reports = [line for line in ended.err.splitlines() if "nobody waited for failed" in line]
    assert (ended.status, [cause in report for report in reports]) == (0, [True, True])


def test_the_script_ends_with_requests_open(job):
    ended = job("""
        plan.start(x)
        if r == 0:
            plan.start(x)
        else:
            time.sleep(0.3)
    """)
    assert ended.status == 0
    assert ended.err.count("a request that nobody waited for failed") == 1
    assert f"{job.rank_1} exited or left the group before collective 4" in ended.err
