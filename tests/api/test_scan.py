import numpy as np
import pytest
import values
from jobs import on_all_paths, on_ranks

import tntcomm as tnt
from tntcomm._names import OPS


@on_all_paths(3)
def test_floats_have_the_bits_of_numpys_cumulative_sum(group):
    for length in (1, 1000, 300_007):
        everyones = np.random.default_rng(length).normal(size=(3, length)).astype(np.float32)
        sums, x = np.cumsum([0 * everyones[0], *everyones], axis=0), everyones[group.rank]
        assert tnt.scan(x, group=group).tobytes() == sums[group.rank + 1].tobytes()
        assert tnt.scan(x, exclusive=True, out=x, group=group) is x
        np.testing.assert_array_equal(x, sums[group.rank])


@on_all_paths(2)
def test_rank_0_gets_an_identity_that_changes_no_value(group):
    for op in sorted(set(OPS) - {"mean"}):
        leaves = [values.Leaf(dtype, (70,), 0) for dtype in values.dtypes_for(op)]
        x = [np.nan_to_num(values.data(leaf, 0), posinf=1, neginf=1) for leaf in leaves]
        for own, got in zip(x, tnt.scan(x, op, exclusive=True, group=group), strict=True):
            alone = values.reduced([own], op)
            values.assert_same(got, alone if group.rank else values.identity(own, op))
            values.assert_same(values.reduced([got, own], op) if not group.rank else got, alone)


@on_ranks(3)
def test_offsets_of_numbers_and_an_exclusive_mean():
    rank = tnt.get_rank()
    assert tnt.scan(rank + 2, exclusive=True) == [0, 2, 5][rank]
    assert tnt.scan({"n": rank}, "mean") == {"n": rank / 2}
    with pytest.raises(tnt.MismatchError if rank else ValueError, match='scan has no "mean"'):
        tnt.scan(1.0, "mean", exclusive=rank == 0)
    with pytest.raises(tnt.MismatchError, match=r"(?s)0: +scan\(sum, exclusive=True\).*1-2: "):
        tnt.scan(1.0, exclusive=rank == 0)
    assert tnt.scan(1) == rank + 1
