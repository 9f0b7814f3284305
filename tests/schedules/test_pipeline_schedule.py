"""Runs the pipeline's schedules on symbols, for every wiring of up to four partitions."""

import collections
import itertools
import runpy

import pytest
from jobs import ROOT

pytestmark = pytest.mark.no_mpi

# By its path, as its package would import TensorFlow.
SCHEDULE = runpy.run_path(str(ROOT / "tntcomm/keras/_pipelining/schedule.py"))
training, inference = SCHEDULE["training"], SCHEDULE["inference"]
FORWARD, BACKWARD, FINISH_FORWARD, FINISH_BACKWARD = SCHEDULE["Work"]


def wirings(partitions):
    pairs = list(itertools.combinations(range(partitions), 2))
    for chosen in itertools.product((False, True), repeat=len(pairs)):
        yield list(itertools.compress(pairs, chosen))


def awaited(partition, work, index, edges):
    sources = [source for source, target in edges if target == partition]
    targets = [target for source, target in edges if source == partition]
    own, peers, theirs = {
        FORWARD: (None, sources, FORWARD),
        BACKWARD: (FORWARD, targets, BACKWARD),
        FINISH_FORWARD: (FORWARD, targets, FORWARD),  # a send may last until it is received
        FINISH_BACKWARD: (BACKWARD, sources, BACKWARD),
    }[work]
    return [(peer, theirs, index) for peer in peers] + [(partition, own, index)] * bool(own)


def duration(schedules, edges):
    """Passes take one tick. Raises if the partitions would wait for one another for good."""
    ended, clocks = {}, [0] * len(schedules)
    left = list(map(collections.deque, schedules))
    while any(left):
        before = len(ended)
        for partition, actions in enumerate(left):
            while actions and ended.keys() >= set(needs := awaited(partition, *actions[0], edges)):
                work, index = actions.popleft()
                start = max([clocks[partition], *map(ended.get, needs)])
                ended[partition, work, index] = clocks[partition] = start + (
                    work in (FORWARD, BACKWARD)
                )
        assert len(ended) > before, "deadlock"
    return max(clocks)


@pytest.mark.parametrize("partitions", range(1, 5))
def test_no_wiring_deadlocks(partitions):
    for count, edges in itertools.product(range(1, 7), wirings(partitions)):
        schedules = [training(index, partitions, count) for index in range(partitions)]
        assert duration(schedules, edges) <= 2 * (count + partitions - 1)
        at_once = [training(x, partitions, count, forward_first=True) for x in range(partitions)]
        assert duration(at_once, edges) <= 2 * (count + partitions - 1)
        assert duration([inference(count)] * partitions, edges) <= count + partitions - 1


@pytest.mark.parametrize(("partitions", "count"), [(2, 1), (2, 8), (3, 2), (16, 64), (64, 16)])
def test_a_chain_does_each_work_once_in_order_and_holds_few_activations(partitions, count):
    schedules = [training(index, partitions, count) for index in range(partitions)]
    edges = list(itertools.pairwise(range(partitions)))
    assert duration(schedules, edges) == 2 * (count + partitions - 1)
    for partition, actions in enumerate(schedules):
        for work in SCHEDULE["Work"]:  # messages pair by their order
            assert [index for kind, index in actions if kind is work] == list(range(count))
        held = itertools.accumulate((x is FORWARD) - (x is FINISH_FORWARD) for x, _ in actions)
        assert max(held) == min(count, partitions - partition)


def test_the_checker_finds_a_deadlock():
    with pytest.raises(AssertionError, match="deadlock"):
        duration([training(1, 2, 2), training(0, 2, 2)], [(0, 1)])
