"""The first things to know on a new machine."""

import re

import numpy as np
from gpu_jobs import IS_REAL, on_gpus, real_gpu_only, to_gpu
from jobs import command_line, on_ranks

import tntcomm as tnt
from tntcomm._cuda import libraries, nccl


@on_ranks(2, new_processes=True)
def test_two_ranks_start():
    assert tnt.allreduce(tnt.get_rank() + 1) == 3


@on_gpus(2, ["nccl"])
def test_one_nccl_allreduce(cupy):
    if IS_REAL and tnt.is_master_rank():
        runtime = cupy.cuda.runtime
        name = runtime.getDeviceProperties(0)["name"].decode()
        print(f"{runtime.getDeviceCount()} x {name}, CUDA {runtime.driverGetVersion()}")
        print(f"CuPy {cupy.__version__}, NCCL {nccl.bind(libraries.find('nccl'))}")
    x = to_gpu(np.full(3, tnt.get_rank() + 1, np.float32))
    assert tnt.allreduce(x, algorithm="nccl").get().tolist() == [3, 3, 3]


@real_gpu_only
def test_the_doctor_finds_no_fault_with_the_gpu():
    lines = command_line("doctor").stdout.splitlines()
    assert [line.split()[:2] for line in lines if re.match(r"\w+ +(GPU|NCCL) ", line)] == [
        ["ok", "GPU"],
        ["ok", "NCCL"],
    ], lines
