"""Measure latency and bus bandwidth beside mpi4py, verifying the results."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import tntcomm as tnt
from tntcomm._bootstrap.launch_env import is_launched_by_mpi, launched_size, require_proc
from tntcomm._bootstrap.startup import INSTALL_HINT
from tntcomm._cli import bench_gpu, bench_report, bench_scaling, bench_speed
from tntcomm._cli.arguments import byte_count, rank_count
from tntcomm._cli.bench_cases import ALL_BENCHMARKS, BENCHMARKS, LIBRARIES, takes_algorithm
from tntcomm._cli.bench_report import Report
from tntcomm._launch import launcher
from tntcomm._launch.options import UsageError
from tntcomm._launch.spawner import call_on_ranks
from tntcomm._names import ALGORITHMS
from tntcomm._native.codes import SIMD

_REPORT_VERSION = 1
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")
_LAUNCH_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", type=rank_count, dest="ranks", help="how many ranks to start (default: 2)")
    add(
        "--collective",
        choices=[*ALL_BENCHMARKS, "all"],
        default="allreduce",
        metavar="CALL",
        help=f"{', '.join(BENCHMARKS)}, or all of these; or {', '.join(LIBRARIES)} for an "
        "allreduce of that library's arrays (default: allreduce)",
    )
    add("--algorithm", choices=ALGORITHMS, default="auto", help="default: auto")
    add(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="cuda measures the pack kernel, and allreduce beside raw NCCL (default: cpu)",
    )
    add("--min-bytes", type=byte_count, default=8, metavar="SIZE", help="default: 8")
    add("--max-bytes", type=byte_count, default=64 << 20, metavar="SIZE", help="default: 64M")
    add(
        "--rewrite",
        action=argparse.BooleanOptionalAction,
        help="write the input before each call and read the result after it, as programs do; "
        "neither is timed (default: yes, for NumPy's arrays)",
    )
    add("--seed", type=int, default=0, help="for the sizes that are drawn at random (default: 0)")
    add(
        "--scaling",
        action="store_true",
        help="measure how allreduce's time and memory grow instead; needs 3 GiB a rank",
    )
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the figures as JSON; without FILE, print them in place of the table",
    )
    add(
        "--plot",
        nargs="?",
        type=Path,
        const=Path("tntcomm-bench.png"),
        metavar="FILE",
        help="draw the figures (default: tntcomm-bench.png)",
    )


def _calls(arguments: argparse.Namespace) -> list[str]:
    return list(BENCHMARKS) if arguments.collective == "all" else [arguments.collective]


def _check_calls(arguments: argparse.Namespace) -> None:
    ranks = launched_size() if launched_size() > 1 else arguments.ranks or 2
    for call in _calls(arguments):
        if arguments.algorithm != "auto" and not takes_algorithm(call):
            raise UsageError(f"{call} takes no algorithm; leave --algorithm out")
        if ranks < ALL_BENCHMARKS[call].fewest_ranks:
            raise UsageError(f"{call} needs {ALL_BENCHMARKS[call].fewest_ranks} ranks or more")
        if call in LIBRARIES and importlib.util.find_spec(call) is None:
            raise UsageError(f"--collective {call} needs that library: pip install {call}")
    if arguments.rewrite and (arguments.scaling or arguments.device == "cuda"):
        raise UsageError("--rewrite does not go with --scaling or --device cuda")
    if arguments.rewrite and arguments.collective in LIBRARIES:
        raise UsageError("--rewrite writes NumPy arrays alone")


def _check(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    _check_calls(arguments)
    if arguments.min_bytes % 4 or arguments.min_bytes > arguments.max_bytes:
        raise UsageError("--min-bytes must be a multiple of 4, and at most --max-bytes")
    if arguments.scaling and arguments.collective != "allreduce":
        raise UsageError("--scaling measures allreduce alone")
    if arguments.device == "cuda" and (arguments.scaling or arguments.collective != "allreduce"):
        raise UsageError("--device cuda measures the speed of allreduce alone")
    if arguments.device == "cpu" and arguments.algorithm == "nccl":
        raise UsageError("--algorithm nccl needs --device cuda")
    if arguments.ranks and launched_size() > 1:
        raise UsageError("a launcher has already started the ranks; leave -n out")
    for path in filter(None, (arguments.plot, arguments.json != "-" and arguments.json)):
        if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK):
            raise UsageError(f"cannot write to {path}")
    if not arguments.plot:
        return
    if arguments.collective == "all":
        raise UsageError("--plot draws one collective at a time")
    cases = ALL_BENCHMARKS[arguments.collective].cases.values()
    if arguments.scaling or arguments.device == "cuda" or all(c.bytes is not None for c in cases):
        raise UsageError("--plot draws figures by size, which this measurement lacks")
    if arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot writes .png, .svg or .pdf files")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def _shown(rows: Callable[[], Iterable[bench_speed.Row]]) -> Iterator[bench_speed.Row]:
    """Run on every rank. Rank 0 prints each row as soon as it has been measured."""

    def show(line: str) -> None:
        if tnt.is_master_rank():
            print(line, flush=True)

    show(bench_report.HEADER)
    for row in rows():
        show(bench_report.format_row(row, tnt.get_size()))
        yield row
    show("")


def _on_rank(measure: Callable[[], Any], thread_level: str | None) -> Report:
    import mpi4py

    if thread_level:
        mpi4py.rc(thread_level=thread_level)
    from mpi4py import MPI

    # Each request is waited for at once, so it needs no thread.
    warnings.filterwarnings("ignore", "MPI was started below", RuntimeWarning)
    vendor, version = MPI.get_vendor()
    levels = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    return {
        "ranks": tnt.get_size(),
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "level": levels[MPI.Query_thread()],
        "figures": list(measure()),
    }


def _launch(measure: Callable[[], Any], ranks: int, levels: tuple[str, ...]) -> list[Report]:
    if launched_size() > 1:
        return [_on_rank(measure, None)]
    launches = []
    for level in levels:
        print(f"measuring on {ranks} ranks at MPI's thread level '{level}' ...", file=sys.stderr)
        on_rank = functools.partial(_on_rank, measure, level)
        launches.append(call_on_ranks(on_rank, ranks, (), _LAUNCH_SECONDS, with_mpi=True)[0])
    return launches


def _measure_speed(arguments: argparse.Namespace) -> list[Report]:
    doublings = (arguments.max_bytes // arguments.min_bytes).bit_length()
    sizes = [arguments.min_bytes << doubling for doubling in range(doublings)]
    sizes = bench_speed.with_drawn(sizes, arguments.seed)
    rows = functools.partial(
        bench_speed.measure, _calls(arguments), arguments.algorithm, sizes, arguments.rewrite
    )
    if launched_size() == 1 or tnt.is_master_rank():
        print(bench_report.LEGEND, flush=True)
    return _launch(functools.partial(_shown, rows), arguments.ranks or 2, ("multiple", "single"))


def _measure(arguments: argparse.Namespace) -> Report:
    collective, algorithm = arguments.collective, arguments.algorithm
    figures: Report
    if arguments.scaling or arguments.device == "cuda":
        measure: Callable[[], Any] = functools.partial(bench_scaling.measure, algorithm)
        if arguments.device == "cuda":
            measure = functools.partial(bench_gpu.measure, algorithm, arguments.max_bytes)
        launches = _launch(measure, arguments.ranks or 2, ("multiple",))
        figures = {"figures": [figure._asdict() for figure in launches[0]["figures"]]}
    else:
        launches = _measure_speed(arguments)
        by_level = {launch["level"]: launch["figures"] for launch in launches}
        figures = {
            "noise": bench_report.noise([row.probe for rows in by_level.values() for row in rows]),
            "results": bench_report.compare(launches[0]["ranks"], by_level),
        }
    return {
        "version": _REPORT_VERSION,
        "tntcomm": tnt.__version__,
        "mpi": launches[0]["mpi"],
        "simd": SIMD,
        "ranks": launches[0]["ranks"],
        "collective": collective,
        "algorithm": algorithm,
        "device": arguments.device,
        "rewritten": arguments.rewrite,
        **figures,
    }


def execute(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if arguments.rewrite is None:
        times_calls = not arguments.scaling and arguments.device == "cpu"
        arguments.rewrite = times_calls and arguments.collective not in LIBRARIES
    require_proc()
    if not is_launched_by_mpi() and (launched_size() > 1 or not launcher.has_library()):
        raise tnt.LaunchError(
            "bench compares tntcomm with MPI, so it needs a library and its launcher. "
            + INSTALL_HINT
        )
    with contextlib.redirect_stdout(sys.stderr if arguments.json == "-" else sys.stdout):
        report = _measure(arguments)
    if launched_size() > 1 and not tnt.is_master_rank():
        return 0
    if arguments.json == "-":
        print(json.dumps(report, indent=2))
    else:
        bench_report.print_summary(report)
        if arguments.json:
            Path(arguments.json).write_text(json.dumps(report, indent=2) + "\n")
    if warning := bench_report.noise_warning(report):
        print(warning, file=sys.stderr)
    if arguments.plot:
        bench_report.plot(report, arguments.plot)
    return 0
