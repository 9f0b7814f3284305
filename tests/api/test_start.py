"""`tnt.start`. The property tests check its results."""

import time

import numpy as np
import pytest
from jobs import on_all_paths, on_ranks, wait_until

import tntcomm as tnt


@on_all_paths(2)
def test_every_collective_returns_before_its_peer_has_started(group):
    x = np.arange(4) + 10 * group.rank
    cases = {
        tnt.allreduce: [[10, 12, 14, 16]] * 2,
        tnt.broadcast: [[0, 1, 2, 3]] * 2,
        tnt.allgather: [[0, 1, 2, 3, 10, 11, 12, 13]] * 2,
        tnt.reduce: [[10, 12, 14, 16], None],
        tnt.reduce_scatter: [[10, 12], [14, 16]],
        tnt.scan: [[0, 1, 2, 3], [10, 12, 14, 16]],
        tnt.gather: [[0, 1, 2, 3, 10, 11, 12, 13], None],
        tnt.scatter: [[0, 1], [2, 3]],
    }
    if group.rank == 1:
        tnt.recv(0, group=group)
    requests = [tnt.start(collective, x, group=group) for collective in cases]
    exchange = tnt.start(tnt.alltoall, x, splits=[1, 3], group=group)
    barrier = tnt.start(tnt.barrier, group=group)
    if group.rank == 0:
        assert not any(request.done() for request in [*requests, exchange, barrier])
        tnt.send(1, 1, group=group)

    assert barrier.wait() is None
    rows, counts = exchange.wait()
    assert rows.tolist() == [[0, 10], [1, 2, 3, 11, 12, 13]][group.rank]
    assert counts.tolist() == [1 + 2 * group.rank] * 2
    for request, expected in zip(requests, cases.values(), strict=True):
        assert np.array(request.wait()).tolist() == expected[group.rank]


@on_ranks(2)
def test_it_pairs_with_the_blocking_call_and_leaves_its_arguments_alone():
    options = {"op": "max", "name": "largest"}
    if tnt.get_rank():
        assert tnt.start(tnt.allreduce, 1, **options).wait() == 5
    else:
        assert tnt.allreduce(5, **options) == 5
    assert options == {"op": "max", "name": "largest"}


@on_ranks(2)
def test_a_bad_argument_raises_at_once_here_and_in_wait_elsewhere():
    for collective, bad, words in [
        (tnt.reduce, {"op": "median"}, "op must be"),
        (tnt.scan, {"op": "mean", "exclusive": True}, 'scan has no "mean"'),
    ]:
        if tnt.get_rank():
            with pytest.raises(ValueError, match=words):
                tnt.start(collective, 1.0, **bad)
        else:
            request = tnt.start(collective, 1.0)
            with pytest.raises(tnt.MismatchError, match=words):
                request.wait()
    assert tnt.allreduce(1) == 2


@on_ranks(1)
def test_what_is_no_array_collective_is_named():
    for wrong in (tnt.send, tnt.broadcast_object, "allreduce", np.ones(3)):
        with pytest.raises(TypeError, match="start takes one of tntcomm's functions allreduce, "):
            tnt.start(wrong, 1)
    with pytest.raises(TypeError, match="group must be"):
        tnt.start(tnt.barrier, group=[0])


@on_ranks(2)
def test_small_requests_go_on_though_nobody_waits(tmp_path):
    x = np.arange(100_000.0)  # which takes several steps
    for turn in range(3):  # the progress thread is not yet there, is ticking, and is asleep
        time.sleep(0.1 * (turn == 2))
        request, mark = tnt.start(tnt.allreduce, x), tmp_path / str(turn)
        if tnt.get_rank():
            wait_until(mark.exists)
        assert np.array_equal(request.wait(), 2 * x)
        mark.touch()
