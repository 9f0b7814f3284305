import gc
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from schedule_checker import Flaw, in_rank_order, prove

from tntcomm import _algorithms
from tntcomm._algorithms import linear, ordered, ring, tree
from tntcomm._algorithms.schedule import Action, Schedule, Step
from tntcomm._algorithms.topology import Hosts
from tntcomm._names import COLLECTIVES, CORE, SERVED_BY

pytestmark = pytest.mark.no_mpi

SEND, RECEIVE, REDUCE, COPY, FOLD = Action
ROOTED = ("broadcast", "reduce", "gather", "scatter")
LOGARITHMIC = ("tree", "recursive_doubling", "halving_doubling")
ALGORITHMS = [
    linear.gather,
    linear.scatter,
    linear.alltoall,
    ordered.scan,
    ordered.exclusive_scan,
] + [
    _algorithms.find(name, collective)
    for name in ("ring", "ordered", *LOGARITHMIC)
    for collective in SERVED_BY[name]
]


def name_of(algorithm):
    return algorithm.__module__.rpartition(".")[2]


def each_of(algorithms):
    return pytest.mark.parametrize(
        "algorithm", algorithms, ids=lambda f: f"{name_of(f)}-{f.__name__}"
    )


@pytest.fixture(autouse=True)
def _no_collections():
    """A large proof has millions of steps and no cycles, so collecting would only take time."""
    gc.disable()
    yield
    gc.enable()


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def schedules(algorithm, size, root=0):
    return [algorithm(rank, size, root) for rank in range(size)]


@each_of(ALGORITHMS)
@pytest.mark.parametrize("sizes", [range(2, 19), *slow(range(19, 65))], ids=str)
def test_every_size_and_root(algorithm, sizes):
    for size in sizes:  # a lone rank has no peer, and runs no schedule
        for root in range(size if algorithm.__name__ in ROOTED else 1):
            prove(algorithm.__name__, schedules(algorithm, size, root), root)


@each_of(ALGORITHMS)
@pytest.mark.parametrize("size", [33, 64, 100, *slow(257, 1023, 1024)])
def test_large_jobs_and_the_hops_that_they_declare(algorithm, size):
    all_ranks = schedules(algorithm, size, size // 3)
    ended = prove(algorithm.__name__, all_ranks, size // 3)
    longest_chain = max(rank.hops for rank in ended)
    rounds = max(len(schedule.rounds) for schedule in all_ranks)
    assert longest_chain - 1 <= all_ranks[0].hops <= max(longest_chain, rounds) + 1


@pytest.mark.slow
@each_of([f for f in ALGORITHMS if name_of(f) in LOGARITHMIC and f.__name__ != "allgather"])
def test_logarithmic_algorithms_at_512_ranks(algorithm):
    prove(algorithm.__name__, schedules(algorithm, 512))


@each_of([ordered.allreduce, ordered.reduce, ordered.reduce_scatter])
def test_ordered_adds_from_left_to_right(algorithm):
    for size in (2, 3, 7, 20):
        ended = prove(algorithm.__name__, schedules(algorithm, size, 1), 1)
        sums = {symbol.expression for rank in ended for symbol in rank.output.values()}
        assert sums == {in_rank_order(range(size))}


@pytest.mark.parametrize(("algorithm", "own"), [(ordered.scan, 1), (ordered.exclusive_scan, 0)])
def test_a_scan_adds_from_left_to_right(algorithm, own):
    for rank in prove(algorithm.__name__, schedules(algorithm, 7))[1:]:
        sums = {symbol.expression for symbol in rank.output.values()}
        assert sums == {in_rank_order(range(rank.rank + own))}


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 8), min_size=2, max_size=24).map(Hosts), st.integers(0, 23))
def test_any_placement_of_ranks_on_hosts(hosts, root):
    size = len(hosts.ranks)
    root %= size
    for collective in CORE if hosts.count > 1 else ():
        for name in _algorithms.CANDIDATES[collective]:
            between = schedules(_algorithms.find(name, collective), hosts.count, hosts.of[root])
            prove(collective, between, hosts.of[root], hosts)
    for collective in COLLECTIVES[len(CORE) :] if hosts.count > 1 else ():
        plans = [_algorithms.plan_by_host(collective, rank, hosts, root) for rank in range(size)]
        for choice in zip(*plans, strict=True):
            limits, all_ranks = zip(*choice, strict=True)
            assert len(set(limits)) == 1
            prove(collective, all_ranks, root)


def test_a_large_reduce_scatter_leaves_each_host_once_however_the_ranks_lie():
    hosts = Hosts(itertools.islice(itertools.cycle("abc"), 12))
    leaving = set()
    for rank in range(12):
        _, schedule = _algorithms.plan_by_host("reduce_scatter", rank, hosts, 0)[-1]
        sends = [step for steps in schedule.rounds for step in steps if step.action == SEND]
        leaving |= {(rank, step.peer) for step in sends if hosts.of[step.peer] != hosts.of[rank]}
    assert len(leaving) == 3


@pytest.mark.parametrize("size", [2, 7, 8, 64, 1000])
def test_the_two_trees_share_the_load(size):
    for schedule in schedules(tree.allreduce, size):
        sent = sum(step.action == SEND for steps in schedule.rounds for step in steps)
        assert sent / schedule.chunks <= 2
        assert len(schedule.rounds) <= 8


def pair(first, second, chunks=1):
    return [Schedule(chunks, first), Schedule(chunks, second)]


def changed(algorithm, size, rank, round_, index, **fields):
    all_ranks = schedules(algorithm, size)
    steps = all_ranks[rank].rounds[round_]
    steps[index] = steps[index]._replace(**fields)
    return all_ranks


def exchange(peer):
    return [Step(SEND, peer), Step(REDUCE, peer, sources=range(1))]


def three_sums():
    """Every rank adds the others to its own input, so each starts with a different pair."""
    others = [[peer for peer in range(3) if peer != rank] for rank in range(3)]
    return [Schedule(1, [exchange(a) + exchange(b)]) for a, b in others]


@pytest.mark.parametrize(
    ("collective", "broken", "complaint"),
    [
        ("allreduce", pair(*([[Step(SEND, p)], [Step(REDUCE, p)]] for p in (1, 0))), "for ever"),
        ("allreduce", pair([exchange(1)], [[Step(SEND, 0)]]), "for ever"),
        ("allreduce", pair([exchange(1)] * 2, [exchange(0)] * 2), "twice"),
        ("allreduce", pair([[Step(SEND, 1)]], [exchange(0)[1:]]), "wrong result"),
        ("allreduce", changed(ring.allreduce, 4, 1, 1, 1, sources=range(1)), "wrong weight"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 0, first=3), "other chunks"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 1, action=RECEIVE), "weight|result"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 0, peer=4), "for a peer"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 0, width=2), "wider"),
        ("allreduce", three_sums(), "round differently"),
        ("allreduce", pair(*([[Step(SEND, p), Step(RECEIVE, p)]] for p in (1, 0))), "overwrites"),
        ("allreduce", [Schedule(1, []), Schedule(2, [])], "cut the value"),
        (
            "allreduce",
            changed(ordered.allreduce, 4, 1, 0, 3, action=REDUCE, sources=range(1)),
            "folds",
        ),
        ("scan", changed(ordered.scan, 4, 1, 1, 0, peer=3), "no prefix"),
        ("scan", changed(ordered.scan, 4, 1, 1, 0, aside=False), "wrong result"),
        ("reduce", changed(tree.reduce, 7, 2, 0, 0, aside=False), "wrong result"),
        ("reduce_scatter", changed(ring.reduce_scatter, 4, 1, 2, 0, first=3), "in place of"),
        ("scatter", changed(linear.scatter, 4, 0, 0, 1, first=2), "other chunks"),
        ("alltoall", changed(linear.alltoall, 4, 0, 0, 2, first=4), "wrong result"),
        ("broadcast", pair([[Step(RECEIVE, 1)]], [[Step(SEND, 0)]]), "before it has it"),
        ("barrier", pair([[Step(SEND, 1, 0, 0)]], [[Step(RECEIVE, 0, 0, 0)]], 0), "may leave"),
    ],
)
def test_the_checker_finds_flaws(collective, broken, complaint):
    with pytest.raises(Flaw, match=complaint):
        prove(collective, broken)
