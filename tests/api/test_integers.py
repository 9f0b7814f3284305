"""Sums and products of Python's ints are exact, or raise on every rank."""

import itertools
import math
import random

import numpy as np
import pytest
from jobs import algorithms, on_all_paths, on_ranks, scaled

import tntcomm as tnt

EXACT = {"sum": sum, "prod": math.prod}


def fits(number):
    return -(2**63) <= number < 2**63


def draw(chance, op, size):
    """Return an int for each rank. Their results lie on both sides of what int64 holds."""
    edge = 2**63 // size if op == "sum" else round(2 ** (63 / size))
    near = [0, 1, 2, edge, edge, edge, 2 * edge, 2**62, 2**63 - 1]
    numbers = [chance.choice([1, 1, -1]) * chance.choice(near) for _ in range(size)]
    return [min(max(each + chance.randint(-1, 1), -(2**63)), 2**63 - 1) for each in numbers]


@on_all_paths(3)
def test_every_reduction_agrees_with_python(group):
    chance, rank, size, outcomes = random.Random(0), group.rank, group.size, set()
    calls = [
        (lambda x, op: tnt.start(tnt.allreduce, x, op, group=group).wait(), [size] * size),
        (lambda x, op: tnt.reduce(x, op, 1, group=group), [None, size, None]),
        (lambda x, op: tnt.scan(x, op, group=group), [1, 2, 3]),
        (lambda x, op: tnt.scan(x, op, exclusive=True, group=group), [0, 1, 2]),
        *(
            (lambda x, op, a=name: tnt.allreduce(x, op, algorithm=a, group=group), [size] * size)
            for name in algorithms(group, "allreduce")
        ),
    ]
    for _, op, (call, counts) in itertools.product(range(scaled(50) + 1), EXACT, calls):
        numbers = draw(chance, op, size)
        results = [None if count is None else EXACT[op](numbers[:count]) for count in counts]
        x = {"a": np.int64(2**62), "b": numbers[rank], "c": np.ones(2), "d": 1}
        outcomes.add(is_exact := all(fits(each or 0) for each in results))
        if is_exact:
            assert repr((call(x, op) or {}).get("b")) == repr(results[rank])
        else:
            with pytest.raises(OverflowError, match=r"of x\['b'\] does not fit in int64"):
                call(x, op)
    assert outcomes == {False, True}


@on_ranks(2)
def test_no_output_is_touched_and_numpys_ints_still_wrap():
    x = [np.ones(100_000), 2**62]
    with pytest.raises(OverflowError, match="allgather_object"):
        tnt.allreduce(x, out=x)
    assert (set(x[0]), x[1]) == ({1}, 2**62)
    for kind in (np.int64, np.array):
        assert tnt.allreduce(kind(2**62)) == -(2**63)
        with pytest.raises(OverflowError):
            tnt.allreduce(kind(2**63 - 1) if tnt.get_rank() else 1)
    assert tnt.allreduce(2**63 - 1, "mean") == float(2**63)
