"""2 hosts of 2 ranks joined at 1 Gbit/s: allreduce by each algorithm, MPICH's own, and the model.

With --calls it times the other collectives and `sendrecv` beside MPICH's instead.

Run it as root on an idle machine. It prints Markdown tables.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import virtual_hosts
from predict import predict

import tntcomm as tnt
from tntcomm._algorithms.cost import Network
from tntcomm._cli import bench_speed
from tntcomm._cli.arguments import format_bytes
from tntcomm._cli.bench_cases import BENCHMARKS

SIZES = [8, 128, 2 << 10, 8 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
# With larger blocks, the warm-up of the other calls would take over a quarter of an hour.
SIZES_OF_CALLS = [8, 2 << 10, 32 << 10, 256 << 10, 4 << 20]
SCHEDULED = ("hierarchical", "ring", "tree", "recursive_doubling", "halving_doubling", "ordered")
NAMED = (*SCHEDULED, "mpi")
CALLS = (
    "barrier",
    "broadcast",
    "allgather",
    "reduce",
    "reduce_scatter",
    "scan",
    "gather",
    "scatter",
    "alltoall",
    "sendrecv",
)
RANKS_PER_HOST = (2, 2)
SECONDS_PER_BYTE = 8e-9
ROUND_SECONDS = 0.1

Row = dict[str, dict[str, float]]  # by contender: seconds, and bytes over the link


def _timed(call: Callable[[], Any], calls: int) -> tuple[float, float]:
    """Return the slowest rank's mean time, and the busier direction's bytes for a call."""
    tnt.barrier()
    sent, started = virtual_hosts.sent_bytes(), time.perf_counter()
    for _ in range(calls):
        call()
    seconds = time.perf_counter() - started
    tnt.barrier()
    sent = virtual_hosts.sent_bytes() - sent
    return tuple(tnt.allreduce([seconds / calls, sent / calls], "max"))


def _measure(size: int, rounds: int) -> Row:
    from mpi4py import MPI

    pattern = np.resize(np.arange(1, 100, dtype=np.float32), size // 4)
    x, out = pattern * (tnt.get_rank() + 1), np.empty_like(pattern)
    reduce = functools.partial(tnt.allreduce, x, out=out)
    contenders: dict[str, Callable[[], Any]] = {
        **{name: functools.partial(reduce, algorithm=name) for name in ("auto", *NAMED)},
        "fp16": functools.partial(reduce, compression="fp16"),
        "MPICH": functools.partial(MPI.COMM_WORLD.Allreduce, x, out),
    }
    calls = {}
    for name, call in contenders.items():
        out[:] = 0
        call()
        if not np.array_equal(out, pattern * sum(range(tnt.get_size() + 1))):
            raise RuntimeError(f"{name} gave a wrong result at {size} bytes")
        calls[name] = max(int(ROUND_SECONDS / _timed(call, 1 if size > 1 << 20 else 10)[0]), 1)
    samples = [{n: _timed(call, calls[n]) for n, call in contenders.items()} for _ in range(rounds)]
    return {
        name: {
            "seconds": statistics.median(each[name][0] for each in samples),
            "bytes": statistics.median(each[name][1] for each in samples),
        }
        for name in contenders
    }


def _on_rank(path: Path, sizes: list[int], rounds: int) -> None:
    rows = {size: _measure(size, rounds) for size in sizes}
    if tnt.get_local_size() != RANKS_PER_HOST[0]:
        raise RuntimeError("MPI does not see two hosts")
    if tnt.is_master_rank():
        path.write_text(json.dumps(rows))


def _compare_calls(calls: list[str], sizes: list[int]) -> None:
    rows = []
    for call in calls:
        case, cells = next(iter(BENCHMARKS[call].cases)), [call]
        for size in bench_speed.sizes_of(call, case, sizes):
            trial = bench_speed.Trial(call, case, size)
            ours, peers = bench_speed.time_in_turn(
                trial, bench_speed.OFFSETS[:3], ROUND_SECONDS, rewrites=False
            )
            cells.append(f"{peers / ours:.2f}x ({ours * 1e3:.3g} ms)")
        rows.append(cells)
    if tnt.is_master_rank():
        _print_table(["call", *map(format_bytes, sizes)], rows)


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    for cells in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(cells), "|")
    print()


def _report(rows: dict[int, Row]) -> None:
    seconds = {size: {n: each["seconds"] for n, each in row.items()} for size, row in rows.items()}
    names = list(next(iter(rows.values())))
    _print_table(
        ["bytes", *(f"{name}, ms" for name in names)],
        [[f"{size:,}", *(f"{row[n] * 1e3:.3f}" for n in names)] for size, row in seconds.items()],
    )
    _print_table(
        ["bytes", "of the wire", "sent / size", "MPICH's", "vs MPICH", "fp16", "auto / best named"],
        [
            [
                f"{size:,}",
                f"{size * SECONDS_PER_BYTE / row['auto']:.0%}",
                *(f"{rows[size][name]['bytes'] / size:.2f}" for name in ("auto", "MPICH")),
                f"{row['MPICH'] / row['auto']:.2f}x",
                f"{row['auto'] / row['fp16']:.2f}x",
                f"{row['auto'] / min(row[name] for name in NAMED):.2f}",
            ]
            for size, row in seconds.items()
        ],
    )
    # The smallest call is one hop, which gives this network's latency.
    network = Network(latency=seconds[min(seconds)]["auto"], byte=SECONDS_PER_BYTE)
    ranks, per_host = sum(RANKS_PER_HOST), RANKS_PER_HOST[0]
    _print_table(
        ["bytes", *(f"{name}, model's error" for name in SCHEDULED)],
        [
            [
                f"{size:,}",
                *(
                    f"{predict(name, ranks, per_host, size, network) / row[name] - 1:+.0%}"
                    for name in SCHEDULED
                ),
            ]
            for size, row in seconds.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", metavar="BYTES")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", nargs="*", choices=BENCHMARKS, metavar="CALL")
    parser.add_argument("--on-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_rank and arguments.calls is not None:
        _compare_calls(arguments.calls or list(CALLS), arguments.sizes or SIZES_OF_CALLS)
        return
    if arguments.on_rank:
        _on_rank(arguments.on_rank, arguments.sizes or SIZES, arguments.rounds)
        return
    if not virtual_hosts.are_possible():
        sys.exit("this benchmark makes network namespaces, and needs root and iproute2")
    with virtual_hosts.two_hosts() as hosts:
        path = hosts.folder / "figures.json"
        command = hosts.command(RANKS_PER_HOST, __file__, *sys.argv[1:], "--on-rank", path)
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
        if arguments.calls is None:
            _report({int(size): row for size, row in json.loads(path.read_text()).items()})


if __name__ == "__main__":
    main()
