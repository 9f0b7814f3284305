"""The cost model: prices a schedule by what it asks of a host's link and of its ranks.

The first fragment pays for every hop and byte on its way. The later ones follow at the pace of the
busiest link, or of the lanes' round trips.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tntcomm._algorithms.schedule import CUT_BY_RANK, Action, Schedule
from tntcomm._names import MESSAGE_BYTES


class Network(NamedTuple):
    """In seconds. Choices depend on the ratios alone, which are alike for most networks."""

    latency: float = 20e-6  # a
    byte: float = 0.8e-9  # b, of 10 Gbit/s in each direction for each host
    reduction: float = 0.1e-9  # c
    message: float = 2e-6  # of a rank's own time


class Load(NamedTuple):
    """What one host does for one fragment of each chunk. The middle three count fragments."""

    hops: int
    rounds: int
    messages: int  # of its busiest rank
    path: float  # over its link, round after round, and as many again for the other hosts' hops
    traffic: int  # over its link, in the busier direction
    reduced: int  # by its busiest rank
    lanes: int
    fragment_bytes: int
    chunk_share: float  # of the bytes that are asked about

    def seconds(self, length: float, network: Network) -> float:
        """`length` is the bytes of the value or, where each rank has a chunk, of one chunk."""
        chunk = length * self.chunk_share
        first = min(chunk, self.fragment_bytes)
        work = self.messages * network.message + self.reduced * first * network.reduction
        pace = max(self.traffic * first * network.byte, self.rounds * network.latency / self.lanes)
        later = (chunk - first) / self.fragment_bytes
        latency = self.hops * network.latency + self.path * first * network.byte
        return latency + work + later * (pace + work)


def load(collective: str, host: Mapping[int, Schedule]) -> Load:
    """`host` maps each of a host's ranks to its schedule."""
    sent, received = collections.Counter[int](), collections.Counter[int]()
    messages = reduced = rounds = 0
    for schedule in host.values():
        steps = [(time, step) for time, each in enumerate(schedule.rounds) for step in each]
        for time, step in steps:
            if step.peer not in host:
                (sent if step.action == Action.SEND else received)[time] += step.width
        reductions = (step for _, step in steps if step.action in (Action.REDUCE, Action.FOLD))
        reduced = max(reduced, sum(step.width for step in reductions))
        messages, rounds = max(messages, len(steps)), max(rounds, len(schedule.rounds))
    return Load(
        schedule.hops,
        rounds,
        messages,
        (sent | received).total() * max(schedule.hops / rounds, 1),
        max(sent.total(), received.total()),
        reduced,
        schedule.lanes,
        MESSAGE_BYTES // schedule.widest,
        1 if collective in CUT_BY_RANK else 1 / max(schedule.chunks, 1),
    )


def seconds(loads: Iterable[Load], length: float, network: Network) -> float:
    return max(each.seconds(length, network) for each in loads)
