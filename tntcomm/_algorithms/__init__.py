"""Collective algorithms as pure functions of (rank, size, root), for two ranks or more."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence

from tntcomm._algorithms import (
    cost,
    halving_doubling,
    linear,
    ordered,
    recursive_doubling,
    ring,
    tree,
)
from tntcomm._algorithms.schedule import CUT_BY_RANK, Schedule, reseat
from tntcomm._algorithms.topology import Hosts
from tntcomm._names import COLLECTIVES

_MODULES = {
    module.__name__.rpartition(".")[2]: module
    for module in (linear, halving_doubling, ordered, recursive_doubling, ring, tree)
}
# What "auto" chooses from: by default, every algorithm that has a schedule for the collective.
CANDIDATES = {
    collective: tuple(name for name, module in _MODULES.items() if hasattr(module, collective))
    for collective in COLLECTIVES
} | {
    "allreduce": ("recursive_doubling", "halving_doubling", "ring", "tree"),
    "broadcast": ("tree", "ring"),
    "allgather": ("recursive_doubling", "ring"),
    "barrier": ("recursive_doubling",),
    "reduce": ("tree", "ring"),
    "reduce_scatter": ("ordered", "ring"),
}
_PRICED_LENGTHS = [1 << power for power in range(6, 36)]

Plan = list[tuple[int, Schedule]]


def find(algorithm: str, collective: str) -> Callable[[int, int, int], Schedule]:
    return getattr(_MODULES[algorithm], collective)  # type: ignore[no-any-return]


def loads(collective: str, algorithm: str, starts: Sequence[int]) -> list[cost.Load]:
    """Host h has the ranks from `starts[h]` to `starts[h + 1]`.

    A few hosts show what all have to bear, so this takes no longer than a few schedules do.
    """
    count, size, build = len(starts) - 1, starts[-1], find(algorithm, collective)
    witnesses = {host % count for host in ((0, 1, 2, 3, -2, -1) if count == size else (0, -1))}
    return [
        cost.load(collective, {rank: build(rank, size, 0) for rank in range(*starts[h : h + 2])})
        for h in witnesses
    ]


@functools.lru_cache(maxsize=64)
def choose(collective: str, starts: Sequence[int]) -> list[tuple[int, str]]:
    """Return the quickest algorithms, each with the most bytes that it is quickest for."""
    if len(CANDIDATES[collective]) == 1:
        return [(sys.maxsize, CANDIDATES[collective][0])]
    borne = {name: loads(collective, name, starts) for name in CANDIDATES[collective]}

    def quickest(length: int) -> str:
        return min(borne, key=lambda name: cost.seconds(borne[name], length, cost.Network()))

    *earlier, (_, last) = [
        (max(lengths), name) for name, lengths in itertools.groupby(_PRICED_LENGTHS, quickest)
    ]
    return [*earlier, (sys.maxsize, last)]


def plan(collective: str, algorithm: str, rank: int, size: int, root: int) -> Plan:
    """Return schedules, each with the most bytes that it serves, for ranks with a link each."""
    named = [(sys.maxsize, algorithm)]
    choices = choose(collective, range(size + 1)) if algorithm == "auto" else named
    return [(limit, find(name, collective)(rank, size, root)) for limit, name in choices]


def plan_by_host(collective: str, rank: int, hosts: Hosts, root: int) -> Plan:
    """As `plan` under "auto", with each host's ranks side by side, so that little leaves it."""
    seat, root_seat, size = hosts.ranks.index(rank), hosts.ranks.index(root), len(hosts.ranks)
    if len(CANDIDATES[collective]) == 1:
        return plan(collective, "auto", rank, size, root)
    chosen = []
    for limit, name in choose(collective, tuple(hosts.starts)):
        schedule = find(name, collective)(seat, size, root_seat)
        chosen.append((limit, reseat(schedule, hosts.ranks, chunks_too=collective in CUT_BY_RANK)))
    return chosen
