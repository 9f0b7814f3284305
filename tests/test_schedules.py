import pytest
from checker import Flaw, prove

from tntcomm._algorithms import recursive_doubling, ring, tree
from tntcomm._algorithms.schedule import Action, Schedule, Step
from tntcomm._names import COLLECTIVES

SEND, RECEIVE, REDUCE, COPY = Action
ALGORITHMS = [getattr(module, name) for module in (ring, tree) for name in COLLECTIVES]
ALGORITHMS.append(recursive_doubling.allreduce)
each_algorithm = pytest.mark.parametrize(
    "algorithm", ALGORITHMS, ids=lambda f: f"{f.__module__.rpartition('.')[2]}-{f.__name__}"
)


def schedules(algorithm, size, root=0):
    return [algorithm(rank, size, root) for rank in range(size)]


@each_algorithm
def test_every_size_and_root_up_to_64(algorithm):
    for size in range(2, 65):  # a lone rank has no peer, and runs no schedule
        for root in range(size if algorithm.__name__ == "broadcast" else 1):
            prove(algorithm.__name__, schedules(algorithm, size, root), root)


@each_algorithm
@pytest.mark.parametrize(
    "size", [100, 257, *(pytest.param(size, marks=pytest.mark.exhaustive) for size in (1023, 1024))]
)
def test_large_jobs(algorithm, size):
    prove(algorithm.__name__, schedules(algorithm, size, size // 3), size // 3)


@pytest.mark.parametrize("algorithm", [f for f in ALGORITHMS if f.__module__ != ring.__name__])
def test_logarithmic_algorithms_at_1024_ranks(algorithm):
    prove(algorithm.__name__, schedules(algorithm, 1024))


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
    return [Step(SEND, peer), Step(REDUCE, peer)]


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
        ("allreduce", pair([[Step(SEND, 1)]], [[Step(REDUCE, 0)]]), "wrong result"),
        ("allreduce", changed(ring.allreduce, 4, 1, 1, 1, weight=1), "wrong weight"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 0, first=3), "other chunks"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 1, action=RECEIVE), "weight|result"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 0, peer=4), "for a peer"),
        ("allreduce", changed(ring.allreduce, 4, 1, 0, 0, width=2), "wider"),
        ("allreduce", three_sums(), "round differently"),
        ("allreduce", pair(*([[Step(SEND, p), Step(RECEIVE, p)]] for p in (1, 0))), "overwrites"),
        ("allreduce", [Schedule(1, []), Schedule(2, [])], "cut the value"),
        ("broadcast", pair([[Step(RECEIVE, 1)]], [[Step(SEND, 0)]]), "before it has it"),
        ("barrier", pair([[Step(SEND, 1, 0, 0)]], [[Step(RECEIVE, 0, 0, 0)]], 0), "may leave"),
    ],
)
def test_the_checker_finds_flaws(collective, broken, complaint):
    with pytest.raises(Flaw, match=complaint):
        prove(collective, broken)
