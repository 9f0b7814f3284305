"""Every rank draws the same example and compares its result with NumPy's."""

import functools
import hashlib
import itertools
import os
import traceback

import hypothesis
import numpy as np
import pytest
import values
from hypothesis import strategies as st
from jobs import PATHS, open_group, wait_until
from values import assert_same, data, map_leaves, pair_leaves

import tntcomm as tnt
from tntcomm import testing
from tntcomm._names import OPS

ROUTES = [("shared", "auto"), ("shared", "shared"), ("mpi", "auto")]
ROUTES += [(path, name) for path in PATHS for name in ("ring", "tree")]
CALLS = {
    "route": st.sampled_from(ROUTES),
    "how": st.sampled_from(["function", "plan", "request"]),
    "into": st.sampled_from(["fresh", "out", "in place"]),
    "seed": st.integers(0, 999),
}
EXAMPLES = int(os.environ.get("EXAMPLES", "150"))


def digest(data):
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


def share(numbers):
    """Allgather without the library under test, and without spinning in a crowded job."""
    from mpi4py import MPI

    everyone = np.empty((tnt.get_size(), len(numbers)), np.int64)
    wait_until(MPI.COMM_WORLD.Iallgather(np.array(numbers), everyone).Test, seconds=100)
    return everyone


def check_together(check, strategy, examples=EXAMPLES):
    """All ranks pass or fail each example together, so they draw and shrink in step."""
    groups = {path: open_group(path) for path in PATHS}
    for group in groups.values():
        group.timeout = 30

    @hypothesis.seed(tnt.get_size())
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=["generate", "shrink"],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def together(example):
        assert len(set(share([digest(repr(example).encode())]).flat)) == 1, "ranks drew differently"
        arguments = dict(example)
        path, algorithm = arguments.pop("route")
        try:
            bits, problem = check(group=groups[path], algorithm=algorithm, **arguments), ""
        except Exception:
            bits, problem = b"", traceback.format_exc()
        failed, digests = share([bool(problem), digest(bits)]).T
        agreed = not failed.any() and len(set(digests)) == 1
        assert agreed, f"failed on {np.flatnonzero(failed)}, or the bits differ\n{problem}"

    together()


def dressed(holder, form, rank, seed, make, writable=False):
    return map_leaves(
        lambda leaf: holder.dress(make(leaf), leaf, seed, rank, writable),
        form,
        reverse_keys=(seed + rank) % 2,
    )


def blank_out(holder, form, rank, seed, expect):
    return dressed(holder, form, rank, seed, lambda leaf: np.zeros_like(expect(leaf)), True)


def verify(holder, form, x, out, call, expect, tolerance=lambda leaf: 0, keeps_kind=True):
    """Return the result's bits."""

    def native(value):
        return values.native(holder.to_numpy(value))

    def bits(value):
        return b"".join(native(leaf).tobytes() for _, leaf in pair_leaves(value, value))

    before = bits(x)
    result = call(x, out)
    for leaf, got in pair_leaves(form, result):
        assert_same(native(got), expect(leaf), tolerance(leaf))
    if out is not None:
        assert all(got is given for given, got in pair_leaves(out, result))
    elif x is not None:
        assert not isinstance(x, dict) or list(result) == list(x)
        for given, got in pair_leaves(x, result):
            assert not holder.share_memory(given, got)
            assert hasattr(got, "get") == hasattr(given, "get"), "it moved to or from the GPU"
            if keeps_kind and native(given).dtype == native(got).dtype:
                assert type(got) is type(given)
                assert getattr(got, "dtype", None) == getattr(given, "dtype", None)
    assert out is x or bits(x) == before
    return b"".join(native(got).tobytes() for _, got in pair_leaves(form, result))


def caller(how, blocking, plan, method):
    if how == "request":
        return lambda x, out: plan.start(x, out).wait()
    return getattr(plan, method) if how == "plan" else blocking


def check_allreduce(holder, group, algorithm, how, into, seed, case):
    op, form = case

    def expect(leaf):
        return values.reduced([data(leaf, rank) for rank in range(group.size)], op)

    def tolerance(leaf):
        return values.tolerance(leaf, op, group.size)

    in_place = into == "in place" and op != "mean"
    x = dressed(holder, form, group.rank, seed, lambda leaf: data(leaf, group.rank), in_place)
    out = (
        x
        if in_place
        else None
        if into == "fresh"
        else blank_out(holder, form, group.rank, seed, expect)
    )
    call = caller(
        how,
        lambda x, out: tnt.allreduce(x, op, out=out, group=group, algorithm=algorithm),
        tnt.TensorAllreducer(x, group, op=op, algorithm=algorithm),
        "allreduce",
    )
    return verify(holder, form, x, out, call, expect, tolerance)


def check_broadcast(holder, group, algorithm, how, into, seed, form, root, learners):
    root %= group.size

    def expect(leaf):
        return data(leaf, root)

    x = dressed(
        holder, form, group.rank, seed, lambda leaf: data(leaf, group.rank), into == "in place"
    )
    out = {"fresh": None, "in place": x, "out": blank_out(holder, form, group.rank, seed, expect)}[
        into
    ]
    plan = tnt.TensorBroadcaster(x, root, group, algorithm=algorithm)
    if learners >> group.rank & 1 and group.rank != root:
        x = None
    call = caller(
        how,
        lambda x, out: tnt.broadcast(x, root, out=out, group=group, algorithm=algorithm),
        plan,
        "broadcast",
    )
    return verify(holder, form, x, out, call, expect)


def check_allgather(holder, group, algorithm, how, into, seed, form, axis, uneven):
    # Give the axis to each leaf that lacks it.
    form = map_leaves(
        lambda leaf: (
            values.Leaf(leaf.dtype, (*leaf.shape, 2), leaf.seed)
            if axis == 1 == len(leaf.shape)
            else leaf
        ),
        form,
    )

    def piece(leaf, rank):
        return values.piece(leaf, rank, axis, uneven)

    def expect(leaf):
        pieces = [piece(leaf, rank) for rank in range(group.size)]
        return np.concatenate(pieces, axis if leaf.shape else None)

    x = dressed(holder, form, group.rank, seed, lambda leaf: piece(leaf, group.rank))
    # "in place" cannot be, and stands for a job in which only some ranks pass `out`.
    has_out = into == "out" or (into == "in place" and group.rank % 2)
    out = blank_out(holder, form, group.rank, seed, expect) if has_out else None
    example = map_leaves(lambda leaf: piece(leaf, group.rank + 1), form)
    call = caller(
        how,
        lambda x, out: tnt.allgather(x, axis, out=out, group=group, algorithm=algorithm),
        tnt.TensorAllgatherer(example, group, axis=axis, algorithm=algorithm),
        "allgather",
    )
    return verify(holder, form, x, out, call, expect, keeps_kind=False)


def reductions(op):
    dtypes = values.NUMERIC[1:] if op in ("sum", "prod") else values.NUMERIC
    return st.tuples(st.just(op), values.forms(values.leaves(dtypes)))


ANY_FORM = values.forms(values.leaves(values.NUMERIC + values.MOVED_ONLY))
PROPERTIES = {
    "allreduce": (check_allreduce, {"case": st.sampled_from(OPS).flatmap(reductions)}),
    "broadcast": (
        check_broadcast,
        {"form": ANY_FORM, "root": st.integers(0, 6), "learners": st.integers(0, 127)},
    ),
    "allgather": (
        check_allgather,
        {"form": ANY_FORM, "axis": st.sampled_from([0, 1, -1, None]), "uneven": st.booleans()},
    ),
}


def examples_for_job():
    """Every rank draws every example, so a large job takes fewer."""
    return 2 * EXAMPLES // max(tnt.get_size(), 2)


def check_property(name):
    check, strategies = PROPERTIES[name]
    on_host = functools.partial(check, values.Holder())
    check_together(on_host, st.fixed_dictionaries(CALLS | strategies), examples_for_job())


def cases():
    for name, ranks in itertools.product(PROPERTIES, [1, 2, 3, 4, 7]):
        is_slow = ranks > 3 and name != "allreduce"
        yield pytest.param(name, ranks, marks=[pytest.mark.exhaustive] * is_slow)


@pytest.mark.parametrize(("name", "ranks"), list(cases()))
def test_result_is_numpys(name, ranks):
    testing.run(lambda: check_property(name), ranks, timeout=max(2 * EXAMPLES, 60))


def test_a_failure_on_one_rank_shrinks_and_is_reported():
    def wrong_on_rank_1(group, algorithm, length):
        total = tnt.allreduce(np.ones(length), group=group, algorithm=algorithm)
        assert group.rank != 1 or total.size < 17
        return b""

    def search():
        strategies = {"route": CALLS["route"], "length": st.integers(0, 1000)}
        check_together(wrong_on_rank_1, st.fixed_dictionaries(strategies))

    with pytest.raises(RuntimeError, match=r"(?s)failed on \[1\].*'length': 17\b"):
        testing.run(search, 3)
