"""One launch of `speed.py`: times tntcomm and a peer in turn, and writes the samples as JSON."""

import argparse
import ctypes
import json
import runpy
import statistics
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import tntcomm as tnt
from tntcomm._cli import bench_speed
from tntcomm._cli.bench_cases import BENCHMARKS, LIBRARIES
from tntcomm._cli.bench_speed import OFFSETS, Timing, Trial, time_in_turn

ROUND_SECONDS = 0.003
HOPELESS_SECONDS = 0.01
LARGE_BYTES = 8 << 20
LOOP = """
result = [empty_like(leaf) for leaf in leaves]
for leaf, total in zip(leaves, result):
    comm.Allreduce(leaf, total)
"""
BY_HAND = """
flat = concatenate([leaf.ravel() for leaf in leaves])
comm.Allreduce(IN_PLACE, flat)
result, start = [], 0
for leaf in leaves:
    result.append(flat[start : start + leaf.size].reshape(leaf.shape))
    start += leaf.size
"""
# A call's first case goes by the call's name alone.
BY_SIZE = {
    f"{call}, {case}" if index else call: (call, case)
    for call, benchmark in BENCHMARKS.items()
    for index, case in enumerate(benchmark.cases)
    if case != "dict"
}


def offsets_for(size: int, launch: int) -> list[tuple[int, int]]:
    """Over seven launches each comes up equally often."""
    count = 1 if size >= LARGE_BYTES or tnt.get_size() > 2 else 3
    return [OFFSETS[(launch * count + turn) % len(OFFSETS)] for turn in range(count)]


def timed(names: dict[str, Any], statements: Sequence[str], rounds: int = 3) -> list[float]:
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    calls = [max(int(ROUND_SECONDS / bench_speed.slowest(timer, 2)), 2) for timer in timers]
    samples = [list(map(bench_speed.slowest, timers, calls)) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def check(result: Any, expected: Any, what: str) -> None:
    if not np.array_equal(result, expected):
        raise RuntimeError(f"wrong result from {what}")


def by_size(name: str, sizes: Sequence[int], launch: int, rewrites: bool) -> Iterator[Timing]:
    call, case = BY_SIZE[name]
    for size in bench_speed.sizes_of(call, case, sizes):
        trial, offsets = Trial(call, case, size), offsets_for(size, launch)
        timing = Timing(name, size, *time_in_turn(trial, offsets, ROUND_SECONDS, rewrites))
        yield timing
        # With more ranks than cores, a library that spins would take minutes at larger sizes.
        if tnt.get_size() > 2 and timing.peers > max(HOPELESS_SECONDS, 20 * timing.ours):
            return


def first_calls(name: str, sizes: Sequence[int]) -> Iterator[Timing]:
    """It needs a launch in which no other case has made the call."""
    for size in sizes:
        trial = Trial(*BY_SIZE[name.removesuffix(", first calls")], size)
        yield Timing(name, size, *bench_speed.time_first_calls(trial))


def beside_itself(name: str, sizes: Sequence[int], launch: int) -> Iterator[Timing]:
    """The peer is the same call on plain arrays, or on the same memory in C order."""
    case, _, other = name.rpartition(", beside ")
    for size in sizes:
        trial = Trial(*BY_SIZE[case], size)
        trial.case = trial.case._replace(peers=trial.case.ours)
        if other == "C order":
            trial.case = trial.case._replace(
                peers=trial.case.ours.replace("(x", "(c_x").replace("=out", "=c_out"),
                setup=f"{trial.case.setup}; c_x, c_out = x.T, out.T",
                blocks="out.T",
            )
        yield Timing(name, size, *time_in_turn(trial, offsets_for(size, launch), ROUND_SECONDS))


def resnet_50_shapes() -> list[tuple[int, ...]]:
    """Of the trainable variables of Keras's ResNet50: 214 arrays, 25.6 million numbers."""
    kernels, inputs = [(7, 7, 3, 64)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        kernels.append((1, 1, inputs, 4 * width))
        for _ in range(blocks):
            kernels += [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            inputs = 4 * width
    with_vectors = [shape for kernel in kernels for shape in (kernel, *[kernel[-1:]] * 3)]
    return [*with_vectors, (2048, 1000), (1000,)]


def nested(name: str) -> Iterator[Timing]:
    """The peer is the better of a loop and concatenating by hand."""
    shapes = resnet_50_shapes() if name == "resnet" else [(64,)] * 200
    patterns = [bench_speed.pattern(int(np.prod(shape))).reshape(shape) for shape in shapes]
    leaves = [pattern * (tnt.get_rank() + 1) for pattern in patterns]
    x = leaves if name == "resnet" else {f"layer{i}": leaf for i, leaf in enumerate(leaves)}
    names = Trial("barrier", "barrier", 0).names | {"x": x, "leaves": leaves}
    statements = ["result = tnt.allreduce(x)", LOOP, BY_HAND]
    if name == "dict":
        as_dict = "leaves = x.values()\n{}\nresult = dict(zip(x, result))"
        statements[1:] = map(as_dict.format, statements[1:])
    for statement in statements:
        exec(statement, names)
        result: Any = names.pop("result")
        for got, pattern in zip(
            result.values() if name == "dict" else result, patterns, strict=True
        ):
            check(got, pattern * sum(range(tnt.get_size() + 1)), statement)
    ours, *peers = timed(names, statements, rounds=1 if name == "resnet" else 5)
    yield Timing(name, sum(leaf.nbytes for leaf in leaves), ours, min(peers))


def of_library(library: str) -> Iterator[Timing]:
    """The peer is tntcomm on the same leaves as NumPy arrays."""
    [size] = bench_speed.sizes_of(library, "dict", [])
    trial = Trial(library, "dict", size)
    trial.place(OFFSETS[0])
    statements = [trial.case.ours, "result = tnt.allreduce(x)"]
    for statement in statements:
        trial.verify(statement)
    yield Timing(library, size, *timed(trial.names, statements, rounds=5))


def narrow(name: str, sizes: Sequence[int]) -> Iterator[Timing]:
    """The peer is float32, on as many bytes."""
    for size in sizes:
        wide = bench_speed.pattern(size // 4)
        x = (bench_speed.pattern(size // 2) % 64).astype(getattr(ml_dtypes, name, name))
        names = {"tnt": tnt, "x": x, "out": x.copy(), "wide": wide, "wide_out": wide.copy()}
        seconds = timed(names, ["tnt.allreduce(x, out=out)", "tnt.allreduce(wide, out=wide_out)"])
        check(names["out"], x + x, name)
        yield Timing(name, size, *seconds)


def floor(sizes: Sequence[int], launch: int) -> Iterator[Timing]:
    """The peer is libc's memcpy on every rank at once, between aligned buffers, its best case."""
    for size in sizes:
        trial, copies = Trial("allreduce", "out=", size), Trial("allreduce", "out=", size)
        trial.place(offsets_for(size, launch)[0])
        copies.place((0, 0))
        views = {"source": memoryview(copies.names["x"]), "target": memoryview(copies.names["out"])}
        statements = ["tnt.allreduce(x, out=out)", "target[:] = source"]
        yield Timing("floor", size, *timed(trial.names | views, statements))


def round_trip(library: Path) -> Iterator[Timing]:
    """The peer is a cache line that two ranks pass back and forth in C."""
    from mpi4py import MPI

    window = MPI.Win.Allocate_shared(4096 * tnt.is_master_rank(), comm=MPI.COMM_WORLD)
    line, trips = ctypes.c_void_p(window.Shared_query(0)[0].address), 1000
    names = {"tnt": tnt, "bounce": ctypes.CDLL(str(library)).bounce, "line": line}
    if tnt.is_master_rank():
        ctypes.memset(line, 0, 4096)
    barrier, bounces = timed(names, ["tnt.barrier()", f"bounce(line, {tnt.get_rank()}, {trips})"])
    window.Free()
    yield Timing("round trip", 0, barrier, bounces / trips)


def gloo(sizes: Sequence[int], store: Path) -> Iterator[Timing]:
    """Gloo reduces in place alone, so its input is checked once and then grows."""
    import torch
    import torch.distributed as distributed

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store.as_uri(), rank=tnt.get_rank(), world_size=2)
    for size in sizes:
        trial = Trial("allreduce", "out=", size)
        trial.place(OFFSETS[0])
        tensor = torch.from_numpy(trial.names["x"].copy())
        distributed.all_reduce(tensor)
        check(tensor.numpy(), tnt.allreduce(trial.names["x"]), "Gloo")
        names = trial.names | {"all_reduce": distributed.all_reduce, "tensor": tensor}
        yield Timing(
            "allreduce", size, *timed(names, ["tnt.allreduce(x, out=out)", "all_reduce(tensor)"])
        )
    distributed.destroy_process_group()


def heat() -> Iterator[Timing]:
    """A sweep of examples/heat.py. The peer is the same solver on mpi4py's calls on buffers."""
    from mpi4py import MPI

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "heat.py"))
    comm, rank, change = MPI.COMM_WORLD, tnt.get_rank(), np.zeros(1)
    above, below = (MPI.PROC_NULL, 1) if rank == 0 else (0, MPI.PROC_NULL)

    def with_mpi(band: np.ndarray[Any, Any], own_change: float) -> float:
        comm.Sendrecv(band[1], above, 0, band[-1], below)
        comm.Sendrecv(band[-2], below, 0, band[0], above)
        change[0] = own_change
        comm.Allreduce(MPI.IN_PLACE, change, MPI.MAX)
        return float(change[0])

    def solve(exchange: Any) -> Any:
        band = example["cold_plate"](example["ROWS"] // 2, is_top=rank == 0)
        return example["relax"](band, exchange), band

    names = {"solve": solve, "ours": example["with_neighbours"], "peers": with_mpi}
    sweeps, band = solve(with_mpi)
    check(solve(names["ours"])[1], band, "the solver")
    seconds = timed(names, ["solve(ours)", "solve(peers)"])
    yield Timing("heat", band[0].nbytes, *(each / sweeps for each in seconds))


def measure(
    name: str, sizes: Sequence[int], launch: int, folder: Path, rewrites: bool
) -> Iterator[Timing]:
    match name:
        case "dict" | "resnet":
            return nested(name)
        case "float16" | "bfloat16":
            return narrow(name, sizes)
        case _ if ", beside " in name:
            return beside_itself(name, sizes, launch)
        case _ if name.endswith(", first calls"):
            return first_calls(name, sizes)
        case "heat":
            return heat()
        case "floor":
            return floor(sizes, launch)
        case "round trip":
            return round_trip(folder / "round_trip.so")
        case "gloo":
            return gloo(sizes, folder / f"gloo-{launch}")
    return of_library(name) if name in LIBRARIES else by_size(name, sizes, launch, rewrites)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--launch", type=int, required=True)
    parser.add_argument("--cases", nargs="+", required=True)
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--no-rewrite", dest="rewrite", action="store_false")
    given = parser.parse_args()
    timings = [
        t
        for case in given.cases
        for t in measure(case, given.sizes, given.launch, given.folder, given.rewrite)
    ]
    if tnt.is_master_rank():
        (given.folder / "timings.json").write_text(json.dumps(timings))
