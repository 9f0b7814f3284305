"""Sums up the samples of `speed.py` as Markdown tables and a plot."""

from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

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
        if len(by_size) > 1 and case.removesuffix(", rewritten") in BY_SIZE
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


def plot(samples: Samples, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    figure = Figure(figsize=(11, 4), layout="constrained")
    times, speedups = figure.subplots(1, 2, sharex=True)
    curves = [
        ("tntcomm", "allreduce", "ours", "o-"),
        ("best MPI", "allreduce", "peers", "s-"),
        ("Gloo", "gloo", "peers", "^-"),
        ("memcpy on both ranks", "floor", "peers", "k:"),
    ]
    for label, case, whose, style in (curve for curve in curves if curve[1] in samples):
        seconds = [getattr(standing(by_peer), whose) for by_peer in samples[case].values()]
        times.loglog(list(samples[case]), [1e6 * s for s in seconds], style, label=label, ms=3)
    for case in (case for case in ("allreduce", "broadcast", "allgather") if case in samples):
        sizes, rows = list(samples[case]), list(map(standing, samples[case].values()))
        speedups.plot(sizes, [row.ratio for row in rows], "o-", label=case, ms=3)
        lowest, highest = ([end(row.ratios) for row in rows] for end in (min, max))
        speedups.fill_between(sizes, lowest, highest, alpha=0.15)
    speedups.axhline(1, color="grey", linewidth=1)
    # One launch in which a peer stalled would flatten the rest.
    speedups.set_ylim(0, 1.3 * max(np.max(line.get_ydata()) for line in speedups.lines))
    titles = ("allreduce on 2 ranks (µs)", "speed-up over the best MPI, with its range")
    for axes, title in zip((times, speedups), titles, strict=True):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(int(size))))
        axes.set_title(title)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)
