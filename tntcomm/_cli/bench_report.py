"""Turns timings into a report, and shows it as a table or a plot."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tntcomm._cli.arguments import format_bytes
from tntcomm._cli.bench_speed import DICT_LEAVES, Timing

Report = dict[str, Any]


def _bus_factor(collective: str, ranks: int) -> float:
    """Bytes that cross a rank's link for each byte it passes, as the NCCL tests count them."""
    return {"allreduce": 2 * (ranks - 1) / ranks, "allgather": ranks - 1}.get(collective, 1)


def compare(collective: str, ranks: int, by_level: Mapping[str, Sequence[Timing]]) -> list[Report]:
    """Each row comes whole from one launch: the one in which mpi4py did best against tntcomm."""
    rows = []
    for alternatives in zip(*by_level.values(), strict=True):
        level, timing = min(
            zip(by_level, alternatives, strict=True), key=lambda pair: pair[1].peers / pair[1].ours
        )
        traffic = timing.bytes * _bus_factor(collective, ranks)
        rows.append(
            {
                "case": timing.case,
                "bytes": timing.bytes,
                "tntcomm_seconds": timing.ours,
                "mpi4py_seconds": timing.peers,
                "tntcomm_bus_bytes_per_second": traffic / timing.ours,
                "mpi4py_bus_bytes_per_second": traffic / timing.peers,
                "speedup": timing.peers / timing.ours,
                "thread_level": level,
            }
        )
    return rows


def _by_case(report: Report) -> dict[str, list[Report]]:
    cases: dict[str, list[Report]] = {}
    for row in report["results"]:
        cases.setdefault(row["case"], []).append(row)
    return cases


def _title(report: Report) -> str:
    return str(
        f"{report['collective']} of float32, algorithm {report['algorithm']}, "
        f"{report['ranks']} ranks, {report['mpi']}, "
        + ("CUDA" if report["device"] == "cuda" else report["simd"])
    )


def print_tables(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(highlight=False)
    console.print(_title(report))
    if "figures" in report:
        table = Table("", Column(justify="right"), "", box=None, show_header=False)
        for figure in report["figures"]:
            table.add_row(figure["name"], f"{figure['value']:.1f}", figure["unit"])
        console.print(table)
        return
    headers = ("size", "tntcomm µs", "mpi4py µs", "tntcomm GB/s", "mpi4py GB/s", "speed-up")
    for case, rows in _by_case(report).items():
        table = Table(*(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(
                format_bytes(row["bytes"]),
                *(f"{row[f'{who}_seconds'] * 1e6:,.2f}" for who in ("tntcomm", "mpi4py")),
                *(
                    f"{row[f'{who}_bus_bytes_per_second'] / 1e9:.2f}"
                    for who in ("tntcomm", "mpi4py")
                ),
                f"{row['speedup']:.2f}x",
            )
        speedups = [row["speedup"] for row in rows]
        summary = (
            f"geometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x"
        )
        name = f"dict of {DICT_LEAVES} arrays" if case == "dict" else case
        console.print(f"\n[bold]{name}[/bold]" + f": {summary}" * (len(rows) > 1))
        console.print(table)


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    figure = Figure(figsize=(13, 4), layout="constrained")
    latency, bandwidth, speedup = figure.subplots(1, 3, sharex=True)
    for number, (case, rows) in enumerate(_by_case(report).items()):
        sizes, colour = [row["bytes"] for row in rows], f"C{number}"
        for who, style in (("tntcomm", "o-"), ("mpi4py", "x--")):
            look = {"color": colour, "markersize": 4, "label": f"{who}, {case}"}
            latency.loglog(sizes, [row[f"{who}_seconds"] * 1e6 for row in rows], style, **look)
            rates = [row[f"{who}_bus_bytes_per_second"] / 1e9 for row in rows]
            bandwidth.plot(sizes, rates, style, **look)
        speedup.plot(sizes, [row["speedup"] for row in rows], "o-", color=colour, markersize=4)
    speedup.axhline(1, color="grey", linewidth=1)
    speedup.set_ylim(bottom=0)
    labels = ("latency (µs)", "bus bandwidth (GB/s)", "speed-up over mpi4py")
    for axes, label in zip((latency, bandwidth, speedup), labels, strict=True):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(int(size))))
        axes.set(xlabel="size", ylabel=label)
        axes.tick_params("x", labelrotation=45)
        axes.grid(alpha=0.3)
    latency.legend(fontsize="small")
    figure.suptitle(_title(report))
    figure.savefig(path, dpi=100)
