"""No group takes another's messages, though MPI has the fewest tags that its standard allows."""

import concurrent.futures
import contextlib
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from few_tags import BLOCKS, await_drained, start_with_few_tags
from jobs import allocated_mib, distinct, needs_mpi, on_ranks, wait_until

import tntcomm as tnt
from tntcomm import _core
from tntcomm._runtime import state, tag_lease


def in_threads(function, arguments):
    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, range(len(arguments)), arguments))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["shared", "mpi"])
@on_ranks(2, 120)
def test_threads_that_split_again_and_again_pair_with_themselves(path):
    start_with_few_tags(path)

    def split(number, parent):
        for _ in range(400):
            with parent.split(0) as group:
                assert tnt.allgather(number, group=group).tolist() == [number] * 2

    in_threads(split, [tnt.Group([0, 1]) for _ in range(4)])
    await_drained()


@needs_mpi
@on_ranks(2)
def test_groups_that_draw_the_same_creation_tag_all_open_and_stay_apart():
    start_with_few_tags()
    draws = type(
        "Draws", (tag_lease.random.Random,), {"random": lambda own: own.getrandbits(4) / 16}
    )

    def split(number, parent):
        for _ in range(15):
            with parent.split(0) as group:
                total = tnt.allreduce(number, group=group, algorithm="mpi")
                assert total == 2 * number

    with mock.patch.object(tag_lease.random, "Random", draws):
        in_threads(split, [tnt.Group([0, 1]) for _ in range(4)])


@needs_mpi
@on_ranks(2)
def test_a_group_without_a_creation_tag_refuses_only_mpis_own_collectives():
    start_with_few_tags()
    with mock.patch.object(tag_lease.random.Random, "random", return_value=0.5):
        first, second = tnt.Group([0, 1]), tnt.Group([0, 1])
    assert tnt.allreduce(1, group=first, algorithm="mpi") == 2
    with pytest.raises(ValueError, match="found no MPI tag in common"):
        tnt.allreduce(1, group=second, algorithm="mpi")
    assert tnt.allreduce(1, group=second, algorithm="ring") == 2


@needs_mpi
@on_ranks(2)
def test_threads_open_groups_from_their_own_mpi_communicators():
    from mpi4py import MPI

    def open_from(number, comm):
        time.sleep(0.1 * ((number + comm.rank) % 2))
        return tnt.allgather(number, group=tnt.Group.from_mpi(comm)).tolist()

    tnt.init()
    assert in_threads(open_from, [MPI.COMM_WORLD.Dup() for _ in range(2)]) == [[0, 0], [1, 1]]


def leave_early(group):
    if group.rank == 1:
        with pytest.raises(tnt.PeerLostError):
            tnt.allreduce(np.array([1_000_000]), group=group)


def fail_half_way(start):
    """Rank 1 sends its data, and rank 0 gives up as soon as the first of it has come."""

    def fail(group):
        x = np.full(2 << 20, 1_000_000 * group.rank)
        with contextlib.suppress(InterruptedError, tnt.PeerLostError), group:
            request = start(x, group)
            if group.rank == 1:
                request.wait()
            else:
                wait_until(lambda: x[0])
                raise InterruptedError

    return fail


def broadcast_by(algorithm):
    return lambda x, group: tnt.TensorBroadcaster(x, 1, group, algorithm=algorithm).start(x, x)


def message(x, group):
    if group.rank == 1:
        return tnt.start_send(x, 0, group=group)
    return tnt.start_recv(1, out=x, group=group)


FAILURES = [leave_early, *map(fail_half_way, [broadcast_by("ring"), broadcast_by("tree"), message])]


def check_healthy_group():
    with tnt.Group([0, 1]) as group:
        assert tnt.allreduce(np.array([1]), group=group) == 2
        x = np.ones(600_000, int)
        assert distinct(tnt.allreduce(x, group=group, algorithm="ring")) == {2}
        assert distinct(tnt.sendrecv(x, 1 - group.rank, 1 - group.rank, group=group)) == {1}


@on_ranks(2, 120)
def test_a_failed_groups_messages_reach_no_later_group():
    start_with_few_tags("mpi")
    for fail in FAILURES * 5:
        with tnt.Group([0, 1]) as group:
            fail(group)
        check_healthy_group()
        await_drained()
        check_healthy_group()  # on the very block that the failed group had


@on_ranks(2)
def test_a_block_is_not_reused_while_a_member_may_still_send_on_it():
    start_with_few_tags("mpi")
    old = tnt.Group([0, 1])
    if old.rank == 0:
        old.close()
    with tnt.Group([0, 1]) as new:
        leave_early(old)
        assert tnt.allreduce(np.array([1]), group=new) == 2
    await_drained()


@on_ranks(2)
def test_a_rank_whose_opening_fails_retires_the_block_that_its_peer_sends_on():
    start_with_few_tags("mpi")

    def open_only_setups(name, ranks, rank, blocks, *others):
        if blocks:
            raise MemoryError
        return _core.Communicator(name, ranks, rank, blocks, *others)

    if tnt.get_rank() == 0:
        failure = mock.patch("tntcomm._runtime.comm_factory.Communicator", open_only_setups)
        with failure, pytest.raises(MemoryError):
            tnt.Group([0, 1])
    else:
        with tnt.Group([0, 1]) as group:
            group.timeout = 0.5
            with pytest.raises(tnt.CommError):
                broadcast_by("ring")(np.full(600_000, 1_000_000), group).wait()
    check_healthy_group()
    await_drained(retired=int(tnt.get_rank() == 0))


@needs_mpi
@on_ranks(2)
def test_a_strangers_agreement_is_dropped():
    """It stands for that of a group which opened on rank 1, while its opening failed on rank 0."""
    start_with_few_tags("mpi")
    worlds_agreement_tag = 21 + 16
    if tnt.get_rank() == 1:
        state.current().membership.comm.Send(np.arange(6), 0, worlds_agreement_tag)
    assert [tnt.allreduce(np.array([n])) for n in (1, 2)] == [2, 4]


@on_ranks(2)
def test_all_blocks_may_be_used_and_come_back():
    start_with_few_tags("mpi")
    groups = [tnt.Group([0, 1]) for _ in range(BLOCKS - 1)]
    with pytest.raises(
        ValueError, match="limit of 1,169 open groups has been reached on ranks 0-1"
    ):
        tnt.Group([0, 1])
    time.sleep(0.3 * tnt.get_rank())
    groups[-1].close()
    assert tnt.allreduce(1, group=tnt.Group([0, 1])) == 2


@on_ranks(2, 120)
def test_handled_failures_leave_no_memory():
    start_with_few_tags("mpi")
    check_healthy_group()
    before = allocated_mib()
    for fail in [*FAILURES * 10, fail_half_way(broadcast_by("auto"))]:
        with tnt.Group([0, 1]) as group:
            fail(group)
    await_drained()
    assert allocated_mib() - before < 8


@on_ranks(2)
def test_a_failed_calls_arrays_are_let_go():
    start_with_few_tags("mpi")
    group, x = tnt.Group([0, 1]), np.ones(2 << 20)
    array = weakref.ref(x)
    if group.rank == 1:
        group.timeout = 0.1
        with pytest.raises(tnt.CommTimeoutError):
            tnt.allreduce(x, group=group)
    del x
    tnt.barrier()
    group.close()
    await_drained()
    allocated_mib()
    assert array() is None
