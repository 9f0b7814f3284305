"""No test may fail the next through the processes that they share."""

import atexit
import os
import signal
import time

import numpy as np
import pytest
import shared_jobs
import shared_rank
from jobs import is_running

import tntcomm as tnt
from tntcomm._transport import shm_segment


def processes():
    def check_health():
        assert (tnt.Group().timeout, "LEFT_OVER" in os.environ) == (1800, False)
        peer = 1 - tnt.get_rank()
        assert (tnt.allreduce(1), tnt.sendrecv(peer, peer, peer)) == (2, 1 - peer)
        return os.getpid()

    return shared_jobs.run(check_health, 2)


def test_a_broken_group_a_message_and_a_variable_end_with_their_test():
    def litter():
        os.environ["LEFT_OVER"] = "1"
        tnt.send(7, 1 - tnt.get_rank())
        resting = tnt.Group([0, 1])
        if tnt.get_rank() == 0:
            tnt.Group().timeout = 0.1
            with pytest.raises(tnt.CommTimeoutError):
                tnt.barrier()
        tnt.barrier(group=resting)

    before = processes()
    shared_jobs.run(litter, 2)
    assert processes() == before


def raises():
    assert tnt.get_rank() == 0, "the cause"
    tnt.barrier()


def hangs():
    time.sleep(600) if tnt.get_rank() else tnt.barrier()


def fails_at_exit():
    shared_rank.spoil()
    atexit.register(os._exit, 3)


@pytest.mark.parametrize(
    ("function", "timeout", "report"),
    [
        (raises, 60, "(?s)rank 1 raised.*in raises.*the cause"),
        (hangs, 1, r"(?s)\[0, 1\] did not finish.*rank 0: .* in hangs.*rank 1: .* in hangs"),
        (os.abort, 60, r"(?s)rank \d died.*Aborted"),
        (fails_at_exit, 60, "exit status was"),
    ],
    ids=["raises", "hangs", "crashes", "fails at exit"],
)
def test_a_failure_is_explained_and_ends_the_processes(function, timeout, report):
    before = processes()
    with pytest.raises((RuntimeError, TimeoutError), match=report):
        shared_jobs.run(function, 2, timeout=timeout)
    assert not any(map(is_running, before))


@pytest.mark.parametrize(
    "change",
    [
        lambda: setattr(shm_segment, "FILE_MAKERS", ()),
        lambda: setattr(tnt, "allreduce", print),
        lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),
        lambda: np.seterr(all="raise"),
    ],
    ids=["a constant", "a function", "a handler", "NumPy's errors"],
)
def test_a_change_on_one_rank_ends_the_processes(change):
    before = processes()
    shared_jobs.run(lambda: tnt.get_rank() and change(), 2)
    assert not any(map(is_running, before))
