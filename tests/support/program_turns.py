"""One rank's part in one step of a program: its data, where that lies, and the checks."""

import functools
import itertools
import math
from random import Random

import numpy as np
import pytest
import values
from jobs import algorithms
from values import Leaf, map_leaves, native, pair_leaves

from tntcomm._runtime import state

NEEDS_GROUP = "what is left of the step must come before its group closes"
PLANS = {
    "allreduce": "TensorAllreducer",
    "broadcast": "TensorBroadcaster",
    "allgather": "TensorAllgatherer",
}
# Data repeats, so that it is quick to make and to reduce. The engine cuts at no multiple of this.
PERIOD = 509
STARTS = 8191


@functools.cache
def _stock(dtype):
    return values.data(Leaf(dtype, (STARTS + PERIOD,), 0), 0)


def _repeated(period, shape):
    count = math.prod(shape)
    return np.tile(period, count // PERIOD + 1)[:count].reshape(shape)


def leaves(value):
    return [leaf for leaf, _ in pair_leaves(value, value)]


def bits(value):
    return b"".join(native(leaf).tobytes() for leaf in leaves(value))


def assert_value(result, expected, out=None, tolerances=None):
    pairs = pair_leaves(expected, result)
    for (wanted, got), tolerance in zip(pairs, tolerances or itertools.repeat(0), strict=False):
        got = native(got)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (got.dtype, got.shape)
        if got.tobytes() == wanted.tobytes():
            continue
        # Only a float may differ in its bits. Comparing all elements as floats would be slow.
        got, wanted = got.ravel(), wanted.ravel()
        at = np.flatnonzero(got != wanted)
        assert values.is_inexact(got.dtype), f"got {got[at]} and not {wanted[at]}, at {at}"
        values.assert_same(got[at], wanted[at], tolerance)
    assert out is None or all(got is given for given, got in pair_leaves(out, result))


def _release(x, original):
    """Check that a call has left its input alone, and spoil that for any peer that still reads."""
    assert_value(x, original)
    for leaf in leaves(x):
        if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
            leaf[...] = np.zeros((), leaf.dtype)


class Turn:
    def __init__(self, run, step):
        self.run, self.step, self.tnt = run, step, run.tnt
        self.rank, self.size = step.members.index(run.rank), len(step.members)
        self.group, self.style = run.groups.get(step.group), step.styles[self.rank]
        self.options = {"group": self.group, "name": step.name}
        self.envelope = {"group": self.group, "tag": step.number}
        self.random = Random(f"{step.seed} {step.number} {self.rank}")
        # This step's arrays lie behind those of the steps that are still open.
        self.ends = {
            memory: max((turn.ends[memory] for turn in run.open_turns), default=0)
            for memory in run.memories
        }

    def _period(self, leaf, rank):
        start = self.step.seed * 1013 + self.step.number * 89 + leaf.seed * 7 + rank * 601
        period = _stock(leaf.dtype)[start % STARTS :][:PERIOD]
        # Such a leaf may be passed as a Python int, which is not to overflow.
        return period >> 58 if (leaf.dtype, leaf.shape) == (np.int64, ()) else period

    def data(self, form, rank):
        return map_leaves(lambda leaf: _repeated(self._period(leaf, rank), leaf.shape), form)

    def own(self, form):
        return self.data(form, self.rank)

    def messages(self, lengths, rank):
        byte = np.dtype(np.uint8)
        return self.data([Leaf(byte, (each,), seed) for seed, each in enumerate(lengths)], rank)

    def reduced(self, form, op, count=None):
        """Combine the data of the first `count` members, or of all."""

        def combine(leaf):
            periods = [self._period(leaf, rank) for rank in range(self.size)]
            if count == 0:
                return _repeated(values.identity(periods[0], op), leaf.shape)
            return _repeated(values.reduced(periods[:count], op), leaf.shape)

        return map_leaves(combine, form)

    def tolerances(self, x, op):
        return [values.tolerance(leaf, op, self.size) for leaf in leaves(x)]

    def splits(self, rows, rank):
        random = Random(f"{self.step.seed} {self.step.first} {rank}")
        places = [0, rows, *random.choices(range(rows + 1), k=3 * self.size)]
        return np.diff([0, *sorted(random.choices(places, k=self.size - 1)), rows])

    def neighbours(self, distance):
        return (self.rank + distance) % self.size, (self.rank - distance) % self.size

    def usable(self, algorithm):
        """Only the running job knows whether it has MPI, and whether a group spans hosts."""
        if algorithm == "mpi" and state.current().membership.mpi:
            return algorithm
        names = algorithms(self.group or self.tnt.Group(), self.step.call)
        return algorithm if algorithm in names else "auto"

    def _room(self, like, memory):
        """Return an array in memory that earlier steps have used, or None if there is none."""
        if memory == "new" or not like.ndim:
            return None
        start = -(-self.ends[memory] // 64) * 64 + self.random.choice([0, 0, 16, like.itemsize])
        if start + like.nbytes > self.run.memories[memory].size:
            return None
        self.ends[memory] = start + like.nbytes
        return np.ndarray(like.shape, like.dtype, self.run.memories[memory], start)

    def hold(self, value, writable=False):
        """Return a copy of the value, as this member's style has it."""

        def copy(array):
            room = self._room(array, self.style.memory)
            if room is None:
                return values.dress(array, self.random.getrandbits(32), writable)
            room[...] = array
            return room

        return map_leaves(copy, value, reverse_keys=self.rank % 2)

    def blank(self, expected, memory=None):
        """Return an `out`, unless this member's style is to pass none."""

        def make(array):
            room = self._room(array, memory or self.style.out_memory)
            if room is None:
                return values.dress(np.zeros_like(array), self.random.getrandbits(32), True)
            return room

        return None if self.style.into == "new" else map_leaves(make, expected)

    def hold_both(self, value, expected):
        """Return the input and `out`. In place, an `out` of another form overlaps the input."""
        if self.style.into != "in place":
            return self.hold(value), self.blank(expected)
        before, x = dict(self.ends), self.hold(value, writable=True)
        forms = [[(leaf.dtype, leaf.shape) for leaf in leaves(each)] for each in (value, expected)]
        if forms[0] == forms[1]:
            return x, x
        after, self.ends = self.ends, before
        out = self.blank(expected, self.style.memory)
        self.ends = {memory: max(end, after[memory]) for memory, end in self.ends.items()}
        return x, out

    def send(self, value, dest):
        x = self.hold(value)
        self.tnt.send(x, dest, **self.envelope)
        _release(x, value)

    def receive(self, expected, source):
        out = self.blank(expected)
        assert_value(self.tnt.recv(source, out=out, **self.envelope), expected, out)

    def collective(self, value, expected, beside=None, **arguments):
        """Make the step's call. It is to return `expected`, or the pair of that and `beside`."""
        x, out = self.hold_both(value, expected)
        arguments |= self.options
        if self.step.flaw:
            self._mismatch(x, out, arguments)
        starts = self.style.how.endswith("start")
        result = self._function(x, arguments, starts)(x, out=out)
        if starts:
            yield
            result = result.wait()
        if self.style.into != "in place":
            _release(x, value)
        if not starts:
            yield  # so that a later call has the chance to spoil the result
        if beside is not None:
            result, second = result
            assert_value(second, beside)
        assert_value(result, expected, out, self.tolerances(value, arguments.get("op")))

    def _function(self, x, arguments, starts):
        call, plans = self.step.call, self.run.plans
        if call in PLANS and self.style.how.startswith("plan"):
            if self.step.first not in plans:
                options = {key.replace("root", "root_rank"): arguments[key] for key in arguments}
                plans[self.step.first] = getattr(self.tnt, PLANS[call])(x, **options)
            return getattr(plans[self.step.first], "start" if starts else call)
        function = getattr(self.tnt, call)
        if starts:
            return functools.partial(self.tnt.start, function, **arguments)
        return functools.partial(function, **arguments)

    def _mismatch(self, x, out, arguments):
        kind, member = self.step.flaw
        function, before = getattr(self.tnt, self.step.call), bits(out)
        attempt = functools.partial(function, x, out=out, **arguments)
        if self.rank == member:
            attempt = {
                "name": functools.partial(attempt, name="another"),
                "call": functools.partial(self.tnt.barrier, **self.options),
                "form": functools.partial(function, [x], **arguments),
            }[kind]
        if self.style.how.endswith("start"):
            attempt = self.tnt.start(attempt.func, *attempt.args, **attempt.keywords).wait
        with pytest.raises(self.tnt.MismatchError):
            attempt()
        assert bits(out) == before
