"""Which way a value travels, and what a caller hears when NCCL cannot take it."""

import ctypes
import os
import sys
from unittest import mock

import numpy as np
import pytest
from gpu_jobs import (
    calls_during,
    count,
    on_gpus,
    plant,
    run_on_gpus,
    stand_in_only,
    start,
    to_gpu,
    to_host,
)
from jobs import PATHS, ROOT, on_ranks, open_group, run_examples, warnings_logged

import tntcomm as tnt
from tntcomm import testing
from tntcomm._cuda import libraries

NCCL_CALLS = ("ncclAllReduce", "ncclBroadcast", "ncclAllGather", "ncclSend")


def assert_adds_up(x=None, **options):
    x = to_gpu([1.0, 2.0]) if x is None else x
    total = tnt.allreduce(x, **options)
    assert type(total) is type(x)
    assert to_host(total).tolist() == [tnt.get_size(), 2 * tnt.get_size()]


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_each_algorithm_makes_its_own_calls(cupy):
    x = to_gpu([1.0, 2.0])
    for algorithm, expected in [
        ("auto", [1, 0, 0, 0]),
        ("nccl", [1, 0, 0, 0]),
        ("ring", [0, 0, 0, 1]),  # so short a value fills one chunk
        ("shared", [0, 0, 0, 0]),
    ]:
        calls = calls_during(lambda a=algorithm: assert_adds_up(algorithm=a), *NCCL_CALLS)
        assert calls == expected, algorithm
    assert calls_during(lambda: tnt.broadcast(x), *NCCL_CALLS) == [0, 1, 0, 0]
    assert calls_during(lambda: tnt.allgather(x), *NCCL_CALLS) == [0, 0, 1, 0]
    assert calls_during(lambda: tnt.allgather(x[tnt.get_rank() :]), *NCCL_CALLS) == [0, 2, 0, 0]
    assert calls_during(lambda: tnt.barrier(algorithm="nccl"), *NCCL_CALLS) == [1, 0, 0, 0]
    assert calls_during(lambda: tnt.allreduce(np.ones(2)), *NCCL_CALLS) == [0, 0, 0, 0]
    assert count("ncclCommInitRankConfig") == 1


@stand_in_only
@on_gpus(2, ["nccl"])
def test_small_leaves_are_packed_in_one_launch_and_large_ones_not_at_all(cupy):
    small = [to_gpu(np.ones(i + 1, "f4" if i % 2 else "i8")) for i in range(200)]
    large = [to_gpu(np.ones(2**20, "f4")) for _ in range(2)]
    names = ("kernels", "ncclGroupEnd", "ncclAllReduce")
    assert calls_during(lambda: tnt.allreduce(small + large), *names) == [2, 1, 4]
    assert calls_during(lambda: tnt.allreduce(large, "mean"), *names) == [1, 1, 2]
    assert calls_during(lambda: tnt.allreduce(large), *names) == [0, 1, 2]
    assert calls_during(lambda: tnt.allreduce(large, "mean", compression="fp16"), *names) == [
        2,
        1,
        1,
    ]


@on_gpus(2, ["staging"])
def test_ranks_that_share_a_gpu(cupy):
    for path in PATHS:
        group = open_group(path)
        with pytest.raises(ValueError, match="ranks 0 and 1 share a GPU, and NCCL needs one for"):
            assert_adds_up(group=group, algorithm="nccl")
        with pytest.raises(ValueError, match="share a GPU"):
            tnt.barrier(group=group, algorithm="nccl")
        assert_adds_up(group=group)


@on_ranks(2, 120, new_processes=True)
def test_a_rank_that_sees_no_gpu():
    has_gpu = tnt.get_rank() == 0
    if not has_gpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", STAND_IN_GPUS="0")
    tnt.init()
    x = to_gpu([1.0, 2.0]) if has_gpu else np.array([1.0, 2.0])
    for path in PATHS:
        group = open_group(path)
        assert_adds_up(x, group=group)
        learned = tnt.broadcast(x if has_gpu else None, group=group)
        assert (type(learned), to_host(learned).tolist()) == (type(x), [1, 2])
        error = tnt.MismatchError if has_gpu else ValueError
        with pytest.raises(
            error, match="rank 1: " * has_gpu + ".*needs a value with a leaf on a GPU"
        ):
            tnt.allreduce(x, group=group, algorithm="nccl")


@on_gpus(2, ["nccl"])
def test_what_nccl_cannot_take_is_refused_by_name(cupy):
    on_gpu, on_host = to_gpu([1.0]), np.ones(1)
    x = [on_gpu, on_host] if tnt.get_rank() else [on_host, on_gpu]
    for collective in (tnt.allreduce, tnt.allgather, tnt.broadcast):
        with pytest.raises(ValueError, match="do not all have the same leaves on a GPU"):
            collective(x, algorithm="nccl")
    with pytest.raises(ValueError, match=r"x\['n'\] is int16, for which NCCL has no \"sum\""):
        tnt.allreduce({"n": to_gpu(np.int16([1]))}, algorithm="nccl")
    with pytest.raises(ValueError, match=r"out is on the host, but the result is on GPU \d"):
        tnt.allreduce(on_gpu, out=on_host)
    with pytest.raises(tnt.MismatchError, match=r"float64\[1\]"):
        tnt.allreduce(to_gpu(np.ones(tnt.get_rank() + 1)))
    assert_adds_up(algorithm="nccl")


@on_gpus(2)
def test_a_receiver_learns_that_the_roots_leaves_are_on_a_gpu(cupy):
    x = {"weights": to_gpu([1.0, 2.0]), "host": np.ones(2), "name": "run"}
    for given in (x if tnt.get_rank() == 0 else None, x):
        result = tnt.broadcast(given)
        assert [type(result[key]) for key in x] == [cupy.ndarray, np.ndarray, str]
        assert to_host(result["weights"]).tolist() == [1, 2]


@on_gpus(2)
def test_ties_and_columns_in_out(cupy):
    tied = to_gpu(np.ones(3))
    tnt.allreduce([tied, tied], out=[tied, tied])
    assert tnt.sendrecv([tied, tied], *[1 - tnt.get_rank()] * 2, out=[tied, tied])[1] is tied
    with pytest.raises(ValueError, match="are one place"):
        tnt.allreduce([tied, to_gpu(np.zeros(3))], out=[tied, tied])
    assert tied.get().tolist() == [2, 2, 2]

    grid = to_gpu(np.ones((2, 9)))
    columns = [grid[:, index] for index in range(9)]
    tnt.allreduce(columns, out=columns)
    assert grid.get().tolist() == [[2] * 9] * 2


@on_ranks(2, 120, new_processes=True)
def test_nccl_from_the_environment_applies_where_it_can():
    os.environ["TNTCOMM_ALGORITHM"] = "nccl"
    start("nccl")
    assert_adds_up()
    assert_adds_up(np.array([1.0, 2.0]))
    assert_adds_up(to_gpu(np.int16([1, 2])))
    assert_adds_up(to_gpu([1, 2]) if tnt.get_rank() else np.array([1, 2]))
    tnt.barrier()


def test_a_missing_nccl_is_mentioned_once(capsys):
    def job():
        start("nccl")
        find = libraries.find

        def find_all_but_nccl(name):
            if name == "nccl" and tnt.get_rank() == 1:
                raise OSError("no such library")
            return find(name)

        with mock.patch.object(libraries, "find", find_all_but_nccl):
            assert_adds_up()
            assert_adds_up(group=open_group("mpi"))
        with pytest.raises(ValueError, match=r"rank 1 cannot load NCCL \(install tntcomm's cuda"):
            assert_adds_up(algorithm="nccl")

    testing.run(job, 2, timeout=120)
    assert capsys.readouterr().out.count("NCCL cannot be loaded (no such library)") == 1


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_ranks_with_different_nccls_do_without(cupy):
    plant("NCCL is newer by", tnt.get_rank())
    assert_adds_up()
    with pytest.raises(ValueError, match="ranks 0 and 1 have different versions of NCCL"):
        assert_adds_up(algorithm="nccl")


@stand_in_only
@on_gpus(2, ["nccl"], new_processes=True)
def test_an_old_nccl_is_not_used(cupy):
    version = ctypes.c_int()
    cupy.cuda.nccl_library.ncclGetVersion(ctypes.byref(version))
    plant("NCCL is newer by", 22605 - version.value)
    with warnings_logged() as warnings:
        assert calls_during(assert_adds_up, *NCCL_CALLS) == [0, 0, 0, 0]
    assert "is older than NCCL 2.27" in warnings[0]


@on_ranks(1, new_processes=True)
def test_a_missing_cupy_is_explained():
    class OnGpu:
        def __dlpack_device__(self):
            return 2, 0

    sys.modules["cupy"] = None
    with pytest.raises(tnt.CommError, match=r"need CuPy.*install tntcomm's cuda12 or cuda13 extra"):
        tnt.allreduce(OnGpu())
    assert tnt.allreduce(1) == 1


@stand_in_only
@on_gpus(1, ["nccl"])
def test_leaves_on_two_gpus(cupy):
    with cupy.cuda.Device(1):
        second = to_gpu([1.0, 2.0])
    with pytest.raises(ValueError, match=r"x\[1\] is on GPU 1, but another leaf is on GPU 0"):
        tnt.allreduce([to_gpu([1.0]), second])
    assert tnt.allreduce(second[::-1]).device.id == 1  # though GPU 0 is current
    with pytest.raises(ValueError, match="has used GPU 1 for the world group"):
        assert_adds_up()


def test_the_manuals_examples_run():
    run_on_gpus(lambda _: run_examples(ROOT / "docs" / "gpus.md"), 2, "nccl")


@on_gpus(2, ["shared"])
def test_a_scatters_receiver_may_have_out_elsewhere_than_the_root(cupy):
    for roots, own in ((to_gpu, np.copy), (np.copy, to_gpu)):
        if tnt.get_rank() == 0:
            tnt.scatter(roots(np.arange(5)), splits=[2, 3])
        else:
            out = own(np.zeros(3, int))
            assert tnt.scatter(None, out=out) is out
            assert to_host(out).tolist() == [2, 3, 4]
