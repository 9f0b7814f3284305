"""`out=` in the collectives whose results have another length than their inputs, or one root."""

import numpy as np
import pytest
from jobs import on_all_paths, on_ranks
from numpy.testing import assert_array_equal

import tntcomm as tnt


def assert_refused_by(culprit, group, call, out, own_words, others_words):
    """The call fails on every rank, touches no output, and leaves the group in step."""
    error, words = (
        (ValueError, own_words) if group.rank == culprit else (tnt.MismatchError, others_words)
    )
    with pytest.raises(error, match=words):
        call()
    assert not any(array.any() for array in out.values())
    assert tnt.allreduce(1, group=group) == group.size


@on_all_paths(3)
def test_an_out_of_the_wrong_length_fails_on_every_rank(group):
    x = {"a": np.ones(6), "b": np.ones((6, 2))}
    cases = [
        (tnt.gather, {"root": 1}, 18),
        (tnt.alltoall, {}, 6),
        (tnt.alltoall, {"splits": [1, 2, 3]}, 3 * (group.rank + 1)),
    ]
    for collective, options, rows in cases:
        for excess in (1, -1):
            out = {"a": np.zeros(rows), "b": np.zeros((rows + excess * (group.rank == 1), 2))}
            needed = 18 if collective is tnt.gather else 6
            assert_refused_by(
                1,
                group,
                lambda: collective(x, out=out, group=group, **options),  # noqa: B023
                out,
                rf"out\['b'\] has length {needed + excess} on the axis, but .* has {needed}",
                rf"rank 1 refused .*out\['b'\] does not have the result's length, {needed}\.",
            )

    out = {"a": np.zeros(2), "b": np.zeros((6 if group.rank == 1 else 2, 2))}
    words = r"out\['b'\] is float64\[6, 2\], but the result is float64\[2, 2\]"
    assert_refused_by(
        1, group, lambda: tnt.reduce_scatter(x, out=out, group=group), out, words, words
    )


@on_all_paths(2)
def test_an_out_may_lie_within_the_input(group):
    for rows in (2, 300_000):
        both = np.arange(2.0 * rows) + np.array([[0], [10**6]])
        own = slice(group.rank * rows, (group.rank + 1) * rows)

        x = both[group.rank].copy()
        assert tnt.alltoall(x, out=x, group=group)[0] is x
        assert_array_equal(x, both[:, own].ravel())

        x = both[group.rank].copy()
        tnt.reduce_scatter(x, out=x[:rows], group=group)
        assert_array_equal(x[:rows], both.sum(0)[own])

        whole = np.tile(both[group.rank], 2)
        tnt.gather(whole[: 2 * rows], root=1, out=whole, group=group)
        assert_array_equal(whole, both.ravel() if group.rank else np.tile(both[0], 2))

        x = both[group.rank].copy()
        tnt.reduce(x, root=1, out=x, group=group)
        assert_array_equal(x, both.sum(0) if group.rank else both[0])


@on_ranks(2)
def test_only_the_roots_out_counts():
    for collective in (tnt.reduce, tnt.gather):
        result = collective(np.ones(0), out="anything" if tnt.get_rank() else np.zeros(0))
        assert (result is None) == (tnt.get_rank() == 1)


@on_ranks(2)
def test_ranks_that_gather_on_different_axes_are_told():
    with pytest.raises(tnt.MismatchError, match=r"(?s)on axis 0.*on axis 1"):
        tnt.gather(np.ones((2, 2)), axis=tnt.get_rank())
