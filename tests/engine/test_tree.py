"""Groups of more than 8 ranks on a host, whose steps go through a tree."""

import functools
from unittest import mock

import ml_dtypes
import numpy as np
import properties
import pytest
import shared_jobs
import values
from hypothesis import strategies as st
from jobs import distinct, open_group
from properties import EXAMPLES, check_property

import tntcomm as tnt
from tntcomm import testing

pytestmark = [pytest.mark.slow, pytest.mark.no_mpi]

EXHAUSTIVE = pytest.mark.exhaustive


def with_own_cores(path, preferred=None):
    """Its ranks wait at their own nodes of the tree, as they would with a core each."""
    return open_group(path, preferred=preferred, oversubscribed=False)


def in_fours(arrays):
    while len(arrays) > 1:
        arrays = [functools.reduce(np.add, arrays[i : i + 4]) for i in range(0, len(arrays), 4)]
    return arrays[0]


def check_results(examples):
    routes = [("shared", "auto")] * 3 + [("shared", "shared"), ("interleaved", "auto")]
    with mock.patch.object(properties, "group_on", functools.cache(with_own_cores)):
        for name in properties.PROPERTIES | properties.FURTHER_PROPERTIES:
            count = examples if "reduce" in name else examples // 4
            check_property(name, values.Holder(), count, st.sampled_from(routes))


def check_bits(groups):
    """They are the same whether or not ranks share cores."""
    rank, size = tnt.get_rank(), tnt.get_size()
    for length in (3, 2048, 2049):
        inputs = list(np.random.default_rng(0).normal(size=(size, length)).astype(np.float32))
        in_rank_order = functools.reduce(np.add, inputs)
        usual = in_fours(inputs) if length <= 2048 else in_rank_order
        assert length != 2048 or not np.array_equal(usual, in_rank_order)
        for group in groups:
            x = inputs[rank]
            assert np.array_equal(tnt.allreduce(x, group=group), usual)
            assert np.array_equal(tnt.allreduce(x, "mean", group=group), usual / size)
            own = tnt.reduce_scatter(x, group=group)
            assert np.array_equal(own, np.array_split(usual, size)[rank])
            for name in ("shared", "ordered"):
                assert np.array_equal(tnt.allreduce(x, group=group, algorithm=name), in_rank_order)


def check_that_16_bit_floats_round_once(group):
    rank, size = tnt.get_rank(), tnt.get_size()
    for dtype, compression in ((np.float16, "fp16"), (ml_dtypes.bfloat16, "bf16")):
        inputs = np.random.default_rng(1).normal(size=(size, 999)).astype(dtype)
        total = in_fours(list(inputs.astype(np.float32)))
        x = [np.int8(1), inputs[rank], np.full(2, 60000, dtype)]
        count, got, _ = tnt.allreduce(x, group=group)
        assert (count, got.tobytes()) == (size, total.astype(dtype).tobytes())
        _, got, large = tnt.allreduce(x, "mean", group=group)
        assert got.tobytes() == (total / size).astype(dtype).tobytes()
        assert np.array_equal(large, x[2])
        wide = inputs[rank].astype(np.float32)
        got = tnt.allreduce(wide * np.float32(1.0001), group=group, compression=compression)
        assert np.array_equal(got, total.astype(dtype).astype(np.float32))


def check_mismatches(groups):
    rank, size = tnt.get_rank(), tnt.get_size()
    for group in groups:
        for odd_one, length in ((0, 5), (5, 100_000), (size - 1, 3)):
            out = np.zeros(length if rank == odd_one else 4)
            with pytest.raises(tnt.MismatchError, match=rf"rank {odd_one}: .*float64\[{length}\]"):
                tnt.allreduce(out + 1, out=out, group=group)
            assert not out.any()


def check_missing_ranks():
    """Ranks that would lead their nodes are among them, and no rank is blamed for their sake."""
    missing, group = (0, 4, tnt.get_size() - 1), with_own_cores("shared")
    group.timeout = 1 + tnt.get_size() / 16
    tnt.barrier()
    if tnt.get_rank() not in missing:
        with pytest.raises(tnt.CommTimeoutError, match=rf"^ranks 0, 4, {missing[2]} "):
            tnt.allreduce(1.0, group=group)
    tnt.barrier()


@pytest.mark.parametrize(
    "ranks", [9, pytest.param(17, marks=EXHAUSTIVE), pytest.param(64, marks=EXHAUSTIVE)]
)
def test_the_tree(ranks):
    def job():
        groups = [with_own_cores("shared"), open_group("shared", oversubscribed=True)]
        check_bits(groups)
        check_that_16_bit_floats_round_once(groups[0])
        check_mismatches([*groups, with_own_cores("blocks")])
        check_results(max(3 * EXAMPLES // ranks, 8))
        check_missing_ranks()

    shared_jobs.run(job, ranks, timeout=max(8 * EXAMPLES, 240))


def test_a_large_host_merges_its_agreement_with_other_hosts_in_a_tree():
    def job():
        rank, ranks, group = tnt.get_rank(), np.arange(11), with_own_cores("blocks")
        tnt.barrier(group=group)
        assert tnt.allreduce(np.float16(rank), "mean", group=group) == 5
        assert tnt.allgather(rank, group=group).tolist() == ranks.tolist()
        assert tnt.scan(rank, group=group) == sum(range(rank + 1))
        assert tnt.broadcast("text" if rank == 10 else None, 10, group=group) == "text"
        assert tnt.alltoall(11 * rank + ranks, group=group)[0].tolist() == list(11 * ranks + rank)
        assert distinct(tnt.allreduce(np.ones(300_000), group=group)) == {11}
        check_mismatches([group])

    def on_two_hosts():
        with mock.patch.dict("jobs.PLACEMENTS", blocks=lambda rank: rank > 0):
            job()

    testing.run(on_two_hosts, 11, timeout=120)
