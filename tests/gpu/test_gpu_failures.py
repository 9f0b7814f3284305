"""Work that a GPU will never finish ends in an error, and frees the streams that wait for it."""

import contextlib
import gc
import time

import numpy as np
import pytest
from gpu_jobs import count, delay, on_gpus, plant, stand_in_only, start, stream_held, to_gpu
from jobs import PATHS, open_group, wait_until

import tntcomm as tnt
from tntcomm import testing


def connected(path="shared", timeout=30):
    group, x = open_group(path), to_gpu(np.ones(3))
    tnt.TensorAllreducer(x, group).start(x).wait()
    group.timeout = timeout
    tnt.barrier()
    return group, x


@on_gpus(2)
def test_a_stream_that_is_stuck_on_one_rank_times_out(cupy):
    for path in PATHS:
        group, x = connected(path, timeout=0.5)
        if tnt.get_rank() == 1:
            delay(2)
        with pytest.raises(
            (tnt.CommTimeoutError, tnt.PeerLostError), match="refuses further calls"
        ):
            tnt.TensorAllreducer(x, group).start(x).wait()
        with pytest.raises(tnt.CommError, match="refuses further calls"):
            tnt.allreduce(x, group=group)
        assert tnt.allreduce(x).get().tolist() == [2] * 3


@on_gpus(2, ["nccl"])
def test_an_abort_frees_a_stream_that_waits_for_a_peer(cupy):
    # Rank 1 learns of the failure from rank 0, and then waits a while for its own stream.
    group, x = connected(timeout=60 if tnt.get_rank() else 1)
    with stream_held() if tnt.get_rank() == 1 else contextlib.nullcontext():
        tnt.allreduce(x, group=group, out=x)
        if tnt.get_rank() == 0:
            cupy.cuda.get_current_stream().synchronize()
        tnt.barrier()
        with pytest.raises(tnt.CommError, match="refuses further calls"):
            tnt.barrier(group=group)
    group.close()  # which does not raise the error a second time
    assert tnt.allreduce(to_gpu([1.0])).get().tolist() == [2]


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_a_nccl_error_aborts_the_communicator_and_reaches_the_peer(cupy):
    group, x = connected()
    plant("NCCL stalls")
    request = tnt.TensorAllreducer(x, group).start(x)
    tnt.barrier(group=group)
    if tnt.get_rank() == 1:
        plant("NCCL fails")
    error, message = [
        (tnt.PeerLostError, "rank 1 exited or left the group, on an error of its GPU,"),
        (tnt.CommError, r"NCCL reported: remote process exited .*\(said the stand-in\), so coll"),
    ][tnt.get_rank()]
    with pytest.raises(error, match=message):
        request.wait()
    wait_until(lambda: count("ncclCommAbort") == 1)


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_a_failure_after_a_call_has_returned_is_raised_by_the_next(cupy):
    group, x = connected("mpi", timeout=0.3)
    plant("NCCL stalls")
    result = tnt.allreduce(x, group=group)
    result.get()  # would hang, had the progress thread not aborted NCCL
    wait_until(lambda: count("ncclCommAbort"))
    # A rank may hear of the other's timeout before its own is due.
    with pytest.raises((tnt.CommTimeoutError, tnt.PeerLostError), match=r"timeout|0\.3") as raised:
        tnt.barrier(group=group)
    assert any("did not end within 0.3 s" in x for x in tnt.allgather_object(str(raised.value)))
    group.close()


@stand_in_only
@on_gpus(2, new_processes=True)
def test_a_cuda_error_ends_the_group(cupy):
    group, x = connected()
    cupy.cuda.get_current_stream().synchronize()
    delay(0.5)
    request = tnt.TensorAllreducer(x, group).start(x)
    if tnt.get_rank() == 1:
        cupy.cuda.driver.stand_in_fail(2)
    with pytest.raises(tnt.CommError, match=["rank 1 exited", "CUDA reported: out of"][group.rank]):
        request.wait()


@on_gpus(2)
def test_leaving_fails_no_call_that_the_leaver_completed(cupy):
    group, x = connected()
    delay(0.3)
    total = tnt.allreduce(x, group=group)
    if tnt.get_rank() == 1:
        group.close()
    else:
        with pytest.raises(tnt.PeerLostError, match="rank 1"):
            tnt.barrier(group=group)
    assert total.get().tolist() == [2] * 3


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_one_groups_abort_does_not_wait_for_anothers(cupy):
    groups = [connected(timeout=0.3) for _ in range(2)]
    plant("NCCL stalls")
    results = [tnt.allreduce(x, group=group) for group, x in groups]
    results[-1].get()
    for group, _ in groups:
        with pytest.raises(tnt.CommError, match="results are not valid"):
            group.close()


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_work_that_ends_after_a_peer_has_failed_does_not_count(cupy):
    group, x = connected()
    plant("NCCL stalls")
    request = tnt.TensorAllreducer(x, group).start(x)
    tnt.barrier(group=group)
    if tnt.get_rank() == 1:
        group._communicator.abandon()
    tnt.barrier()
    plant("NCCL stalls", -1)
    with pytest.raises(tnt.CommError, match="interrupt"):
        request.wait()


@on_gpus(2, ["nccl"])
def test_the_results_of_a_call_that_fails_after_returning_are_nan(cupy):
    x = [to_gpu(np.ones(n, dtype)) for n, dtype in ((2**20, "f4"), (5, "f2"), (7, "c16"))]
    calls = [tnt.allreduce, tnt.allgather, lambda x, group: tnt.allreduce(x, "max", group=group)]
    for call in calls:
        group = open_group("shared")
        call(x, group=group)[0].get()
        group.timeout = 60 if group.rank else 0.5
        with stream_held() if group.rank else contextlib.nullcontext():
            results = call(x, group=group)
            for result in results if group.rank == 0 else ():
                assert np.isnan(result.get()[-1])
            tnt.barrier()
            with pytest.raises(tnt.CommError, match="refuses further calls"):
                tnt.barrier(group=group)
        assert np.isnan(results[0].get()[group.rank - 1])
        assert x[0].get().min() == 1


@stand_in_only
@pytest.mark.parametrize("fault", ["NCCL does not start", "NCCL does not connect"])
def test_a_call_that_waits_inside_nccl_times_out_and_frees_the_other_groups(fault):
    def job():
        start("nccl")
        other, x = connected()
        group = open_group("shared")
        group.timeout = 0.5
        plant(fault, group.rank)
        with pytest.raises((tnt.CommTimeoutError, tnt.PeerLostError), match="refuses further"):
            tnt.allreduce(x, group=group)
        assert tnt.allreduce(x, group=other).get().tolist() == [2] * 3
        assert count("non-blocking communicators") == 0

    testing.run(job, 2, timeout=60)


@stand_in_only
@on_gpus(2, new_processes=True)
def test_a_failed_groups_memory_is_freed_once_its_stream_has_drained(cupy):
    def fail_a_group():
        group, x = open_group("shared"), to_gpu(np.ones(2**17))
        tnt.sendrecv([x, x], 1 - group.rank, 1 - group.rank, group=group)
        tnt.allreduce([x, x], group=group)[0].get()
        with stream_held():
            requests = [tnt.start(tnt.allgather, [x, x[group.rank :]], group=group)]
            requests.append(tnt.start_send([x, x], 1 - group.rank, group=group))
            requests.append(tnt.start_recv(1 - group.rank, group=group))
            time.sleep(0.1)
            tnt.barrier()
            group._communicator.abandon()
            for request in requests:
                with pytest.raises(tnt.CommError):
                    request.wait()
        group.close()

    def is_freed():
        gc.collect()
        tnt.start(tnt.barrier, group=alone).wait()
        cupy.get_default_memory_pool().free_all_blocks()
        return count("bytes") == 0 and count("cuMemHostAlloc") == count("cuMemFreeHost")

    alone = tnt.Group().split(tnt.get_rank())
    for _ in range(2):
        fail_a_group()
        wait_until(is_freed)
    assert count("cuMemAlloc_v2") <= 2
