"""Messages that outrun their receiver, or whose peer stops, leaves or is suspended."""

import collections
import os
import signal
import time

import numpy as np
import pytest
from faults import run_script
from jobs import BY_CMA, forced_way, on_all_paths, on_ranks, open_group, wait_until

import tntcomm as tnt

RING_BYTES = 1 << 20  # between two ranks
LARGE = 700_001


def more_than_a_ring():
    lengths = [0, 1, 4000, 17, 1000] * 150
    long_form = {f"{index:400}": index for index in range(3000)}
    return [*(np.full(length, index) for index, length in enumerate(lengths)), long_form, 7]


@on_all_paths(3)
def test_small_sends_need_no_receiver_and_outlive_their_group(group):
    if group.rank:
        for x in more_than_a_ring():
            tnt.send(x, 0, group=group)
        group.close()
    tnt.barrier()
    for source in () if group.rank else (2, 1):
        for x in more_than_a_ring():
            np.testing.assert_equal(tnt.recv(source, group=group), x)
    if group.rank == 0:
        with pytest.raises(tnt.PeerLostError):
            tnt.recv(1, group=group)


@on_ranks(2)
def test_a_backlog_is_sent_while_its_sender_does_other_things(tmp_path):
    if tnt.get_rank():
        for x in more_than_a_ring():
            tnt.send(x, 0)
        (tmp_path / "sent").touch()
        wait_until((tmp_path / "received").exists)
    else:
        wait_until((tmp_path / "sent").exists)
        np.testing.assert_equal([tnt.recv(1) for _ in more_than_a_ring()], more_than_a_ring())
        (tmp_path / "received").touch()


@on_ranks(2)
def test_a_large_send_behind_a_backlog_ends_while_its_group_closes():
    group, x = tnt.Group([0, 1]), np.arange(LARGE)
    if group.rank:
        for small in more_than_a_ring():
            tnt.send(small, 0, group=group)
        request = tnt.start_send(x, 0, tag=1, group=group)
        tnt.barrier()
        group.close()
        assert request.wait() is None
    else:
        tnt.barrier()
        time.sleep(0.1)
        assert np.array_equal(tnt.recv(1, tag=1, group=group), x)
        assert [tnt.recv(1, group=group) for _ in more_than_a_ring()][-1] == 7


@pytest.mark.parametrize(
    ("level", "ending"),
    [("multiple", "group.close()"), ("single", "group.close()"), ("multiple", "abandon()")],
)
def test_a_backlog_arrives_though_its_sender_has_left_and_makes_no_call(tmp_path, level, ending):
    source = f"""
        import pathlib, time, numpy as np, tntcomm as tnt
        group, marks = tnt.Group([0, 1]), pathlib.Path(__file__).parent
        abandon = group._communicator.abandon
        if group.rank:
            for index in range(1000):
                tnt.send(np.full(4000, index), 0, group=group)
            (marks / "sent").touch()
            {ending}
        while not (marks / ("received" if group.rank else "sent")).exists():
            time.sleep(0.01)
        if not group.rank:
            time.sleep(0.2)
            assert [tnt.recv(1, group=group)[-1] for _ in range(1000)] == list(range(1000))
            (marks / "received").touch()
    """
    ended = run_script(tmp_path, source, deadline=20, MPI4PY_RC_THREAD_LEVEL=level)
    assert (ended.status, ended.err) == (0, "")


@on_ranks(2)
def test_closing_cancels_no_receive_whose_send_has_returned():
    for _ in range(10):
        with tnt.Group([0, 1]) as group:
            requests = [tnt.start_recv(1, group=group) for _ in range(0 if group.rank else 201)]
            for index in range(200 * group.rank):
                tnt.send(np.full(3000, index), 0, group=group)
            tnt.barrier(group=group)
        if requests:
            assert [request.wait()[0] for request in requests[:200]] == list(range(200))
            with pytest.raises(tnt.CommError):
                requests[200].wait()


@on_ranks(4)
def test_recv_any_serves_ranks_near_and_far_in_turn():
    group = open_group("blocks")
    if group.rank:
        while tnt.sendrecv(0, 0, 0, group=group):
            pass
        return
    served, stopped = collections.Counter(), 0
    while stopped < 3:
        _, worker = tnt.recv_any(group=group)
        time.sleep(0.002)
        served[worker] += 1
        stopped += served.total() > 150
        tnt.send(served.total() <= 150, worker, group=group)
    assert min(served.values()) > 15


def test_every_message_of_a_backlog_that_nobody_receives_is_counted(tmp_path):
    source = """
        import numpy as np, tntcomm as tnt
        for _ in range(300 * tnt.get_rank()):
            tnt.send(np.ones(4000), 0)
        tnt.barrier()
    """
    ended = run_script(tmp_path, source)
    assert (ended.status, ended.err) == (
        0,
        "tntcomm: rank 0 never received 300 messages that were sent to it\n",
    )


@on_ranks(2)
def test_old_data_in_a_ring_is_not_taken_for_a_message():
    """Each word of the first lap is the stamp that line 1,000 has in the second."""
    other, lookalike = 1 - tnt.get_rank(), np.full(8000, RING_BYTES // 64 + 1001, np.uint32)
    for _ in range(RING_BYTES // lookalike.nbytes):
        tnt.sendrecv(lookalike, other, other)
    for number in range(2000):
        if other:
            tnt.send(number, other)
        assert tnt.recv(other) == number
        if not other:
            tnt.send(number, other)


@on_all_paths(2)
def test_many_open_messages_match_in_any_order(group):
    other, tags = 1 - group.rank, range(3000)
    early = [tnt.start_recv(other, tag=tag, group=group) for tag in tags[::-2]]
    for tag in tags:
        tnt.send(tag, other, tag=tag, group=group)
    late = [tnt.recv_any(tag=tag, group=group)[0] for tag in tags[-2::-2]]
    assert ([each.wait() for each in early], late) == (list(tags[::-2]), list(tags[-2::-2]))


@on_ranks(2)
@forced_way(BY_CMA)
def test_a_sender_that_has_given_up_hands_out_no_changed_data():
    group, x = tnt.Group([0, 1]), np.ones(LARGE)
    group.timeout = 0.2 + 10 * group.rank
    if group.rank == 0:
        with pytest.raises(tnt.CommTimeoutError):
            tnt.send(x, 1, group=group)
        x[:] = 2
    tnt.barrier()
    if group.rank == 1:
        with pytest.raises(tnt.PeerLostError):
            tnt.recv(0, group=group)
    tnt.barrier()


@on_ranks(7)
def test_a_rank_that_makes_no_more_calls_is_known_to_have_left(tmp_path):
    """Rank 3 is none of those whom rank 0 tells unasked."""
    group = open_group("blocks")
    if group.rank == 0:
        group.close()
        wait_until((tmp_path / "told").exists)
    if group.rank == 3:
        with pytest.raises(tnt.PeerLostError, match=r"^rank 0 exited or left"):
            tnt.recv(0, group=group)
        (tmp_path / "told").touch()
    tnt.barrier()


@on_ranks(3)
def test_a_job_that_was_suspended_beyond_its_timeout_goes_on():
    processes, group = tnt.allgather(os.getpid()).tolist()[:2], tnt.Group([0, 1, 2])
    group.timeout = 3
    if group.rank == 0:
        assert tnt.recv(1, group=group) == 5
    elif group.rank == 1:
        for _ in range(40):
            time.sleep(0.01)
        tnt.send(5, 0, group=group)
    else:
        for pause, sent in ((0.25, signal.SIGSTOP), (3.2, signal.SIGCONT)):
            time.sleep(pause)
            for process in processes:
                os.kill(process, sent)
    tnt.barrier()


@on_ranks(2)
def test_messages_arrive_whether_their_early_data_is_taken_or_dropped():
    """The direction changes at random, so each rank in turn holds most of the buffers."""
    common, own = np.random.default_rng(0), np.random.default_rng(tnt.get_rank())
    peer, ramp = 1 - tnt.get_rank(), np.arange(200_000)
    for _ in range(300):
        lengths = common.choice([600, 4000, 4097, 9000, 16_384, 20_000, 200_000], 6)
        senders = common.random(6) < common.random()
        requests = {}
        for tag in own.permutation(6).tolist():
            if senders[tag] == peer:
                requests[tag] = tnt.start_recv(peer, tag=tag)
            else:
                requests[tag] = tnt.start_send(ramp[: lengths[tag]] + tag, peer, tag=tag)
            if own.random() < 0.5:
                requests[tag].done()
        for tag, request in requests.items():
            result = request.wait()
            assert senders[tag] != peer or np.array_equal(result, ramp[: lengths[tag]] + tag)
