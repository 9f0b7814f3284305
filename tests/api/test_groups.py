import concurrent.futures
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from jobs import (
    PATHS,
    distinct,
    needs_mpi,
    on_all_paths,
    on_ranks,
    open_group,
    require_mpich,
    wait_until,
)

import tntcomm as tnt
from tntcomm import testing
from tntcomm._runtime import state
from tntcomm._transport import shm_segment


@on_ranks(4)
def test_members_alone_open_a_group():
    rank = tnt.get_rank()
    for path in PATHS:
        for members in ([3, 0, 2], [1, 2], [1]):
            if rank in members:
                with open_group(path, members) as group:
                    assert (group.size, group.ranks) == (len(members), tuple(members))
                    assert group.to_global_rank(group.rank) == rank
                    assert tnt.allgather(rank, group=group).tolist() == members
                    assert tnt.broadcast(rank, group=group, algorithm="tree") == members[0]
                with pytest.raises(ValueError, match="is closed"):
                    tnt.barrier(group=group)


@on_ranks(2)
def test_members_must_list_the_same_order():
    with pytest.raises(tnt.MismatchError, match="different orders"):
        tnt.Group([tnt.get_rank(), 1 - tnt.get_rank()])
    assert tnt.allreduce(1, group=tnt.Group([1, 0])) == 2


@on_ranks(5)
def test_split():
    rank = tnt.get_rank()
    half = tnt.Group().split(rank % 2 if rank < 4 else None, key=-rank)
    assert (half and half.ranks) == [(2, 0), (3, 1), (2, 0), (3, 1), None][rank]
    if half:
        assert tnt.allreduce(rank, group=half) == [2, 4][rank % 2]
        assert half.split(0).ranks == half.ranks


@needs_mpi
@on_ranks(3)
def test_from_mpi():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank > 0, -MPI.COMM_WORLD.rank)
    group = tnt.Group.from_mpi(comm)
    assert (group.rank, group.ranks) == (comm.rank, (2, 1) if tnt.get_rank() else (0,))
    assert tnt.allreduce(1, group=group) == comm.size


@on_ranks(2)
def test_the_default_group_is_the_jobs_channel():
    with tnt.Group() as world:
        world.timeout = 12.5
    assert tnt.allreduce(1, group=world if tnt.get_rank() else None) == 2
    assert tnt.Group().timeout == 12.5


@on_all_paths(2)
def test_close_finishes_open_requests(group):
    x = np.ones(500_000)
    request = tnt.TensorAllreducer(x, group).start(x)
    group.close()
    assert request.done()
    assert distinct(request.wait()) == {2}


def job_files():
    """The world group has one, and so has the transport of a job without MPI."""
    return 1 if state.current().membership.mpi else 2


@on_ranks(2, new_processes=True)
def test_groups_leave_nothing_behind():
    def held():
        segments = Path("/proc/self/maps").read_text().count("memfd:tntcomm")
        return len(list(Path("/proc/self/fd").iterdir())), segments

    tnt.barrier()
    before = held()
    for _ in range(50):
        tnt.Group([0, 1]).close()
        assert tnt.allreduce(1, group=tnt.Group([0, 1])) == 2
        refusing = tnt.Group([0, 1])
        with pytest.raises(TypeError):
            tnt.allreduce("text", group=refusing)
        tnt.barrier(group=refusing)
    del refusing
    tnt.Group([0, 1]).close()
    state.current().factory.spares.clear()
    assert held() == before
    assert before[1] == job_files()


@on_ranks(2, new_processes=True)
def test_a_named_segment_serves_where_the_nameless_one_cannot():
    with mock.patch("os.memfd_create", side_effect=PermissionError):
        assert tnt.allreduce(1, algorithm="shared") == 2
    lines = [x for x in Path("/proc/self/maps").read_text().splitlines() if "shm/tntcomm" in x]
    assert [line.endswith("(deleted)") for line in lines] == [True] * job_files()


@on_ranks(2)
def test_all_fall_back_if_one_lacks_shared_memory():
    tnt.init()
    failures = [mock.patch("os.posix_fallocate", side_effect=OSError(28, "No space left"))]
    failures.append(mock.patch.object(shm_segment, "attach", return_value=None))
    for failing_rank, failure in enumerate(failures):
        if tnt.get_rank() == failing_rank:
            with failure:
                group = tnt.Group([0, 1])
        else:
            group = tnt.Group([0, 1])
        with pytest.raises(ValueError, match="needs ranks that share memory"):
            tnt.allreduce(1, group=group, algorithm="shared")
        assert tnt.allreduce(1, group=group) == 2


def test_a_handle_that_leads_to_another_file_is_refused(tmp_path):
    (tmp_path / "other").write_bytes(bytes(4096))
    with shm_segment.export(shm_segment.FILE_MAKERS[0], 4096, 4096) as handle:
        assert shm_segment.attach(handle).length == 4096
        assert (
            shm_segment.attach(handle.split()[0] + b" " + os.fsencode(tmp_path / "other")) is None
        )


def test_several_hosts(monkeypatch):
    require_mpich()
    monkeypatch.setenv("MPIR_CVAR_NUM_CLIQUES", "2")
    monkeypatch.setenv("TNTCOMM_ALGORITHM", "shared")

    def job():
        rank = tnt.get_rank()
        host = tnt.Group().split(rank % 2)
        assert tnt.allreduce(1, group=host, algorithm="shared") == tnt.get_local_size()
        for length in (1, 10_000, 1_000_000):
            assert distinct(tnt.allreduce(np.full(length, rank))) == {10}
            assert distinct(tnt.broadcast(np.full(length, rank), 3)) == {3}
        return tnt.get_local_rank(), tnt.get_local_size()

    assert testing.run(job, 5) == [(0, 3), (0, 2), (1, 3), (1, 2), (2, 3)]


@on_ranks(2)
def test_a_split_pairs_with_no_other_call():
    with pytest.raises(tnt.MismatchError, match=r"rank 0: split\(\)"):
        tnt.allgather(np.zeros((1, 4), np.int64)) if tnt.get_rank() else tnt.Group().split(0)
    with pytest.raises(TypeError if tnt.get_rank() else tnt.MismatchError, match="color and key"):
        tnt.Group().split([0, "red"][tnt.get_rank()])
    assert tnt.Group().split(0).size == 2


@on_ranks(2)
def test_two_threads_that_open_the_same_group_at_once_are_refused():
    with concurrent.futures.ThreadPoolExecutor() as threads:
        if tnt.get_rank() == 0:
            first = threads.submit(tnt.Group, [0, 1])
            wait_until(lambda: state.current().factory._openings)
            second = threads.submit(tnt.Group, [0, 1])
            wait_until(lambda: len(state.current().factory._openings) == 2)
        tnt.barrier()
        for opening in (
            [lambda: tnt.Group([0, 1])] * 2 if tnt.get_rank() else [first.result, second.result]
        ):
            with pytest.raises(tnt.MismatchError, match=r"two threads opened .* at once on rank 0"):
                opening()
    assert tnt.allreduce(1, group=tnt.Group([0, 1])) == 2
