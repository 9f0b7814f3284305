"""What sets the algorithms apart: their bits, their routes and their limits."""

import functools
import itertools
import sys

import ml_dtypes
import numpy as np
import pytest
import values
from jobs import ROOT, algorithms, all_paths, needs_mpi, on_all_paths, on_ranks, open_group

import tntcomm as tnt
from tntcomm import _algorithms
from tntcomm._algorithms import cost
from tntcomm._names import OPS


def rough(rank, length, dtype):
    """Numbers whose sum depends on the order of adding."""
    random = np.random.default_rng([rank, length])
    return (random.normal(size=length) * 10.0 ** random.integers(-3, 3, length)).astype(dtype)


def left_to_right(size, length, dtype):
    wide = np.float32 if np.dtype(dtype).itemsize == 2 else dtype
    arrays = [rough(rank, length, dtype).astype(wide) for rank in range(size)]
    return functools.reduce(np.add, arrays).astype(dtype)


@on_ranks(5)
def test_ordered_is_numpys_left_to_right_sum_whatever_the_size_fusion_or_placement():
    rank, size = tnt.get_rank(), tnt.get_size()
    dtypes = (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
    cases = list(itertools.product((1, 7, 3000, 400_001), dtypes))
    inputs = [rough(rank, *case) for case in cases]
    expected = [left_to_right(size, *case) for case in cases]
    for path in all_paths():
        group = open_group(path, preferred="ordered")
        alone = [tnt.allreduce(x, group=group, algorithm="ordered") for x in inputs]
        at_root = tnt.reduce(inputs, root=3, group=group) or expected
        for results in (alone, tnt.allreduce(inputs, group=group), at_root):
            assert [each.tobytes() for each in results] == [each.tobytes() for each in expected]
        for share, whole in zip(tnt.reduce_scatter(inputs, group=group), expected, strict=True):
            assert share.tobytes() == np.array_split(whole, size)[rank].tobytes()
    assert not np.array_equal(tnt.allreduce(inputs[-4], algorithm="ring"), expected[-4])


@pytest.mark.slow
@on_ranks(7)
def test_values_of_many_windows_cross_unequal_hosts():
    rank, ramp = tnt.get_rank(), np.arange(2_500_003, dtype=np.float32) % 251
    for path in ("blocks", "interleaved"):
        # In this order no host's first rank in the group is its first in the job.
        group = open_group(path, range(6, -1, -1))
        x = {"a": ramp * rank, "b": ramp[:1001].astype(np.int8), "c": np.float16(60000)}
        mean = tnt.allreduce(x, "mean", group=group, algorithm="hierarchical")
        assert np.array_equal(mean["a"], ramp * 3)
        assert (np.array_equal(mean["b"], x["b"]), mean["c"]) == (True, 60000)
        own = ramp * rank
        tnt.allreduce(own, out=own, group=group, compression="fp16")
        np.testing.assert_allclose(own, ramp * 21, 2e-3)
        assert np.array_equal(tnt.broadcast(x, 3, group=group)["a"], ramp * 3)
        joined = tnt.allgather([ramp[: 100_000 * rank], rank], group=group)
        assert np.array_equal(joined[0], np.concatenate([ramp[: 100_000 * r] for r in group.ranks]))
        rows = tnt.reduce_scatter(x["a"], "mean", group=group)
        assert np.array_equal(rows, np.array_split(ramp * 3, 7)[group.rank])
        total = tnt.reduce(x["a"], root=2, group=group)
        assert total is None if group.rank != 2 else np.array_equal(total, ramp * 21)


@on_all_paths(5)
def test_partial_means_are_weighed_by_their_ranks(group):
    for algorithm, length in itertools.product(algorithms(group, "allreduce"), (3, 50_000)):
        x = np.full(length, 60000 * (group.rank == 1), np.float16)
        mean = tnt.allreduce(x, "mean", group=group, algorithm=algorithm)
        np.testing.assert_allclose(mean, 12000, 2e-3)


@needs_mpi
@on_ranks(3)
def test_mpis_own_is_right_or_refuses():
    group, refused = tnt.Group([2, 0, 1]), set()
    for dtype, op in itertools.product(values.NUMERIC, OPS):
        if dtype not in values.dtypes_for(op):
            continue
        leaf = values.Leaf(dtype, (1000,), 0)
        inputs = [np.nan_to_num(values.data(leaf, rank), posinf=1, neginf=1) for rank in range(3)]
        try:
            result = tnt.allreduce(inputs[group.rank], op, group=group, algorithm="mpi")
        except ValueError as error:
            refused.add(str(error))
        else:
            values.assert_same(result, values.reduced(inputs, op), values.tolerance(leaf, op, 3))
    true = np.uint8([2 << group.rank]).view(bool)  # any byte but 0 is true
    for op in ("bitand", "bitor", "bitxor"):
        assert tnt.allreduce(true, op, group=group, algorithm="mpi").tobytes() == b"\1"
    assert 'x travels as float16, for which MPI has no sound "sum"; use algorithm="auto"' in refused
    assert not any('"sum"' in each for each in refused if "32" in each or "64" in each)
    large = [np.full(5_000_000, group.rank, np.float32), np.int8(1), np.arange(3.0)]
    means = tnt.allreduce(large, "mean", group=group, algorithm="mpi")
    assert ((means[0] == 1).all(), means[1], means[2].tolist()) == (True, 1, [0, 1, 2])
    assert tnt.allgather(large[0], group=group, algorithm="mpi")[-1] == 2
    for lengths in ([20_011, 0, 10_005], [1, 200_000, 100_000]):
        own = np.full(lengths[group.rank], group.rank, np.float32)
        joined = tnt.allgather(own, group=group, algorithm="mpi")
        assert np.array_equal(joined, np.repeat(range(3), lengths))
    tnt.barrier(group=group, algorithm="mpi")


@on_ranks(3)
def test_a_named_algorithm_runs_or_raises_and_a_preferred_one_gives_way():
    for name in ("recursive_doubling", "halving_doubling", "ordered"):
        with pytest.raises(ValueError, match=f"'{name}' has no broadcast; use 'auto', 'shared'"):
            tnt.broadcast(1, algorithm=name)
        group = open_group("blocks", preferred=name)
        assert tnt.broadcast(group.rank, 1, group=group) == 1
        assert tnt.alltoall(np.arange(3), group=group)[0].tolist() == [group.rank] * 3
    with pytest.raises(ValueError, match="needs ranks that share memory"):
        tnt.barrier(group=group, algorithm="shared")
    group = open_group("shared", preferred="mpi")
    assert tnt.allreduce(np.full(2, 60000, np.float16), "mean", group=group)[0] == 60000
    for holder in range(3):
        assert np.isnan(tnt.allreduce(np.nan if group.rank == holder else 1.0, "max", group=group))


def test_auto_goes_from_few_rounds_to_little_traffic():
    for hosts in (8, 64):
        names = [name for _, name in _algorithms.choose("allreduce", range(hosts + 1))]
        assert names == ["recursive_doubling", "halving_doubling", "ring"]
        assert [name for _, name in _algorithms.choose("broadcast", range(hosts + 1))] == [
            "tree",
            "ring",
        ]


@pytest.mark.parametrize("size", [2, 3, 6, 7, 8, 13, 32, 50])
def test_a_few_ranks_show_the_cost_of_all(size):
    for collective, names in _algorithms.CANDIDATES.items():
        for name, length in itertools.product(names, (8, 1 << 20, 1 << 30)):
            build = _algorithms.find(name, collective)
            everyone = [cost.load(collective, {rank: build(rank, size, 0)}) for rank in range(size)]
            few = _algorithms.loads(collective, name, range(size + 1))
            seconds = [cost.seconds(loads, length, cost.Network()) for loads in (few, everyone)]
            assert seconds[0] >= 0.7 * seconds[1], (collective, name, length)


def count_calls(function):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("collective", _algorithms.CANDIDATES)
def test_planning_grows_no_faster_than_the_rank_count(collective):
    def work(size):
        _algorithms.choose.cache_clear()
        return count_calls(lambda: _algorithms.plan(collective, "auto", 0, size, 0))

    assert work(2048) <= 8.5 * work(256)


@pytest.mark.exhaustive
def test_the_manuals_predictions_are_current(capsys):
    import predict

    predict.main()
    assert capsys.readouterr().out in (ROOT / "docs" / "algorithms.md").read_text()
