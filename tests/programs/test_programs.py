"""Whole programs, checked against NumPy, under each way to start a job and each way to copy."""

import itertools
import json
import math
import os
import re
import subprocess
import sys

import pytest
from jobs import ROOT, TNTCOMM, needs, require_mpi, require_mpich, scaled, write_script
from program_calls import CALLS
from program_jobs import STORES, WAYS, places, way_of
from program_steps import CARRYING, CUTTING, MEMORIES, MIB, Program, thresholds
from program_turns import leaves

import tntcomm as tnt
from tntcomm._launch.launcher import find_launcher
from tntcomm._names import ALGORITHMS, OPS

OWN_STARTS, MPIS_STARTS = ["launcher", "tnt.spawn", *STORES], ["mpiexec", "hosts"]
STARTS = OWN_STARTS + MPIS_STARTS
EACH_START = [
    *(pytest.param(start, marks=pytest.mark.no_mpi) for start in OWN_STARTS),
    *MPIS_STARTS,
    pytest.param("torchrun", marks=needs("torch")),
]
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)
SCRIPT = """
    import pathlib, program_jobs
    if __name__ == "__main__":
        program_jobs.main(pathlib.Path(__file__).parent)
"""
# These start or end a job, or tell a rank's place in it.
NO_STEPS = {"spawn", "init", "finalize", "is_master_rank"}
NO_STEPS |= {name for name in tnt.__all__ if name.startswith("get_")}
NO_CALLS = {"ReductionOp", "Request"} | {name for name in tnt.__all__ if name.endswith("Error")}


def command_for(start, ranks, script):
    """Return the command and its environment."""
    if start == "launcher":
        without_mpi = os.environ | {"MPI4PY_LIBMPI": "/nowhere"}
        return [*TNTCOMM, "run", f"-n{ranks}", script], without_mpi
    if start == "torchrun":
        return [*TORCHRUN, f"--nproc-per-node={ranks}", script], os.environ
    if start not in ("mpiexec", "hosts"):
        return [sys.executable, script], os.environ
    (require_mpich if start == "hosts" else require_mpi)()
    launcher = find_launcher()
    variables = {"MPIR_CVAR_NUM_CLIQUES": "2"} if start == "hosts" else {}
    return launcher.command(ranks, [sys.executable, script], variables), launcher.environment()


def describe_failure(folder, start, ranks, seeds):
    test, failure = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0], folder / "failure"
    report = failure.read_text() if failure.exists() else f"{places(folder)}\nNo rank raised."
    lines = [f"Programs {seeds[0]} to {seeds[-1]} failed on {ranks} ranks under {start}.", report]
    found = sorted(set(re.findall(r"seed (\d+), (?:end of )?step (\d+)", report)))
    for seed, number in found:
        step = str(Program(int(seed), ranks).steps[int(number)])
        lines.append(re.sub("k{9,}", lambda key: f"k * {len(key[0])}", step))
    for seed in dict(found):
        lines.append(f"Program {seed} forces the way {way_of(int(seed))}. To run it alone:")
        lines.append(f"PROGRAM={seed} pytest -m '' '{test}'")
    return "\n".join(lines)


def run_programs(folder, start, ranks, seeds, **variables):
    """Half of the seeds run in a first job, and half in a second."""
    alone = os.environ.get("PROGRAM")
    seeds = [int(alone)] * 2 if alone else list(seeds)
    halves, seconds = [seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]], 90 + len(seeds) * ranks
    order = {"start": start, "ranks": ranks, "seeds": halves, "seconds": seconds}
    (folder / "order").write_text(json.dumps(order))
    command, environment = command_for(start, ranks, str(write_script(folder, SCRIPT)))
    paths = filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "TNTCOMM_TIMEOUT": "30"}
    # Each rank ends itself after `seconds`, so this limit is only for the launcher.
    command = ["timeout", "--kill-after=10", str(seconds + 30), *command]
    # In the checkout, a fork server would import that and not the environment's package.
    options = {"cwd": folder, "env": environment | variables, "stdin": subprocess.DEVNULL}
    status = subprocess.call(command, **options)
    results = [json.loads(path.read_text()) for path in folder.glob("result-*")]
    if status or len(results) < ranks:
        pytest.fail(describe_failure(folder, start, ranks, seeds), pytrace=False)
    counts, names = zip(*results, strict=True)
    programs = [Program(seed, ranks).steps[:-1] for seed in seeds]
    print(len(programs), "programs of", sum(map(len, programs)), "steps")
    assert sum(counts) == sum(len(step.members) for step in itertools.chain(*programs)) + 2 * ranks
    assert alone or set().union(*names) >= set(tnt.__all__) - NO_STEPS - NO_CALLS


def seeds_for(start, count, first=0):
    """Each start has programs of its own."""
    first += count * [*STARTS, "torchrun"].index(start)
    return range(first, first + count)


def short_seeds(start):
    """Each of the two jobs takes each way."""
    return seeds_for(start, 2 * len(WAYS))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("start", EACH_START)
def test_short_run(tmp_path, start, ranks):
    run_programs(tmp_path, start, ranks, short_seeds(start))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "single_copy"), [(2, 1), (2, 0), (3, 1), (3, 0), (4, 1), (5, 1), (9, 1)]
)
@pytest.mark.parametrize("start", EACH_START)
def test_long_run(tmp_path, start, ranks, single_copy):
    count = 2 * len(WAYS) * max(1, scaled(24) // ranks)
    seeds = seeds_for(start, count, first=60_000 * (2 * ranks + single_copy))
    run_programs(tmp_path, start, ranks, seeds, TNTCOMM_SINGLE_COPY=str(single_copy))


def short_steps(ranks):
    """Leave out those in which a rank is alone."""
    programs = [Program(seed, ranks) for start in STARTS for seed in short_seeds(start)]
    return [step for program in programs for step in program.steps if len(step.members) > 1]


def bytes_of(step):
    form = step.arguments.get("form") or step.arguments["table"]
    return sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in leaves(form))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_short_run_has_every_call_and_choice(ranks):
    steps = short_steps(ranks)
    calls = {(step.call, way_of(step.seed)) for step in steps}
    assert calls == set(itertools.product(CALLS, WAYS))
    carrying = [step for step in steps if step.call in CARRYING]
    memories = {(step.call, style.memory) for step in carrying for style in step.styles}
    assert memories == set(itertools.product(CARRYING, MEMORIES))
    assert {step.flaw[0] for step in carrying if step.flaw} == {"name", "call", "form"}
    for name, choices in {"op": OPS, "algorithm": set(ALGORITHMS) - {"nccl"}}.items():
        assert {step.arguments[name] for step in carrying if name in step.arguments} == set(choices)
    # Two of the ways are open only to results of this size.
    assert {way_of(step.seed) for step in carrying if bytes_of(step) >= 2 * MIB} == set(WAYS)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_short_run_is_on_both_sides_of_every_threshold(ranks):
    steps = [step for step in short_steps(ranks) if len(step.members) == ranks]
    wholes = {bytes_of(step) for step in steps if step.call in [*CARRYING, "sendrecv"]}
    shares = {bytes_of(step) / ranks for step in steps if step.call in CUTTING}
    for threshold in thresholds(ranks):
        for sizes in [wholes, shares] if threshold <= 2 * MIB else [wholes]:
            assert any(threshold - 24 <= size < threshold for size in sizes), threshold
            assert any(threshold < size <= threshold + 24 for size in sizes), threshold
