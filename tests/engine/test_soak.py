"""Mixed collectives on several groups, with random delays, planted mismatches and failed groups."""

import collections
import concurrent.futures
import contextlib
import itertools
import logging
import random
import time

import numpy as np
import pytest
from few_tags import await_drained, start_with_few_tags
from jobs import algorithms, allocated_mib, open_group, resident_mib, scaled

import tntcomm as tnt
from tntcomm import testing
from tntcomm._runtime import spares

pytestmark = pytest.mark.slow

RANKS = 4
GROUPS = [
    [("shared", [0, 1, 2, 3]), ("mpi", [0, 2]), ("shared", [3, 1])],
    [("mpi", [3, 2, 1, 0]), ("shared", [0, 1, 3])],
]
RAMP = np.arange(70_000) % 251


def draw(common, group, number):
    """Return a plan, this rank's value, and the result; or the error, if there is to be one."""
    kind, algorithm = common.randrange(4), common.choice(algorithms(group) + ["auto"] * 3)
    length = common.randrange(1, RAMP.size if common.random() < 0.01 else 300)
    odd_one = common.randrange(group.size) if common.random() < 0.01 else None
    dtype, root = common.choice(["f4", "i8", "f8"]), common.randrange(group.size)

    def part(rank):
        return (RAMP[: length + rank * (kind == 2)] + number % 1000 + rank).astype(dtype)

    x, parts = part(group.rank), [part(rank) for rank in range(group.size)]
    if odd_one == group.rank:
        x, kind = x.astype("i2"), kind % 3
    if kind == 0:
        plan, expected = tnt.TensorAllreducer(x, group, algorithm=algorithm), sum(parts)
    elif kind == 1:
        plan, expected = tnt.TensorBroadcaster(x, root, group, algorithm=algorithm), parts[root]
    elif kind == 2:
        plan, expected = tnt.TensorAllgatherer(x, group, algorithm=algorithm), np.concatenate(parts)
    else:
        plan, expected = tnt.Barrier(group, algorithm=algorithm), None
    name = ["allreduce", "broadcast", "allgather", "execute"][kind]
    return plan, name, [x] * (kind < 3), tnt.MismatchError if odd_one is not None else expected


def check(finish, expected, tally):
    if expected is tnt.MismatchError:
        with pytest.raises(tnt.MismatchError):
            finish()
        tally["mismatches"] += 1
    else:
        assert np.array_equal(finish(), expected)


def soak(groups, seed, count):
    """All ranks draw the same sequence, and each makes the calls of its own groups."""
    common, own = random.Random(seed), random.Random(tnt.get_rank())
    open_requests, tally = [], collections.Counter()
    for number in range(count):
        group, call_seed = common.choice(groups), common.getrandbits(32)
        if group is None:
            continue
        plan, name, arguments, expected = draw(random.Random(call_seed), group, number)
        if own.random() < 0.002:
            time.sleep(own.random() / 200)
        if own.random() < 0.3:
            open_requests.append((plan.start(*arguments).wait, expected))
        else:
            check(lambda: getattr(plan, name)(*arguments), expected, tally)  # noqa: B023
        while len(open_requests) > own.randrange(8):
            check(*open_requests.pop(own.randrange(len(open_requests))), tally)
        tally["collectives"] += group.rank == 0
    for request in open_requests:
        check(*request, tally)
    return tally


def job(total):
    rank = tnt.get_rank()
    by_thread = [
        [open_group(path, ranks) if rank in ranks else None for path, ranks in groups]
        for groups in GROUPS
    ]
    tally, memory, seeds = collections.Counter(), [], itertools.count()
    with concurrent.futures.ThreadPoolExecutor(len(GROUPS)) as pool:
        for _ in range(10):
            share = total // 10 // len(GROUPS)
            for done in [pool.submit(soak, groups, next(seeds), share) for groups in by_thread]:
                tally += done.result()
            memory.append(resident_mib())
    return tally, memory


@pytest.mark.parametrize(
    "total", [6000, pytest.param(20 * scaled(50_000), marks=pytest.mark.exhaustive)]
)
def test_soak(total):
    results = testing.run(lambda: job(total), RANKS, timeout=120 + total / 300)
    tallies, memories = zip(*results, strict=True)
    print(tallies, [[round(each, 1) for each in memory] for memory in memories])
    assert sum(tally["collectives"] for tally in tallies) == total
    assert min(tally["mismatches"] for tally in tallies) > total / 500
    if total > 100_000:  # until then the allocator's own pools still grow
        assert max(min(memory[-3:]) - max(memory[:4]) for memory in memories) < 8


class GaveUpError(Exception):
    pass


def start_call(common, group, number):
    """Return a request and its result, whose every element shows which call it belongs to."""
    length, root = common.choice([1, 3000, 70_000, 400_000]), common.randrange(group.size)
    x, kind = np.full(length, number * 8 + group.rank), common.randrange(4)
    options = {"group": group, "algorithm": common.choice(algorithms(group))}
    if kind == 0:
        total = sum(number * 8 + rank for rank in range(group.size))
        return [tnt.TensorAllreducer(x, **options).start(x)], np.full(length, total)
    if kind == 1:
        plan = tnt.TensorBroadcaster(None, root, **options)
        return [plan.start(x if group.rank == root else None)], x - group.rank + root
    if kind == 2:
        joined = np.repeat(number * 8 + np.arange(group.size), length + np.arange(group.size))
        own = np.resize(x, length + group.rank)
        return [tnt.TensorAllgatherer(x, **options).start(own)], joined
    source = (group.rank - 1) % group.size
    sending = tnt.start_send(x, (group.rank + 1) % group.size, group=group)
    return [sending, tnt.start_recv(source, group=group)], x - group.rank + source


def use_and_leave(common, group, number, tally):
    """In half of the groups, one member leaves before a call, or in the middle of it."""
    quitter = common.randrange(2 * group.size)
    last_call, delay = common.randrange(3), common.choice([None, 0, 0.0005, 0.003])
    for call in range(3):
        quits = (group.rank, call) == (quitter, last_call)
        if quits and delay is None:
            return
        requests, expected = start_call(common, group, number * 3 + call)
        if quits:
            time.sleep(delay)
            raise GaveUpError
        try:
            results = [request.wait() for request in requests]
        except tnt.PeerLostError:
            assert quitter < group.size
            tally["failures"] += 1
            raise GaveUpError from None
        assert np.array_equal(results[-1], expected)
        tally["results"] += 1


def churn(parent, numbers):
    tally = collections.Counter()
    for number in numbers:
        common = random.Random(number)
        colors = [common.random() < 0.2 for _ in range(RANKS)]
        keys = common.sample(range(RANKS), RANKS)
        group = parent.split(colors[parent.rank], keys[parent.rank])
        with contextlib.suppress(GaveUpError), group:
            use_and_leave(common, group, number, tally)
    return tally


def churning_job(total, path):
    start_with_few_tags(path)
    logging.getLogger("tntcomm").disabled = True  # each dropped request is reported
    parents = [tnt.Group(range(RANKS)) for _ in range(3)]
    tally, memory = collections.Counter(), []
    choose, reused = spares.Offer.choose, []

    def note_choice(*arguments):
        reused.append(bool(segment := choose(*arguments)))
        return segment

    spares.Offer.choose = note_choice
    with concurrent.futures.ThreadPoolExecutor(len(parents)) as pool:
        for numbers in np.arange(total).reshape(10, len(parents), -1).tolist():
            tally += sum(pool.map(churn, parents, numbers), collections.Counter())
            await_drained(open_groups=len(parents))
            memory.append(allocated_mib())
            tally["reused segments"] += sum(reused)
            reused.clear()
    return tally, memory


@pytest.mark.parametrize(
    "total", [300, pytest.param(30 * scaled(500), marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("path", ["blocks", "shared"])
def test_threads_open_fail_and_close_groups_with_few_tags(total, path, mpi_vendor):
    results = testing.run(lambda: churning_job(total, path), RANKS, timeout=180 + total / 5)
    tallies, memories = zip(*results, strict=True)
    print(tallies, [[round(each, 1) for each in memory] for memory in memories])
    assert min(tally["results"] for tally in tallies) > total
    assert min(tally["failures"] for tally in tallies) > total / 10
    assert path != "shared" or min(tally["reused segments"] for tally in tallies) > total / 30
    # MPI grows its pools at any time. Intel MPI does so in steps of 3 to 4 MiB.
    allowed = 8 if mpi_vendor == "Intel MPI" else 3
    assert max(min(memory[-3:]) - max(memory[:4]) for memory in memories) < allowed
