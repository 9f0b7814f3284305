"""Turns timings into a report, and shows it as a table or a plot."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tntcomm._cli.arguments import format_bytes
from tntcomm._cli.bench_cases import ALL_BENCHMARKS, DICT_LEAVES
from tntcomm._cli.bench_speed import Row

Report = dict[str, Any]

LEGEND = f"""\
size      the bytes of float32 that one rank passes; where the input is cut, of one piece of it
µs        the time of a call on the slowest rank; for send, of a trip round all ranks
GB/s      bus bandwidth: the bytes that must cross the busiest rank's link, over that time
speed-up  mpi4py's time over tntcomm's; below 1, tntcomm is slower
A dict has {DICT_LEAVES} arrays, which mpi4py's side joins and splits by hand.
"""
_COLUMNS = "{:<25}{:>8}{:>12}{:>11}{:>8}{:>8}{:>9}"
HEADER = "\n".join(
    [
        _COLUMNS.format("", "", "tntcomm", "mpi4py", "tntcomm", "mpi4py", "").rstrip(),
        _COLUMNS.format("case", "size", "µs", "µs", "GB/s", "GB/s", "speed-up"),
    ]
)
_MOST_NOISE = 0.25


def _result(row: Row, ranks: int, level: str) -> Report:
    timing = row.timing
    traffic = timing.bytes * ALL_BENCHMARKS[row.call].bus_factor(ranks)
    return {
        "collective": row.call,
        "case": timing.case,
        "bytes": timing.bytes,
        "tntcomm_seconds": timing.ours,
        "mpi4py_seconds": timing.peers,
        "tntcomm_bus_bytes_per_second": traffic / timing.ours,
        "mpi4py_bus_bytes_per_second": traffic / timing.peers,
        "speedup": timing.peers / timing.ours,
        "thread_level": level,
    }


def compare(ranks: int, by_level: Mapping[str, Sequence[Row]]) -> list[Report]:
    """Each row comes whole from one launch: the one in which mpi4py did best against tntcomm."""
    launches = [[_result(row, ranks, level) for row in rows] for level, rows in by_level.items()]
    return [min(rows, key=lambda row: row["speedup"]) for rows in zip(*launches, strict=True)]


def noise(probes: Sequence[float]) -> float:
    """Return how much longer than its best a fixed computation took, a quarter of the time."""
    return sorted(probes)[len(probes) * 3 // 4] / min(probes) - 1


def _name(result: Report) -> str:
    return ", ".join(dict.fromkeys([result["collective"], result["case"]]))


def format_row(row: Row, ranks: int) -> str:
    result = _result(row, ranks, "")
    return _COLUMNS.format(
        _name(result),
        format_bytes(result["bytes"]),
        *(f"{result[f'{who}_seconds'] * 1e6:,.2f}" for who in ("tntcomm", "mpi4py")),
        *(f"{result[f'{who}_bus_bytes_per_second'] / 1e9:.2f}" for who in ("tntcomm", "mpi4py")),
        f"{result['speedup']:.2f}x",
    )


def noise_warning(report: Report) -> str | None:
    if report.get("noise", 0) <= _MOST_NOISE:
        return None
    return (
        "warning: this machine is too noisy for these figures. A fixed computation often took "
        f"{report['noise']:.0%} longer than at its best. Stop other programs, and use no more "
        "ranks than cores."
    )


def _by_case(report: Report) -> dict[str, list[Report]]:
    cases: dict[str, list[Report]] = {}
    for row in report["results"]:
        cases.setdefault(_name(row), []).append(row)
    return cases


def _title(report: Report) -> str:
    subject = "all calls" if report["collective"] == "all" else report["collective"]
    return str(
        f"{subject} on float32, algorithm {report['algorithm']}, "
        f"{report['ranks']} ranks, {report['mpi']}, "
        + ("CUDA" if report["device"] == "cuda" else report["simd"])
        + ", input rewritten and result read" * report["rewritten"]
    )


def print_summary(report: Report) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table("", Column(justify="right"), "", box=None, show_header=False)
    for figure in report.get("figures", ()):
        table.add_row(figure["name"], f"{figure['value']:.1f}", figure["unit"])
    for case, rows in _by_case(report).items() if "results" in report else ():
        mean = statistics.geometric_mean(row["speedup"] for row in rows)
        worst = min(rows, key=lambda row: row["speedup"])
        least = f"geometric mean; least {worst['speedup']:.2f}x at {format_bytes(worst['bytes'])}"
        table.add_row(case, f"{mean:.2f}x", least * (len(rows) > 1))
    console = Console(highlight=False)
    console.print(_title(report))
    if "results" in report:
        console.print("Speed-ups, at each size against the thread level that suits mpi4py best:")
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
