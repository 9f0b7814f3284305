"""Ranks that share a GPU use CUDA IPC where it works, and get the host's bits."""

import concurrent.futures
import itertools

import numpy as np
import pytest
import values
from gpu_jobs import calls_during, count, on_gpus, plant, stand_in_only, start, to_gpu, to_host
from jobs import open_group
from test_gpu_arithmetic import any_bits, assert_hosts_bits

import tntcomm as tnt
from tntcomm import testing
from tntcomm._names import OPS


def assert_adds_up(length=2**19, **options):
    total = tnt.allreduce(to_gpu(np.arange(length) + tnt.get_rank()), **options)
    assert np.array_equal(total.get(), 2 * np.arange(length) + 1)


def check_the_hosts_bits(length):
    arrays = [any_bits(dtype, length) for dtype in values.NUMERIC]
    for op in OPS:
        legal = [array for array in arrays if array.dtype in values.dtypes_for(op)]
        assert_hosts_bits(legal, op)
        for exclusive in (False, True) if op != "mean" else (False,):
            results = tnt.scan(list(map(to_gpu, legal)), op, exclusive=exclusive)
            for got, wanted in zip(results, tnt.scan(legal, op, exclusive=exclusive), strict=True):
                assert to_host(got).tobytes() == wanted.tobytes(), (wanted.dtype, op, exclusive)
    floats = [array for array in arrays if array.dtype in ("float32", "float64")]
    for compression, op in itertools.product(("fp16", "bf16"), ("sum", "mean")):
        assert_hosts_bits(floats, op, compression=compression)


@on_gpus(3, ["ipc"])
def test_every_dtype_and_op_gives_the_hosts_bits(cupy):
    check_the_hosts_bits(4096 + 7)


@pytest.mark.slow
@on_gpus(9, ["ipc"])
def test_more_operands_than_a_kernels_arguments_hold(cupy):
    # The host adds so long a value in rank order too.
    assert_hosts_bits([any_bits(np.dtype("float16")), any_bits(np.dtype("float32"))], "mean")


@stand_in_only
@on_gpus(2, ["shared"], new_processes=True)
def test_small_values_are_staged_and_groups_share_the_buffers(cupy):
    names = "cuMemAlloc_v2", "cuIpcOpenMemHandle_v2"
    assert calls_during(lambda: assert_adds_up(9), *names) == [0, 0]
    assert calls_during(assert_adds_up, *names) == [1, 1]
    for path in ("shared", "mpi", "shared"):
        with open_group(path) as group:
            assert calls_during(lambda: assert_adds_up(group=group), *names) == [0, 0]
    assert count("ncclCommInitRankConfig") == 0


@stand_in_only
@pytest.mark.parametrize("fault", ["IPC cannot export", "IPC cannot map", "IPC maps zeros"])
def test_all_ranks_stage_if_ipc_fails_on_one(fault):
    def job():
        start("ipc")
        plant(fault, tnt.get_rank())
        assert_adds_up()
        names = "cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "kernels"
        assert calls_during(assert_adds_up, *names) == [0, 0, 0]
        assert_adds_up(group=open_group("shared"))
        x, peer = to_gpu(np.full(2**16, tnt.get_rank() + 1)), 1 - tnt.get_rank()
        assert set(tnt.sendrecv(x, peer, peer).get().tolist()) == {peer + 1}

    testing.run(job, 2, timeout=120)


@stand_in_only
@on_gpus(2, ["ipc"], new_processes=True)
def test_a_full_gpu_stages_until_it_has_room(cupy):
    plant("cuMemAlloc lacks memory", tnt.get_rank())
    assert calls_during(assert_adds_up, "kernels") == [0]
    plant("cuMemAlloc lacks memory", -tnt.get_rank())
    assert calls_during(assert_adds_up, "kernels") > [0]


@on_gpus(2, ["ipc"])
def test_threads_on_several_groups(cupy):
    def use(group):
        with cupy.cuda.Stream(non_blocking=True):
            for step in range(10):
                assert_adds_up(50_000 + 999 * step, group=group)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(use, [open_group(path) for path in ("shared", "mpi", "shared")]))
