"""Who is named when a collective stalls or a member leaves, among more than two ranks."""

import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import pytest
from jobs import PATHS, on_all_paths, on_ranks, open_group, wait_until, warnings_logged

import tntcomm as tnt


@on_all_paths(6)
def test_every_waiting_rank_names_all_the_missing_ones(group):
    group.timeout = 1.5 if group.rank == 4 else 60
    tnt.barrier()
    if group.rank not in (1, 3):
        line = sys._getframe().f_lineno + 2
        with pytest.raises(tnt.CommTimeoutError) as caught:
            tnt.broadcast(1, 2, group=group)
        assert str(caught.value).startswith(
            "ranks 1, 3 did not arrive within 1.5 s, so collective 1 of the group of ranks 0-5 "
            f"failed. This rank waited in broadcast(root=2) at {__file__}:{line}. The group refuses"
        )
    tnt.barrier()
    if group.rank in (1, 3):
        with pytest.raises(tnt.PeerLostError, match="left the group, on a timeout, before"):
            tnt.broadcast(1, 2, group=group)


@on_ranks(7)
def test_all_learn_which_member_has_left():
    for path in PATHS:
        for leaver in (0, 6):
            with open_group(path) as group:
                assert tnt.allreduce(np.ones(300_000), group=group)[-1] == 7
                if group.rank != leaver:
                    with pytest.raises(tnt.PeerLostError, match=f"^rank {leaver} exited or left"):
                        tnt.barrier(group=group)


@on_ranks(4)
def test_leaving_fails_no_call_that_the_leaver_took_part_in():
    for path in PATHS:
        group, x = open_group(path), np.ones(300_000)
        plan = tnt.TensorBroadcaster(x, 0, group, algorithm="ring")
        time.sleep(0.3 * (group.rank == 3))
        requests = [plan.start(x) for _ in range(3)]
        if group.rank == 0:
            group.close()
        assert [request.wait()[-1] for request in requests] == [1] * 3


@on_ranks(3)
def test_one_warning_names_the_slow_rank_and_the_line():
    os.environ["TNTCOMM_STALL_WARNING"] = "1"
    for path in PATHS:
        group = open_group(path)
        tnt.barrier()
        with warnings_logged() as messages:
            time.sleep(1.7 * (group.rank == 0))
            line = sys._getframe().f_lineno + 1
            assert tnt.allreduce(1, "max", group=group) == 1
        warning = (
            "tntcomm: rank 0 did not arrive within 1 s at collective 1 of the group of ranks 0-2. "
            f"Waiting in allreduce(max) at {__file__}:{line}: ranks 1-2. It fails after 1800 s."
        )
        assert messages == [warning] * (group.rank == 1)


@on_ranks(2)
def test_ranks_that_wait_for_each_other_in_different_groups_both_say_so():
    os.environ["TNTCOMM_STALL_WARNING"] = "0.4"
    for path in PATHS:
        first, second = [open_group(path), open_group(path)][:: 1 if tnt.get_rank() else -1]
        request = tnt.Barrier(first).start()
        with warnings_logged() as messages:
            wait_until(lambda: request.done() or messages)  # noqa: B023
        assert f"rank {1 - first.rank} did not arrive" in messages[0]
        tnt.barrier()
        tnt.barrier(group=second)


@on_ranks(3)
def test_a_rank_that_stops_after_it_has_arrived_is_named():
    """It stops while it waits for rank 2, so the others have its first message."""
    processes = tnt.allgather(os.getpid())
    for path in PATHS:
        group, x = open_group(path), np.ones(1_000_000)
        if group.rank == 2:
            time.sleep(0.3)
            os.kill(processes[1], signal.SIGSTOP)
        group.timeout = 60 if group.rank == 1 else 1
        error, message = tnt.CommTimeoutError, "^rank 1 (arrived, but then took no|did not arrive)"
        if group.rank == 1:
            error, message = tnt.PeerLostError, "on a timeout"
        with pytest.raises(error, match=message):
            tnt.allreduce(x, group=group, algorithm="ring")
        if group.rank == 2:
            time.sleep(0.3)
            os.kill(processes[1], signal.SIGCONT)
        tnt.barrier()


@on_ranks(2)
def test_nothing_is_written_after_a_timeout():
    """Rank 1 is stopped in mid-transfer, and goes on once rank 0 has given up."""
    process = tnt.allgather(os.getpid())[1]
    for path in PATHS:
        group, x = open_group(path), np.full(20_000_000, float(tnt.get_rank()))
        plan = tnt.TensorBroadcaster(x, 1, group, algorithm="ring")
        group.timeout = 0.3 if group.rank == 0 else 60
        tnt.barrier()
        request = plan.start(x, x)
        if group.rank == 0:
            while not x[0]:
                pass
            os.kill(process, signal.SIGSTOP)
            with pytest.raises(tnt.CommTimeoutError):
                request.wait()
            x[:] = 7
            os.kill(process, signal.SIGCONT)
        else:
            with pytest.raises(tnt.PeerLostError):
                request.wait()
        for _ in range(100):
            tnt.barrier(algorithm="ring")
        assert x.min() == x.max() == [7, 1][group.rank]


@on_ranks(2)
def test_an_opening_that_timed_out_does_not_spoil_the_next():
    os.environ["TNTCOMM_TIMEOUT"] = "2"
    tnt.init()
    tnt.Group().timeout = 60
    if tnt.get_rank() == 0:
        with pytest.raises(tnt.CommTimeoutError, match=r"rank 1 did not arrive .* the opening of"):
            tnt.Group([0, 1])
    tnt.barrier()
    if tnt.get_rank() == 1:
        with pytest.raises(tnt.PeerLostError, match=r"rank 0 .* on a timeout, before the opening"):
            tnt.Group([0, 1])
    assert tnt.allreduce(1, group=tnt.Group([0, 1])) == 2


@on_ranks(2)
def test_open_requests_on_crossed_groups_do_not_hold_up_the_exit():
    groups = [open_group(path) for path in PATHS]
    for index, group in enumerate(groups):
        for _ in range(1 + (index == tnt.get_rank())):
            tnt.Barrier(group).start()
    with warnings_logged() as messages:
        tnt.finalize()
    assert ["nobody waited for failed" in message for message in messages] == [True]


@on_all_paths(2)
def test_a_rank_that_waits_long_sleeps(group):
    def count_naps():
        time.sleep(1)
        before = resource.getrusage(resource.RUSAGE_SELF)
        time.sleep(1)
        after = resource.getrusage(resource.RUSAGE_SELF)
        usage.extend([after.ru_nvcsw - before.ru_nvcsw, after.ru_utime - before.ru_utime])

    usage = []
    counter = threading.Thread(target=count_naps)
    counter.start()
    time.sleep(2.2 * group.rank)
    tnt.barrier(group=group)
    counter.join()
    assert usage[0] < 500
    assert usage[1] < 0.25
