"""Times tntcomm and mpi4py in turn, on every rank of a job."""

import itertools
import statistics
import timeit
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tntcomm as tnt

DICT_LEAVES, DICT_LEAF_ELEMENTS = 200, 64

# Copy speed depends on how buffers lie against each other, so each round shifts them differently.
OFFSETS = ((16, 16), (0, 0), (16, 1040), (64, 2112), (2064, 16), (3072, 1024), (528, 3600))
_ROUND_SECONDS = 0.01
_PAGE = 4096


class Case(NamedTuple):
    """Two statements that each leave the same value in `result`."""

    ours: str
    peers: str


_FRESH = "result = empty_like(x); comm.Allreduce(x, result)"
_BY_HAND = """
flat = concatenate([leaf.ravel() for leaf in x.values()])
comm.Allreduce(IN_PLACE, flat)
result, start = {}, 0
for key, leaf in x.items():
    result[key] = flat[start : start + leaf.size].reshape(leaf.shape)
    start += leaf.size
"""
CASES = {
    "allreduce": {
        "out=": Case(
            "result = tnt.allreduce(x, out=out{, })", "comm.Allreduce(x, out); result = out"
        ),
        "fresh": Case("result = tnt.allreduce(x{, })", _FRESH),
        "new plan": Case("result = tnt.TensorAllreducer(x{, }).allreduce(x)", _FRESH),
        "dict": Case("result = tnt.allreduce(x{, })", _BY_HAND),
    },
    "broadcast": {
        "in place": Case("result = tnt.broadcast(x, out=x{, })", "comm.Bcast(x); result = x")
    },
    "allgather": {
        "out=": Case(
            "result = tnt.allgather(x, out=out{, })", "comm.Allgather(x, out); result = out"
        )
    },
    "barrier": {"barrier": Case("result = tnt.barrier({})", "result = comm.Barrier()")},
}


class Timing(NamedTuple):
    """Seconds for one call: the median over rounds of the slowest rank's mean."""

    case: str
    bytes: int
    ours: float
    peers: float


def pattern(elements: int) -> np.ndarray[Any, Any]:
    return np.resize(np.arange(1, 252, dtype=np.float32), elements)


class Trial:
    """The operands of one case at one size. Rank r passes r + 1 times a pattern."""

    def __init__(self, collective: str, case: str, size: int) -> None:
        from mpi4py import MPI

        self._collective, self._case = collective, case
        self._pattern = pattern(size // 4)
        self._results = tnt.get_size() if collective == "allgather" else 1
        self._memory = [np.zeros(size * n + 2 * _PAGE, np.uint8) for n in (1, self._results)]
        self.names: dict[str, Any] = {
            "tnt": tnt,
            "comm": MPI.COMM_WORLD,
            "IN_PLACE": MPI.IN_PLACE,
            "empty_like": np.empty_like,
            "concatenate": np.concatenate,
        }

    def place(self, offsets: Sequence[int]) -> None:
        x, out = (
            memory[-memory.ctypes.data % _PAGE + offset :][: memory.size - 2 * _PAGE].view(
                np.float32
            )
            for memory, offset in zip(self._memory, offsets, strict=True)
        )
        np.multiply(self._pattern, tnt.get_rank() + 1, out=x)
        out[:] = 0
        self.names.update(x=x, out=out)
        if self._case == "dict":
            leaves = np.split(x, DICT_LEAVES)
            self.names["x"] = {f"layer{i}": leaf.copy() for i, leaf in enumerate(leaves)}

    def verify(self, statement: str) -> None:
        exec(statement, self.names)
        result = self.names.pop("result")
        if self._collective == "barrier":
            return
        ranks = range(1, tnt.get_size() + 1)
        factors = {"allreduce": [sum(ranks)], "broadcast": [1], "allgather": ranks}[
            self._collective
        ]
        flat = np.concatenate(list(result.values())) if self._case == "dict" else result
        for block, factor in zip(np.split(flat, self._results), factors, strict=True):
            if not np.array_equal(block, self._pattern * factor):
                raise RuntimeError(
                    f"wrong result at {self._pattern.nbytes} bytes from: {statement}"
                )


def largest(figure: float) -> float:
    """Over all ranks."""
    return float(tnt.allreduce(figure, "max"))


def slowest(timer: timeit.Timer, calls: int) -> float:
    tnt.barrier()
    return largest(timer.timeit(calls) / calls)


def time_in_turn(
    trial: Trial,
    statements: Sequence[str],
    offsets: Sequence[Sequence[int]] = OFFSETS,
    round_seconds: float = _ROUND_SECONDS,
) -> list[float]:
    """Return each statement's median over a round for each pair of offsets."""
    timers = [timeit.Timer(statement, globals=trial.names) for statement in statements]
    calls = [0] * len(timers)
    samples: list[list[float]] = [[] for _ in timers]
    for pair, (which, timer) in itertools.product(offsets, enumerate(timers)):
        trial.place(pair)
        trial.verify(statements[which])
        estimate = min(slowest(timer, 2) for _ in range(2))  # which also warms up
        calls[which] = calls[which] or max(int(round_seconds / estimate), 2)
        samples[which].append(slowest(timer, calls[which]))
    return [statistics.median(each) for each in samples]


def sizes_of(case: str, sizes: Sequence[int]) -> Sequence[int]:
    return {"dict": [4 * DICT_LEAVES * DICT_LEAF_ELEMENTS], "barrier": [0]}.get(case, sizes)


def statements_for(collective: str, case: str, algorithm: str) -> Case:
    keyword = "" if algorithm == "auto" else f"algorithm={algorithm!r}"
    ours, peers = CASES[collective][case]
    return Case(ours.replace("{, }", keyword and f", {keyword}").replace("{}", keyword), peers)


def measure(collective: str, algorithm: str, sizes: Sequence[int]) -> Iterator[Timing]:
    for case in CASES[collective]:
        statements = statements_for(collective, case, algorithm)
        for size in sizes_of(case, sizes):
            yield Timing(case, size, *time_in_turn(Trial(collective, case, size), statements))
