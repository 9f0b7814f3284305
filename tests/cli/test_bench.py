"""`tntcomm bench`. No test here judges a time."""

import contextlib
import json
import os
import queue
import re
from unittest import mock

import pytest
import shared_jobs
from jobs import TNTCOMM, command_line, needs_mpi, on_ranks

import tntcomm as tnt
from tntcomm._cli import bench, bench_cases, bench_report, bench_speed
from tntcomm._cli.bench_cases import BENCHMARKS

pytestmark = pytest.mark.slow

# They send nothing, or start or end a job.
NOT_TIMED = {
    *("get_local_rank", "get_local_size", "get_rank", "get_size", "is_master_rank"),
    *("init", "finalize", "spawn", "ReductionOp", "Request"),
}


def test_every_call_that_communicates_has_a_case():
    cases = [case for benchmark in BENCHMARKS.values() for case in benchmark.cases.values()]
    timed = {name for case in cases for name in re.findall(r"tnt\.(\w+)\(", case.ours + case.setup)}
    assert timed == {name for name in tnt.__all__ if not name.endswith("Error")} - NOT_TIMED


@needs_mpi
@on_ranks(3)
def test_both_sides_of_every_case_give_the_expected_result():
    for call, benchmark in BENCHMARKS.items():
        for case in benchmark.cases:
            trial = bench_speed.Trial(call, case, *bench_speed.sizes_of(call, case, [1200]))
            for statement in (trial.case.ours, trial.case.peers):
                trial.place(bench_speed.OFFSETS[2])
                trial.verify(statement)
            if benchmark.expected(tnt.get_rank(), 3):
                for wrong in ("result = zeros((0, 3))", "result = zeros((out.size // 3, 3))"):
                    with pytest.raises(RuntimeError, match="wrong result"):
                        trial.verify(wrong)


@on_ranks(1)
def test_the_input_is_written_and_the_result_read_outside_the_time_of_a_call():
    events = []
    trial = mock.Mock(names={"tnt": tnt}, rewrite=lambda: events.append("write"))
    timer = bench_speed.CallTimer("note('call'); result = 'read'", trial)
    trial.names.update(note=events.append, read=events.append, clock=lambda: len(events))
    assert timer.timeit(3) == 3
    assert events == ["write", "call", "read"] * 3


def test_the_drawn_sizes_follow_the_seed_and_lie_among_the_given_ones():
    given = [8 << doublings for doublings in range(20)]
    sizes = bench_speed.with_drawn(given, 1)
    assert sizes == bench_speed.with_drawn(given, 1) != bench_speed.with_drawn(given, 2)
    assert set(given) < set(sizes)
    assert (sizes[0], sizes[-1]) == (given[0], given[-1])


def test_a_noisy_machine_gets_a_warning_and_one_slow_moment_does_not():
    def warning(probes):
        return bench_report.noise_warning({"noise": bench_report.noise(probes)})

    assert warning([10, 11, 10, 40, 10, 10, 11, 10]) is None
    assert "often took 100% longer" in warning([10, 20, 10, 21, 10, 20, 10, 11])


def test_a_row_is_shown_before_the_next_is_measured():
    def job():
        lines = queue.SimpleQueue()
        stream = mock.Mock(write=lambda text: text and lines.put(text))

        def rows():
            for size in (8, 16):
                yield bench_speed.Row("gather", bench_speed.Timing("out=", size, 1e-6, 2e-6), 1)
                while not (line := lines.get(timeout=20)).startswith("gather"):
                    pass
                assert line.split() == [
                    "gather,",
                    "out=",
                    str(size),
                    "B",
                    "1.00",
                    "2.00",
                    "0.00",
                    "0.00",
                    "2.00x",
                ]

        with contextlib.redirect_stdout(stream):
            return len(list(bench._shown(rows)))

    assert shared_jobs.run(job, 1) == [2]


@needs_mpi
def test_the_table_explains_its_columns():
    job = command_line("bench", "--collective", "gather", "--max-bytes", 8)
    parts = "GB/s +bus bandwidth", "gather, out= +8 B", "gather on float32.*input\\s+rewritten"
    assert re.search("(?s)" + ".*".join(parts), job.stdout), job.stdout


@needs_mpi
def test_bench_writes_a_table_json_and_a_plot(tmp_path):
    job = command_line("bench", "--max-bytes", "16", "--json", "b.json", "--plot", cwd=tmp_path)
    assert "geometric mean" in job.stdout
    assert (tmp_path / "tntcomm-bench.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((tmp_path / "b.json").read_text())
    assert (report["version"], report["ranks"]) == (1, 2)
    assert [row["bytes"] for row in report["results"]] == [8, 16] * 3 + [51200, 8, 16]
    for row in report["results"]:
        assert row["speedup"] == pytest.approx(row["mpi4py_seconds"] / row["tntcomm_seconds"])


@needs_mpi
@pytest.mark.parametrize("collective", ["broadcast", "allgather", "barrier"])
def test_bench_under_a_launcher(collective):
    bench = ["bench", "--collective", collective, "--algorithm", "tree", "--max-bytes", 8, "--json"]
    job = command_line("run", "-n", 2, *TNTCOMM, *bench)
    report, cases = json.loads(job.stdout), len(BENCHMARKS[collective].cases)
    assert (report["collective"], report["ranks"], len(report["results"])) == (collective, 2, cases)


@needs_mpi
def test_bench_notices_a_wrong_result():
    def job():
        bench_cases.BENCHMARKS["allreduce"].cases["out="] = bench_cases.Case(*["result = x"] * 2)
        return list(bench_speed.measure(["allreduce"], "auto", [8]))

    with pytest.raises(RuntimeError, match="wrong result at 8 bytes"):
        shared_jobs.run(job, 2)


def test_bench_says_that_it_needs_mpi():
    job = command_line("bench", env=os.environ | {"MPI4PY_LIBMPI": "/nowhere"})
    assert (job.returncode, "compares tntcomm with MPI" in job.stderr) == (1, True)
