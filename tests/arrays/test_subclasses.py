"""Values that mean more than their numbers are refused, and other subclasses are not."""

import collections
import enum
import functools
import tempfile

import numpy as np
import pytest
from jobs import needs, on_ranks

import tntcomm as tnt


class Steps(list):
    total = functools.cached_property(sum)


def assert_refused(x, reason):
    """By every kind of call, as `out` too, and before anything is sent."""
    rank, good = tnt.get_rank(), np.ones((1, 1))
    for call in (tnt.allreduce, tnt.broadcast, tnt.allgather, tnt.assert_identical, tnt.share):
        with pytest.raises(tnt.MismatchError if rank else TypeError, match=reason):
            call([good if rank else x])
    for call in (lambda: tnt.send(x, 1 - rank), lambda: tnt.recv(1 - rank, out=x)):
        with pytest.raises(TypeError, match=reason):
            call()
    assert tnt.sendrecv(rank, 1 - rank, 1 - rank) == 1 - rank


def with_unit(value):
    value.unit = "km"
    return value


@on_ranks(2)
def test_arrays_and_numbers_that_hold_more_than_their_elements():
    def array_of(**members):
        return np.ones((1, 1)).view(type("Length", (np.ndarray,), members))

    for x, reason in [
        (with_unit(array_of()), r"Length, whose attribute unit would be ignored.*asarray\(\)"),
        (with_unit(array_of(__slots__=["unit"])), "attribute unit"),
        (array_of(unit="km"), "attribute unit"),
        (array_of(__array_ufunc__=None), "own arithmetic"),
        (np.ones((1, 1)).view(np.matrix), "matrix, whose own arithmetic"),
        (with_unit(np.ones(1).view(type("Rows", (np.recarray,), {}))), "attribute unit"),
        (with_unit(type("Length", (float,), {})(1)), "attribute unit.*the plain number"),
        (with_unit(type("Length", (np.float32,), {})(1)), "attribute unit.*the plain number"),
    ]:
        assert_refused(x, reason)


@on_ranks(2)
def test_a_wrapper_that_forwards_to_an_array():
    class Length:
        def __getattr__(self, name):
            return getattr(np.ones((1, 1)), name)

    assert_refused(Length(), "is a Length")


@on_ranks(2)
def test_subclasses_that_add_nothing_to_the_elements_work():
    class Image(np.ndarray):
        width = property(lambda self: self.shape[1])

        def mirrored(self):
            return self[:, ::-1]

    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, float, "w+", shape=3)
        mapped[:] = 1
        assert tnt.allreduce(mapped, out=mapped).tolist() == [2, 2, 2]
    records = np.rec.fromrecords([(tnt.get_rank(), 0.5)], names="id, mass")
    assert tnt.allgather(records).id.tolist() == [0, 1]
    assert tnt.allreduce(np.ones((1, 4)).view(Image)).width == 4
    assert tnt.allreduce([enum.IntEnum("Level", "LOW HIGH").HIGH, np.longlong(1), 1j]) == [4, 2, 2j]


@on_ranks(2)
def test_containers_whose_attributes_hold_data():
    class Totals(dict):
        def __init__(self, **entries):
            super().__init__(entries)
            vars(self).update(entries)

    totals, state = Totals(count=1), collections.OrderedDict(count=1)
    state.title, state._version = "kept", 3
    assert (tnt.allreduce(totals).count, tnt.allreduce(state).title) == (2, "kept")
    for x in (totals, type("Steps", (list,), {})([1])):
        for x.mean in (np.ones(1), 0.5, {"loss": [1.0]}):
            assert_refused(x, "attribute mean is none of its entries")


@on_ranks(2)
def test_containers_keep_their_labels_and_drop_their_caches():
    class Vector(tuple):
        label = "default"

    steps, vector, record = Steps([1]), Vector([1]), type("Record", (dict,), {})(name=1)
    vector.label = record.name = "own"
    assert (steps.total, tnt.allreduce(steps).total, tnt.allreduce(steps, out=steps).total) == (
        1,
        2,
        2,
    )
    assert (tnt.allreduce(vector).label, tnt.allreduce(record).name) == ("own", "own")


@needs("astropy")
@needs("pint")
@on_ranks(2)
def test_the_quantities_of_astropy_and_pint():
    import astropy.units
    import pint

    for number in (np.ones((1, 1)), 1.0):
        assert_refused(number * astropy.units.km, "Quantity.*same unit")
        assert_refused(pint.Quantity(number, "km"), r"Quantity.*m_as\(unit\)")
