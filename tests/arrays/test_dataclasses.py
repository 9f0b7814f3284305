"""Dataclasses as containers. JAX's nodes are tested with JAX."""

import dataclasses
import functools

import numpy as np
import pytest
from jobs import on_ranks

import tntcomm as tnt


@dataclasses.dataclass
class State:
    weights: object
    step: object = 1

    @functools.cached_property
    def double(self):
        return 2 * self.step


@dataclasses.dataclass(frozen=True, slots=True)
class Scaled:
    value: object

    def __post_init__(self):
        object.__setattr__(self, "value", 10 * self.value)


@dataclasses.dataclass
class Other:
    weights: object
    step: object = dataclasses.field(init=False)


@dataclasses.dataclass
class Exporter:
    label: str

    def __dlpack__(self, **options):
        return np.ones(2).__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


@on_ranks(2)
def test_every_call_takes_them():
    rank, x = tnt.get_rank(), State({"a": Scaled(np.arange(2))}, np.ones(2))
    assert x.double.tolist() == [2, 2]
    for result, value, step in [
        (tnt.allreduce(x), [0, 20], [2, 2]),
        (tnt.broadcast(None if rank else x), [0, 10], [1, 1]),
        (tnt.allgather(x), [0, 10, 0, 10], [1] * 4),
        (tnt.scatter(None if rank else x), [10 * rank], [1]),
        (tnt.sendrecv(x, 1 - rank, 1 - rank), [0, 10], [1, 1]),
        (tnt.share(None if rank else x), [0, 10], [1, 1]),
    ]:
        assert (type(result), type(result.weights["a"])) == (State, Scaled)
        assert (result.weights["a"].value.tolist(), result.step.tolist()) == (value, step)
        assert result.double.tolist() == [2 * each for each in step]
    assert x.step.tolist() == [1, 1]
    assert tnt.empty_like(x).step.shape == (2,)
    with pytest.raises(tnt.MismatchError, match=r"\.step"):
        tnt.assert_identical(State(1, rank))


@on_ranks(2)
def test_out_is_filled():
    frozen = Scaled(np.ones(1))
    x = State([frozen, Scaled(1)])
    assert tnt.allreduce(x, out=x) is x
    assert (x.weights[0] is frozen, frozen.value[0], x.weights[1].value, x.step) == (
        True,
        20,
        20,
        2,
    )
    with pytest.raises(ValueError, match=r"out\[[01]\]\.weights"):
        tnt.allreduce([State(1), State(5)], out=[State(0)] * 2)


@on_ranks(2)
def test_errors():
    rank, unfinished = tnt.get_rank(), Other(1)
    with pytest.raises(TypeError, match=r"x\[0\] is a Other whose field step has no value"):
        tnt.allreduce([unfinished])
    unfinished.step = 1
    with pytest.raises(tnt.MismatchError, match="is a Other of weights, step"):
        tnt.allreduce(unfinished if rank else State(1))
    with pytest.raises(TypeError, match=r"x\.weights is a type"):
        tnt.allreduce(State(State))
    unfinished.weights = unfinished
    with pytest.raises(ValueError, match="contains itself"):
        tnt.allreduce(unfinished)

    if rank:
        with pytest.raises(TypeError, match="not defined here"):
            tnt.broadcast(None)
    else:
        tnt.broadcast(dataclasses.make_dataclass("Local", ["a"])(1))


@on_ranks(2)
def test_no_attribute_keeps_its_old_value():
    class Slotted(Scaled):
        __slots__ = ("mean",)

    for extended in (State(1), Slotted(1)):
        object.__setattr__(extended, "mean", 0.5)
        for call in (tnt.allreduce, tnt.broadcast, lambda x: tnt.send(x, 0)):
            with pytest.raises(TypeError, match=r"x\[0\] is a .* whose attribute mean is no field"):
                call([extended])
    x = State(None, np.ones(1))
    assert (x.double[0], tnt.allreduce(x, out=x).double[0]) == (2, 4)


def test_one_that_is_an_array_stays_a_leaf():
    assert tnt.allreduce(Exporter("label")).tolist() == [1, 1]
