"""The rooted and cutting collectives, the object calls and `assert_identical`."""

import collections
import itertools
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from jobs import on_all_paths, on_ranks

import tntcomm as tnt


def test_one_rank_needs_no_launcher():
    x = {"a": np.arange(3)}
    for result in (
        tnt.reduce(x),
        tnt.reduce_scatter(x),
        tnt.gather(x),
        tnt.scatter(x),
        tnt.alltoall(x)[0],
    ):
        assert result["a"].tolist() == [0, 1, 2]
        assert result["a"] is not x["a"]
    assert tnt.allgather_object("a") == [tnt.broadcast_object("a")]


@on_all_paths(3)
def test_disagreements_raise_everywhere_and_the_group_works_on(group):
    odd, x = group.rank == 1, np.ones((4, 2))
    for call, shown in [
        (lambda: tnt.reduce(x, root=int(odd), group=group), r"rank 1: +reduce\(sum, root=1\)"),
        (
            lambda: tnt.gather(x[:, : 2 - odd], group=group),
            r"gather\(root=0\), x is float64\[4, 1\]",
        ),
        (lambda: tnt.reduce_scatter(x[odd:], group=group), r"x is float64\[3, 2\]"),
        (lambda: tnt.scatter([x, x[1:], None][group.rank], group=group), r"x is float64\[3, 2\]"),
        (
            lambda: tnt.alltoall(x.astype("f4") if odd else x, group=group),
            r"alltoall\(\), x is float32",
        ),
        (lambda: (tnt.reduce if odd else tnt.allreduce)(x, group=group), r"rank 1: +reduce\("),
        (lambda: (tnt.broadcast_object if odd else tnt.broadcast)(None, group=group), "_object"),
        (lambda: tnt.assert_identical({"w": x[odd:]}, group=group), r"\['w'\] is float64\[3, 2\]"),
    ]:
        with pytest.raises(tnt.MismatchError, match=shown):
            call()
        assert tnt.allreduce(1, group=group) == 3


@on_ranks(2)
def test_a_refused_call_takes_its_turn():
    x = np.ones(4)
    for function, good, bad, error, message in [
        (tnt.reduce, (x,), (x, "total"), ValueError, "op must be"),
        (tnt.gather, (x,), (x, 2), ValueError, "root must be a rank of the world group"),
        (tnt.gather, (x,), (["a"],), TypeError, r"x\[0\] is a str.*allgather_object"),
        (tnt.scatter, (x,), (x, 0.0), TypeError, "root must be an integer"),
        (
            tnt.reduce_scatter,
            (x,),
            ([x, 1.0],),
            ValueError,
            r"x\[1\] is a scalar, which has no rows",
        ),
        (tnt.alltoall, (x,), ([x, x[1:]],), ValueError, r"x\[1\] has 3 rows, but x\[0\] has 4"),
        (tnt.alltoall, (x,), (x, [1, 2]), ValueError, "splits add up to 3, but x has 4 rows"),
        (tnt.alltoall, (x,), (x, [5, -1]), ValueError, "splits must be counts of rows"),
        (tnt.alltoall, (x,), (x, [4]), ValueError, "a count for each of 2 ranks, not 1"),
        (tnt.alltoall, (x,), (x, [2.0, 2.0]), TypeError, "sequence of integers"),
        (tnt.allgather_object, (1,), (threading.Lock(),), TypeError, "cannot be pickled"),
        (tnt.broadcast_object, (1, 1), (threading.Lock(), 1), TypeError, "cannot be pickled"),
        (tnt.assert_identical, (x,), (object(),), TypeError, "x is a object"),
    ]:
        is_bad = tnt.get_rank() == 1
        with pytest.raises(error if is_bad else tnt.MismatchError, match=message):
            function(*(bad if is_bad else good))
        assert tnt.allreduce(1) == 2


@on_all_paths(3)
def test_objects(group):
    own = {"name": "r" * group.rank, "big": bytes(100_000 * group.rank), "set": {group.rank}}
    everyone = tnt.allgather_object(own, group=group)
    assert [each["name"] for each in everyone] == ["", "r", "rr"]
    assert everyone[group.rank] == own
    assert tnt.broadcast_object(own, 2, group=group) == everyone[2]
    assert tnt.broadcast_object(None if group.rank == 0 else 5, group=group) is None
    assert tnt.broadcast_object(lambda rank=group.rank: rank, 1, group=group)() == 1
    counter = tnt.broadcast_object(
        collections.Counter("aab") if group.rank == 0 else None, group=group
    )
    assert counter.most_common(1) == [("a", 2)]


@on_all_paths(3)
def test_assert_identical_compares_bits_and_nothing_else(group):
    matrix = np.arange(6.0).reshape(2, 3)
    records = np.frombuffer(bytes([group.rank]) * 32, np.dtype("i1,f8", align=True)).copy()
    records["f0"], records["f1"] = 1, 2
    dressed = [matrix, np.asfortranarray(matrix), matrix.astype(">f8")][group.rank]
    same = [dressed, records, np.nan, np.ones(2, np.longdouble) / 3, np.datetime64("2020"), None]
    tnt.assert_identical([*same, np.empty((0, 2))], group=group)
    tnt.assert_identical(None, group=group)
    differing = {"a": matrix, "b": [-0.0 if group.rank == 1 else 0.0], "c": group.rank}
    line = sys._getframe().f_lineno + 2
    with pytest.raises(tnt.MismatchError) as caught:
        tnt.assert_identical(differing, group=group)
    assert str(caught.value) == (
        "x['b'][0] differs between the ranks at collective 3 of the group of ranks 0-2: it has one "
        "value on ranks 0, 2, another on rank 1. So does 1 later leaf. "
        f"Called at {__file__}:{line} on ranks 0-2."
    )
    assert tnt.allreduce(1, group=group) == 3


@on_ranks(3)
def test_gather_object_reports_a_rank_that_cannot_pickle_or_has_another_root():
    rank = tnt.get_rank()
    with pytest.raises(TypeError if rank == 1 else tnt.MismatchError, match="cannot be pickled"):
        tnt.gather_object((x for x in ()) if rank == 1 else rank)
    with pytest.raises(tnt.MismatchError, match=r"rank 2: +gather_object\(root=1\)"):
        tnt.gather_object(rank, rank // 2)
    assert tnt.gather_object({rank}, 2) == ([{0}, {1}, {2}] if rank == 2 else None)


@on_ranks(2)
def test_a_receiver_never_takes_an_earlier_calls_form():
    def on_root(value):
        return None if tnt.get_rank() else value

    for barriers in range(16):
        assert tnt.broadcast_object("earlier") == "earlier"
        for _ in range(barriers):
            tnt.barrier()
        assert tnt.broadcast(on_root({"run": "abc", "step": 3})) == {"run": "abc", "step": 3}
        assert len(tnt.scatter(on_root(np.ones(3)), splits=[1, 2])) == 1 + tnt.get_rank()


def with_arrays(rank):
    """Ranks differ in how many of their arrays are large enough to travel out of band."""
    whole = np.random.default_rng(rank).random(60_000)
    frozen = whole.astype(np.complex128)
    frozen.flags.writeable = False
    odd = whole.view(np.uint8)[1 : 200_002 + rank]
    arrays = [whole[:9], odd, whole, frozen, whole.reshape(300, 200).T, whole[::2], whole[5:]]
    return {"arrays": arrays[: (7, 1, 4)[rank]], "only for cloudpickle": rank and (lambda: 0)}


def assert_arrived_as_sent(received, rank):
    for got, sent in zip(received["arrays"], with_arrays(rank)["arrays"], strict=True):
        assert np.array_equal(got, sent)
        assert got.flags.aligned
        assert got.flags.writeable == sent.flags.writeable
        assert got.flags.f_contiguous or not sent.flags.f_contiguous
    assert not any(
        np.shares_memory(*pair) for pair in itertools.combinations(received["arrays"], 2)
    )


@on_all_paths(3)
def test_the_arrays_of_an_object_arrive_aligned_and_as_writable_as_they_were(group):
    own = with_arrays(group.rank)
    for root in range(3):
        received = tnt.broadcast_object(own, root, group=group)
        if root != group.rank:
            assert_arrived_as_sent(received, root)
        gathered = tnt.gather_object(own, root, group=group)
        assert len(gathered) == 3 if root == group.rank else gathered is None
        for everyone in gathered or [], tnt.allgather_object(own, group=group):
            for rank, each in enumerate(everyone):
                assert_arrived_as_sent(each, rank)
                assert not np.shares_memory(each["arrays"][-1], own["arrays"][-1])


@on_ranks(2)
def test_a_large_array_of_an_object_is_not_copied_into_its_pickle():
    obj = {"data": np.ones(1 << 20)}
    tracemalloc.start()
    tnt.broadcast_object(obj)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < obj["data"].nbytes * (0.1 + tnt.get_rank())


@on_ranks(2)
def test_a_large_pickle_buffer_of_bytes_arrives_as_a_small_one_does():
    for kind in (bytes, bytearray):
        gathered = tnt.allgather_object(pickle.PickleBuffer(kind(200_000)))
        assert list(map(type, gathered)) == [kind, kind]
