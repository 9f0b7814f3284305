import itertools
import re

import numpy as np
import pytest
from jobs import algorithms, distinct, on_all_paths
from values import Pair

import tntcomm as tnt

F32 = np.float32
DIFFERENT_VALUES = [
    (np.ones(409_600, F32), np.ones(409_598, F32), "x is float32[409600]", "x is float32[409598]"),
    (np.ones((2, 3)), np.ones((3, 2)), "x is float64[2, 3]", "x is float64[3, 2]"),
    (np.ones(4, F32), np.ones(4, np.int32), "x is float32[4]", "x is int32[4]"),
    (np.ones(1), np.ones(1 << 20), "x is float64[1]", "x is float64[1048576]"),
    (np.ones(0), np.ones((0, 1)), "x is float64[0]", "x is float64[0, 1]"),
    (1, 1.0, "x is int64[]", "x is float64[]"),
    ([1, 2], [1], "x is a list of 2", "x is a list of 1"),
    ([[1], 2], [1, [2]], "[0] is a list of 1", "[0] is int64[]"),
    ([1, None], [None, 1], "[0] is int64[]", "[0] is None"),
    ({"a": 1, "b": 1}, {"a": 1}, "x is a dict with 'b'", "x is a dict without 'b'"),
    ({1: 1}, {"1": 1}, "x is a dict with 1 and without '1'", "x is a dict with '1' and without 1"),
    (Pair(1, 2), (1, 2), "x is a namedtuple of left, right", "x is a tuple of 2"),
    (
        {"p": Pair(1, 2)},
        {"p": Pair(1, 2j)},
        "['p'].right is int64[]",
        "['p'].right is complex128[]",
    ),
]


def assert_mismatch(group, call, *lines):
    """Rank 1 is the odd one out. Afterwards the group works on."""
    with pytest.raises(tnt.MismatchError) as caught:
        call(group.rank == 1)
    shown = [re.sub(" +", " ", line) for line in str(caught.value).splitlines()[1:-1]]
    shown = [re.fullmatch(rf"(.*), at {re.escape(__file__)}:\d+", line)[1] for line in shown]
    assert shown == [f" ranks 0, 2: {lines[0]}", f" rank 1: {lines[1]}"]
    assert tnt.allreduce(group.rank, group=group) == 3


@on_all_paths(3)
def test_different_values(group):
    names = {tnt.allreduce: "allreduce(sum", tnt.broadcast: "broadcast(root=0"}

    def check(function, algorithm, case):
        suffix = "" if algorithm == "auto" else f", algorithm={algorithm!r}"
        assert_mismatch(
            group,
            lambda odd: function(case[odd], group=group, algorithm=algorithm),
            *(f"{names[function]}{suffix}), {remark}" for remark in case[2:]),
        )

    for arguments in itertools.product(names, algorithms(group), DIFFERENT_VALUES):
        check(*arguments)


@on_all_paths(3)
def test_different_calls(group):
    x = np.ones((2, 2))
    calls = {
        "allreduce(sum)": lambda: tnt.allreduce(x, group=group),
        "allreduce(max)": lambda: tnt.allreduce(x, "max", group=group),
        "allreduce(sum, algorithm='ring')": lambda: tnt.allreduce(x, group=group, algorithm="ring"),
        "allgather()": lambda: tnt.allgather(x, group=group),
        "broadcast(root=0)": lambda: tnt.broadcast(x, group=group),
        "broadcast(root=1)": lambda: tnt.TensorBroadcaster(x, 1, group).start(x).wait(),
        "broadcast(root=2)": lambda: tnt.broadcast(None, 2, group=group),
        "barrier()": lambda: tnt.barrier(group=group),
    }
    for pair in [(usual, odd) for usual in calls for odd in calls if usual != odd]:
        assert_mismatch(group, lambda is_odd, pair=pair: calls[pair[is_odd]](), *pair)


@on_all_paths(3)
def test_allgather_may_differ_along_its_axis_alone(group):
    assert_mismatch(
        group,
        lambda odd: tnt.allgather(np.ones((2, 3 + odd)), group=group),
        "allgather(), x is float64[2, 3], on axis 0",
        "allgather(), x is float64[2, 4], on axis 0",
    )
    assert_mismatch(
        group,
        lambda odd: tnt.allgather(np.ones((2, 2)), int(odd), group=group),
        "allgather(), x is float64[2, 2], on axis 0",
        "allgather(), x is float64[2, 2], on axis 1",
    )
    assert_mismatch(
        group,
        lambda odd: tnt.allgather(np.zeros(1, "M8[s]" if odd else "M8[D]"), None, group=group),
        "allgather(), x is datetime64[D][1], flattened",
        "allgather(), x is datetime64[s][1], flattened",
    )


@on_all_paths(3)
def test_a_receiver_without_a_value_hides_no_mismatch(group):
    with pytest.raises(tnt.MismatchError, match=r"rank 2: broadcast\(root=0\), x is float64\[3\]"):
        tnt.broadcast([np.ones(2), None, np.ones(3)][group.rank], group=group)
    assert_mismatch(
        group,
        lambda odd: tnt.broadcast(1 if odd else None, group=group),
        "broadcast(root=0), x is None",
        "broadcast(root=0), x is int64[]",
    )


@on_all_paths(3)
def test_no_output_is_touched(group):
    for algorithm in algorithms(group):
        for length in (4, 500_000):
            for function in (tnt.allreduce, tnt.broadcast):
                x = [np.full(length, group.rank + 1), np.ones(1 + (group.rank == 1))]
                with pytest.raises(tnt.MismatchError):
                    function(x, out=x, group=group, algorithm=algorithm)
                assert distinct(x[0]) == {group.rank + 1}


@on_all_paths(3)
def test_a_call_refused_on_one_rank_takes_its_turn(group):
    x = np.ones(3)
    plan = tnt.TensorAllreducer(x, group)
    for refused, reason in [
        (lambda: tnt.allreduce(["text"], group=group), r"TypeError: x\[0\] is a str"),
        (lambda: tnt.allreduce(x, "add", group=group), "ValueError: op must be"),
        (lambda: tnt.allreduce(x, out=x[:2], group=group), "ValueError: out is float64"),
        (lambda: tnt.broadcast(x, 3, group=group), "ValueError: root must be"),
        (lambda: plan.start(x[:2]), "ValueError: x is float64"),
        (lambda: group.split("red"), "TypeError: color and key"),
    ]:
        if group.rank == 1:
            with pytest.raises((TypeError, ValueError)):
                refused()
        else:
            with pytest.raises(tnt.MismatchError, match=rf"rank 1: +\w+ raised {reason}"):
                plan.allreduce(x)
        assert plan.allreduce(x * group.rank).tolist() == [3, 3, 3]


@on_all_paths(3)
def test_a_refusal_does_not_wait_for_the_peers(group):
    if group.rank == 1:
        with pytest.raises(TypeError):
            tnt.allreduce("text", group=group)
    tnt.barrier()
    if group.rank != 1:
        with pytest.raises(tnt.MismatchError):
            tnt.allreduce(1, group=group)
    assert tnt.allreduce(1, group=group) == 3


@on_all_paths(3)
def test_an_allgathers_out_of_the_wrong_length(group):
    out = {"v": np.zeros(4 if group.rank == 1 else 3, int)}
    error, message = tnt.MismatchError, r"rank 1 refused .* out\['v'\]"
    if group.rank == 1:
        error, message = ValueError, r"out\['v'\] has length 4 .* the result has 3"
    with pytest.raises(error, match=message):
        tnt.allgather({"v": np.ones(group.rank, int)}, out=out, group=group)
    assert not out["v"].any()
    assert tnt.allreduce(1, group=group) == 3
