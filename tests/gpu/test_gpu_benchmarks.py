"""The benchmarks run and check their results. Their figures are printed, and not judged."""

import json

import gpu_host_time
from gpu_jobs import IS_REAL
from jobs import command_line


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
    times = gpu_host_time.compare(calls=100 if IS_REAL else 5)
    assert set(times) == {"non-blocking", "blocking"}
    assert min(each.call for each in times.values()) > 0
