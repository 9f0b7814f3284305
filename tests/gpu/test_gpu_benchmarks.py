"""The benchmarks run and check their results. Their figures are printed, and not judged."""

import json
from importlib.util import find_spec

import gpu_host_time
import gpu_sharing
import pytest
from gpu_jobs import IS_REAL, real_gpu_only
from jobs import command_line, needs_mpi

pytestmark = pytest.mark.slow


def test_packing_and_allreduce_beside_their_peers():
    most = "64M" if IS_REAL else "1M"
    job = command_line("bench", "--device", "cuda", "--max-bytes", most, "--json", timeout=300)
    assert job.returncode == 0, job.stderr
    figures = json.loads(job.stdout)["figures"]
    print("", *("{name}: {value:.1f} {unit}".format(**figure) for figure in figures), sep="\n")
    values = {figure["name"]: figure["value"] for figure in figures}
    assert "pack of those 214 leaves" in values
    assert IS_REAL or "speed beside raw NCCL" in values  # which needs two GPUs
    assert min(values.values()) > 0


def test_the_hosts_time():
    installed = [name for name, module in gpu_host_time.FRAMEWORKS.items() if find_spec(module)]
    times = gpu_host_time.compare(installed, 30) if IS_REAL else gpu_host_time.compare([], 2)
    assert {("usual", "CuPy"), ("surviving", "raw NCCL")} < set(times)
    assert min(each.call for each in times.values()) > 0


@real_gpu_only
@needs_mpi
def test_a_shared_gpu_beside_mpi():
    times = gpu_sharing.compare(gpu_sharing.SIZES, ranks=2)
    assert min(map(min, times.values())) > 0
    assert min(gpu_sharing.compare_weights(gpu_sharing.resnet50_sizes()).values()) > 0
