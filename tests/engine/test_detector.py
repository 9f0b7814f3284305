"""The failure detector, over a transport that delivers in random orders."""

import os

import numpy as np
from in_process import network
from jobs import on_ranks

import tntcomm as tnt
from tntcomm._diagnostics.wording import format_ranks

SEEDS = range(int(os.environ.get("EXAMPLES", "150")))


def start(net, ranks, length=1, algorithm="auto"):
    requests = []
    for rank in net.random.sample(ranks, len(ranks)):
        x = np.full(length, 1 << rank)
        requests.append(tnt.TensorAllreducer(x, net.groups[rank], algorithm=algorithm).start(x))
    return requests


@on_ranks(1, timeout=300)
def test_only_collectives_after_a_departure_fail_and_all_name_the_rank():
    for seed in SEEDS:
        size = 2 + seed % 8
        with network(size, seed) as net:
            leaver, algorithm = net.random.randrange(size), net.random.choice(["auto", "ring"])
            others = [rank for rank in range(size) if rank != leaver]
            own, before = start(net, [leaver], 9, algorithm), start(net, others, 9, algorithm)
            after = start(net, others)
            net.outcomes(own)
            net.leave(leaver)
            np.testing.assert_equal(net.outcomes(before), [np.full(9, 2**size - 1)] * len(others))
            for error in net.outcomes(after):
                assert isinstance(error, tnt.PeerLostError)
                assert f"rank {leaver} exited or left the group before collective 2" in str(error)


@on_ranks(1, timeout=300)
def test_a_timeout_names_the_absent_ranks_and_no_others():
    for seed in SEEDS[::6]:
        size = 3 + seed % 5
        with network(size, seed) as net:
            absent = net.random.sample(range(size), net.random.randint(1, 2))
            present = [rank for rank in range(size) if rank not in absent]
            net.groups[present[0]].timeout = 1  # the others learn of it
            for error in net.outcomes(start(net, present)):
                assert isinstance(error, tnt.CommTimeoutError)
                assert str(error).startswith(f"{format_ranks(absent)} did not arrive within 1 s")


@on_ranks(1, timeout=300)
def test_an_interrupt_at_any_moment_gives_each_peer_the_result_or_an_error():
    kinds = set()
    for seed in SEEDS:
        with network(4, seed) as net:
            algorithm = net.random.choice(["ring", "tree", "ordered"])
            own, others = (
                start(net, [3], 70_000, algorithm),
                start(net, [0, 1, 2], 70_000, algorithm),
            )
            for _ in range(net.random.choice([0, 1, 3, 10, 1000])):
                if net.poll(own + others):
                    break
            net.groups[3]._communicator.abandon()
            net.outcomes(own)
            net.leave(3)
            for outcome in net.outcomes(others):
                kinds.add(type(outcome))
                if isinstance(outcome, np.ndarray):
                    assert (outcome == 15).all()
                else:
                    assert "rank 3 exited or left the group, on an interrupt," in str(outcome)
    assert kinds == {np.ndarray, tnt.PeerLostError}
