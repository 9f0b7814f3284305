import ctypes
import ctypes.util
import functools
import hashlib
import itertools
import platform
import random
import time

import ml_dtypes
import numpy as np
import pytest
import shared_rank
from jobs import PATHS, algorithms, on_all_paths, on_ranks, open_group

import tntcomm as tnt
from tntcomm import testing


@shared_rank.cache_in_test
def _draw(rank, length):
    return np.random.default_rng(rank).normal(size=length)


def noise(rank, length, dtype=np.float32):
    return _draw(rank, length).astype(dtype)


@on_ranks(3)
def test_bfloat16_is_rounded_once():
    for length in (1, 100_000):
        x = np.full(length, [256, 1, 1][tnt.get_rank()], ml_dtypes.bfloat16)
        assert (tnt.allreduce(x) == 258).all()


@on_all_paths(5)
def test_the_mean_of_finite_float16_is_finite(group):
    for algorithm in algorithms(group):
        for value in (60000, 65504, 6e-8):
            for length in (1, 50_000):
                x = np.full(length, value, np.float16)
                mean = tnt.allreduce(x, "mean", group=group, algorithm=algorithm)
                np.testing.assert_array_equal(mean, x)
        mean = tnt.allreduce(
            np.float16(1000 * 2**group.rank), "mean", group=group, algorithm=algorithm
        )
        assert mean == pytest.approx(6200, rel=2e-3)


@on_ranks(4)
def test_shared_adds_in_rank_order():
    for length in (5, 3000, 1_000_003, 3_000_001):
        expected = functools.reduce(np.add, [noise(rank, length) for rank in range(4)])
        assert tnt.allreduce(noise(tnt.get_rank(), length)).tobytes() == expected.tobytes()


@pytest.mark.exhaustive
def test_every_rank_and_run_gets_the_same_bits():
    def digest():
        bits = hashlib.sha256()
        for group in map(open_group, PATHS):
            for algorithm in algorithms(group):
                for length in (7, 300_000):
                    x = [noise(group.rank, length), noise(group.rank, length, np.float16)]
                    x[0][:2] = [np.nan, -np.nan, np.inf][group.rank], [0.0, -0.0, 0.0][group.rank]
                    for op in ("sum", "min"):
                        time.sleep(random.random() / 200)
                        for leaf in tnt.allreduce(x, op, group=group, algorithm=algorithm):
                            bits.update(leaf.tobytes())
        return bits.hexdigest()

    assert len({bits for _ in range(5) for bits in testing.run(digest, 3)}) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86's rounding constant")
@on_ranks(2)
def test_a_ranks_rounding_mode_does_not_change_the_bits():
    x, expected = noise(tnt.get_rank(), 100), noise(0, 100) + noise(1, 100)
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800
    shared_rank.spoil()
    libm.fesetround(upward * tnt.get_rank())
    assert tnt.allreduce(x).tobytes() == expected.tobytes()
    assert ((noise(0, 100) + noise(1, 100)) == expected).all() == (tnt.get_rank() == 0)


@on_all_paths(2)
def test_python_numbers_keep_their_type(group):
    first = group.rank == 0

    def check(x, op, expected):
        assert repr(tnt.allreduce(x, op, group=group)) == repr(expected)

    check([1, 0.5, 1j], "sum", [2, 1.0, 2j])
    check([group.rank, first], tnt.ReductionOp.MEAN, [0.5, 0.5])
    check([first, 7, 0.0], "or", [True, 1, 0.0])
    check([first, 7, 2.5], "and", [False, 1, 1.0])
    check(-(2**62), "sum", -(2**63))
    check(0.5 if first else np.float64(0.5), "sum", 1.0 if first else np.float64(1))
    check(float("nan") if first else 1.0, "max", float("nan"))
    check(np.int8(100), "sum", np.int8(-56))


@on_all_paths(3)
def test_compression(group):
    narrow_types = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
    for algorithm, (compression, narrow), length in itertools.product(
        algorithms(group), narrow_types.items(), (3, 700_001)
    ):
        options = {"group": group, "algorithm": algorithm, "compression": compression}
        x = [noise(group.rank, length), np.array([2**40 + 1]), noise(group.rank, 1001, np.float64)]
        before = x[0].copy()
        result = tnt.allreduce(x, "mean", **options)
        assert [leaf.dtype for leaf in result] == [np.float32, np.float64, np.float64]
        assert result[1] == 2**40 + 1
        np.testing.assert_array_equal(x[0], before)
        for leaf in (result[0], result[2]):
            sent = [noise(rank, leaf.size).astype(narrow).astype(np.float32) for rank in range(3)]
            tolerance = 4 * float(ml_dtypes.finfo(narrow).eps)
            np.testing.assert_allclose(leaf, sum(sent) / 3, rtol=0, atol=tolerance)
            np.testing.assert_array_equal(leaf.astype(narrow).astype(leaf.dtype), leaf)
            np.testing.assert_array_equal(tnt.broadcast(leaf), leaf)
        np.testing.assert_array_equal(
            tnt.allreduce(x, "mean", out=[x[0], result[1], x[2]], **options)[0], result[0]
        )
    assert tnt.allreduce(70000.0, "mean", group=group, compression="fp16") == np.inf
    with pytest.raises(tnt.MismatchError, match=r"rank 0: +allreduce\(sum, compression='bf16'\)"):
        tnt.allreduce(np.ones(2), group=group, compression=None if group.rank else "bf16")


@on_ranks(3)
def test_bitwise_ops_take_integers_and_bools_alone():
    own = {"flags": np.int8([-128, 6, 1 << tnt.get_rank()]), "seen": tnt.get_rank() > 0}
    for op, flags, seen in [
        ("bitand", [-128, 6, 0], False),
        ("bitor", [-128, 6, 7], True),
        (tnt.ReductionOp.BITXOR, [-128, 6, 7], False),
    ]:
        result = tnt.allreduce(own, op)
        assert (result["flags"].tolist(), result["seen"]) == (flags, seen)
    with pytest.raises(TypeError, match='x is float64, but "bitor" needs integers or bools'):
        tnt.allreduce(np.ones(2), "bitor")
