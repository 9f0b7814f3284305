"""Times tntcomm and mpi4py in turn, on every rank of a job."""

import itertools
import math
import random
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tntcomm as tnt
from tntcomm._cli.bench_cases import ALL_BENCHMARKS, DICT_LEAVES, factor, with_algorithm

# Copy speed depends on how buffers lie against each other, so each round shifts them differently.
OFFSETS = ((16, 16), (0, 0), (16, 1040), (64, 2112), (2064, 16), (3072, 1024), (528, 3600))
_WARM_UP_SECONDS, _WARM_UP_CALLS = 0.03, 30
_FIRST_CALLS, _TUNING_CALLS = 10, 20
_ROUND_SECONDS = 0.01
_PAGE = 4096
_PROBE_STEPS = 500_000  # about 10 ms, which is longer than the scheduler's time slice


class Timing(NamedTuple):
    """Seconds for one call: the median over rounds of the slowest rank's mean."""

    case: str
    bytes: int
    ours: float
    peers: float


class Row(NamedTuple):
    call: str
    timing: Timing
    probe: float  # the seconds that a fixed computation took just before


def pattern(elements: int) -> np.ndarray[Any, Any]:
    return np.resize(np.arange(1, 252, dtype=np.float32), elements)


def _data_of(result: Any) -> Iterator[np.ndarray[Any, Any]]:
    """Yield the arrays in a result, and the bytes in an object as arrays."""
    if isinstance(result, dict | list):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _data_of(item)
    elif isinstance(result, bytes):
        yield np.frombuffer(result, np.float32)
    elif hasattr(result, "shape"):
        yield np.asarray(result)


def _nearly_square(elements: int) -> int:
    """Return the rows of the squarest matrix that has so many elements."""
    return next((rows for rows in range(math.isqrt(elements), 1, -1) if not elements % rows), 1)


def with_drawn(sizes: Sequence[int], seed: int) -> list[int]:
    """Add a size at random for every second one from 1 KiB, so that no tuning can favour them."""
    draws = random.Random(seed)
    bounds = [size for size in sizes if size >= 1024][::2]
    drawn = [low * (high / low) ** draws.random() for low, high in itertools.pairwise(bounds)]
    # A multiple of 256 bytes makes a matrix of at least 8 rows.
    return sorted({*sizes, *(math.ceil(size / 256) * 256 for size in drawn)})


class Trial:
    """The operands of one case at one size, which is that of a block."""

    def __init__(self, call: str, case: str, size: int, algorithm: str = "auto") -> None:
        from mpi4py import MPI

        benchmark, rank, ranks = ALL_BENCHMARKS[call], tnt.get_rank(), tnt.get_size()
        self.case = with_algorithm(benchmark.cases[case], algorithm)
        self._is_dict, self._pattern = case == "dict", pattern(size // 4)
        self._inputs = [factor(rank, b, ranks) for b in range(ranks if benchmark.cuts else 1)]
        self._results = benchmark.expected(rank, ranks)
        self._memory = [
            np.zeros(size * max(len(blocks), 1) + 2 * _PAGE, np.uint8)
            for blocks in (self._inputs, self._results)
        ]
        self._own_memory = tnt.empty_like(self._memory) if self.case.is_shared else self._memory
        self.names: dict[str, Any] = {
            "tnt": tnt,
            "comm": MPI.COMM_WORLD,
            "rank": rank,
            "left": (rank - 1) % ranks,
            "right": (rank + 1) % ranks,
            "IN_PLACE": MPI.IN_PLACE,
            "Win": MPI.Win,
            "frombuffer": np.frombuffer,
            "asarray": np.asarray,
            "empty_like": np.empty_like,
            "concatenate": np.concatenate,
            "split": np.split,
            "zeros": np.zeros,
            "rows": _nearly_square(size // 4),
        }

    def place(self, offsets: Sequence[int], is_peers: bool = False) -> None:
        memories = self._memory if is_peers else self._own_memory
        x, out = (
            memory[-memory.ctypes.data % _PAGE + offset :][: memory.size - 2 * _PAGE].view(
                np.float32
            )
            for memory, offset in zip(memories, offsets, strict=True)
        )
        for block, multiple in zip(np.split(x, len(self._inputs)), self._inputs, strict=True):
            np.multiply(self._pattern, multiple, out=block)
        out[:] = 0
        self.names.update(x=x, out=out)
        if self._is_dict:
            leaves = np.split(x, DICT_LEAVES)
            self.names["x"] = {f"layer{i}": leaf.copy() for i, leaf in enumerate(leaves)}
        exec(self.case.setup, self.names)

    def rewrite(self) -> None:
        """Write the input again, which takes it out of the other cores' caches."""
        for array in _data_of(self.names["x"]):
            np.positive(array, out=array)

    def verify(self, statement: str) -> None:
        exec(statement, self.names)
        arrays = [each.ravel() for each in _data_of(eval(self.case.blocks, self.names))]
        del self.names["result"]
        flat = arrays[0] if len(arrays) == 1 else np.concatenate([self._pattern[:0], *arrays])
        length = self._pattern.size
        if flat.size != length * len(self._results) or not all(
            np.array_equal(flat[index * length :][:length], self._pattern * multiple)
            for index, multiple in enumerate(self._results)
        ):
            raise RuntimeError(f"wrong result at {self._pattern.nbytes} bytes from: {statement}")


def read(result: Any) -> None:
    """Bring a result into this core's caches, as a program that uses it does."""
    for array in _data_of(result):
        array.max(initial=0)


class CallTimer(timeit.Timer):
    """Writes the input before each call and reads the result after it, and times only the call."""

    def __init__(self, statement: str, trial: Trial) -> None:
        self._names = trial.names
        self._names.update(rewrite=trial.rewrite, read=read, clock=time.perf_counter)
        # Without the barrier, a call's time would include a peer's writing and reading.
        timed = f"rewrite(); tnt.barrier(); began = clock()\n{statement}\n"
        super().__init__(f"{timed}spent[0] += clock() - began; read(result)", globals=self._names)

    def timeit(self, number: int = 1) -> float:
        spent = [0.0]
        self._names["spent"] = spent
        super().timeit(number)
        return spent[0]


def largest(figure: float) -> float:
    """Over all ranks."""
    return float(tnt.allreduce(figure, "max"))


def slowest(timer: timeit.Timer, calls: int) -> float:
    tnt.barrier()
    return largest(timer.timeit(calls) / calls)


def _warm_up(timer: timeit.Timer, is_first: bool) -> float:
    """Return about how long a run takes. tntcomm's first calls of a size try several ways."""

    def lasting(calls: int) -> float:
        """Unlike the timer's own figure, this includes the writing and reading."""
        tnt.barrier()
        return largest(timeit.timeit(lambda: timer.timeit(calls), number=1) / calls)

    estimate = lasting(2)
    fewest = _TUNING_CALLS if is_first else 4
    calls = min(max(int(_WARM_UP_SECONDS / estimate), fewest), _WARM_UP_CALLS)
    return min(estimate, lasting(calls), lasting(2))


def time_in_turn(
    trial: Trial,
    offsets: Sequence[Sequence[int]] = OFFSETS,
    round_seconds: float = _ROUND_SECONDS,
    rewrites: bool = True,
) -> list[float]:
    """Return tntcomm's and mpi4py's median over a round for each pair of offsets."""
    statements = trial.case.ours, trial.case.peers
    timers = [
        CallTimer(statement, trial) if rewrites else timeit.Timer(statement, globals=trial.names)
        for statement in statements
    ]
    calls = [0] * len(timers)
    samples: list[list[float]] = [[] for _ in timers]
    for pair, (which, timer) in itertools.product(offsets, enumerate(timers)):
        trial.place(pair, is_peers=bool(which))
        trial.verify(statements[which])
        estimate = _warm_up(timer, is_first=not samples[which])
        calls[which] = calls[which] or max(int(round_seconds / estimate), 2)
        samples[which].append(slowest(timer, calls[which]))
    return [statistics.median(each) for each in samples]


def time_first_calls(trial: Trial) -> list[float]:
    """As `time_in_turn`, for a size that the job has not met before."""
    seconds = []
    for is_peers, statement in enumerate((trial.case.ours, trial.case.peers)):
        trial.place(OFFSETS[0], bool(is_peers))
        seconds.append(slowest(CallTimer(statement, trial), _FIRST_CALLS))
        trial.verify(statement)
    return seconds


def sizes_of(call: str, case: str, sizes: Sequence[int]) -> Sequence[int]:
    only = ALL_BENCHMARKS[call].cases[case].bytes
    return sizes if only is None else [only]


def measure(
    calls: Sequence[str], algorithm: str, sizes: Sequence[int], rewrites: bool = True
) -> Iterator[Row]:
    probe = timeit.Timer(f"for step in range({_PROBE_STEPS}): pass")
    for call in calls:
        for case in ALL_BENCHMARKS[call].cases:
            for size in sizes_of(call, case, sizes):
                before = slowest(probe, 1)
                seconds = time_in_turn(Trial(call, case, size, algorithm), rewrites=rewrites)
                yield Row(call, Timing(case, size, *seconds), before)
