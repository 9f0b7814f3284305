"""Messages that no receive has taken yet: they are bounded, served in turn, and never lost."""

import dataclasses
import enum
import itertools
import time
import weakref

import numpy as np
import pytest
import shared_jobs
from faults import run_script
from jobs import (
    allocated_mib,
    distinct,
    on_all_paths,
    on_ranks,
    open_group,
    wait_until,
    warnings_logged,
)

import tntcomm as tnt

BLOCK = np.zeros(4096)  # the longest message that is sent without a receive
MIB = 2**20 // BLOCK.nbytes  # in blocks


def send_until_held(group, dest, tag=0):
    """Return how many sends have ended, and the request of the one that has not."""
    share, block = 256 * MIB // (group.size - 1), BLOCK.copy()
    for count in range(share * 17 // 16):
        block[:] = count
        request = tnt.start_send(block, dest, tag=tag, group=group)
        if count < 1.04 * share:
            request.wait()
        deadline = time.monotonic() + 0.3
        while not request.done():
            if time.monotonic() > deadline:
                return count, request
    raise AssertionError("no send was held")


@pytest.mark.slow
@on_all_paths(3)
def test_senders_wait_once_a_receiver_is_256_mib_behind(group):
    count, held = send_until_held(group, 0) if group.rank else (0, None)
    counts = tnt.allgather(count, group=group).tolist()
    for start, stop in [(0, 20 * MIB), (20 * MIB, None)]:
        for source in () if group.rank else (1, 2):
            for number in range(counts[source] + 1)[start:stop]:
                assert tnt.recv(source, group=group)[-1] == number
        if group.rank:
            held.wait()  # though its own message is not yet received
        tnt.barrier(group=group)


@pytest.mark.slow
@on_all_paths(2)
def test_a_full_allowance_deadlocks_no_exchange_and_comes_back(group):
    peer = 1 - group.rank
    count, held = send_until_held(group, peer, tag=1)
    assert tnt.sendrecv(group.rank, peer, peer, group=group) == peer
    with pytest.raises(ValueError, match="The message stays"):
        tnt.sendrecv(7, peer, peer, out=np.ones(2), group=group)
    assert tnt.recv(peer, group=group) == 7
    assert all(tnt.recv(peer, tag=1, group=group)[0] == number for number in range(count + 1))
    held.wait()
    for out in (None, BLOCK.copy()) * 150:  # each way to take a message gives the allowance back
        for _ in range(2 * MIB):
            tnt.send(BLOCK, peer, group=group)
        for _ in range(2 * MIB):
            tnt.recv(peer, out=out, group=group)


def test_a_send_that_waits_says_why(monkeypatch):
    def job():
        group, errors = tnt.Group([0, 1]), []
        group.timeout = 1
        with warnings_logged() as warnings:
            try:
                while group.rank:
                    tnt.send(BLOCK, 0, group=group)
            except tnt.CommTimeoutError as error:
                errors.append(str(error))
        tnt.send(0, 0) if group.rank else tnt.recv(1)
        return warnings[:1] + errors

    monkeypatch.setenv("TNTCOMM_STALL_WARNING", "0.3")
    reason = "The send waits because rank 0 has yet to receive 256 MiB of this rank's small"
    assert [reason in text for text in shared_jobs.run(job, 2)[1]] == [True, True]


@on_all_paths(3)
def test_recv_any_serves_the_senders_of_kept_messages_in_turn(group):
    for sender in (1, 2):
        if group.rank == sender:
            for number, tag in itertools.product(range(300), (0, 1)):
                tnt.send(number, 0, tag=tag, group=group)
            tnt.send(0, 0, tag=2, group=group)
        elif group.rank == 0:
            tnt.recv(sender, tag=2, group=group)
        tnt.barrier(group=group)
    for number, sender, tag in () if group.rank else itertools.product(range(300), (1, 2), (0, 1)):
        assert tnt.recv_any(tag=tag, group=group) == (number, sender)


@on_all_paths(2)
def test_a_message_that_cannot_be_built_stays_in_its_place(group):
    local, key = dataclasses.make_dataclass("Local", ["a"]), enum.Enum("Key", "A").A
    for wrap, length in itertools.product([local, lambda x: {key: x}], [3, 1000, 100_000]):
        if group.rank:
            for number in range(4):
                tnt.send(wrap(np.full(length, number)), 0, group=group)
            continue
        first, second, third = (tnt.start_recv(1, group=group) for _ in range(3))
        for receive in second.wait, first.wait, lambda: tnt.recv_any(group=group), third.wait:
            with pytest.raises((TypeError, ValueError), match="message from rank 1 stays"):
                receive()
        for number in range(4):
            tnt.recv(1, out=wrap(out := np.full(length, -1)), group=group)
            assert distinct(out) == {number}


@on_all_paths(2)
def test_a_message_stays_if_its_out_cannot_take_it(group):
    peer = 1 - group.rank
    for length in (3, 100_000):
        tied, x = np.zeros(length), [np.int8(1), np.full(length, 2.0), np.full(length, 3.0)]
        request = tnt.start_recv(peer, out=[np.int8(0), tied, tied], group=group)
        tnt.barrier(group=group)
        tnt.send(x, peer, group=group)
        with pytest.raises(ValueError, match="are one place"):
            request.wait()
        assert all(map(np.array_equal, tnt.recv(peer, group=group), x))


@on_all_paths(2)
def test_finished_requests_leave_no_memory_behind(group):
    for x, has_out in [(BLOCK, False), (BLOCK, True), (np.ones(1 << 17), True)]:
        before, requests = allocated_mib(), []
        for _ in range(500):
            if group.rank:
                requests.append(tnt.start_send(x, 0, group=group))
            tnt.barrier(group=group)  # so that a small one's data has to be kept
            if not group.rank:
                requests.append(tnt.start_recv(1, out=x if has_out else None, group=group))
            wait_until(requests[-1].done)
        results = 0 if has_out or group.rank else len(requests) * x.nbytes / 2**20
        assert allocated_mib() - before < results + 5


def test_polling_one_receive_does_not_visit_all_the_others():
    """If it did, this would take hours. Without a launcher, each visit might make a system call."""

    def job():
        group, tags = open_group("mpi"), range(99_000)
        requests = [tnt.start_recv(1, tag=tag, group=group) for tag in tags if not group.rank]
        assert not any(request.done() for _ in range(10) for request in requests)
        tnt.barrier()
        for tag in tags if group.rank else ():
            tnt.send(tag, 0, tag=tag, group=group)
        return [request.wait() for request in requests]

    assert tnt.spawn(job, 2, timeout=60)[0] == list(range(99_000))


@on_ranks(2)
def test_failed_requests_that_nobody_waits_for_leave_no_memory_behind():
    before = allocated_mib()
    for _ in range(1000):
        request = tnt.start(tnt.allreduce, np.ones(10_000 + tnt.get_rank()))
        tnt.barrier()
    assert allocated_mib() - before < 30
    with pytest.raises(tnt.MismatchError):
        request.wait()


@pytest.mark.slow
def test_a_job_with_very_many_unreceived_messages_ends(tmp_path):
    source = """
        import tntcomm as tnt
        for number in range(500_000 * tnt.get_rank()):
            tnt.send(number, 0)
        tnt.barrier()
    """
    job = run_script(tmp_path, source)
    assert (job.status, "never received 500,000 messages" in job.err) == (0, True)


@on_ranks(2)
def test_a_send_that_is_done_lets_go_of_its_input():
    peer, x = 1 - tnt.get_rank(), np.ones(100_000)
    watched, requests = weakref.ref(x), [tnt.start_send(x, peer), tnt.start_send([x], peer)]
    del x
    tnt.recv(peer), tnt.recv(peer)
    wait_until(lambda: all(request.done() for request in requests))
    assert watched() is None


def test_a_stalled_recv_any_names_the_ranks_that_have_left(monkeypatch):
    def job():
        with tnt.Group(range(3)) as group, warnings_logged() as warnings:
            if group.rank == 0:
                tnt.recv_any(group=group)
            elif group.rank == 2:
                time.sleep(1)
                tnt.send(1, 0, group=group)
        return warnings

    monkeypatch.setenv("TNTCOMM_STALL_WARNING", "0.2")
    assert "It may be waiting for rank 1, which left the group." in shared_jobs.run(job, 3)[0][-1]
