import collections
import ctypes
import enum
import gc
import resource
import sys

import ml_dtypes
import numpy as np
import pytest
from jobs import algorithms, on_all_paths, on_ranks, resident_mib
from numpy.testing import assert_array_equal
from values import Pair

import tntcomm as tnt


class Colour(enum.Flag):
    RED = 1
    BLUE = 2


@on_all_paths(2)
def test_dict_entries_pair_by_key(group):
    keys = ["b", "a", "é", 10, 9, -(2**63), 2**70, (1, "x"), None, 0.5, b"k", Colour.RED]
    for chosen in (keys, keys[:3], keys[3:7]):
        x = {key: index for index, key in enumerate(chosen)}
        x = dict(reversed(x.items())) if group.rank else x
        assert list(tnt.allreduce(x, group=group).items()) == [(k, 2 * v) for k, v in x.items()]
    for text, number in (["a", "b"], [2, 10]), ([np.str_("a"), "b"], [np.int32(2), 10]):
        x = [
            dict.fromkeys(text if group.rank else "ab", 1),
            dict.fromkeys(number if group.rank else [2, 10], 1),
        ]
        assert tnt.allreduce(x, group=group) == [{"a": 2, "b": 2}, {2: 2, 10: 2}]


@on_ranks(2)
def test_a_large_dict_whose_keys_change_between_calls():
    keys = [f"k{i}" for i in range(100)][:: 1 if tnt.get_rank() else -1]
    for renamed in (None, None, "k50", "k7", None):
        x = {key.upper() if key == renamed else key: int(key[1:]) for key in keys}
        assert tnt.allreduce(x) == {key: 2 * value for key, value in x.items()}


@on_all_paths(2)
def test_memory_order_does_not_matter(group):
    grid = np.arange(24.0).reshape(4, 6)
    x = np.asfortranarray(grid) if group.rank else grid
    assert_array_equal(tnt.allreduce(x, group=group), 2 * grid)
    assert_array_equal(tnt.allreduce(np.broadcast_to(3, (5, 2)), group=group), np.full((5, 2), 6))
    deep = grid.reshape((1,) * 20 + (24,))
    assert_array_equal(tnt.allreduce(deep, group=group), 2 * deep, strict=True)


@on_all_paths(2)
def test_one_array_twelve_times(group):
    array = np.arange(5) + group.rank
    results = tnt.allreduce([array] * 12, group=group)
    assert_array_equal(results, [2 * np.arange(5) + 1] * 12)
    assert_array_equal(array, np.arange(5) + group.rank)


@on_all_paths(2)
def test_a_later_call_leaves_earlier_results_alone(group):
    plan = tnt.TensorAllreducer([np.zeros(3, np.int16)] * 300, group)
    results = [
        plan.allreduce([np.full(3, 300 * i + j, np.int16) for j in range(300)]) for i in range(5)
    ]
    assert_array_equal(np.array(results)[..., 0].ravel(), 2 * np.arange(1500))
    assert all(leaf.flags.aligned and leaf.flags.writeable for leaf in results[0])


@on_ranks(2)
def test_subclasses_keep_their_type():
    class Layers(list):
        pass

    class Tagged(np.ndarray):
        pass

    x = collections.OrderedDict(
        z=collections.defaultdict(int, n=1),
        a=Layers([Pair(1, None), (), {}]),
        m=np.ones(2).view(Tagged),
    )
    result = tnt.allreduce(x)
    assert [type(result), *map(type, result.values())] == [type(x), *map(type, x.values())]
    assert (result["z"], result["a"]) == ({"n": 2}, [Pair(2, None), (), {}])
    assert x["z"]["n"] == x["a"][0].left == 1


@on_ranks(2)
def test_a_dict_whose_entries_are_attributes():
    class Config(dict):
        def __init__(self, **entries):
            super().__init__(**entries)
            self.__dict__ = self

    x = Config(w=1)
    assert (tnt.allreduce(x).w, x.w) == (2, 1)


@on_ranks(2)
def test_out_spares_the_fields_that_it_does_not_view():
    points = np.full(3, tnt.get_rank() + 1, [("x", "f8"), ("id", "i8"), ("z", "f8")])
    tnt.broadcast(points[["x", "z"]], out=points[["x", "z"]])
    assert points.tolist() == [(1, tnt.get_rank() + 1, 1)] * 3


@on_all_paths(2)
def test_out_is_filled_and_returned(group):
    x = {"loss": 1.0, "both": (np.ones(2), np.int8(3)), "arrays": (np.ones(2),)}
    array, arrays = x["both"][0], x["arrays"]
    assert tnt.allreduce(x, out=x, group=group) is x
    assert (x["loss"], x["both"][1], array.tolist()) == (2.0, 6, [2, 2])
    assert x["both"][0] is array
    assert x["arrays"] is arrays


@on_all_paths(2)
def test_out_may_overlap_the_input(group):
    for algorithm in algorithms(group):
        options = {"group": group, "algorithm": algorithm}
        line = np.arange(300_001.0)
        tnt.allreduce(line[:-1], out=line[1:], **options)
        assert_array_equal(line[1:], 2 * np.arange(300_000.0))

        a, b = np.full(200_000, 1.0), np.full(200_000, 5.0)
        tnt.allreduce([a, b], out=[b, a], **options)
        assert (set(a), set(b)) == ({10}, {2})

        integers = np.arange(200_000, dtype=np.int64)
        mean = tnt.allreduce(integers.view(np.int32)[:200_000], "mean", **options)
        tnt.allreduce(
            integers.view(np.int32)[:200_000], "mean", out=integers.view(float), **options
        )
        assert_array_equal(integers.view(float), mean)

        joined = np.full(400_000, group.rank)
        tnt.allgather(joined[:200_000], out=joined, **options)
        assert_array_equal(joined, np.repeat([0, 1], 200_000))

        grid = np.ones((3, 2))
        tnt.allreduce(list(grid.T), out=list(grid.T), **options)
        assert_array_equal(grid, np.full((3, 2), 2))


@on_all_paths(3)
def test_a_receiver_learns_the_form_from_the_root(group):
    sent = {
        "z": ["text", b"\0bytes", "\ud800", ""],
        "numbers": Pair(1.5, (2, True, 1j, np.float32(3), np.datetime64("2020-02-02"))),
        Colour.RED | Colour.BLUE: {Colour(0): None},
        Colour.RED: np.arange(3, dtype=">i2"),
        "a": [
            None,
            {},
            np.empty((0, 3)),
            np.ones(2, ml_dtypes.bfloat16),
            np.ones(1, ml_dtypes.int4),
        ],
    }
    for algorithm in algorithms(group):
        for value in (sent, None, "", 3):
            x = value if group.rank == 1 else None
            assert repr(tnt.broadcast(x, 1, group=group, algorithm=algorithm)) == repr(value)
            plan = tnt.TensorBroadcaster(x, 1, group, algorithm=algorithm)
            assert repr(plan.start(x).wait()) == repr(value)


@on_all_paths(2)
def test_text_of_any_length_pairs_with_text(group):
    x = (
        {"path": "/a/long/path", "step": np.array(7)}
        if group.rank == 0
        else {"step": np.array(0), "path": ""}
    )
    plan = tnt.TensorBroadcaster(x, 0, group)
    assert tnt.broadcast(x, group=group) == {"path": "/a/long/path", "step": 7}
    assert plan.broadcast(None if group.rank else x) == {"path": "/a/long/path", "step": 7}
    assert tnt.broadcast(x, out=x, group=group) is x
    assert x == {"path": "/a/long/path", "step": 7}


@on_ranks(2)
def test_a_namedtuple_that_the_receiver_lacks():
    x = collections.namedtuple("Local", "a b")(1, 2) if tnt.get_rank() == 0 else None
    assert repr(tnt.broadcast(x)) == "Local(a=1, b=2)"


@on_all_paths(3)
def test_allgather_of_large_and_lopsided_pieces(group):
    for lengths in ([3_000_000] * 3, [0, 5_000_000, 1]):
        x = np.full(lengths[group.rank], group.rank, np.int32)
        expected = np.repeat(np.int32([0, 1, 2]), lengths)
        for algorithm in algorithms(group):
            assert np.array_equal(tnt.allgather(x, group=group, algorithm=algorithm), expected)
    assert tnt.allgather(np.empty((group.rank, 0)), group=group).shape == (3, 0)
    assert tnt.TensorAllgatherer(np.ones((2, 2)), group).allgather(np.ones((2, 2))).shape == (12,)


@on_ranks(2)
def test_results_too_large_for_the_cache():
    for shift in (0, 1, 4):
        x = np.arange(3_000_000 + shift, dtype=np.int32)[shift:]
        out = np.zeros(x.size + shift, np.int32)[shift:]
        assert_array_equal(tnt.allreduce(x, out=out), 2 * x)
        assert_array_equal(tnt.broadcast(x * (1 - tnt.get_rank()), out=out), x)


@on_all_paths(2)
def test_calls_leak_nothing(group):
    class Usage(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("allocated", ctypes.c_size_t * 3))

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Usage
    array, grid = np.ones(4), np.ones((7, 3))

    def usage_after_calls():
        for n in range(600):
            x = {f"k{n}": [grid[: n % 7]] * 20, "array": array, "n": n}
            tnt.allreduce(x, group=group)
            tnt.allreduce(array, out=array * 0, group=group)
            tnt.TensorAllgatherer([array], group).start([grid[: n % 5 + group.rank]]).wait()
            tnt.broadcast(None if group.rank else x, group=group)
            with pytest.raises(tnt.MismatchError):
                tnt.allreduce(array[: group.rank], group=group)
        gc.collect()
        references = sys.getrefcount(array) + sys.getrefcount(array.dtype)
        return np.array([mallinfo().allocated[0] // 16, sys.getallocatedblocks(), references])

    settled = usage_after_calls()
    assert (usage_after_calls() - settled < 500).all()


@pytest.mark.exhaustive
@on_all_paths(2, timeout=600)
def test_more_than_2_gib(group):
    length = (2**31 + 8) // 8
    x = np.arange(length)
    for algorithm in ("auto", "tree"):
        options = {"group": group, "algorithm": algorithm}
        result = tnt.broadcast(None if group.rank else x, **options)
        assert np.array_equal(result, x)
        tnt.allreduce(result, out=result, **options)
        result -= x
        assert np.array_equal(result, x)
        del result
        assert np.array_equal(tnt.allgather(np.array_split(x, 2)[group.rank], **options), x)


@on_ranks(1, new_processes=True)
def test_a_results_memory_is_reused_only_once_every_view_of_it_is_gone():
    x = np.ones(10_000_000)
    view = tnt.allreduce(x)[5:]
    second = tnt.allreduce(2 * x)
    assert view.max() == 1

    del view
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    third = tnt.allreduce(second)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 20
    third.resize(20_000_000, refcheck=False)  # needs an array that owns its data
    assert third.sum() == 20_000_000


@on_ranks(1, new_processes=True)
def test_dropped_results_do_not_pile_up():
    x = np.ones(5_000_000)  # beyond the size up to which malloc itself may keep memory
    tnt.barrier()
    before = resident_mib()
    for shorter_by in range(20):
        tnt.allreduce(x[shorter_by:])
    assert resident_mib() - before < 50
    tnt.allreduce([x] * 12)
    assert resident_mib() - before < 260
    tnt.finalize()
    assert resident_mib() - before < 10
