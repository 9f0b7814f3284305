"""Work on a GPU is ordered on the caller's stream, and its memory lives just long enough."""

import contextlib
import gc
import time
import weakref

import numpy as np
import pytest
from gpu_jobs import (
    calls_during,
    count,
    delay,
    on_gpus,
    plant,
    real_gpu_only,
    stand_in_only,
    stream_held,
    to_gpu,
    to_host,
)
from jobs import distinct, open_group, wait_until
from other_libraries import Minimal, Standard, on_own_stream

import tntcomm as tnt

GLOBAL_CAPTURE = 0  # PyTorch's default, in which any thread's query of an event is an error


def slowly_filled(cupy, number):
    array, late = to_gpu(np.zeros(1000)), to_gpu(np.full(1000, float(number)))
    delay(0.2)
    cupy.copyto(array, late)
    return array


def is_all(array, number):
    return distinct(array.get()) == {number}


@on_gpus(2)
def test_a_slow_fill_on_another_stream_needs_no_synchronisation(cupy):
    tnt.allreduce(to_gpu(1))
    for algorithm in ("auto", "ring"):
        with cupy.cuda.Stream(non_blocking=True):
            x, zeros = slowly_filled(cupy, tnt.get_rank() + 1), to_gpu(np.zeros(1000))
            total = tnt.allreduce([x, x], algorithm=algorithm)
            cupy.copyto(x, zeros)
            assert is_all(total[0], 3)


def check_the_librarys_stream_is_followed(cupy, library):
    with on_own_stream():
        x, out = (library(slowly_filled(cupy, number)) for number in (tnt.get_rank() + 1, 0))
    total = tnt.allreduce(x)
    assert type(total) is library
    assert is_all(total, 3)
    assert tnt.allreduce(slowly_filled(cupy, 2), out=out) is out
    assert is_all(out, 4)


@on_gpus(2)
def test_another_librarys_stream_is_followed(cupy):
    tnt.allreduce(to_gpu(1))
    check_the_librarys_stream_is_followed(cupy, Minimal)
    with cupy.cuda.Stream(ptds=True):
        check_the_librarys_stream_is_followed(cupy, Standard)


@stand_in_only
@on_gpus(1, ["nccl"])
def test_another_librarys_array_may_be_on_a_device_that_is_not_current(cupy):
    for library in (Minimal, Standard):
        with on_own_stream(1):
            x = library(slowly_filled(cupy, 3))
        total = tnt.allreduce(x)
        assert (total.data.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
        assert is_all(total, 3)


@on_gpus(2, ["nccl"])
def test_another_library_may_drop_a_result_that_its_stream_has_yet_to_read(cupy):
    def ones_of(library):
        with on_own_stream():  # DLPack orders a reader after that stream alone
            return library(to_gpu(np.ones(1000)))

    def waited_for_on_another_stream(x):
        with cupy.cuda.Stream(non_blocking=True) as first:
            request = tnt.TensorAllreducer(x).start(x)
        wait_until(request.done)
        with on_own_stream():
            delay(0.1)
        return request.wait(), first

    calls = [
        (lambda x: (tnt.allreduce(x), None), 2),
        (lambda x: (tnt.allgather(x), None), 1),
        (lambda x: (tnt.reduce_scatter(x), None), 2),
        (waited_for_on_another_stream, 2),
    ]
    for library in (Minimal, Standard):
        for call, expected in calls:
            result, stream = call(ones_of(library))
            with on_own_stream():
                delay(0.1)
            copied = result.copy_later()
            del result
            with stream or contextlib.nullcontext():
                tnt.allreduce(to_gpu(np.zeros(1000))).get()
            assert is_all(copied, expected)


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_a_call_returns_before_its_work_has_run_and_synchronises_nothing(cupy):
    x = [to_gpu(np.ones(3)), to_gpu(np.ones(4))]
    plan = tnt.TensorAllreducer(x)
    plan.allreduce(x)
    plant("NCCL stalls")
    results = []
    waits = ("cuCtxSynchronize", "cuStreamSynchronize")
    assert calls_during(lambda: results.append(plan.allreduce(x)), *waits) == [0, 0]
    request = plan.start(x)
    tnt.barrier()
    assert not request.done()
    plant("NCCL stalls", -1)
    wait_until(request.done)
    assert is_all(request.wait()[1], 2)
    assert is_all(results[0][0], 2)


@real_gpu_only
@on_gpus(2, ["nccl"])
def test_a_call_returns_while_its_stream_is_busy(cupy):
    x = [to_gpu(np.ones(3)), to_gpu(np.ones(4))]
    for algorithm in ("auto", "ring"):
        plan = tnt.TensorAllreducer(x, algorithm=algorithm)
        plan.allreduce(x)[0].get()  # NCCL waits for the device as it connects
        with stream_held():
            total, request = plan.allreduce(x), plan.start(x)
            tnt.barrier()
            assert not request.done()
            tnt.barrier()
        assert is_all(total[0], 2)
        assert is_all(request.wait()[1], 2)


@on_gpus(2)
def test_many_requests_in_flight_on_two_groups(cupy):
    groups = [open_group("shared"), open_group("mpi")]
    plans = [tnt.TensorAllreducer(to_gpu(np.ones(9)), group) for group in groups]
    for plan in plans:
        plan.allreduce(to_gpu(np.ones(9)))
    delay(0.2)
    requests = [plans[i % 2].start(to_gpu(np.full(9, float(i)))) for i in range(200)]
    assert tnt.allreduce(1, group=groups[0]) == 2
    for i in reversed(range(200)):
        assert is_all(requests[i].wait(), 2 * i)


@on_gpus(2)
def test_an_input_may_be_dropped_at_once(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        inputs = [to_gpu(np.ones(100_000))]
        cupy.cuda.get_current_stream().synchronize()
    delay(0.2)
    total = tnt.allreduce(inputs.pop())
    assert is_all(total, 2)


@stand_in_only
@on_gpus(2, new_processes=True)
def test_memory_is_let_go_without_another_call(cupy):
    def use(group):
        x = to_gpu(np.ones(1000 + tnt.get_rank()))
        tnt.TensorAllgatherer([x, x], group).start([x, x])  # never waited for
        assert to_host(tnt.allgather(x, group=group, algorithm="ring")).size == 2001
        delay(0.1)
        tnt.allreduce([x[:9], x[:5]], group=group, algorithm="tree")
        tnt.allreduce(to_gpu(np.ones(2**20)), group=group)

    def bytes_in_use():
        cupy.get_default_memory_pool().free_all_blocks()
        return count("bytes")

    gc.disable()
    with open_group("shared") as group:
        use(group)
        wait_until(lambda: bytes_in_use() < 2**20)
    assert bytes_in_use() == 0
    assert count("cuEventCreate") == count("cuEventDestroy_v2") + 1  # the GPU keeps one
    wait_until(lambda: count("cuMemHostAlloc") == count("cuMemFreeHost"))
    wait_until(lambda: count("ncclCommDestroy") == count("ncclCommInitRankConfig"))


@stand_in_only
@on_gpus(2, ["nccl"])
def test_memory_is_let_go_if_the_work_ends_before_its_call_returns(cupy):
    first, second = to_gpu(np.ones(9)), to_gpu(np.ones(9))
    tnt.allreduce(first).get()
    weakref.finalize(first, time.sleep, 0.3)  # which holds up the call that lets go of it
    delay(0.1)
    tnt.allreduce(first)
    del first
    time.sleep(0.3 * tnt.get_rank())
    tnt.allreduce(second)
    watched = weakref.ref(second)
    del second
    wait_until(lambda: watched() is None)


@real_gpu_only
@on_gpus(2)
def test_cupys_other_allocators(cupy):
    for allocator in (None, cupy.cuda.malloc_managed, cupy.cuda.MemoryAsyncPool().malloc):
        with cupy.cuda.using_allocator(allocator), cupy.cuda.Stream(non_blocking=True):
            x = slowly_filled(cupy, tnt.get_rank() + 1)
            assert is_all(tnt.allreduce([x, x])[1], 3)
            assert tnt.allgather(x[: tnt.get_rank() + 1]).get().tolist() == [1, 2, 2]


@on_gpus(1, ["nccl"])
def test_graph_capture_is_refused(cupy):
    x = to_gpu([1.0])
    for call in (tnt.allreduce, tnt.allgather):
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
                call(x)
            stream.end_capture()
        assert is_all(call(x), 1)


@on_gpus(2)
def test_a_graph_can_be_captured_while_a_request_is_in_flight(cupy):
    x, other = to_gpu(np.ones(9)), cupy.cuda.Stream()
    tnt.allreduce(x).get()
    with cupy.cuda.Stream(non_blocking=True):
        delay(0.2)
        request = tnt.start(tnt.allreduce, x)
        other.begin_capture(mode=GLOBAL_CAPTURE)
        assert not request.done()
        time.sleep(0.4)
        tnt.barrier()
        other.end_capture()
        assert is_all(request.wait(), 2)
