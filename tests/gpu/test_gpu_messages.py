"""Large messages with leaves on a GPU keep the rules of all messages."""

import concurrent.futures
import dataclasses
import itertools

import numpy as np
import pytest
from gpu_jobs import count, delay, on_gpus, plant, stand_in_only, to_gpu, to_host
from jobs import PATHS, open_group, wait_until

import tntcomm as tnt

LENGTH = 70_001


def filled(number, place=to_gpu, length=LENGTH):
    return place(np.arange(length) + number)


def holds(array, number, length=LENGTH):
    return np.array_equal(to_host(array), np.arange(length) + number)


@on_gpus(2)
def test_either_end_may_have_its_array_on_the_host(cupy):
    for path in PATHS:
        group = open_group(path)
        for number, (sent, taken) in enumerate([(to_gpu, np.copy), (np.copy, to_gpu)]):
            if group.rank == 0:
                tnt.send(filled(number, sent), 1, group=group)
            else:
                assert holds(tnt.recv(0, out=filled(-9, taken), group=group), number)


@on_gpus(2)
def test_small_messages_and_those_to_oneself_wait_for_no_receiver(cupy):
    rank, peer = tnt.get_rank(), 1 - tnt.get_rank()
    tnt.send(filled(rank, length=4096), peer)
    assert holds(tnt.recv(peer, out=filled(-9, length=4096)), peer, 4096)
    for out in (None, filled(-9)):
        tnt.send(filled(rank), rank)
        result = tnt.recv(rank, out=out)
        assert isinstance(result, cupy.ndarray)
        assert holds(result, rank)


@on_gpus(2)
def test_many_requests_in_both_directions_beside_collectives(cupy):
    rank, peer = tnt.get_rank(), 1 - tnt.get_rank()
    for path in PATHS:
        group, places = open_group(path), [to_gpu, to_gpu, np.copy]
        delay(0.05)
        sends = [
            tnt.start_send(filled(10 * i + rank, places[i % 3]), peer, tag=i % 2, group=group)
            for i in range(12)
        ]
        order = [*range(1, 12, 2), *range(0, 12, 2)]
        receives = {
            i: tnt.start_recv(peer, out=filled(-9) if i % 4 else None, tag=i % 2, group=group)
            for i in order
        }
        assert holds(tnt.broadcast(filled(rank), 1, group=group), 1)
        for i, receive in receives.items():
            assert holds(receive.wait(), 10 * i + peer)
        wait_until(lambda sends=sends: all(send.done() for send in sends))


@on_gpus(3)
def test_a_server_hears_from_any_rank(cupy):
    if tnt.get_rank():
        tnt.send({"step": 7, "weights": filled(tnt.get_rank())}, 0)
        return
    for message, source in [tnt.recv_any(), tnt.recv_any()]:
        assert (message["step"], type(message["weights"])) == (7, cupy.ndarray)
        assert holds(message["weights"], source)


@on_gpus(2)
def test_a_message_that_does_not_fit_stays(cupy):
    rank, peer = tnt.get_rank(), 1 - tnt.get_rank()
    with pytest.raises(ValueError, match="70001"):
        tnt.sendrecv(filled(rank), peer, peer, out=filled(-9, length=LENGTH + 1))
    assert holds(tnt.recv(peer, out=filled(-9) if rank else None), peer)
    if rank == 0:
        tnt.send(filled(5), 1)
        return
    with pytest.raises(ValueError, match="70001"):
        tnt.recv(0, out=filled(-9, length=LENGTH + 1))
    assert holds(tnt.recv(0), 5)


@on_gpus(2)
def test_a_message_follows_the_streams_at_both_ends(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):
            x, late = filled(-9), filled(3 if tnt.get_rank() == 0 else -5)
            delay(0.2)
            cupy.copyto(x, late)
            if tnt.get_rank() == 0:
                tnt.send(x, 1)
                cupy.copyto(x, filled(-7))
            else:
                assert holds(tnt.recv(0, out=x), 3)


@on_gpus(2)
def test_closing_finishes_a_started_message(cupy):
    for path in PATHS:
        with open_group(path) as group:
            delay(0.1)
            if group.rank == 0:
                tnt.start_send(filled(4), 1, group=group)
            tnt.barrier()
            if group.rank == 1:
                assert holds(tnt.recv(0, group=group), 4)


@on_gpus(2)
def test_a_peer_that_fails_half_way_is_named(cupy):
    group = open_group("shared")
    tnt.sendrecv(filled(0), 1 - group.rank, 1 - group.rank, group=group)
    if group.rank == 0:
        delay(1.5)
        tnt.start_send(filled(1), 1, group=group)
        tnt.barrier()
        group._communicator.abandon()
        return
    receive = tnt.start_recv(0, out=filled(-9), group=group)
    tnt.barrier()
    with pytest.raises(tnt.PeerLostError, match="rank 0"):
        receive.wait()


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_communicators_for_messages_are_limited_and_given_back(cupy):
    def exchange():
        group = open_group("shared")
        peer = 1 - group.rank
        assert holds(tnt.sendrecv(filled(group.rank), peer, peer, group=group), peer)
        return group

    groups = [exchange() for _ in range(10)]
    assert count("ncclCommInitRankConfig") == 16
    for group in groups:
        group.close()
    exchange()
    assert count("ncclCommInitRankConfig") == 18


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_a_message_that_nccl_fails_raises(cupy):
    group, peer = open_group("shared"), 1 - tnt.get_rank()
    tnt.sendrecv(filled(0), peer, peer, group=group)
    group.timeout = 0.5
    plant("NCCL stalls")
    with pytest.raises((tnt.CommTimeoutError, tnt.PeerLostError)):
        tnt.sendrecv(filled(0), peer, peer, group=group)


@stand_in_only
@on_gpus(2, ["nccl"])
def test_another_thread_receives_on_the_ranks_gpu(cupy):
    def receive(group, length):
        if group.rank == 0:
            with cupy.cuda.Device(0):
                x = filled(1, length=length)
                tnt.send(x, 1, group=group)
                tnt.broadcast(x, group=group)
            return []
        return [tnt.recv(0, group=group), tnt.broadcast(None, group=group)]

    for length in (3, LENGTH):
        with concurrent.futures.ThreadPoolExecutor() as threads:
            for result in threads.submit(receive, open_group("shared"), length).result():
                assert result.device.id == 1
                assert holds(result, 1, length)


@on_gpus(3, ["nccl", "ipc"])
def test_a_ring_of_sendrecv_goes_round_many_times(cupy):
    group = open_group("shared")
    group.timeout, x = 20, filled(group.rank, length=5000)
    for _ in range(300):
        x = tnt.sendrecv(x, (group.rank + 1) % 3, (group.rank - 1) % 3, group=group)
    assert holds(x, group.rank, 5000)


@on_gpus(3)
def test_a_third_ranks_failure_stops_no_message(cupy):
    for path in PATHS:
        group = open_group(path)
        if group.rank == 2:
            group._communicator.abandon()
        tnt.barrier()
        if group.rank < 2:
            peer = 1 - group.rank
            assert holds(tnt.sendrecv(filled(group.rank), peer, peer, group=group), peer)
        tnt.barrier()


@on_gpus(2)
def test_a_message_that_cannot_become_the_result_stays(cupy):
    local = dataclasses.make_dataclass("Local", ["on_gpu", "on_host", "other"])
    if tnt.get_rank():
        tnt.send(local(filled(1), filled(2, np.copy), filled(3)), 0)
        tnt.send([filled(4), filled(5)], 0)
        return
    with pytest.raises(TypeError, match="stays for the next receive"):
        tnt.recv(1)
    out = tnt.recv(1, out=local(filled(-9), filled(-9, np.copy), filled(-9)))
    assert all(map(holds, vars(out).values(), [1, 2, 3]))
    for _ in range(2):  # its data is on the GPU, and then on the host
        with pytest.raises(ValueError, match="are one place"):
            tnt.recv(1, out=[filled(-9)] * 2)
    assert all(map(holds, tnt.recv(1), [4, 5]))


@on_gpus(2)
def test_a_gpu_gets_the_elements_of_a_fortran_array_in_their_places(cupy):
    for path, rows in itertools.product(PATHS, (3, 9000)):
        group, grid = open_group(path), np.arange(rows * 6.0).reshape(rows, 6)
        for sent in ([np.asfortranarray(grid)], [np.asfortranarray(grid)[1:], grid[:, ::2]]):
            if group.rank == 0:
                tnt.send(sent, 1, group=group)
                tnt.allreduce(sent, group=group)
                continue
            out = tnt.recv(0, out=[to_gpu(np.zeros(leaf.shape)) for leaf in sent], group=group)
            for got, total, leaf in zip(out, tnt.allreduce(out, group=group), sent, strict=True):
                assert np.array_equal(to_host(got), leaf)
                assert np.array_equal(to_host(total), 2 * leaf)
