"""Times allreduce in host memory on 4, 8 and 16 ranks, beside mpi4py, in about a minute.

It takes fewer sizes and rounds than `tntcomm bench`, and only `out=`. MPI runs at the thread level
at which it is quickest.
"""

import functools
import os
import statistics
from collections.abc import Sequence

from tntcomm import testing
from tntcomm._cli import bench_speed
from tntcomm._cli.arguments import format_bytes

RANKS = (4, 8, 16)
SIZES = [2**power for power in (3, 6, 9, 12, 14, 16, 18, 20, 22, 24, 26)]


def measure(sizes: Sequence[int]) -> dict[int, list[float]]:
    import mpi4py

    mpi4py.rc(thread_level="single")
    return {
        size: bench_speed.time_in_turn(
            bench_speed.Trial("allreduce", "out=", size), bench_speed.OFFSETS[:3]
        )
        for size in sizes
    }


def compare(ranks: int, sizes: Sequence[int]) -> list[float]:
    """Return the speed-up at each size."""
    times = testing.run(functools.partial(measure, sizes), ranks, timeout=300)[0]
    for size, (ours, mpi) in times.items():
        print(
            f"{ranks:2} ranks {format_bytes(size):>8} {ours * 1e6:11,.2f} µs, "
            f"MPI {mpi * 1e6:11,.2f} µs: {mpi / ours:.2f}x"
        )
    speedups = [mpi / ours for ours, mpi in times.values()]
    print(
        f"{ranks:2} ranks: {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x"
    )
    return speedups


if __name__ == "__main__":
    for count in RANKS:
        if count <= len(os.sched_getaffinity(0)):
            compare(count, SIZES)
        else:
            print(f"{count:2} ranks: not timed, as there is no core for each")
