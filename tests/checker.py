"""Runs every rank's schedule on symbols, to prove it without starting a job.

Nothing is buffered: a message moves only while its send and its receive are both posted.
"""

import collections
from typing import NamedTuple

from tntcomm._algorithms.schedule import Action


class Flaw(AssertionError):
    pass


class Symbol(NamedTuple):
    chunk: int
    inputs: int  # a bit for each rank whose input it includes
    expression: int  # equal where the same operands were combined in the same order


class Rank:
    def __init__(self, rank, schedule, collective, root):
        self.rank, self.rounds = rank, iter(schedule.rounds)
        self._has_input = {
            "allgather": lambda chunk: chunk == rank,
            "broadcast": lambda chunk: rank == root,
        }.get(collective, lambda chunk: True)
        self.output = {}
        self.heard_from = 1 << rank
        self.steps, self.arrived, self.outstanding = [], {}, 0

    def read(self, chunks):
        if len({chunk in self.output for chunk in chunks}) > 1:
            raise Flaw(f"rank {self.rank} reads input and output in one step")
        return [self.output.get(chunk) or self.read_input(chunk) for chunk in chunks]

    def read_input(self, chunk):
        if not self._has_input(chunk):
            raise Flaw(f"rank {self.rank} reads chunk {chunk} before it has it")
        return Symbol(chunk, 1 << self.rank, self.rank)

    def finish_round(self):
        for index, step in enumerate(self.steps):
            chunks = chunks_of(step)
            if step.action == Action.COPY:
                self.output.update({chunk: self.read_input(chunk) for chunk in chunks})
            elif step.action != Action.SEND:
                symbols, heard_from = self.arrived.pop(index)
                self.heard_from |= heard_from
                if [symbol.chunk for symbol in symbols] != list(chunks):
                    raise Flaw(f"rank {self.rank} expects other chunks than rank {step.peer} sends")
                if step.action == Action.REDUCE:
                    pairs = zip(self.read(chunks), symbols, strict=True)
                    symbols = [self.reduce(step, *pair) for pair in pairs]
                self.output.update(zip(chunks, symbols, strict=True))

    def reduce(self, step, own, theirs):
        if own.inputs & theirs.inputs:
            raise Flaw(f"rank {self.rank} counts an input twice")
        if theirs.inputs.bit_count() != step.weight:
            raise Flaw(f"rank {self.rank} has the wrong weight for rank {step.peer}")
        first, second = (theirs, own) if step.peer < self.rank else (own, theirs)
        expression = hash((first.expression, second.expression))
        return Symbol(own.chunk, own.inputs | theirs.inputs, expression)

    def check_hazards(self):
        """A receive or a copy writes to the output while the round's other steps are in flight."""
        for step in self.steps:
            for other in self.steps:
                harmless = other is step or (step.action, other.action) == (
                    Action.COPY,
                    Action.SEND,
                )
                writes = step.action in (Action.RECEIVE, Action.COPY)
                start = max(step.first, other.first)
                stop = min(step.first + step.width, other.first + other.width)
                if writes and not harmless and start < stop:
                    raise Flaw(f"rank {self.rank} overwrites a chunk that its round also uses")


def chunks_of(step):
    return range(step.first, step.first + step.width)


def simulate(ranks):
    sends, receives = collections.defaultdict(list), collections.defaultdict(list)
    ready = list(ranks)
    while ready:
        rank = ready.pop()
        rank.finish_round()
        rank.steps = next(rank.rounds, [])
        rank.check_hazards()
        messages = [(i, step) for i, step in enumerate(rank.steps) if step.action != Action.COPY]
        rank.outstanding = len(messages)
        if rank.steps and not messages:
            ready.append(rank)
        for index, step in messages:
            if step.peer == rank.rank or not 0 <= step.peer < len(ranks):
                raise Flaw(f"rank {rank.rank} has {step.peer} for a peer")
            if step.action == Action.SEND:
                pair = rank.rank, step.peer
                sends[pair].append((rank.read(chunks_of(step)), rank.heard_from))
            else:
                pair = step.peer, rank.rank
                receives[pair].append(index)
            if sends[pair] and receives[pair]:
                ranks[pair[1]].arrived[receives[pair].pop(0)] = sends[pair].pop(0)
                for end in pair:
                    ranks[end].outstanding -= 1
                    if not ranks[end].outstanding:
                        ready.append(ranks[end])
    stuck = [rank.rank for rank in ranks if rank.outstanding]
    if stuck:
        raise Flaw(f"ranks {stuck} wait for ever")


def prove(collective, schedules, root=0):
    size, everyone = len(schedules), (1 << len(schedules)) - 1
    if len({(each.chunks, each.lanes, each.widest) for each in schedules}) != 1:
        raise Flaw("the ranks cut the value differently")
    if any(s.width > each.widest for each in schedules for steps in each.rounds for s in steps):
        raise Flaw("a step is wider than its schedule says")
    ranks = [Rank(rank, schedule, collective, root) for rank, schedule in enumerate(schedules)]
    simulate(ranks)

    chunks = range(schedules[0].chunks)
    expected = {
        "allreduce": dict.fromkeys(chunks or [0], everyone),
        "broadcast": dict.fromkeys(chunks or [0], 1 << root),
        "allgather": {chunk: 1 << chunk for chunk in range(size)},
        "barrier": {},
    }[collective]
    for rank in ranks:
        if {chunk: symbol.inputs for chunk, symbol in rank.output.items()} != expected:
            raise Flaw(f"rank {rank.rank} ends with the wrong result")
        if rank.output != ranks[0].output:
            raise Flaw(f"ranks 0 and {rank.rank} round differently")
        if collective == "barrier" and rank.heard_from != everyone:
            raise Flaw(f"rank {rank.rank} may leave before all have arrived")
