"""Groups share a GPU as NCCL demands: launches in one order, and one call at a time."""

import concurrent.futures
import time

import numpy as np
import pytest
from gpu_jobs import count, delay, on_gpus, plant, stand_in_only, to_gpu
from jobs import open_group, wait_until

import tntcomm as tnt


def number_in(array):
    (number,) = set(array.get().tolist())
    return number


@on_gpus(2, ["nccl"])
def test_ranks_may_start_their_groups_in_different_orders(cupy):
    x, groups = to_gpu(np.ones(9)), [open_group("shared"), open_group("mpi")]
    for algorithm in ("auto", "ring"):
        plans = [tnt.TensorAllreducer(x, group, algorithm=algorithm) for group in groups]
        mine = plans[:: (-1) ** tnt.get_rank()]
        for _ in range(10):
            requests = [plan.start(x) for plan in mine]
            assert [number_in(request.wait()) for request in requests] == [2, 2]


@on_gpus(2, ["nccl"])
def test_a_slow_stream_does_not_change_the_order_on_the_gpu(cupy):
    x, groups = to_gpu(np.ones(9)), [open_group("shared") for _ in range(2)]
    for group in groups:
        tnt.allreduce(x, group=group).get()
    results = []
    for index, group in enumerate(groups):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            delay(0.2 * (index == tnt.get_rank()))
            results.append((tnt.allreduce(x, group=group), stream))
    for result, stream in results:
        with stream:
            assert number_in(result) == 2


@on_gpus(3, ["nccl"])
def test_threads_on_groups_that_overlap(cupy):
    ordinal = cupy.cuda.runtime.getDevice()
    pairs = [ranks for ranks in ([0, 1], [0, 2], [1, 2]) if tnt.get_rank() in ranks]
    groups = [open_group("shared", ranks) for ranks in pairs] + [open_group("mpi")]

    def use(group):
        with cupy.cuda.Device(ordinal), cupy.cuda.Stream(non_blocking=True), group:
            for step in range(20):
                x, algorithm = to_gpu(np.full(99, float(step))), ("auto", "ring")[step % 2]
                total = tnt.allreduce(x, group=group, algorithm=algorithm)
                assert number_in(total) == step * group.size

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(use, groups))


@on_gpus(2, ["nccl"])
def test_a_group_that_the_peer_has_yet_to_close_stops_no_other(cupy):
    x, groups = to_gpu(np.ones(9)), [open_group("shared") for _ in range(2)]
    for group in groups:
        tnt.allreduce(x, group=group).get()
    if tnt.get_rank() == 0:
        groups[0].close()
        time.sleep(0.02)
    assert number_in(tnt.allreduce(x, group=groups[1])) == 2


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_other_groups_wait_for_an_abort(cupy):
    x, group = to_gpu(np.ones(9)), open_group("shared")
    tnt.allreduce(x).get()
    tnt.allreduce(x, group=group).get()
    plant("milliseconds in ncclCommAbort", 300)
    plant("NCCL stalls")
    group.timeout = 0.3
    with pytest.raises(tnt.CommError, match="refuses further calls"):
        tnt.TensorAllreducer(x, group).start(x).wait()
    wait_until(lambda: count("ncclCommAbort"))
    plant("NCCL stalls", -1)
    assert number_in(tnt.allreduce(x)) == 2
