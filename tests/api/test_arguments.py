"""Bad arguments are refused before anything is sent, so this process serves as a job of one."""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from values import Pair

import tntcomm as tnt
from tntcomm._names import OPS

X = np.ones(4)
LOOP = [1]
LOOP.append({"again": LOOP})
DEEP = functools.reduce(lambda inner, _: [inner], range(200), 1)
READ_ONLY = np.broadcast_to(X, 4)


class Masked(np.ndarray):
    """As Astropy's, which does not derive from NumPy's."""

    mask = filled = None


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (
            {"encoder": [1, 2, "s"]},
            TypeError,
            r"x\['encoder'\]\[2\] is a str, which only broadcast",
        ),
        (Pair(1, np.array([{}])), TypeError, r"x\.right has dtype object"),
        (np.zeros(1, [("a", "O")]), TypeError, "references"),
        ([np.ma.array([1])], TypeError, r"x\[0\] is a masked array"),
        (X.view(Masked), TypeError, "x is a masked array"),
        ([{1}], TypeError, r"x\[0\] is a set; a leaf must be"),
        ({"a": LOOP}, ValueError, r"x\['a'\]\[1\]\['again'\] is a list that contains itself"),
        (DEEP, ValueError, "nested more than 100 levels"),
        ([2**63], ValueError, r"x\[0\] is an int that does not fit in int64"),
        ([{frozenset(): 1}], TypeError, r"x\[0\] has a key of type frozenset"),
        (
            {"t": np.zeros(1, "M8[s]")},
            TypeError,
            r"x\['t'\] has dtype datetime64\[s\], which cannot",
        ),
        (np.ones(1, np.longdouble), TypeError, "cannot be reduced"),
        (
            np.ones(1, bool),
            TypeError,
            'x is bool, which has no sum; use op="or" or op="and", or cast',
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_values(x, error, message):
    with pytest.raises(error, match=message):
        tnt.allreduce(x)
    assert tnt.allreduce(1) == 1


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (X, np.ones(5), r"out is float64\[5\], but the result is float64\[4\]"),
        (X, X.astype("f4"), r"out is float32\[4\], but"),
        (X, 1.0, r"out is float64\[\], but"),
        (X, READ_ONLY, "out is read-only"),
        (X, as_strided(np.ones(1), (4,), (0,)), "out has elements that share memory"),
        (np.ones((3, 2)), as_strided(np.ones(4), (3, 2), (8, 8)), "elements that share memory"),
        ([X, X], [X, X[::-1]], r"out\[0\] and out\[1\] share memory, but are not the same view"),
        ([X, X.view("i8")], [X, X.view("i8")], r"out\[0\] and out\[1\] share memory"),
        ([X[:2], X[:2]], [X[::2], X[2:]], r"out\[0\] and out\[1\] share memory"),
        ([X, X], [X], "out is a list of 1, but x is a list of 2"),
        ({"a": X}, {"b": X}, "out is a dict with 'b' and without 'a'"),
        ([X], [None], r"out\[0\] is None, but x\[0\] is float64\[4\]"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_out(x, out, message):
    for function in (tnt.allreduce, tnt.broadcast):
        with pytest.raises(ValueError, match=message):
            function(x, out=out)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tnt.allreduce(X, "avg"), ValueError, "op must be 'sum', 'mean', .* not 'avg'"),
        (lambda: tnt.allreduce(X, max), TypeError, "op must be"),
        (lambda: tnt.allreduce(X, compression="zip"), ValueError, "must be None, 'fp16' or 'bf16'"),
        (lambda: tnt.barrier(algorithm="star"), ValueError, "algorithm must be 'auto', "),
        (lambda: tnt.barrier(group=[0]), TypeError, "group must be a tntcomm.Group"),
        (lambda: tnt.broadcast(X, 1), ValueError, "root must be a rank .* 0 to 0, not 1"),
        (lambda: tnt.broadcast(X, -1), ValueError, "root must be a rank"),
        (lambda: tnt.broadcast(X, 2**40), ValueError, "out of range"),
        (lambda: tnt.broadcast(X, 0.0), TypeError, "root must be an integer"),
        (lambda: tnt.allgather([X], 1), ValueError, r"x\[0\] has 1 dimension, so no axis 1"),
        (lambda: tnt.allgather(X, out=np.ones((4, 1))), ValueError, r"result is float64\[\*\]"),
        (
            lambda: tnt.TensorAllreducer(X).allreduce(X[:2]),
            ValueError,
            r"example it is float64\[4\]",
        ),
        (lambda: tnt.TensorBroadcaster([X]).broadcast(), ValueError, "x is None, but"),
        (lambda: tnt.TensorAllgatherer(X, axis=0).start(np.ones((4, 1))), ValueError, "example"),
        (lambda: tnt.TensorAllreducer(X, "sum"), TypeError, "group must be"),
        (lambda: tnt.Request(), TypeError, "comes from start"),
        (lambda: tnt.Group([0, 0]), ValueError, "twice"),
        (lambda: tnt.Group([0, 1]), ValueError, "no rank 1"),
        (lambda: tnt.Group([]), ValueError, "only members"),
        (lambda: tnt.Group(3), TypeError, "sequence of integers"),
        (lambda: tnt.Group().to_global_rank(-1), ValueError, "no rank -1"),
        (lambda: tnt.Group.from_mpi("world"), TypeError, "mpi4py intracommunicator"),
        (lambda: setattr(tnt.Group(), "timeout", -1), ValueError, "0 or more"),
        (lambda: setattr(tnt.Group(), "timeout", None), TypeError, "0 for none"),
        (lambda: tnt.init(-1), ValueError, "devices_per_node"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_every_op_of_the_engine_has_a_public_name():
    assert {op.value for op in tnt.ReductionOp} == set(OPS)
