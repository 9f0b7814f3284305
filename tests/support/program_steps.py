"""Draws programs: lists of steps that depend only on a seed and the number of ranks."""

import inspect
import math
from random import Random
from typing import NamedTuple

import values
from jobs import PLACEMENTS
from program_calls import CALLS
from values import Leaf, Pair

from tntcomm._names import COMPRESSIONS, OPS, SERVED_BY

KIB, MIB = 1 << 10, 1 << 20
CARRYING = [call for call in CALLS if call in SERVED_BY["auto"] and call != "barrier"]
CUTTING = ["reduce_scatter", "scatter", "alltoall"]
# "new" is an array of the step's own, in any layout. The others are `program_jobs.Run.memories`.
MEMORIES = ["new", "new", "new", "private", "inherited", "empty", "empty", "earlier", "latest"]


def thresholds(ranks):
    """Return the sizes in bytes at which the engine changes its method."""
    slot = max(MIB // ranks // 128 * 128, 128 * KIB)
    return [
        32,  # data leaves the header's cache line
        64,
        512,  # results are no longer carved from a block, and copies use `rep movsb`
        KIB,  # the mean leaf of a direct call
        2 * KIB,  # a part of a copy that bypasses the caches
        4 * KIB,  # the ways are timed, a broadcast rotates, and a description crosses hosts
        8 * KIB,  # the tree, and data for other ranks in the agreement
        12 * KIB,  # a reduction is sliced
        16 * KIB,  # direct calls, a description, and the mean leaf of a single copy
        32 * KIB,  # a send waits, and data leaves the agreement
        64 * KIB,  # a buffer, single copies, rails, and slicing where ranks share cores
        128 * KIB,  # a chunk, early data, and an object's array out of band
        256 * KIB,  # a message of a schedule, and a message's single copy
        512 * KIB,  # direct calls from a root
        slot // ranks // 64 * 64,  # a slot's slice for one rank
        slot // 2,  # a chunk of a broadcast
        slot,
        MIB,  # a ring, a chunk of a single copy, the pool, and a small request
        2 * MIB,  # a result bypasses the caches
        4 * MIB,  # a step of a direct call
        8 * MIB,  # a step of a message's single copy
        16 * MIB,  # the buffer of MPI's own collectives
    ]


class Edge(NamedTuple):
    """Asks for one plain array, each of whose equal shares is just beside a threshold."""

    threshold: int
    is_above: bool
    shares: int = 1


class Style(NamedTuple):
    """How one member makes a call."""

    how: str
    into: str
    memory: str
    out_memory: str


class Step(NamedTuple):
    seed: int
    number: int
    call: str
    group: str
    members: tuple
    arguments: dict
    styles: list  # one for each member
    name: str | None
    flaw: tuple | None  # what one member does wrong in a first attempt, and that member
    first: int  # the number of the step that this one repeats, or its own


class Arguments:
    """Each method draws the argument of its name, for any call that has such a parameter."""

    def __init__(self, random, call, size, edge=None):
        self._random, self._call, self._size, self._edge = random, call, size, edge
        self.drawn = {}
        for name in list(inspect.signature(CALLS[call]).parameters)[1:]:
            self.drawn[name] = getattr(self, name)()

    def op(self):
        return self._random.choice(["sum", "sum", "mean", *OPS])

    def root(self):
        return self._random.randrange(self._size)

    distance = root

    def axis(self):
        flat = [None] if "gather" in self._call else []
        return 0 if self._edge else self._random.choice([0, 0, 0, 1, -1, *flat])

    def learners(self):
        """The members that pass None, unless they are the root."""
        return [rank for rank, is_in in enumerate(self._for_each([True, False])) if is_in]

    splitters = learners

    def exclusive(self):
        return self.drawn["op"] != "mean" and self.uneven()

    def uneven(self):
        return not self._edge and self._random.random() < 0.4

    has_ends = uneven

    def algorithm(self):
        names = [name for name in SERVED_BY if self._call in SERVED_BY[name] and name != "nccl"]
        name = "auto" if self._edge or self._random.random() < 0.5 else self._random.choice(names)
        if "op" not in self.drawn:
            return name
        return values.usable(name, self.drawn["op"], self.drawn["form"])

    def compression(self):
        is_exact = self.drawn["op"] == "sum" and self.drawn["algorithm"] != "mpi"
        return self._random.choice([None, *COMPRESSIONS]) if is_exact and not self._edge else None

    def path(self):
        return None if self._edge else self._random.choice([None] * 3 + ["mpi", *PLACEMENTS])

    def preferred(self):
        return self._random.choice([None, None, "ring", "tree", "ordered"])

    def colors(self):
        return self._random.choices([0, 0, 0, 1, None], k=self._size)

    def keys(self):
        return self._random.choices(range(3), k=self._size)

    def lengths(self):
        """Those of messages that do not wait. Eighty of the longest fill all buffers of a pair."""
        if self._call == "last_words" or self._random.random() < 0.2:
            return [32 * KIB - self._random.randrange(100)] * 80
        sizes = self._random.sample([each for each in thresholds(2) if each <= 32 * KIB], 3)
        return [min(each + self._random.randint(-3, 3), 32 * KIB) for each in sizes]

    def array(self):
        return self._leaves(1)[0]

    def table(self):
        """A form whose leaves are equally long on the axis."""
        if self._edge or self._random.random() < 0.55:
            return self.array()
        return self._nest(self._leaves(self._random.choice([1, 2, 2, 3, 3, 5, 20])))

    def form(self):
        table = self.table()
        if isinstance(table, Leaf) and (self._edge or self._random.random() < 0.9):
            return table
        scalar = Leaf(self._random.choice(self._dtypes()), (), 100)
        short = self._leaves(1, self._random.randrange(5), first_seed=101)
        return self._random.choice([scalar, [table, scalar], self._nest([*short, table, None])])

    def styles(self):
        hows = self._for_each(["call", "call", "call", "start", "start", "plan", "plan.start"])
        intos = self._for_each(["new", "out", "in place"])
        memories = self._for_each(MEMORIES)
        others = memories if self._random.random() < 0.7 else self._for_each(MEMORIES)
        return list(map(Style, hows, intos, memories, others))

    def flaw(self):
        if self._size == 1 or self._random.random() > 0.08:
            return None
        # A form cannot be wrong on the only member that passes one.
        kinds = ["name", "call"] + ["form"] * ("learners" not in self.drawn)
        return self._random.choice(kinds), self.root()

    def _for_each(self, choices):
        if self._random.random() < 0.75:
            return [self._random.choice(choices)] * self._size
        return self._random.choices(choices, k=self._size)

    def _dtypes(self):
        if "op" in self.drawn:
            return values.dtypes_for(self.drawn["op"])
        return values.NUMERIC + values.MOVED_ONLY

    def _rows(self, row_bytes, leaves):
        """A threshold may apply to a value, a leaf, a rank's share, or all ranks' values."""
        random, size = self._random, self._size
        if self._edge:
            threshold, is_above, shares = self._edge
            rows = threshold // row_bytes + 1 if is_above else (threshold - 1) // row_bytes
            return shares * rows
        sizes = thresholds(size)
        # Large values take long, so they are rare.
        [threshold] = random.choices(sizes, [min(1, 128 * KIB / each) for each in sizes])
        if threshold <= 16 * KIB and random.random() < 0.3:
            threshold *= leaves
        shares, parts = random.choice([(1, 1)] * 3 + [(size, 1), (1, size), (1, size - 1 or 1)])
        rows = threshold // parts // row_bytes * shares
        return max(0, rows + random.choice([0, random.randint(-2 * shares, 2 * shares)]))

    def _leaves(self, count, rows=None, first_seed=0):
        axis = self.drawn.get("axis") or 0
        widths = [(2,), (1, 3)] if axis == 1 else [(), (), (), (3,), (2, 2)]
        dtypes = self._random.choices(self._dtypes(), k=count)
        rests = [()] if self._edge else self._random.choices(widths, k=count)
        kinds = list(zip(dtypes, rests, strict=True))
        if rows is None:
            rows = self._rows(sum(dtype.itemsize * math.prod(rest) for dtype, rest in kinds), count)
        return [
            Leaf(dtype, (*rest, rows) if axis < 0 else (*rest[:axis], rows, *rest[axis:]), seed)
            for seed, (dtype, rest) in enumerate(kinds, first_seed)
        ]

    def _nest(self, leaves):
        # A long key takes the description to either side of its own limits.
        length = self._random.choice([1] * 6 + [4 * KIB, 16 * KIB])
        key = "k" * max(1, length - self._random.randrange(200))
        first, *rest = leaves
        nestings = [leaves, tuple(leaves), Pair(first, rest), {key: first, 7: rest}]
        return self._random.choice([*nestings, dict(enumerate(leaves))])


class Program:
    def __init__(self, seed, ranks):
        self._seed, self._random, self._ranks = seed, Random(seed), ranks
        self._groups, self.steps = {"world": tuple(range(ranks))}, []
        self._add_loop()
        self._add_edge([*CARRYING, "sendrecv"], thresholds(ranks), 1)
        self._add_edge(CUTTING, [each for each in thresholds(ranks) if each <= 2 * MIB], ranks)
        calls = [call for call in CALLS if call != "last_words"] + CARRYING
        for call in self._random.sample(calls, len(calls)):
            self._add_anywhere(call)
        for group in list(self._groups)[1:]:
            self._add("close", group)
        self._add("last_words", "world")

    def _add_loop(self):
        """A new group tries all ways in its first calls of a size. These refill the same arrays."""
        edge = Edge(self._random.choice([256 * KIB, 384 * KIB]), True)
        group = self._open(self._ranks, edge)
        call = self._random.choice(["broadcast", "allgather", "gather", "scatter", "sendrecv"])
        step = self._add(call, group, edge)
        # With an `out` that overlaps the input or is shared, no peer would read the input itself.
        step.styles[:] = [Style(each.how, "out", "inherited", "inherited") for each in step.styles]
        self._repeat(step, 4)

    def _add_edge(self, calls, sizes, shares):
        """Consecutive seeds go through both sides of each size."""
        rounds, index = divmod(self._seed, len(sizes))
        edge = Edge(sizes[index], rounds % 2 == 1, shares)
        self._add(self._random.choice(calls), "world", edge)

    def _add_anywhere(self, call):
        opened = list(self._groups)[1:]
        if call == "Group":
            self._open(self._random.choice([self._ranks, self._random.randint(1, self._ranks)]))
        elif call == "close":
            self._add(call, self._random.choice(opened))
        else:
            weights = [len(members) ** 2 for members in self._groups.values()]
            step = self._add(call, *self._random.choices(list(self._groups), weights))
            if call != "split" and self._random.random() < 0.1:
                self._repeat(step, 3)

    def _open(self, size, edge=None):
        group = str(len(self.steps))
        self._groups[group] = tuple(self._random.sample(range(self._ranks), size))
        self._add("Group", group, edge)
        return group

    def _add(self, call, group, edge=None):
        members, number = self._groups[group], len(self.steps)
        draw = Arguments(self._random, call, len(members), edge)
        name = self._random.choice([None, None, f"step {number}"])
        drawn = draw.drawn, draw.styles(), name, draw.flaw()
        step = Step(self._seed, number, call, group, members, *drawn, first=number)
        self.steps.append(step)
        if call == "close":
            del self._groups[group]
        if call == "split":
            colors, keys = step.arguments["colors"], step.arguments["keys"]
            for color in sorted(set(colors) - {None}):
                self._groups[f"{number}.{color}"] = values.split(members, colors, keys, color)
        return step

    def _repeat(self, step, times):
        for _ in range(times):
            self.steps.append(step._replace(number=len(self.steps), flaw=None))
