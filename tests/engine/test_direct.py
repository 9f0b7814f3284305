"""Collectives that read and write arrays in shared memory."""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest
import shared_jobs
import values
from hypothesis import strategies as st
from jobs import on_ranks, open_group
from properties import EXAMPLES, check_property, examples_for_job, group_on

import tntcomm as tnt

pytestmark = pytest.mark.no_mpi

LONG = 150_001  # elements; a broadcast of this many float32 is direct too
COLLECTIVES = ("allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "alltoall")


def direct_transfers(group=None):
    return (group or tnt.Group())._communicator.direct_transfers


def is_direct(call, group=None):
    before = direct_transfers(group)
    call()
    return direct_transfers(group) > before


class SharedHolder(values.Holder):
    """Puts leaves in shared memory, as views at any offset. The seed decides how ranks differ."""

    def __init__(self):
        self._arenas = [tnt.empty(96 << 20, np.uint8) for _ in range(2)]
        self._used = 0

    def dress(self, array, leaf, seed, rank, writable):
        random = np.random.default_rng([seed, leaf.seed, rank, writable])
        is_plain = [False, False, False, array.size < 100, random.random() < 0.3][seed % 5]
        if is_plain:
            return super().dress(array, leaf, seed, rank, writable)
        arena = self._arenas[[0, writable, rank % 2][seed % 3]]
        start = self._used + random.choice([0, 0, 1, 4000])
        start = start if start + array.nbytes <= arena.size else 0
        self._used = -(-(start + array.nbytes) // 64) * 64
        view = np.ndarray(array.shape, array.dtype, arena, start)
        view[...] = array
        return view


@pytest.mark.parametrize(
    "ranks",
    [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(9, marks=pytest.mark.exhaustive)],
)
def test_results_on_shared_arrays_are_numpys(ranks):
    def search():
        routes = [("shared", "auto")] * 3 + [("shared", "ring"), ("interleaved", "auto")]
        holder = SharedHolder()
        for name in (*COLLECTIVES, "gather", "scatter", "scan"):
            check_property(name, holder, examples_for_job(), st.sampled_from(routes))
        return direct_transfers(group_on("shared", "auto"))

    assert min(shared_jobs.run(search, ranks, timeout=max(8 * EXAMPLES, 240))) > 0


def noise(shape, dtype, seed=0):
    random = np.random.default_rng([seed, tnt.get_rank()])
    return (random.normal(size=shape) * 10).astype(dtype)


def in_shared_memory(value, group=None):
    copy = tnt.empty_like(value, group=group)
    for leaf, copied in values.pair_leaves(value, copy):
        copied[...] = leaf
    return copy


def bits(value):
    return [np.asarray(leaf).tobytes() for _, leaf in values.pair_leaves(value, value)]


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(9, marks=pytest.mark.slow)])
def test_each_collective_is_direct_and_gives_the_buffered_bits(ranks):
    def check(call, plain, may_be_in_place):
        expected = call(plain, None)
        blank = plain if expected is None else values.map_leaves(np.zeros_like, expected)
        x, out, before = in_shared_memory(plain), in_shared_memory(blank), direct_transfers()
        for target in (None, blank, out, *[x] * may_be_in_place):
            assert bits(call(x, target)) == bits(expected)
        assert direct_transfers() == before + 3 + may_be_in_place

    def job():
        root, rows = tnt.get_size() - 1, 1500 * tnt.get_size()
        dtypes = (np.float16, ml_dtypes.bfloat16, np.float32, np.complex128)
        value = [noise((rows, 9), dtype) for dtype in dtypes]
        for op in ("sum", "mean", "max"):
            check(lambda x, out, op=op: tnt.allreduce(x, op, out=out), value, True)
        check(lambda x, out: tnt.reduce(x, "mean", root, out=out), value, True)
        check(lambda x, out: tnt.reduce_scatter(x, "mean", out=out), value, False)
        check(lambda x, out: tnt.broadcast(x, root, out=out), value, True)
        check(lambda x, out: tnt.allgather(x, out=out), value, False)
        check(lambda x, out: tnt.alltoall(x, out=out)[0], value, True)
        # This takes several steps.
        check(lambda x, out: tnt.allreduce(x, out=out), noise(2_300_001, np.float32), True)

    shared_jobs.run(job, ranks, timeout=120)


@on_ranks(3)
def test_a_rank_may_gather_from_or_scatter_to_its_own_rows():
    rank, plain = tnt.get_rank(), noise(LONG, np.float32)
    summed = tnt.reduce_scatter(plain)
    for x in (plain.copy(), in_shared_memory(plain)):
        own = np.array_split(x, 3)[rank]
        assert is_direct(lambda x=x, own=own: tnt.reduce_scatter(x, out=own)) == (
            x.base is not None
        )
        assert bits(own) == bits(summed)
        others = np.array_split(x, 3)[rank - 1]
        before = x.copy()
        assert bits(tnt.reduce_scatter(x[:150_000], out=others[:50_000])) == bits(
            tnt.reduce_scatter(before[:150_000])
        )
    pair = in_shared_memory([plain[:90_000], plain[:90_000]])
    # The second result lies on rows of the first input that another rank reads.
    out = [np.split(pair[0], 3)[rank], np.split(pair[0], 3)[rank - 1]]
    assert bits(tnt.reduce_scatter(pair, out=out)) == bits(tnt.reduce_scatter([plain[:90_000]] * 2))
    whole = tnt.empty((3, LONG), np.float32)
    whole[rank] = plain
    assert is_direct(lambda: tnt.allgather(whole[rank : rank + 1], out=whole))
    assert bits(whole) == bits(tnt.allgather(plain))


@on_ranks(3)
def test_any_mix_of_shared_and_plain_arrays_works():
    rank, plain = tnt.get_rank(), noise(LONG, np.float32)
    pool = [plain, in_shared_memory(plain), in_shared_memory(plain)]
    outs = [None, np.empty_like(plain), tnt.empty_like(plain)]
    expected = bits(tnt.allreduce(plain))
    for inputs in itertools.product(range(3), repeat=3):
        for outputs in ([0, 1, 2], [2, 2, 2], [2, 2, 1]):
            before = direct_transfers()
            assert bits(tnt.allreduce(pool[inputs[rank]], out=outs[outputs[rank]])) == expected
            assert direct_transfers() - before == all(inputs)
            outs[2][:] = 0


@on_ranks(2)
def test_small_plain_leaves_do_not_keep_a_value_from_being_direct():
    plain = {"bias": noise(7, float), "loss": 1.5, "weights": noise(LONG, np.float32)}
    x = plain | {"bias": plain["bias"].copy(), "weights": in_shared_memory(plain["weights"])}
    assert is_direct(lambda: tnt.allreduce(x, out=x))
    assert bits(x) == bits(tnt.allreduce(plain))


@on_ranks(2)
def test_values_that_cannot_be_direct_are_buffered():
    integers, floats = in_shared_memory([noise(LONG, np.int32), noise(LONG, np.float32)])
    many = in_shared_memory([noise(512, np.float32)] * 5000)
    separate = [in_shared_memory(noise(512, np.float32)) for _ in range(600)]
    for call, x in [
        (lambda x: tnt.allreduce(x, "mean"), integers),
        (lambda x: tnt.allreduce(x, compression="bf16"), floats),
        (tnt.allreduce, floats[::2]),
        (tnt.allreduce, many),
        (tnt.allreduce, separate),
    ]:
        before = direct_transfers()
        assert bits(call(x)) == bits(call(values.map_leaves(np.array, x)))
        assert direct_transfers() == before


@on_ranks(3)
def test_an_array_serves_every_group_whose_members_still_map_it():
    rank, plain = tnt.get_rank(), noise(LONG, np.float32)
    first, second = in_shared_memory(plain), in_shared_memory(plain)
    pair = tnt.Group().split(rank // 2)
    assert is_direct(lambda: tnt.allreduce(first, group=pair), pair) == (rank < 2)
    of_pair = in_shared_memory(plain, pair)
    if rank == 1:
        first = second
    for x in (first, of_pair):
        before = direct_transfers()
        assert bits(tnt.allreduce(x, out=x)) == bits(tnt.allreduce(plain))
        assert direct_transfers() == before


@on_ranks(3)
def test_a_rank_without_rows_keeps_no_call_from_being_direct():
    plain = noise(LONG * tnt.get_rank(), np.float32)
    x = in_shared_memory(plain)
    assert bits(tnt.allgather(x)) == bits(tnt.allgather(plain))
    assert direct_transfers() == 1


@on_ranks(4)
def test_a_hosts_ranks_read_each_other_in_a_group_across_hosts():
    group, plain = open_group("interleaved"), noise(LONG, np.float32)
    x = in_shared_memory(plain, group)
    assert is_direct(lambda: tnt.allreduce(x, out=x, group=group), group)
    assert bits(x) == bits(tnt.allreduce(plain, group=group))
    x[:] = plain
    assert bits(tnt.allreduce(x)) == bits(tnt.allreduce(plain))


@on_ranks(2)
def test_a_started_request_keeps_its_arrays_mapped():
    plain = noise(LONG, np.float32)
    requests = [tnt.start(tnt.allreduce, in_shared_memory(plain)) for _ in range(3)]
    child = os.fork()
    if not child:
        del requests
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert [bits(each.wait()) for each in requests] == [bits(tnt.allreduce(plain))] * 3
    assert direct_transfers() == 3
