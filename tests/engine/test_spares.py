"""A new group takes over a closed one's segment, and none of its data."""

import contextlib
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from jobs import distinct, on_ranks

import tntcomm as tnt
from tntcomm._runtime.spares import MOST_SPARES
from tntcomm._transport import shm_segment


def counting_mappings():
    return mock.patch.object(shm_segment, "attach", wraps=shm_segment.attach)


def use(group, number):
    """Every element shows which group it belongs to."""
    right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    for length in (1, 1000, 50_000):
        x = np.full(length, number)
        assert distinct(tnt.allreduce(x, group=group)) == {number * group.size}
        assert distinct(tnt.sendrecv(x + right, right, left, group=group)) == {number + group.rank}


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(9, marks=pytest.mark.slow)])
def test_later_groups_of_the_same_ranks_map_nothing_and_get_no_unreceived_message(ranks):
    @on_ranks(ranks, new_processes=True)
    def job():
        logging.getLogger("tntcomm").disabled = True
        rank = tnt.get_rank()
        with counting_mappings() as attach:
            for number in range(12):
                if number % 3:
                    group = tnt.Group().split(number, key=(rank * (-1) ** number))
                else:
                    group = tnt.Group(np.roll(range(ranks), number))
                with group:
                    use(group, number)
                    for length in (1, 1000):
                        tnt.send(np.full(length, -1), (group.rank + 1) % ranks, group=group)
                    tnt.barrier(group=group)
        assert attach.call_count == 1

    job()


@on_ranks(2, new_processes=True)
def test_a_segment_is_not_reused_while_a_member_has_it_open_or_after_a_failure():
    rank, world = tnt.get_rank(), tnt.Group()
    with counting_mappings() as attach:
        first = world.split(0)
        if rank == 0:
            tnt.send(5, 1, group=first)
            first.close()
        with world.split(0) as second:
            use(second, 1)
            assert rank == 0 or tnt.recv(0, group=first) == 5
            if rank == 0:
                second.timeout = 0.1
                with pytest.raises(tnt.CommTimeoutError):
                    tnt.allreduce(np.full(9, -1), group=second)
            tnt.barrier()
        with world.split(0) as third:
            use(third, 2)
            assert attach.call_count == 3
            first.close()
            use(world.split(0), 3)
            assert attach.call_count == 3


@on_ranks(3, new_processes=True)
def test_a_refused_split_and_changing_members_leave_later_splits_right():
    rank, world = tnt.get_rank(), tnt.Group()
    for number in range(30):
        if number % 7 == 3:
            with pytest.raises((TypeError, tnt.MismatchError)):
                world.split("red" if rank == number % 3 else 0)
        color = [0, None, 1][number % 3] if rank == number // 3 % 3 else 0
        with world.split(color) or contextlib.nullcontext() as group:
            if group:
                use(group, number)


@on_ranks(2, new_processes=True)
def test_few_segments_are_kept_and_finalize_frees_them():
    def count_segments():
        return Path("/proc/self/maps").read_text().count("memfd:tntcomm")

    tnt.barrier()
    before = count_segments()
    for group in [tnt.Group().split(0) for _ in range(3 * MOST_SPARES)]:
        group.close()
    assert count_segments() == before + MOST_SPARES
    tnt.finalize()
    assert count_segments() < before
