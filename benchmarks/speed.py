"""tntcomm beside MPICH, Open MPI, Intel MPI and Gloo on one host. `make bench` runs it.

Each launch loads one library at one thread level, and times it and tntcomm in turn. So every ratio
comes from one pair of processes, however the machine drifts between launches.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import speed_report
from speed_cases import BY_SIZE
from speed_report import Samples

from tntcomm._cli.bench_cases import LIBRARIES
from tntcomm._cli.bench_speed import with_drawn

ROOT = Path(__file__).parents[1]
ENVIRONMENTS = {
    "MPICH": ".venv",
    "Open MPI": ".tox/peer-openmpi",
    "Intel MPI": ".tox/peer-impi",
    "Gloo": ".tox/peer-gloo",
    "torch": ".tox/peer-frameworks",
    "jax": ".tox/peer-frameworks",
    "tensorflow": ".venv",
}
MPIS, LEVELS = list(ENVIRONMENTS)[:3], ("single", "multiple")
FIRST_CALLS = [f"{call}, first calls" for call in ("allreduce", "broadcast", "sendrecv")]
AGAINST_MPI = (*FIRST_CALLS, *BY_SIZE, "dict", "resnet", "heat")
AGAINST_ITSELF = (
    *("float16", "bfloat16", "floor", "round trip"),
    *(f"shared_allreduce{case}, beside plain" for case in ("", ", in place")),
    *(f"{call}, Fortran, beside C order" for call in ("allreduce", "sendrecv")),
)
CROWDS = {"4 ranks": 4, "8 ranks": 8}
CASES = (*AGAINST_MPI, *AGAINST_ITSELF, *LIBRARIES, "gloo", *CROWDS, "import")
SIZES = [*(8 << doublings for doublings in range(0, 22, 2)), 64 << 20]
_IMPORT = (
    "import numpy, time; t = time.perf_counter(); import tntcomm; print(time.perf_counter() - t)"
)


class Job(NamedTuple):
    peer: str
    level: str
    ranks: int
    cases: Sequence[str]
    sizes: Sequence[int]


def _jobs(cases: Sequence[str], mpis: Sequence[str], sizes: Sequence[int]) -> Iterator[Job]:
    for peer in mpis:
        for level in LEVELS:
            yield Job(peer, level, 2, [case for case in AGAINST_MPI if case in cases], sizes)
            for crowd in set(CROWDS).intersection(cases):
                yield Job(peer, level, CROWDS[crowd], ["allreduce"], sizes)
    yield Job("MPICH", "multiple", 2, [case for case in cases if case in AGAINST_ITSELF], sizes)
    for library in LIBRARIES:
        yield Job(library, "multiple", 2, [library] * (library in cases), sizes)
    yield Job("Gloo", "multiple", 2, ["gloo"] * ("gloo" in cases), sizes)


def _launch(job: Job, launch: int, folder: Path, samples: Samples, rewrites: bool) -> None:
    python = ROOT / ENVIRONMENTS[job.peer] / "bin" / "python"
    program = [ROOT / "benchmarks" / "speed_cases.py", folder, f"--launch={launch}"]
    variables = {
        "PYTHONPATH": str(ROOT),
        "MPI4PY_RC_THREAD_LEVEL": job.level,
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMPI_MCA_osc": "^ucx",  # which would print an error for each shared window
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    words = [*program, "--cases", *job.cases, "--sizes", *job.sizes]
    words += [] if rewrites else ["--no-rewrite"]
    subprocess.run(
        [python, "-m", "tntcomm", "run", f"-n{job.ranks}", *map(str, words)],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        check=True,
        timeout=1800,
    )
    for case, size, ours, peers in json.loads((folder / "timings.json").read_text()):
        name = "gloo" if job.peer == "Gloo" else case if job.ranks == 2 else f"{job.ranks} ranks"
        peer = "NumPy's leaves" if job.peer in LIBRARIES else f"{job.peer}, {job.level}"
        samples[name][size][peer].append((ours, peers))


def _import_seconds() -> list[float]:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", _IMPORT]
    return [float(subprocess.check_output(command, env=environment)) for _ in range(12)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peers", nargs="+", choices=MPIS, default=MPIS)
    parser.add_argument("--sizes", type=int, nargs="+", metavar="BYTES")
    parser.add_argument("--seed", type=int, default=0, help="for the sizes that are drawn")
    parser.add_argument(
        "--no-rewrite", dest="rewrite", action="store_false", help="leave input and result alone"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    given = parser.parse_args()
    sizes = given.sizes or with_drawn(SIZES, given.seed)
    samples: Samples = collections.defaultdict(
        lambda: collections.defaultdict(lambda: collections.defaultdict(list))
    )
    with tempfile.TemporaryDirectory() as name:
        source, library = ROOT / "benchmarks" / "round_trip.c", Path(name) / "round_trip.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        for launch in range(given.launches):
            print(f"round {launch + 1} of {given.launches}", file=sys.stderr)
            for job in _jobs(given.cases, given.peers, sizes):
                if job.cases:
                    _launch(job, launch, Path(name), samples, given.rewrite)
    speed_report.print_tables(samples)
    if "import" in given.cases:
        ms = [1e3 * seconds for seconds in _import_seconds()]
        print(f"import, beyond NumPy: {statistics.median(ms):.0f} ms ({min(ms):.0f}-{max(ms):.0f})")
    if given.plot:
        speed_report.plot(samples, given.plot)


if __name__ == "__main__":
    main()
