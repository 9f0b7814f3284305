"""`Group.shrink` and `CommError.ranks`. Killed ranks are in `test_surviving.py`."""

import contextlib
import json
import os
import pickle
import signal
import time
from unittest import mock

import numpy as np
import pytest
from jobs import on_ranks, open_group, warnings_logged

import tntcomm as tnt
from tntcomm._bootstrap import launch_env
from tntcomm._runtime import comm_factory, host_log, shrinking, state
from tntcomm._runtime.consensus import Vote


def each_way():
    """Yield a group in shared memory, and then two that agree as groups across hosts do."""
    yield open_group("shared")
    with mock.patch.object(state.current(), "log", None):
        yield from map(open_group, ("mpi", "interleaved"))


def assert_works(group, ranks):
    assert group.ranks == tuple(ranks)
    assert tnt.allgather(tnt.get_rank(), group=group).tolist() == list(ranks)


def test_a_lone_rank_keeps_itself():
    with tnt.Group([0]) as group:
        assert_works(group.shrink(), [0])
    assert launch_env.PARENT_MARK not in os.environ  # its children may be jobs too


@on_ranks(3)
def test_the_default_group_stays_failed_and_order_is_kept():
    rank, backwards = tnt.get_rank(), tnt.Group([2, 1, 0])
    backwards.timeout = 77
    assert_works(successor := backwards.shrink(), [2, 1, 0])
    assert_works(tnt.Group().shrink().shrink(), [0, 1, 2])
    assert (successor.timeout, tnt.get_rank()) == (77, rank)
    with pytest.raises(tnt.PeerLostError, match="Pass the group that shrink returned"):
        tnt.barrier()
    with pytest.raises(ValueError, match="already called shrink"):
        tnt.Group().shrink()
    successor.close()
    with pytest.raises(ValueError, match="is closed"):
        successor.shrink()


@on_ranks(4)
def test_it_ends_whatever_the_other_members_are_in():
    """Ranks 1 and 2 wait only for each other, or never wait at all."""
    rank = tnt.get_rank()
    for is_busy in (False, True):
        for group in each_way():
            unwaited = tnt.start_recv((rank + 1) % 4, tag=5, group=group)
            with (
                pytest.raises(tnt.PeerLostError, match="begun to shrink")
                if rank
                else contextlib.nullcontext() as caught
            ):
                while rank in (1, 2):
                    tnt.sendrecv(1, 3 - rank if is_busy else None, 3 - rank, group=group)
                if rank == 3:
                    tnt.barrier(group=group)
            assert not rank or caught.value.ranks == ()
            assert_works(group.shrink(), range(4))
            with pytest.raises(tnt.PeerLostError):
                unwaited.wait()


@on_ranks(4)
def test_members_that_have_closed_the_group_are_not_waited_for():
    """Three of four leave, which leaves no minority. One of them closes only after a failure."""
    rank = tnt.get_rank()
    for group in each_way():
        group.timeout = 0
        if rank in (1, 2):
            with pytest.raises(tnt.PeerLostError) as caught:
                tnt.barrier(group=group)
            assert caught.value.ranks
            assert set(caught.value.ranks) <= {0, 3}
        if rank == 1:
            with warnings_logged() as messages:
                assert_works(group.shrink(), [1])
            assert "goes on without ranks 0, 2-3, which ended or left" in messages[0]
        group.close()
        tnt.barrier()


@on_ranks(3)
def test_a_stopped_rank_is_left_out_and_learns_it():
    rank, processes = tnt.get_rank(), tnt.allgather(os.getpid())
    for group in each_way():
        group.timeout = 0.5
        tnt.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(tnt.PeerLostError):
                tnt.barrier(group=group)
            with pytest.raises(tnt.PeerLostError, match="rank 0 of the job is left out") as caught:
                group.shrink()
            assert caught.value.ranks == (1, 2)
        else:
            with pytest.raises(tnt.CommTimeoutError) as caught:
                tnt.barrier(group=group)
            assert pickle.loads(pickle.dumps(caught.value)).ranks == (0,)
            assert_works(group.shrink(), [1, 2])
            if rank == 1:
                os.kill(processes[0], signal.SIGCONT)
        tnt.barrier()


@on_ranks(2)
def test_half_of_a_group_goes_on_only_within_one_host():
    for group in each_way():
        group.timeout, outcomes = 0.1, []
        for turn in range(2):
            if turn == tnt.get_rank():
                try:
                    outcomes.append(group.shrink().ranks)
                except tnt.PeerLostError as error:
                    outcomes.append(str(error))
            tnt.barrier()
        if state.current().log:
            assert outcomes == [(0,)] if group.rank == 0 else "is left out" in outcomes[0]
        else:
            assert "a shrink takes 2 of its 2 members" in outcomes[0]


@on_ranks(3)
def test_an_opening_that_fails_on_one_member_gives_all_the_same_members():
    real = comm_factory._share_memory

    def fail_late(*arguments):
        real(*arguments)
        raise tnt.CommTimeoutError("too late")

    for group in each_way():
        group.timeout = 0
        with mock.patch.object(comm_factory, "_share_memory", real if group.rank else fail_late):
            doomed = group.shrink()
        assert doomed.ranks == (0, 1, 2)
        with pytest.raises((tnt.PeerLostError, tnt.CommTimeoutError)):
            tnt.allreduce(np.ones(5), group=doomed)
        assert_works(doomed.shrink(), range(3))


@on_ranks(3)
def test_a_stalled_leader_is_replaced_and_the_wait_is_logged():
    job, rank, group = state.current(), tnt.get_rank(), open_group("mpi")
    job.log, job.settings, group.timeout = None, job.settings._replace(stall_warning=0.1), 0.4
    if rank == 2:  # or it might make rank 1 the leader while that still counts on rank 0
        group.timeout = 30
    tnt.barrier()
    if rank == 0:  # it votes once, and then takes no part
        group._communicator.revoke()
        time.sleep(0.3)
        group._communicator.send_vote(b"[false, -1, -1, [], false]")
    else:
        with warnings_logged() as messages:
            assert_works(group.shrink(), [1, 2])
        assert rank == 2 or "has waited 0.1 s for rank 0 of the job" in messages[0]
    tnt.barrier()


def test_a_member_that_becomes_the_leader_late_gets_a_whole_timeout():
    follower = Vote(is_overdue=True, leader=1)
    accepter = follower._replace(proposer=1, accepted=(0, 1, 2))
    arrivals = [(0, 0, Vote()), (0, 2, Vote()), (1.9, 2, follower), (2.5, 2, accepter)]
    naps = []
    clock = mock.Mock(sleep=naps.append, monotonic=lambda: sum(naps))
    communicator = mock.Mock(rank=1, size=3, timeout=1, **{"find_absent.return_value": set()})
    communicator.collect_votes = lambda: [
        (member, json.dumps(vote)) for when, member, vote in arrivals if when <= sum(naps)
    ]
    with mock.patch.object(shrinking, "time", clock):
        assert shrinking._Agreement(communicator, None, 0).reach() == (0, 1, 2)


@on_ranks(3)
def test_a_mismatch_names_the_ranks_that_differ_from_this_one():
    rank, group = tnt.get_rank(), tnt.Group([2, 0, 1])
    for call in (
        lambda: tnt.allreduce(np.ones(1 + (rank == 2)), group=group),
        lambda: tnt.assert_identical(rank == 2, group=group),
        lambda: tnt.Group([0, 1, 2] if rank == 2 else [2, 1, 0]),
    ):
        with pytest.raises(tnt.MismatchError) as caught:
            call()
        assert caught.value.ranks == ((0, 1) if rank == 2 else (2,))
    with pytest.raises((tnt.MismatchError, ValueError)) as caught:
        tnt.allgather(np.ones(1), out=np.ones(3 + (rank == 2)), group=group)
    assert rank == 2 or caught.value.ranks == (2,)
    assert tnt.CommError("made by hand").ranks == ()


def test_the_first_whole_line_of_the_log_decides(tmp_path):
    (path := tmp_path / "log").write_bytes(b"\n[7, [0, 1")
    first, second = (host_log.HostLog(path.open("r+b")) for _ in range(2))
    assert first.decision(7) is None
    second.propose(7, (2,))
    first.propose(7, (3,))
    assert (first.decision(7), second.decision(7), first.decision(8)) == ((2,), (2,), None)
    first.close(), second.close()


@on_ranks(3)
def test_only_leaving_a_group_of_all_ranks_changes_the_master():
    rank = tnt.get_rank()
    for members, master in [([0, 1], 0), ([2, 1, 0], 1)]:
        if rank in members:
            group = tnt.Group(members)
            group.shrink() if rank else group.close()
        assert tnt.allgather(tnt.is_master_rank())[1:].tolist() == [master == 1, False]
