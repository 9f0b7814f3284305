"""Leaves of `out` that are one place, or that interleave."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import algorithms, distinct, on_all_paths, on_ranks
from numpy.testing import assert_array_equal

import tntcomm as tnt

ONE_PLACE = r"out\[0\].* and out\[1\].* are one place on this rank, but their results differ"


def calls_with_out(group):
    """Yield each call, and what it makes of an array that both ranks pass."""
    other = 1 - group.rank

    def receive(x, out):
        request = tnt.start_recv(other, out=out, group=group)
        tnt.send(x, other, group=group)
        return request.wait()

    yield lambda x, out: tnt.allreduce(x, out=out, group=group), lambda x: 2 * x
    yield lambda x, out: tnt.TensorAllreducer(x, group).start(x, out).wait(), lambda x: 2 * x
    yield lambda x, out: tnt.broadcast(x, out=out, group=group), lambda x: x
    yield lambda x, out: tnt.sendrecv(x, other, other, out=out, group=group), lambda x: x
    yield receive, lambda x: x
    yield lambda x, out: tnt.allgather(x, -1, out=out, group=group), lambda x: np.hstack([x, x])


@on_all_paths(2)
def test_tied_arrays_take_equal_results_and_refuse_others(group):
    x = np.arange(6.0).reshape(2, 3)
    for (call, expect), order in itertools.product(calls_with_out(group), "CF"):
        tied, apart = (np.zeros(expect(x).shape, order=order) for _ in range(2))
        out = [tied, tied[...] if group.rank else apart]
        assert call([x, x], out) is out
        assert_array_equal(out, [expect(x)] * 2)
        with pytest.raises(ValueError, match=ONE_PLACE) as caught:
            call([x + 1, np.nextafter(x + 1, 0)], [tied, tied])
        assert_array_equal(tied, expect(x))
        if "The message from" in str(getattr(caught.value, "__notes__", "")):
            assert_array_equal(tnt.recv(1 - group.rank, group=group)[0], x + 1)


@on_all_paths(2)
def test_tied_arrays_in_place(group):
    for algorithm, step in itertools.product(algorithms(group), (1, 2)):
        options = {"group": group, "algorithm": algorithm}
        weights = np.full(200_000, group.rank + 1.0)[::step]
        weights[0] = np.nan
        state = {"embedding": weights, "bias": np.ones(2), "head": weights[:], "steps": 1}
        tnt.broadcast(state, 1, out=state, **options)
        tnt.allreduce(state, out=state, **options)
        assert (set(weights[1:]), set(state["bias"]), state["steps"]) == ({4}, {2}, 2)

    weights[:] = group.rank
    tnt.sendrecv(state, 1 - group.rank, 1 - group.rank, out=state, group=group)
    assert distinct(weights) == {1 - group.rank}

    state = [weights, weights] if group.rank else [np.ones(100_000), weights * 5]
    if group.rank:
        with pytest.raises(ValueError, match=ONE_PLACE):
            tnt.broadcast(state, out=state, group=group)
        assert distinct(weights) == {0}
    else:
        tnt.broadcast(state, out=state, group=group)


@on_all_paths(3)
def test_ties_may_differ_by_the_order_of_a_sum(group):
    settings = [("f4", None), ("f2", None), ("c8", None), ("f4", "bf16")]
    for algorithm, (dtype, compression) in itertools.product(
        algorithms(group, "allreduce"), settings
    ):
        options = {"group": group, "algorithm": algorithm, "compression": compression}
        x = np.random.default_rng(group.rank).normal(size=50_000).astype(dtype)
        expected = tnt.allreduce([x, x], **options)[1]
        assert_array_equal(tnt.allreduce([x, x], out=[x, x], **options)[0], expected)
        with pytest.raises(ValueError, match=ONE_PLACE):
            tnt.allreduce([x, x + group.rank * 5], out=[x, x], **options)


@on_ranks(2)
def test_a_container_that_appears_twice():
    for x, shared in [
        ([[1], [10]], [0]),
        ([[1], [1.0]], [0]),
        ([{"a": 1}, {"a": 10}], {"a": 0}),
        ([[(1,)], [(10,)]], [(0,)]),
        ([([1],), ([10],)], ([0],)),
    ]:
        before = repr(shared)
        for call in (tnt.allreduce, tnt.broadcast):
            with pytest.raises(ValueError, match=ONE_PLACE):
                call(x, out=[shared] * 2)
        assert repr(shared) == before
    with pytest.raises(ValueError, match=ONE_PLACE):
        tnt.broadcast([["a"], ["b"]], out=[[""]] * 2)

    x = [[1, np.ones(1), None, []]] * 2
    assert tnt.allreduce(x, out=x) == [[2, 2, None, []]] * 2
    assert tnt.broadcast([["a"], ["a"]], out=[[""]] * 2) == [["a"]] * 2
    assert tnt.allreduce([(1,), (10,)], out=[(0,)] * 2) == [(2,), (20,)]


@pytest.mark.parametrize(
    "cut",
    [
        lambda grid: list(grid.T),
        lambda grid: [grid.ravel()[start::2000][::-1] for start in range(2000)],
        lambda grid: [grid[row::2, column] for row in range(2) for column in range(2000)],
        lambda grid: np.hsplit(grid, 1000),
    ],
)
def test_interleaved_views_are_not_compared_in_pairs(cut):
    grid, source = np.zeros((8, 2000)), np.arange(16_000.0).reshape(8, 2000)
    x, out = cut(source), cut(grid)
    comparisons, shares_memory = itertools.count(1), np.shares_memory

    def compare(one, other):
        assert next(comparisons) <= len(x)
        return shares_memory(one, other)

    with mock.patch.object(np, "shares_memory", compare):
        tnt.allreduce(x, out=out)
        with pytest.raises(ValueError, match=rf"and out\[{len(x)}\] share memory"):
            tnt.allreduce([*x, np.ones(1)], out=[*out, grid[-1, -1:]])
    assert_array_equal(grid, source)


@settings(deadline=None, max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 200), st.sampled_from([-97, 64, 96]), st.sampled_from("bhf")),
        min_size=2,
        max_size=9,
        unique=True,
    )
)
def test_views_are_refused_just_if_they_share_a_byte(layouts):
    memory = bytearray(1000)
    out = [np.ndarray(3, dtype, memory, 200 + start, [step]) for start, step, dtype in layouts]
    x = [np.full(3, index, view.dtype) for index, view in enumerate(out)]
    if any(np.shares_memory(*pair) for pair in itertools.combinations(out, 2)):
        with pytest.raises(ValueError, match="share memory"):
            tnt.broadcast(x, out=out)
    else:
        assert_array_equal(tnt.broadcast(x, out=out), x)
