"""Runs every rank's schedule on symbols, to prove it without starting a job.

Nothing is buffered: a message moves only while its send and its receive are both posted.
"""

import collections
import functools
import itertools
from typing import NamedTuple

from tntcomm._algorithms.schedule import Action
from tntcomm._algorithms.topology import Hosts

WRITES = (Action.RECEIVE, Action.COPY)
SCANS = ("scan", "exclusive_scan")


class Flaw(AssertionError):
    pass


class Symbol(NamedTuple):
    chunk: int  # as its first holder numbers it
    inputs: int  # a bit for each rank whose input it includes
    expression: int  # equal where the same operands were combined in the same order


def in_rank_order(expressions):
    return functools.reduce(lambda *pair: hash(pair), expressions)


def combine(symbols):
    inputs = sum(symbol.inputs for symbol in symbols)
    if inputs.bit_count() != sum(symbol.inputs.bit_count() for symbol in symbols):
        raise Flaw("an input is counted twice")
    return Symbol(symbols[0].chunk, inputs, in_rank_order(each.expression for each in symbols))


class Rank:
    """One end of the schedule. Between hosts, it stands for all ranks of its host."""

    def __init__(self, rank, schedule, collective, root, hosts):
        self.rank, self.rounds, self.hosts = rank, iter(schedule.rounds), hosts
        self._collective, self._root = collective, root
        self._inputs = self.heard_from = sum(1 << member for member in hosts.members[rank])
        self.output, self.aside, self.hops = {}, {}, 0
        self.prefixes = {}  # by place in the round: the peer that it is for, and its symbol
        self.steps, self.arrived, self.outstanding = [], {}, 0

    def read(self, chunks):
        if len({chunk in self.output for chunk in chunks}) > 1:
            raise Flaw(f"rank {self.rank} reads input and output in one step")
        if any(self.aside.get(chunk, True) is None for chunk in chunks):
            raise Flaw(f"rank {self.rank} reads a chunk that it has since put another in place of")
        return [self.aside.get(c) or self.output.get(c) or self.read_input(c) for c in chunks]

    def read_prefix(self, place, step):
        peer, symbol = self.prefixes.get(place, (None, None))
        if peer != step.peer:
            raise Flaw(f"rank {self.rank} has no prefix for rank {step.peer} in that place")
        return [symbol]

    def fold_prefixes(self, fold, symbols):
        prefixes = list(itertools.accumulate(symbols, lambda *pair: combine(pair)))
        if self._collective != "scan":
            prefixes.insert(0, Symbol(fold.first, 0, None))
        self.store(fold, [prefixes[self.rank]])
        for place, step in enumerate(self.steps):
            if step.action == Action.FOLD:
                self.prefixes[place] = step.peer, prefixes[step.peer]

    def read_input(self, chunk):
        if not {
            "allgather": chunk == self.rank,
            "gather": chunk == self.rank,
            "broadcast": self.rank == self._root,
            "scatter": self.rank == self._root,
            "alltoall": chunk < self.hosts.count,
        }.get(self._collective, True):
            raise Flaw(f"rank {self.rank} reads chunk {chunk} before it has it")
        return Symbol(chunk, self._inputs, self.rank)

    def store(self, step, symbols):
        if not step.aside:
            self.output.update(zip(chunks_of(step), symbols, strict=True))
            return
        if self.aside:
            self.aside[next(reversed(self.aside))] = None
        (self.aside[step.first],) = symbols

    def take(self, index, step):
        symbols, heard_from, hops = self.arrived.pop(index)
        self.heard_from |= heard_from
        self.hops = max(self.hops, hops + 1)
        expected = [self.rank] if self._collective == "alltoall" else list(chunks_of(step))
        if [symbol.chunk for symbol in symbols] != expected:
            raise Flaw(f"rank {self.rank} expects other chunks than rank {step.peer} sends")
        return symbols

    def finish_round(self):
        folded = {}
        for index, step in enumerate(self.steps):
            if step.action == Action.COPY:
                self.store(step, map(self.read_input, chunks_of(step)))
            elif step.action == Action.RECEIVE:
                self.store(step, self.take(index, step))
            elif step.action == Action.REDUCE:
                pairs = zip(self.read(chunks_of(step)), self.take(index, step), strict=True)
                self.store(step, [self.reduce(step, *pair) for pair in pairs])
            elif step.action == Action.FOLD:
                (folded[step.peer],), fold = self.take(index, step), step
        if folded:
            folded[self.rank] = self.read_input(fold.first)
            if len(folded) != self.hosts.count:
                raise Flaw(f"rank {self.rank} folds without some rank")
            symbols = [folded[rank] for rank in sorted(folded)]
            if self._collective in SCANS:
                self.fold_prefixes(fold, symbols)
            else:
                self.store(fold, [combine(symbols)])

    def reduce(self, step, own, theirs):
        combined = combine([theirs, own] if step.peer < self.rank else [own, theirs])
        if theirs.inputs.bit_count() != self.hosts.weigh(step.sources):
            raise Flaw(f"rank {self.rank} has the wrong weight for rank {step.peer}")
        return combined

    def check_hazards(self):
        """A receive or a copy writes to the output while the round's other steps are in flight."""
        reach = dict.fromkeys(Action, 0)
        for step in sorted((step for step in self.steps if step.width), key=lambda s: s.first):
            for action, end in reach.items():
                pair = {action, step.action}
                is_harmless = pair.isdisjoint(WRITES) or pair == {Action.COPY, Action.SEND}
                if step.first < end and not is_harmless:
                    raise Flaw(f"rank {self.rank} overwrites a chunk that its round also uses")
            reach[step.action] = max(reach[step.action], step.first + step.width)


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
                sent = rank.read_prefix(index, step) if step.aside else rank.read(chunks_of(step))
                sends[pair].append((sent, rank.heard_from, rank.hops))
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


def expected_inputs(collective, rank, root, chunks, inputs):
    """Return whose inputs each chunk of a rank's output must hold. `inputs` has each end's."""
    size, everyone, chunks = len(inputs), sum(inputs), range(max(chunks, 1))
    if collective in ("reduce", "gather") and rank != root:
        return {}
    match collective:
        case "allreduce" | "reduce":
            return dict.fromkeys(chunks, everyone)
        case "scan" | "exclusive_scan":
            return dict.fromkeys(chunks, sum(inputs[: rank + (collective == "scan")]))
        case "broadcast":
            return dict.fromkeys(chunks, inputs[root])
        case "allgather" | "gather":
            return dict(enumerate(inputs))
        case "reduce_scatter":
            return {rank: everyone}
        case "scatter":
            return {rank: inputs[root]}
        case "alltoall":
            return {peer + size * (peer != rank): inputs[peer] for peer in range(size)}
    return {}


def prove(collective, schedules, root=0, hosts=None):
    """With `hosts`, each schedule is that of a host's rail. Return the ranks as they ended."""
    hosts = hosts or Hosts(range(len(schedules)))
    if len({each._replace(rounds=None) for each in schedules}) != 1:
        raise Flaw("the ranks cut the value differently")
    if any(s.width > each.widest for each in schedules for steps in each.rounds for s in steps):
        raise Flaw("a step is wider than its schedule says")
    ranks = [Rank(rank, each, collective, root, hosts) for rank, each in enumerate(schedules)]
    inputs = [rank.heard_from for rank in ranks]
    simulate(ranks)

    for rank in ranks:
        expected = expected_inputs(collective, rank.rank, root, schedules[0].chunks, inputs)
        if {chunk: symbol.inputs for chunk, symbol in rank.output.items()} != expected:
            raise Flaw(f"rank {rank.rank} ends with the wrong result")
        if collective == "allreduce" and rank.output != ranks[0].output:
            raise Flaw(f"ranks 0 and {rank.rank} round differently")
        if collective == "barrier" and rank.heard_from != sum(inputs):
            raise Flaw(f"rank {rank.rank} may leave before all have arrived")
    return ranks
