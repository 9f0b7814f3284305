"""NVIDIA's compute-sanitizer finds no access of the kernels that is out of bounds or misaligned."""

import shutil
import subprocess

import pytest
from gpu_jobs import real_gpu_only
from jobs import ROOT, TNTCOMM, write_script

pytestmark = [
    real_gpu_only,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

PRELUDE = f"""
import sys
sys.path[:0] = {[str(ROOT / "tests" / folder) for folder in ("gpu", "support")]}
import gpu_jobs, test_gpu_arithmetic as checks
cupy = gpu_jobs.start(sys.argv[1])
cupy.cuda.set_allocator(None)  # in a pool, the bytes beside an array would be valid too
"""


def sanitized(folder, source, transport):
    command = ["compute-sanitizer", "--kernel-name", "kns=tnt_", "--error-exitcode", "9"]
    command += ["--report-api-errors", "no"]  # NCCL tries calls that may fail
    command += [*TNTCOMM, "run", "-n", "2"]
    command += [write_script(folder, PRELUDE + source), transport]
    return subprocess.run(command, capture_output=True, text=True, timeout=110)


@pytest.mark.parametrize("transport", ["nccl", "ipc"])
def test_the_kernels_stay_within_their_arrays(tmp_path, transport):
    source = "checks.check_every_dtype_and_op(); checks.check_compression()"
    if transport == "ipc":  # with a named algorithm, those two stage
        source += "; import test_gpu_ipc; test_gpu_ipc.check_the_hosts_bits(checks.LENGTH)"
    source += "; import test_gpu_residence as calls; calls.check_calls(cupy, checks.tnt.Group())"
    job = sanitized(tmp_path, source, transport)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "ERROR SUMMARY: 0 errors" in job.stdout


def test_a_byte_too_many_is_found(tmp_path):
    source = """
from tntcomm._cuda.timing import time_copies
a, b = cupy.empty(99, "u1"), cupy.empty(99, "u1")
time_copies(a.device.id, [(a.data.ptr, b.data.ptr, 9), (a.data.ptr + 9, b.data.ptr, 91)], 1)
"""
    job = sanitized(tmp_path, source, "staging")
    assert "Invalid __global__ write of size 1" in job.stdout, job.stdout + job.stderr
