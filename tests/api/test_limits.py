"""Limits refuse quickly, and the decoder of descriptions survives anything."""

import collections
import enum
import os
import pickle
import sys
from unittest import mock

import hypothesis
import ml_dtypes
import numpy as np
import pytest
import shared_jobs
import shared_rank
from hypothesis import strategies as st
from jobs import on_ranks

import tntcomm as tnt
from tntcomm._arrays import description, forms, literals
from tntcomm._diagnostics import wording

EXAMPLES = 20 * int(os.environ.get("EXAMPLES", "150"))
Point = collections.namedtuple("Point", "x y")
Colour = enum.Flag("Colour", "RED BLUE", module=__name__)


@on_ranks(1)
def test_too_many_entries_and_too_deep_a_key():
    doubling, key = None, ()
    for _ in range(60):
        doubling, key = [doubling] * 2, (key,)
    for x in (doubling, {"a": [0.0] * 2_000_000}):
        with pytest.raises(ValueError, match="takes the value beyond 2,000,000 entries"):
            tnt.allreduce(x)
    with pytest.raises(ValueError, match="has a key or a dtype nested more than 50 levels"):
        tnt.allreduce({key: 1})


@on_ranks(2)
def test_too_many_open_requests():
    barrier = tnt.Barrier(tnt.Group([0, 1]))
    if tnt.get_rank() == 0:
        requests = [barrier.start() for _ in range(100_000)]
        with pytest.raises(ValueError, match="has 100,000 unfinished requests, which is the limit"):
            barrier.start()
        assert not requests[0].done()
    tnt.barrier()
    if tnt.get_rank() == 1:
        for _ in range(100_000):
            barrier.execute()
        with pytest.raises(tnt.MismatchError, match="rank 0: barrier raised ValueError"):
            barrier.execute()
    barrier.execute()


@on_ranks(2)
def test_too_many_groups():
    groups = [tnt.Group([1]) for _ in range(2047 * tnt.get_rank())]
    with pytest.raises(ValueError, match="limit of 2,048 open groups has been reached on rank 1"):
        tnt.Group([0, 1])
    for group in groups[:1]:
        group.close()
    assert tnt.allreduce(1, group=tnt.Group([0, 1])) == 2


def rich_value():
    record = np.zeros(2, [("a", ">i4", (2,)), ("b", "M8[ms]")])
    keyed = {(1, b"b", 2.5, None, True): "text", Colour.RED | Colour.BLUE: b"bytes"}
    return [
        Point(record, np.ones(3, ml_dtypes.bfloat16)),
        keyed,
        (1.5, np.ones((2, 1), ">f8"), None),
    ]


@on_ranks(2)
def test_nothing_is_unpickled():
    unpickled = []
    shared_rank.spoil()  # as nothing removes a hook
    sys.addaudithook(lambda event, _: event == "pickle.find_class" and unpickled.append(event))
    with mock.patch("pickle.loads", side_effect=AssertionError):
        learned = tnt.broadcast(None if tnt.get_rank() else rich_value(), group=tnt.Group([0, 1]))
    assert (type(learned[0]), learned[1], unpickled) == (Point, rich_value()[1], [])
    pickle.loads(pickle.dumps(Point(1, 2)))
    assert unpickled


@pytest.fixture(scope="module")
def sent():
    def job():
        with mock.patch.object(description, "Reader", wraps=literals.Reader) as reader:
            tnt.broadcast(None if tnt.get_rank() else rich_value())
        return reader.call_args.args[0]

    return shared_jobs.run(job, 2)[1]


WORDS = st.one_of(
    st.binary(min_size=8, max_size=8),
    st.builds(
        literals.head, st.sampled_from(literals.Tag), st.integers(0, 9) | st.integers(0, 2**55)
    ),
    st.sampled_from(["O", "|O8", "T", "i4,O", "<U9", "|V0", "finfo", "record", "subarray"]).map(
        literals.encode
    ),
    st.integers(-(2**70), 2**70).map(literals.encode),
)
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 3), st.lists(WORDS, max_size=2)), max_size=3
)


@hypothesis.settings(max_examples=EXAMPLES, deadline=None, database=None, derandomize=True)
@hypothesis.given(EDITS, st.integers(0, 2**16), st.integers(0, 255))
def test_a_damaged_description_is_refused_or_harmless(sent, edits, place, byte):
    data = bytearray(sent)
    if not edits:
        data[place % len(data)] = byte
    for fraction, dropped, words in edits:
        at = int(fraction * len(data)) // 8 * 8
        data[at : at + 8 * dropped] = b"".join(words)
    try:
        value = description.read(bytes(data)).value
        reports = [wording.Report(each, None, "", [0]) for each in (sent, bytes(data))]
        wording.mismatch("here", reports)
        forms.materialise(bytes(data), np.zeros(200, np.uint8))
    except ValueError:
        return
    arrays = [node for _, node in description.walk(value) if isinstance(node, description.Array)]
    assert not any(array.dtype.hasobject or array.own_dtype.hasobject for array in arrays)


@pytest.mark.parametrize("spelled", ["O", "|O8", "i4,O", "T", ("ml_dtypes", "finfo", True)])
def test_a_dtype_of_references_is_never_read(spelled):
    for nested in (spelled, ("subarray", spelled, (2,)), ("record", (("a", spelled, 0),), 8)):
        with pytest.raises(ValueError, match="where a dtype belongs"):
            literals.read_dtype(nested)
