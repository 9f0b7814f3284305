"""Sums up the samples of `speed.py` as Markdown tables and a plot."""

from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
from speed_cases import BY_SIZE

from tntcomm._cli.arguments import format_bytes

Pairs = list[tuple[float, float]]  # for each launch: tntcomm's seconds, and the peer's
Samples = dict[str, dict[int, dict[str, Pairs]]]  # by case, size and peer


class Standing(NamedTuple):
    """Against the peer that did best at one size. Ratios are the peer's time over tntcomm's."""

    ratio: float
    ratios: list[float]
    peer: str
    ours: float
    peers: float


def standing(by_peer: dict[str, Pairs]) -> Standing:
    def against(peer: str) -> Standing:
        ratios = [peers / ours for ours, peers in by_peer[peer]]
        return Standing(
            median(ratios), ratios, peer, *map(median, zip(*by_peer[peer], strict=True))
        )

    return min(map(against, by_peer))


def _spread(middle: float, ratios: list[float]) -> str:
    return f"{middle:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def print_tables(samples: Samples) -> None:
    summary = ["| case | geometric mean | worst size |", "|---|---|---|"]
    for case, by_size in samples.items():
        rows = {size: standing(by_peer) for size, by_peer in by_size.items()}
        print(f"| {case} | tntcomm, µs | peer, µs | best peer | ratio |\n|---|---|---|---|---|")
        for size, row in rows.items():
            times = f"{row.ours * 1e6:,.2f} | {row.peers * 1e6:,.2f}"
            print(
                f"| {format_bytes(size)} | {times} | {row.peer} | "
                f"{_spread(row.ratio, row.ratios)} |"
            )
        print()
        by_launch = list(
            map(geometric_mean, zip(*(row.ratios for row in rows.values()), strict=True))
        )
        mean = _spread(geometric_mean(row.ratio for row in rows.values()), by_launch)
        worst = min(rows, key=lambda size: rows[size].ratio)
        summary.append(f"| {case} | {mean} | {rows[worst].ratio:.2f}x at {format_bytes(worst)} |")
    print(*summary, "", sep="\n")
    _print_matrix(samples)


def _ratios_by_size(samples: Samples) -> dict[str, dict[int, float]]:
    """Of the cases that were timed at several sizes, against MPI."""
    return {
        case: {size: standing(by_peer).ratio for size, by_peer in by_size.items()}
        for case, by_size in samples.items()
        if len(by_size) > 1 and case.removesuffix(", first calls") in BY_SIZE
    }


def _print_matrix(samples: Samples) -> None:
    matrix = _ratios_by_size(samples)
    for index, (case, ratios) in enumerate(matrix.items()):
        if not index:
            print(f"| call | mean | {' | '.join(map(format_bytes, ratios))} |")
            print("|---" * (len(ratios) + 2) + "|")
        cells = [round(ratio, 2) for ratio in (geometric_mean(ratios.values()), *ratios.values())]
        marked = [f"**{cell:.2f}**" if cell < 1 else f"{cell:.2f}" for cell in cells]
        print(f"| {case} | {' | '.join(marked)} |")


def _plot_times(axes: Any, samples: Samples) -> None:
    from matplotlib.ticker import FuncFormatter

    curves = [
        ("tntcomm", "allreduce", "ours", "o-"),
        ("best MPI", "allreduce", "peers", "s-"),
        ("Gloo", "gloo", "peers", "^-"),
        ("memcpy on both ranks", "floor", "peers", "k:"),
    ]
    for label, case, whose, style in (curve for curve in curves if curve[1] in samples):
        seconds = [getattr(standing(by_peer), whose) for by_peer in samples[case].values()]
        axes.loglog(list(samples[case]), [1e6 * s for s in seconds], style, label=label, ms=3)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(int(size))))
    axes.tick_params("x", labelrotation=45)
    axes.set_title("allreduce on 2 ranks (µs)")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _plot_matrix(axes: Any, samples: Samples) -> None:
    matrix = _ratios_by_size(samples)
    ratios = np.array([list(by_size.values()) for by_size in matrix.values()])
    sizes = [format_bytes(size) for size in next(iter(matrix.values()))]
    axes.imshow(np.log2(ratios), cmap="RdBu", vmin=-2.5, vmax=2.5, aspect="auto")
    for (row, column), ratio in np.ndenumerate(ratios):
        color = "white" if ratio > 3 else "black"
        axes.text(column, row, f"{ratio:.1f}", ha="center", va="center", size=8, color=color)
    axes.set_xticks(range(len(sizes)), sizes, rotation=45, ha="right")
    axes.set_yticks(range(len(matrix)), list(matrix))
    axes.set_title("speed-up over the best MPI; red is a loss")


def plot(samples: Samples, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    times, speedups = figure.subplots(1, 2, width_ratios=(2, 3))
    _plot_times(times, samples)
    _plot_matrix(speedups, samples)
    figure.savefig(path, dpi=90)
