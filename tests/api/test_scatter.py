"""The arguments of scatter. Its results for any value are in test_properties.py."""

import numpy as np
import pytest
from jobs import on_all_paths

import tntcomm as tnt

GRID = np.arange(24.0).reshape(6, 4)


@on_all_paths(3)
def test_a_receivers_out_is_filled_or_left_alone(group):
    x = None if group.rank else GRID
    for splits, own in ((None, np.split(GRID, 3)), ([1, 5, 0], np.split(GRID, [1, 6]))):
        out = np.zeros_like(own[group.rank])
        assert tnt.scatter(x, splits=splits, out=out, group=group) is out
        assert np.array_equal(out, own[group.rank])
    for wrong in (np.zeros((4, 2)), np.zeros((2, 4), np.int64), np.zeros((3, 4))):
        if group.rank == 1:
            with pytest.raises(ValueError, match=r"^out is .*, but the result is float64\[2, 4\]"):
                tnt.scatter(x, out=wrong, group=group)
            assert not wrong.any()
        else:
            assert np.array_equal(tnt.scatter(x, group=group), np.split(GRID, 3)[group.rank])


@on_all_paths(2)
def test_what_the_root_refuses_raises_on_every_rank(group):
    for arguments, message in [
        ({"splits": [1, 2]}, "splits add up to 3, but x has 6 rows"),
        ({"splits": [6]}, "a count for each of 2 ranks"),
        ({"axis": 1, "splits": [3, 3]}, "splits add up to 6, but x has 4 rows"),
        ({"axis": 2}, "x has 2 dimensions, so no axis 2"),
        ({"out": np.zeros((2, 4))}, r"the result is float64\[3, 4\]"),
    ]:
        with pytest.raises(tnt.MismatchError if group.rank else ValueError, match=message):
            tnt.scatter(None if group.rank else GRID, group=group, **(arguments, {})[group.rank])
    with pytest.raises(tnt.MismatchError, match="axis"):
        tnt.scatter(GRID, axis=group.rank, group=group)
    with pytest.raises(tnt.MismatchError, match=r"float64\[6, 3\], on axis 1"):
        tnt.scatter(GRID[:, group.rank :], axis=1, group=group)
    piece = tnt.scatter(None if group.rank else GRID, axis=1 - group.rank, group=group)
    assert np.array_equal(piece, np.split(GRID, 2, axis=1)[group.rank])
