"""Every rank draws the same example and compares its result with NumPy's."""

import dataclasses
import functools
import hashlib
import itertools
import traceback

import hypothesis
import numpy as np
import values
from hypothesis import strategies as st
from jobs import EXAMPLES, PATHS, PLACEMENTS, open_group, wait_until
from shared_rank import cache_in_test
from value_strategies import LONG_LENGTHS, forms, leaves
from values import assert_same, data, map_leaves, pair_leaves, usable

import tntcomm as tnt
from tntcomm._bootstrap import launch_env, store_session, stores
from tntcomm._names import OPS, SERVED_BY
from tntcomm._runtime import state

CALLS = {
    "how": st.sampled_from(["function", "plan", "request", "start"]),
    "into": st.sampled_from(["fresh", "out", "in place"]),
    "seed": st.integers(0, 999),
}


def routes(collective, paths=(*PATHS, *PLACEMENTS)):
    """Draw a path and an algorithm. `auto` is drawn most, as it has the most ways."""
    names = ["auto"] + [name for name in SERVED_BY if collective in SERVED_BY[name]]
    unusable = ("nccl",) if state.current().membership.mpi else ("nccl", "mpi")
    pairs = itertools.product(paths, [name for name in names if name not in unusable])
    return st.sampled_from([pair for pair in pairs if pair[1] != "shared" or pair[0] == "shared"])


@cache_in_test
def group_on(path, preferred="auto"):
    group = open_group(path, preferred=preferred)
    group.timeout = 30
    return group


def digest(data):
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


@functools.cache
def _through_files():
    job, folder = state.current(), launch_env.find_launch().detail + "/properties"
    return store_session.StoreSession(stores.of_user(folder), *job.place[:2], job.settings)


def share(numbers):
    """Allgather without the engine under test, and without spinning in a crowded job."""
    if not state.current().membership.mpi:
        return np.array(_through_files().gather(numbers) if tnt.get_size() > 1 else [numbers])
    from mpi4py import MPI

    everyone = np.empty((tnt.get_size(), len(numbers)), np.int64)
    wait_until(MPI.COMM_WORLD.Iallgather(np.array(numbers), everyone).Test, seconds=100)
    return everyone


def check_together(check, strategy, examples=EXAMPLES, takes_algorithm=True):
    """All ranks pass or fail each example together, so they draw and shrink in step."""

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
        group = group_on(path, "auto" if takes_algorithm else algorithm)
        if takes_algorithm:
            arguments["algorithm"] = algorithm
        try:
            bits, problem = check(group=group, **arguments), ""
        except Exception:
            bits, problem = b"", traceback.format_exc()
            print(example)  # once a group has failed, shrinking loses the example that caused it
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


def caller(how, collective, *args, plan=None, **kwargs):
    """Return a function of `x` and `out`. Without a plan, its two ways are the function's."""
    if plan is not None and how == "plan":
        return getattr(plan, collective.__name__)
    if plan is not None and how == "request":
        return lambda x, out: plan.start(x, out).wait()

    def call(x, out):
        if how in ("request", "start"):
            return tnt.start(collective, x, *args, out=out, **kwargs).wait()
        return collective(x, *args, out=out, **kwargs)

    return call


def check_allreduce(holder, group, algorithm, how, into, seed, case):
    op, form = case
    algorithm = usable(algorithm, op, form)

    def expect(leaf):
        return values.reduced([data(leaf, rank) for rank in range(group.size)], op)

    example = own_data(holder, form, group, seed)
    plan = tnt.TensorAllreducer(example, group, op=op, algorithm=algorithm)
    call = caller(how, tnt.allreduce, op, plan=plan, group=group, algorithm=algorithm)
    bits = verify_reduction(holder, group, seed, op, form, into, call, expect)
    return b"" if algorithm == "mpi" else bits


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
    call = caller(how, tnt.broadcast, root, plan=plan, group=group, algorithm=algorithm)
    return verify(holder, form, x, out, call, expect)


def gathering(group, form, axis, uneven):
    """Return a form whose leaves have the axis, a rank's piece of a leaf, and their whole."""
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

    return form, piece, expect


def out_of_other_shape(holder, form, group, seed, into, expect):
    """Here "in place" stands for a job in which only some ranks pass `out`."""
    has_out = into == "out" or (into == "in place" and group.rank % 2)
    return blank_out(holder, form, group.rank, seed, expect) if has_out else None


def check_allgather(holder, group, algorithm, how, into, seed, form, axis, uneven):
    form, piece, expect = gathering(group, form, axis, uneven)
    x = dressed(holder, form, group.rank, seed, lambda leaf: piece(leaf, group.rank))
    out = out_of_other_shape(holder, form, group, seed, into, expect)
    example = map_leaves(lambda leaf: piece(leaf, group.rank + 1), form)
    plan = tnt.TensorAllgatherer(example, group, axis=axis, algorithm=algorithm)
    call = caller(how, tnt.allgather, axis, plan=plan, group=group, algorithm=algorithm)
    return verify(holder, form, x, out, call, expect, keeps_kind=False)


def with_rows(form):
    """Give each scalar an axis to be cut on."""
    return map_leaves(lambda leaf: dataclasses.replace(leaf, shape=leaf.shape or (9,)), form)


def own_data(holder, form, group, seed):
    return dressed(holder, form, group.rank, seed, lambda leaf: data(leaf, group.rank))


def verify_reduction(holder, group, seed, op, form, into, call, expect):
    in_place = into == "in place" and op != "mean"
    x = dressed(holder, form, group.rank, seed, lambda leaf: data(leaf, group.rank), in_place)
    out = None if into == "fresh" else blank_out(holder, form, group.rank, seed, expect)

    def tolerance(leaf):
        return values.tolerance(leaf, op, group.size)

    return verify(holder, form, x, x if in_place else out, call, expect, tolerance)


def check_reduce(holder, group, how, into, seed, case, root):
    (op, form), root = case, root % group.size

    def expect(leaf):
        return values.reduced([data(leaf, rank) for rank in range(group.size)], op)

    call = caller(how, tnt.reduce, op, root, group=group)
    if group.rank == root:
        verify_reduction(holder, group, seed, op, form, into, call, expect)
    else:
        x = own_data(holder, form, group, seed)
        assert call(x, None if into == "fresh" else x) is None


def check_reduce_scatter(holder, group, how, into, seed, case):
    op, form = case[0], with_rows(case[1])

    def expect(leaf):
        whole = values.reduced([data(leaf, rank) for rank in range(group.size)], op)
        return np.array_split(whole, group.size)[group.rank]

    if into == "in place":
        into = "out" if group.rank % 2 else "fresh"
    call = caller(how, tnt.reduce_scatter, op, group=group)
    verify_reduction(holder, group, seed, op, form, into, call, expect)


def check_scan(holder, group, how, into, seed, case, exclusive):
    op, form = case
    exclusive = exclusive and op != "mean"

    def expect(leaf):
        arrays = [data(leaf, rank) for rank in range(group.rank + (not exclusive))]
        return values.reduced(arrays, op) if arrays else values.identity(data(leaf, 0), op)

    call = caller(how, tnt.scan, op, exclusive=exclusive, group=group)
    verify_reduction(holder, group, seed, op, form, into, call, expect)


def check_gather(holder, group, how, into, seed, form, root, axis, uneven):
    form, piece, expect = gathering(group, form, axis, uneven)
    x = dressed(holder, form, group.rank, seed, lambda leaf: piece(leaf, group.rank))
    out = out_of_other_shape(holder, form, group, seed, into, expect)
    call = caller(how, tnt.gather, root % group.size, axis, group=group)
    if group.rank == root % group.size:
        verify(holder, form, x, out, call, expect, keeps_kind=False)
    else:
        assert call(x, out) is None


def check_gather_object(holder, group, seed, objects, root):
    everyones = [objects[rank % len(objects)] for rank in range(group.size)]
    gathered = tnt.gather_object(everyones[group.rank], root % group.size, group=group)
    assert gathered == (everyones if group.rank == root % group.size else None)


def check_scatter(holder, group, how, into, seed, form, root, learners, axis, rows):
    """With `rows`, all leaves have that many, and the root gives splits."""
    form, root = with_rows(form), root % group.size
    learns = learners >> group.rank & 1 and group.rank != root
    shares = np.random.default_rng(seed).dirichlet([0.5] * group.size)
    splits = None if rows is None else np.random.default_rng(seed).multinomial(rows, shares)

    def whole(leaf, rank):
        shape = list(leaf.shape)
        shape[axis] = shape[axis] if rows is None else rows
        return data(leaf, rank, tuple(shape))

    def expect(leaf):
        cuts = group.size if splits is None else splits.cumsum()
        return np.array_split(whole(leaf, root), cuts, axis)[group.rank]

    x = dressed(holder, form, group.rank, seed, lambda leaf: whole(leaf, group.rank))
    own_splits = splits if group.rank == root else None
    call = caller(how, tnt.scatter, root, axis, own_splits, group=group)
    out = out_of_other_shape(holder, form, group, seed, into, expect)
    takes_roots_kind = learns or (splits is not None and group.rank != root)
    given = None if learns else x
    verify(
        holder, form, None if takes_roots_kind else x, out, lambda _, out: call(given, out), expect
    )


def check_alltoall(holder, group, how, into, seed, form, most_rows, uneven, splitters):
    form, ranks = with_rows(form), range(group.size)
    random = np.random.default_rng(seed)
    rows = random.integers(0, most_rows + 1, group.size) if uneven else [most_rows] * group.size
    splits = [
        random.multinomial(rows[rank], random.dirichlet([0.5] * group.size))
        if splitters >> rank & 1
        else np.array([len(piece) for piece in np.array_split(range(rows[rank]), group.size)])
        for rank in ranks
    ]

    def table(leaf, rank):
        return data(leaf, rank, (rows[rank], *leaf.shape[1:]))

    def expect(leaf):
        cuts = [np.split(table(leaf, rank), splits[rank].cumsum()) for rank in ranks]
        return np.concatenate([pieces[group.rank] for pieces in cuts])

    def call(x, out):
        own = splits[group.rank] if splitters >> group.rank & 1 else None
        received, counts = caller(how, tnt.alltoall, own, group=group)(x, out)
        if any(pair_leaves(form, form)):
            assert_same(counts, np.array([each[group.rank] for each in splits]))
        return received

    x = dressed(holder, form, group.rank, seed, lambda leaf: table(leaf, group.rank))
    verify(
        holder, form, x, out_of_other_shape(holder, form, group, seed, into, expect), call, expect
    )


def check_sendrecv(holder, group, seed, form, distance, into):
    dest, source = (group.rank + distance) % group.size, (group.rank - distance) % group.size

    def expect(leaf):
        return data(leaf, source)

    def call(x, out):
        return tnt.sendrecv(own, dest, source, out=out, tag=seed, group=group)

    own = dressed(holder, form, group.rank, seed, lambda leaf: data(leaf, group.rank), True)
    blank = blank_out(holder, form, group.rank, seed, expect)
    verify(holder, form, None, {"out": blank, "in place": own}.get(into), call, expect)


def reductions(op):
    return st.tuples(st.just(op), forms(leaves(values.dtypes_for(op))))


ANY_FORM = forms(leaves(values.NUMERIC + values.MOVED_ONLY))
REDUCTION = st.sampled_from(OPS).flatmap(reductions)
ROOT, SOME_RANKS = st.integers(0, 6), st.sampled_from([0, 127]) | st.integers(0, 127)
OBJECTS = st.none() | st.lists(st.text()) | st.sampled_from(LONG_LENGTHS).map(bytes)
GATHERING = {"form": ANY_FORM, "axis": st.sampled_from([0, 1, -1, None]), "uneven": st.booleans()}
PROPERTIES = {
    "allreduce": (check_allreduce, {"case": REDUCTION}),
    "broadcast": (check_broadcast, {"form": ANY_FORM, "root": ROOT, "learners": SOME_RANKS}),
    "allgather": (check_allgather, GATHERING),
}
# These have no plans and take no algorithm, so their groups prefer one.
FURTHER_PROPERTIES = {
    "reduce": (check_reduce, CALLS | {"case": REDUCTION, "root": ROOT}),
    "reduce_scatter": (check_reduce_scatter, CALLS | {"case": REDUCTION}),
    "scan": (check_scan, CALLS | {"case": REDUCTION, "exclusive": st.booleans()}),
    "gather": (check_gather, CALLS | GATHERING | {"root": ROOT}),
    "gather_object": (
        check_gather_object,
        {"objects": st.lists(OBJECTS, min_size=1), "root": ROOT},
    ),
    "scatter": (
        check_scatter,
        CALLS
        | {
            "form": ANY_FORM,
            "root": ROOT,
            "learners": SOME_RANKS,
            "axis": st.sampled_from([0, 0, -1]),
            "rows": st.sampled_from([None, None, 0, 5, 3001]),
        },
    ),
    "alltoall": (
        check_alltoall,
        CALLS
        | {
            "form": ANY_FORM,
            "most_rows": st.sampled_from([0, 1, 5, 12, 30011]),
            "uneven": st.booleans(),
            "splitters": SOME_RANKS,
        },
    ),
    "sendrecv": (check_sendrecv, {"form": ANY_FORM, "distance": ROOT, "into": CALLS["into"]}),
}


def examples_for_job():
    """Every rank draws every example, so a large job takes fewer."""
    return 2 * EXAMPLES // max(tnt.get_size(), 2)


def check_property(name, holder, examples, route=None):
    is_core = name in PROPERTIES
    check, strategies = (PROPERTIES | FURTHER_PROPERTIES)[name]
    calls = (CALLS if is_core else {"seed": CALLS["seed"]}) | {
        "route": routes(name) if route is None else route
    }
    check_together(
        lambda **example: check(holder, **example) or b"",
        st.fixed_dictionaries(calls | strategies),
        examples,
        takes_algorithm=is_core,
    )
