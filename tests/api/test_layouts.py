"""Arrays with any strides give NumPy's results, keep Fortran order, and need no temporary array."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from jobs import BY_CMA, all_paths, forced_way, on_all_paths, on_ranks, open_group, scaled

import tntcomm as tnt

GUARD = 99
DTYPES = ["i1", "i2", "f4", "f8", "c16", ">i4"]


class Trial:
    """One call's arrays. The ranks draw alike from `common`, and in half the trials from `own`."""

    def __init__(self, seed, group, most_bytes, allocate=np.empty):
        self.seed, self.group, self.allocate = seed, group, allocate
        self.common = common = np.random.default_rng(seed)
        self.own = np.random.default_rng([seed, group.rank * (seed % 2)])
        self.dtype, ndim = np.dtype(common.choice(DTYPES)), common.choice([1, 2, 2, 2, 3, 3, 4, 7])
        elements = (most_bytes / self.dtype.itemsize) ** common.random()
        self.shape = [round(elements**share) for share in common.dirichlet([1] * ndim)]
        self.axis, self.root = int(common.integers(ndim)), int(common.integers(group.size))
        self.blocks = []

    def data(self, rank, rows=None, axis=0):
        shape = [rows if rows is not None and a == axis else n for a, n in enumerate(self.shape)]
        return np.random.default_rng([self.seed, rank]).integers(-9, 9, shape).astype(self.dtype)

    def parts(self, axis):
        """Return every rank's data, which half of the time differs in its length on the axis."""
        rows = self.common.integers(0, self.shape[axis] + 2, self.group.size)
        is_even = self.common.random() < 0.5
        return [self.data(rank, None if is_even else n, axis) for rank, n in enumerate(rows)]

    def laid_out(self, array):
        """Return a copy in C, Fortran or any order, often a slice of a block of guards."""
        own, ndim = self.own, array.ndim
        order = [np.arange(ndim), np.arange(ndim)[::-1], own.permutation(ndim)][own.choice(3)]
        steps, edges = np.ones(ndim, int), np.zeros(ndim, int)
        steps[own.integers(ndim)] = own.choice([1, 1, 1, 2, -1])
        edges[own.integers(ndim, size=2)] = own.random() < 0.3
        axes = list(zip(array.transpose(order).shape, steps, edges, strict=True))
        block = self.allocate([n * abs(step) + 2 * edge for n, step, edge in axes], array.dtype)
        block[...] = GUARD
        inner = block[tuple(slice(edge, -edge or None) for edge in edges)]
        view = inner[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
        view[...] = array
        self.blocks.append((block, array.size))
        return view

    def check(self, call, x, expected, keeps_order=True):
        """`call` takes a value and `out`. A new result must have the order of `x`."""
        x = None if x is None else self.laid_out(x)
        has_out, is_nested = self.own.random() < 0.5, self.common.random() < 0.4
        out = self.laid_out(np.zeros_like(expected)) if has_out and expected is not None else None

        def nested(array):
            if array is None or not is_nested:
                return array
            return [array, np.array(array, order=self.own.choice(["C", "F"]))]

        before = None if x is None else x.copy()
        result = call(nested(x), nested(out))
        assert x is None or np.array_equal(x, before)
        assert all((block != GUARD).sum() <= size for block, size in self.blocks)
        self.blocks.clear()
        if expected is None:
            assert result is None
            return
        for leaf in result if is_nested else [result]:
            np.testing.assert_array_equal(leaf, expected)
        first = result[0] if is_nested else result
        if out is not None:
            assert first is out
        elif keeps_order and x is not None and x.flags.forc:
            assert first.flags.c_contiguous if x.flags.c_contiguous else first.flags.f_contiguous


def reductions(trial, group):
    inputs = np.stack([trial.data(rank) for rank in range(group.size)])
    x, root, rank = inputs[group.rank], trial.root, group.rank
    total = inputs.sum(0).astype(x.dtype)
    trial.check(lambda x, out: tnt.allreduce(x, out=out, group=group), x, total)
    trial.check(
        lambda x, out: tnt.reduce(x, root=root, out=out, group=group),
        x,
        total if rank == root else None,
    )
    trial.check(
        lambda x, out: tnt.reduce_scatter(x, out=out, group=group),
        x,
        np.array_split(total, group.size)[rank],
    )
    trial.check(
        lambda x, out: tnt.scan(x, exclusive=True, out=out, group=group),
        x,
        inputs[:rank].sum(0).astype(x.dtype),
    )
    if x.dtype.kind == "i":
        trial.check(
            lambda x, out: tnt.allreduce(x, "mean", out=out, group=group), x, inputs.mean(0)
        )
    if x.dtype.kind == "f":
        trial.check(
            lambda x, out: tnt.allreduce(x, compression="fp16", out=out, group=group), x, total
        )
    in_place = trial.laid_out(x)
    np.testing.assert_array_equal(tnt.allreduce(in_place, out=in_place, group=group), total)


def moves(trial, group):
    axis, root, rank, size = trial.axis, trial.root, group.rank, group.size
    parts = trial.parts(axis)
    joined = np.concatenate(parts, axis)
    trial.check(
        lambda x, out: tnt.allgather(x, axis=axis, out=out, group=group), parts[rank], joined
    )
    trial.check(
        lambda x, out: tnt.gather(x, root, axis=axis, out=out, group=group),
        parts[rank],
        joined if rank == root else None,
    )
    trial.check(
        lambda x, out: tnt.scatter(x, root, axis=axis, out=out, group=group),
        joined if rank == root else None,
        np.array_split(joined, size, axis)[rank],
    )
    for has_value in (True, rank == root):
        trial.check(
            lambda x, out: tnt.broadcast(out if x is None else x, root, out=out, group=group),
            trial.data(rank) if has_value else None,
            trial.data(root),
        )
    parts = trial.parts(0)
    trial.check(
        lambda x, out: tnt.alltoall(x, out=out, group=group)[0],
        parts[rank],
        np.concatenate([np.array_split(part, size)[rank] for part in parts]),
    )


def messages(trial, group):
    right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    trial.check(
        lambda x, out: tnt.sendrecv(x, right, left, out=out, group=group),
        trial.data(group.rank),
        trial.data(left),
        keeps_order=trial.seed % 2 == 0,  # the result has the sender's
    )
    in_place = trial.laid_out(trial.data(group.rank))
    tnt.sendrecv(in_place, right, left, out=in_place, group=group)
    np.testing.assert_array_equal(in_place, trial.data(left))


def run_trials(group, seeds, most_bytes, allocate=np.empty):
    for seed in seeds:
        for calls in (reductions, moves, messages):
            try:
                calls(Trial(seed, group, most_bytes, allocate), group)
            except BaseException as error:
                error.add_note(f"with seed {seed}")
                raise


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_layout_gives_numpys_result(ranks):
    @on_ranks(ranks, timeout=300)
    def job():
        for index, path in enumerate(all_paths() if ranks > 1 else ["shared"]):
            run_trials(open_group(path), range(1000 * index, 1000 * index + scaled(100)), 1 << 20)

    job()


@on_ranks(2)
@forced_way(BY_CMA)
def test_any_layout_where_a_single_copy_is_quickest():
    run_trials(tnt.Group(), range(scaled(100)), 1 << 21)


@pytest.mark.slow
@on_ranks(9, timeout=300)
def test_any_layout_through_the_tree():
    run_trials(tnt.Group(), range(scaled(60)), 1 << 13)


@pytest.mark.slow
@on_ranks(2, timeout=300)
def test_any_layout_of_arrays_in_shared_memory():
    memory, used = tnt.empty(1 << 27, np.uint8), 0

    def allocate(shape, dtype):
        nonlocal used
        length = math.prod(shape) * dtype.itemsize
        used = length + (used + 64 & -64 if used + length + 64 < memory.size else 0)
        return np.ndarray(shape, dtype, memory, used - length)

    run_trials(tnt.Group(), range(scaled(150)), 1 << 20, allocate)
    assert tnt.Group()._communicator.direct_transfers


@on_all_paths(2)
def test_a_receiver_without_a_value_gets_the_senders_order(group):
    for rows in (3, 300):
        fortran = np.arange(rows * 40.0).reshape(40, rows).T
        value = [fortran, fortran.T[:2], fortran[:, :3]], [fortran[:2], fortran.T], fortran
        for x in value:
            peer = 1 - group.rank
            for result in (
                tnt.broadcast(None if group.rank else x, group=group),
                tnt.sendrecv(x, peer, peer, group=group),
            ):
                for got, sent in zip(
                    *([result], [x]) if x is fortran else (result, x), strict=True
                ):
                    assert np.array_equal(got, sent)
                    assert got.flags.f_contiguous == (sent.strides[0] < sent.strides[1])


@on_all_paths(2)
def test_a_fortran_message_stays_whole_if_its_out_cannot_take_it(group):
    peer = 1 - group.rank
    for rows in (3, 3000):
        x = [np.arange(rows * 5.0).reshape(5, rows).T * each for each in (1, 2)]
        tied = np.zeros((rows, 5))
        for out, message in ([tied, tied], "are one place"), (tied, "The message stays"):
            with pytest.raises(ValueError, match=message):
                tnt.sendrecv(x, peer, peer, out=out, group=group)
            assert np.array_equal(tnt.recv(peer, out=[tied, tied.copy()], group=group), x)


@on_ranks(2)
def test_an_out_that_is_another_view_of_the_input_gets_the_result():
    peer = 1 - tnt.get_rank()
    for side in (5, 400):
        start = np.arange(side * side * 1.0).reshape(side, side)
        for views in (
            lambda a: (a, a.T),
            lambda a: (a.T, a[::-1]),
            lambda a: (a[:, 1:], a[:, :-1]),
            lambda a: (a[1:, 0], a[0, 1:]),
            lambda a: (a[:, 0], a[0]),
            lambda a: (a[:, 1], a[:, -1]),
        ):
            for call, factor in (
                (lambda x, out: tnt.allreduce(x, out=out), 2),
                (lambda x, out: tnt.broadcast(x, out=out), 1),
                (lambda x, out: tnt.sendrecv(x, peer, peer, out=out), 1),
                (lambda x, out: tnt.sendrecv([x], peer, peer, out=[out]), 1),
            ):
                grid, expected = start.copy(), start.copy()
                views(expected)[1][...] = factor * views(start)[0]
                call(*views(grid))
                assert np.array_equal(grid, expected)


@on_ranks(2)
def test_strided_arrays_need_no_temporary_array():
    peer, grid = 1 - tnt.get_rank(), np.ones((300, 300, 4))
    face, other, joined = grid[:, :, 1], grid[:, :, -1], np.empty((300, 600), order="F")
    tracemalloc.start()
    for nest in (lambda array: array, lambda array: {"a": array}):
        tnt.sendrecv(nest(face), peer, peer, out=nest(other))
        tnt.allreduce(nest(face), out=nest(other))
        tnt.allreduce(nest(face.T), out=nest(face.T))
        tnt.allgather(nest(face), axis=1, out=nest(joined))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < face.nbytes / 10


@on_all_paths(3)
def test_the_bits_of_a_sum_do_not_depend_on_the_layout(group):
    x = np.random.default_rng(group.rank).standard_normal((300, 200))
    for algorithm, nest in itertools.product(["auto", "ring"], [lambda a: a, lambda a: [a]]):
        totals = [
            tnt.allreduce(nest(each), group=group, algorithm=algorithm)
            for each in (x, np.asfortranarray(x))
        ]
        assert np.array_equal(*totals)
