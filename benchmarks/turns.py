"""Times tntcomm and a peer by turns, in the same 2 processes."""

import statistics
import time
from collections.abc import Callable

import tntcomm as tnt

LAUNCHES, ROUNDS, ROUND_SECONDS = 3, 7, 0.1

Step = Callable[[], object]
Times = dict[str, list[float]]  # for each case, each side's seconds


def _seconds(step: Step, calls: int) -> float:
    tnt.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    return float(tnt.allreduce(time.perf_counter() - began, "max")) / calls


def in_turns(*steps: Step, round_seconds: float = ROUND_SECONDS) -> list[float]:
    counts = [max(3, int(round_seconds / min(_seconds(step, 3) for _ in "ab"))) for step in steps]
    rounds = [list(map(_seconds, steps, counts)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def table(
    launch: Callable[..., list[Times]], function: Callable[[], Times], *sides: str
) -> dict[str, float]:
    """Print each case's times, and return the second side's over the first's."""
    launches = [launch(function, 2, timeout=900)[0] for _ in range(LAUNCHES)]
    print(f"| | {sides[0]}, µs | {sides[1]}, µs | ratio (least and most) |\n|---|---|---|---|")
    medians = {}
    for name in launches[0]:
        firsts, seconds = zip(*(each[name] for each in launches), strict=True)
        ratios = [second / first for first, second in zip(firsts, seconds, strict=True)]
        medians[name] = statistics.median(ratios)
        times = " | ".join(f"{statistics.median(side) * 1e6:,.1f}" for side in (firsts, seconds))
        print(f"| {name} | {times} | {medians[name]:.3g} ({min(ratios):.3g}-{max(ratios):.3g}) |")
    return medians
