"""Dict keys that could change on the way, and containers that could not be rebuilt."""

import enum

import numpy as np
import pytest
from jobs import on_ranks
from values import Pair

import tntcomm as tnt


class Bits(enum.Flag, boundary=enum.KEEP):
    LOW = 1


class Level(enum.IntEnum):
    HIGH = 7


class Mode(enum.StrEnum):
    FAST = "fast"


class Token(str):
    """Equal to itself alone."""

    __eq__, __hash__ = object.__eq__, object.__hash__


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Row(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Indirect(dict):
    def __init__(self, **entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)

    def __iter__(self):
        return iter(self.entries)

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value


class Single(list):
    def __copy__(self):
        return self


@on_ranks(2)
def test_keys_arrive_as_they_were_sent():
    times = [np.datetime64(5, "ns"), np.timedelta64(6, "ns"), np.datetime64("2020-02-02")]
    others = [(times[0], 1), Bits(8), Bits(16), Bits(9), Bits(0), Level.HIGH, Mode.FAST, Pair(1, 2)]
    sent = {key: index for index, key in enumerate([*times, *others, 5, np.float32(0.1), -0.0])}
    rank = tnt.get_rank()
    for got in (tnt.broadcast(None if rank else sent), tnt.sendrecv(sent, 1 - rank, 1 - rank)):
        assert got == sent
        assert repr(list(got)[:3]) == repr(times)
    for keys in ((times[0], 5), (times[0], np.datetime64(5, "ps")), (Bits(8), Bits(16))):
        with pytest.raises(tnt.MismatchError):
            tnt.allreduce({keys[rank]: 1})


@pytest.mark.parametrize(
    "key", [np.nan, (1, np.float32("nan")), np.datetime64("NaT", "s"), Token("a")], ids=repr
)
def test_a_key_that_would_not_equal_its_copy_is_not_sent(key):
    for call in (tnt.broadcast, tnt.scatter, lambda x: tnt.sendrecv(x, 0, 0)):
        with pytest.raises(TypeError, match=r"x\[0\] has the key .* would not equal its copy"):
            call([{key: np.ones(1)}])
    assert tnt.allreduce({key: 3})[key] == 3


@pytest.mark.parametrize("keys", [(float("nan"), float("nan")), (Token("a"), "a")], ids=repr)
def test_keys_that_would_collide_are_refused(keys):
    with pytest.raises(TypeError, match="which other ranks cannot tell apart"):
        tnt.allreduce(dict.fromkeys(keys, 1))


def test_an_unknown_enum_within_a_key_is_an_error():
    local = enum.Enum("Local", "ONE")
    with pytest.raises(ValueError, match="whose enum is not defined here"):
        tnt.sendrecv({(local.ONE, 1): 1}, 0, 0)


@pytest.mark.parametrize(
    ("x", "plain"),
    [
        (Frozen(a=1), "dict"),
        (Indirect(a=1), "dict"),
        (Point(1, 2), "tuple"),
        (Row(1), "tuple"),
        (Single([1]), "list"),
    ],
    ids=repr,
)
def test_a_container_that_cannot_be_rebuilt(x, plain):
    message = rf"x\['k'\] is a {type(x).__name__}, which cannot be rebuilt .* pass {plain}\(\)"
    with pytest.raises(TypeError, match=message):
        tnt.allreduce({"k": x})


def test_arrays_in_a_frozen_container_are_filled():
    out = Frozen(a=np.zeros(1), b=Point(np.zeros(1), None))
    assert tnt.allreduce({"a": np.ones(1), "b": (np.ones(1), None)}, out=out) is out
    assert out["a"] == out["b"][0] == 1
