"""Measure latency and bus bandwidth beside mpi4py, verifying the results."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tntcomm as tnt
from tntcomm import _core
from tntcomm._bootstrap.launch_env import launched_size
from tntcomm._cli import bench_gpu, bench_report, bench_scaling, bench_speed
from tntcomm._cli.arguments import UsageError, byte_count, rank_count
from tntcomm._cli.bench_report import Report
from tntcomm._names import ALGORITHMS, CORE

_REPORT_VERSION = 1
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")
_LAUNCH_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", type=rank_count, dest="ranks", help="how many ranks to start (default: 2)")
    add("--collective", choices=CORE, default="allreduce", help="default: allreduce")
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


def _check(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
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
    if arguments.scaling or arguments.collective == "barrier" or arguments.device == "cuda":
        raise UsageError("--plot draws figures by size, which this measurement lacks")
    if arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot writes .png, .svg or .pdf files")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def _on_rank(measure: Callable[[], Any], thread_level: str | None) -> Report:
    import mpi4py

    if thread_level:
        mpi4py.rc(thread_level=thread_level)
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return {
        "ranks": tnt.get_size(),
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "level": _THREAD_LEVELS[
            (
                MPI.THREAD_SINGLE,
                MPI.THREAD_FUNNELED,
                MPI.THREAD_SERIALIZED,
                MPI.THREAD_MULTIPLE,
            ).index(MPI.Query_thread())
        ],
        "figures": list(measure()),
    }


def _launch(measure: Callable[[], Any], ranks: int, levels: tuple[str, ...]) -> list[Report]:
    if launched_size() > 1:
        return [_on_rank(measure, None)]
    from tntcomm import testing

    launches = []
    for level in levels:
        print(f"measuring on {ranks} ranks at MPI's thread level '{level}' ...", file=sys.stderr)
        on_rank = functools.partial(_on_rank, measure, level)
        with contextlib.redirect_stdout(sys.stderr):
            launches.append(testing.run(on_rank, ranks, timeout=_LAUNCH_SECONDS)[0])
    return launches


def _measure(arguments: argparse.Namespace) -> Report:
    collective, algorithm, ranks = arguments.collective, arguments.algorithm, arguments.ranks or 2
    if arguments.scaling or arguments.device == "cuda":
        measure: Callable[[], Any] = functools.partial(bench_scaling.measure, algorithm)
        if arguments.device == "cuda":
            measure = functools.partial(bench_gpu.measure, algorithm, arguments.max_bytes)
        launches = _launch(measure, ranks, ("multiple",))
        figures = {"figures": [figure._asdict() for figure in launches[0]["figures"]]}
    else:
        doublings = (arguments.max_bytes // arguments.min_bytes).bit_length()
        sizes = [arguments.min_bytes << doubling for doubling in range(doublings)]
        measure = functools.partial(bench_speed.measure, collective, algorithm, sizes)
        launches = _launch(measure, ranks, ("multiple", "single"))
        by_level = {launch["level"]: launch["figures"] for launch in launches}
        figures = {"results": bench_report.compare(collective, launches[0]["ranks"], by_level)}
    return {
        "version": _REPORT_VERSION,
        "tntcomm": tnt.__version__,
        "mpi": launches[0]["mpi"],
        "simd": _core.SIMD,
        "ranks": launches[0]["ranks"],
        "collective": collective,
        "algorithm": algorithm,
        "device": arguments.device,
        **figures,
    }


def execute(arguments: argparse.Namespace) -> int:
    _check(arguments)
    report = _measure(arguments)
    if launched_size() > 1 and not tnt.is_master_rank():
        return 0
    if arguments.json == "-":
        print(json.dumps(report, indent=2))
    else:
        bench_report.print_tables(report)
        if arguments.json:
            Path(arguments.json).write_text(json.dumps(report, indent=2) + "\n")
    if arguments.plot:
        bench_report.plot(report, arguments.plot)
    return 0
