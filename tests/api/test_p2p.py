"""Point-to-point messages."""

import concurrent.futures
import time

import numpy as np
import pytest
from faults import run_script
from jobs import (
    PATHS,
    needs_mpi,
    on_all_paths,
    on_ranks,
    open_group,
    resident_mib,
    wait_until,
    warnings_logged,
)

import tntcomm as tnt
from tntcomm._runtime import state

LARGE = 700_001  # elements of a message that streams


def test_a_lone_rank_writes_to_itself():
    x = np.arange(LARGE)
    tnt.send({"b": x, "a": 1.5}, 0, tag=7)
    request = tnt.start_recv(0)
    assert not request.done()
    assert tnt.sendrecv(1, 0, None) is tnt.sendrecv(2, None, None) is None
    value, source = tnt.recv_any(tag=7)
    assert (list(value), value["a"], source, request.wait()) == (["b", "a"], 1.5, 0, 1)
    assert np.array_equal(value["b"], x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tnt.send(1, 1), ValueError, "dest must be a rank of the world group, from 0 to 0"),
        (lambda: tnt.recv(-1), ValueError, "source must be a rank"),
        (lambda: tnt.recv(None), TypeError, "recv_any takes a message from any rank"),
        (lambda: tnt.send(1, 0, tag=-1), ValueError, "tag must be from 0"),
        (lambda: tnt.recv_any(tag=2**63), ValueError, "tag must be from 0"),
        (lambda: tnt.start_send(1, 0, tag="a"), TypeError, "tag must be an integer"),
        (lambda: tnt.send({"a": "text"}, 0), TypeError, r"x\['a'\] is a str"),
        (lambda: tnt.recv(0, out=np.broadcast_to(0, 3)), ValueError, "out is read-only"),
        (lambda: tnt.recv(0, out=[x := np.ones(2), x[1:]]), ValueError, "share memory"),
    ],
)
def test_bad_arguments_send_nothing(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert tnt.sendrecv(5, 0, 0) == 5


@on_all_paths(2)
def test_messages_keep_their_order_for_each_tag(group):
    other, lengths = 1 - group.rank, [1, LARGE, 0, LARGE, 5000, 3] * 3
    tags = [2**62 * (index % 2) for index in range(len(lengths))]
    sent = [np.full(length, index) for index, length in enumerate(lengths)]
    sends = [
        tnt.start_send(x, other, tag=tag, group=group) for x, tag in zip(sent, tags, strict=True)
    ]
    early = [tnt.start_recv(other, tag=2**62, group=group) for _ in sent[1::2]]
    for x in sent[::2]:
        assert np.array_equal(tnt.recv(other, group=group), x)
    for x, request in reversed(list(zip(sent[1::2], early, strict=True))):
        assert np.array_equal(request.wait(), x)
    assert {request.wait() for request in sends} == {None}


@on_all_paths(2)
def test_messages_and_collectives_pass_each_other(group):
    x = np.arange(LARGE)
    if group.rank == 0:
        barrier = tnt.Barrier(group).start()
        tnt.send(x, 1, group=group)
        barrier.wait()
        request = tnt.start_recv(1, group=group)
        assert tnt.allreduce(1, group=group) == 2
        assert np.array_equal(request.wait(), x)
    else:
        assert np.array_equal(tnt.recv(0, group=group), x)
        tnt.barrier(group=group)
        tnt.send(x, 0, group=group)
        assert tnt.allreduce(1, group=group) == 2


@on_all_paths(2)
def test_the_wrong_out_loses_no_message(group):
    for length in (3, LARGE):
        if group.rank == 0:
            tnt.send({"w": np.ones(length)}, 1, group=group)
            continue
        wrong, right = {"w": np.zeros(length, "f4")}, {"w": np.zeros(2 * length)[::2]}
        message = (
            rf"out\['w'\] is float32\[{length}\], but in the message from rank 0 it is float64"
        )
        with pytest.raises(ValueError, match=message):
            tnt.recv(0, out=wrong, group=group)
        assert tnt.recv(0, out=right, group=group) is right
        assert (right["w"].all(), wrong["w"].any()) == (True, False)


@on_all_paths(3)
def test_a_server_hears_every_worker_though_they_have_left(group):
    if group.rank:
        for index in range(50):
            tnt.send((group.rank, index), 0, group=group)
        group.close()
    tnt.barrier()
    if group.rank == 0:
        heard = [tnt.recv_any(group=group) for _ in range(100)]
        for worker in (1, 2):
            assert [x for x, source in heard if source == worker] == [
                (worker, i) for i in range(50)
            ]
        with pytest.raises(tnt.PeerLostError, match=r"^ranks 1-2 exited .* recv_any\(tag=0\) of"):
            tnt.recv_any(group=group)
        with pytest.raises(tnt.PeerLostError, match="refuses further calls"):
            tnt.barrier(group=group)


@on_ranks(7)
def test_a_peer_that_has_left_is_named():
    """Rank 3 is none of those whom rank 0 tells unasked."""

    def poll(group):
        request = tnt.start_recv(0, group=group)
        wait_until(request.done)
        request.wait()

    calls = [
        lambda group: tnt.recv(0, group=group),
        lambda group: tnt.send(np.ones(LARGE), 0, group=group),
        poll,
    ]
    for path in PATHS:
        for call in calls:
            group = open_group(path)
            if group.rank == 0:
                group.close()
            if group.rank == 3:
                with pytest.raises(tnt.PeerLostError, match=r"^rank 0 exited or left .*py:\d+\. "):
                    call(group)
            tnt.barrier()


@on_ranks(2)
def test_only_a_wait_times_out_and_a_warning_comes_first():
    job = state.current().factory
    job._context = job._context._replace(settings=job._context.settings._replace(stall_warning=0.2))
    for path in PATHS:
        group = open_group(path)
        group.timeout = 0.5
        if group.rank == 0:
            request = tnt.start_recv(1, tag=4, group=group)
            time.sleep(0.6)
            assert not request.done()
            message = (
                r"^rank 1 did not arrive within 0.5 s, so recv\(source=1, tag=4\) of the group"
                ".*Check that the tags match"
            )
            with warnings_logged() as warnings, pytest.raises(tnt.CommTimeoutError, match=message):
                request.wait()
            assert warnings[0].startswith(
                "tntcomm: rank 0 has waited 0.2 s in recv(source=1, tag=4)"
            )
        tnt.barrier()
        if group.rank == 1:
            with pytest.raises(
                tnt.PeerLostError, match="rank 0 exited or left the group, on a timeout"
            ):
                tnt.recv(0, group=group)


@on_all_paths(3)
def test_closing_finishes_sends_and_cancels_receives_that_nothing_has_reached(group):
    x, group.timeout = np.arange(LARGE), 5
    if group.rank == 0:
        unanswered, sent = tnt.start_recv(1, group=group), tnt.start_send(x, 2, group=group)
        group.close()
        assert sent.wait() is None
        with pytest.raises(tnt.CommError, match=r"the group was closed, so recv\(source=1"):
            unanswered.wait()
    elif group.rank == 2:
        time.sleep(0.2)
        assert np.array_equal(tnt.recv(0, group=group), x)
    tnt.barrier()
    if group.rank == 1:
        with pytest.raises(tnt.PeerLostError, match=r"^rank 0"):
            tnt.send(x, 0, tag=1, group=group)


@on_ranks(2)
def test_the_wrong_out_in_every_ranks_sendrecv_is_no_deadlock():
    other, x = 1 - tnt.get_rank(), np.arange(LARGE)
    tnt.Group().timeout = 5
    with pytest.raises(ValueError, match="The message stays"):
        tnt.sendrecv(x, other, other, out=np.zeros(3))
    assert np.array_equal(tnt.sendrecv(0, other, other), x)
    assert tnt.recv(other) == 0


@needs_mpi
def test_below_thread_multiple_no_group_waits_for_another(tmp_path):
    source = """
        import numpy as np, tntcomm as tnt
        rank, groups = tnt.get_rank(), [tnt.Group([0, 1]), tnt.Group([0, 1])]
        if rank == 0:
            tnt.start_send(np.ones(700_000), 1, group=groups[0])
            answer = tnt.start_recv(1)
            while not answer.done():
                pass
        else:
            tnt.send(tnt.recv(0, group=groups[0]).sum(), 0)
        first = tnt.Barrier(groups[rank], algorithm="mpi").start()
        try:
            tnt.barrier(group=groups[1 - rank], algorithm="mpi")
        except ValueError as error:
            print(error)
    """
    ended = run_script(tmp_path, source, deadline=30, MPI4PY_RC_THREAD_LEVEL="single")
    assert ended.out.count("one group at a time may begin to use") == 2


@on_all_paths(2)
def test_threads_share_a_group(group):
    def converse(tag):
        for index in range(100):
            x = np.full(LARGE if index % 25 == 0 else 3, index + tag)
            assert tnt.sendrecv(x, 1 - group.rank, 1 - group.rank, tag=tag, group=group)[-1] == x[0]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        talks = pool.map(converse, range(3))
        assert [tnt.allreduce(index, group=group) for index in range(100)] == list(range(0, 200, 2))
        assert list(talks) == [None] * 3


@on_ranks(2, new_processes=True)
def test_messages_leave_no_memory_behind():
    def trade(count):
        other, x = 1 - tnt.get_rank(), np.ones(1000)
        for _ in range(count):
            tnt.start_send(x, other)
            tnt.recv(other)
        return resident_mib()

    assert -trade(1000) + trade(10_000) < 4


@pytest.mark.parametrize("level", ["multiple", "single"])
def test_a_script_that_ends_with_messages_open_reports_them(tmp_path, level):
    source = """
        import numpy as np, tntcomm as tnt
        other, x = 1 - tnt.get_rank(), np.ones(700_000)
        request = tnt.start_send(x, other)
        print("got", tnt.recv(other).sum())
        request.wait()
        tnt.send(1, other, tag=1)
        tnt.start_send(x, other, tag=2)
        tnt.barrier()
    """
    ended = run_script(tmp_path, source, deadline=30, MPI4PY_RC_THREAD_LEVEL=level)
    assert (ended.status, ended.out.count("got 700000")) == (0, 2)
    assert ended.err.count("a request that nobody waited for failed") == 2


def test_a_message_that_nobody_receives_is_reported(tmp_path):
    ended = run_script(
        tmp_path, "import tntcomm as tnt; tnt.get_rank() or tnt.send(1, 1); tnt.barrier()"
    )
    assert (ended.status, ended.err) == (
        0,
        "tntcomm: rank 1 never received a message that was sent to it\n",
    )
