"""What the benchmarks time: each public call that communicates, beside its match in mpi4py."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

DICT_LEAVES, DICT_LEAF_ELEMENTS = 200, 64


class Case(NamedTuple):
    """Two statements that each leave the same data in `result`.

    They may use the names that `bench_speed.Trial` defines. `{, }` and `{}` stand for `algorithm=`.
    """

    ours: str
    peers: str
    setup: str = ""
    bytes: int | None = None  # for a case that has only one size
    is_shared: bool = False  # tntcomm's arrays are from `empty`; mpi4py's are plain
    blocks: str = "result"  # the result's data, block after block; this is not timed


class Benchmark(NamedTuple):
    """A call's cases. Its input and result are *blocks*, each a multiple of one pattern.

    Block b of rank r's input is the pattern times `factor(r, b, ranks)`.
    """

    expected: Callable[[int, int], Sequence[int]]  # by rank and ranks: the result's factors
    cases: dict[str, Case]
    cuts: bool = False  # the input has a block for each rank, and otherwise one
    bus_factor: Callable[[int], float] = lambda ranks: 1  # blocks that cross the busiest link
    fewest_ranks: int = 1


def factor(rank: int, block: int, ranks: int) -> int:
    return 1 + rank + block * ranks


def _column(block: int, ranks: int) -> list[int]:
    return [factor(rank, block, ranks) for rank in range(ranks)]


def _nothing(rank: int, ranks: int) -> list[int]:
    return []


def _roots(rank: int, ranks: int) -> list[int]:
    return [1]


def _all(rank: int, ranks: int) -> list[int]:
    return _column(0, ranks)


def _sum(rank: int, ranks: int) -> list[int]:
    return [sum(_column(0, ranks))]


def _all_on_root(rank: int, ranks: int) -> list[int]:
    return [] if rank else _all(rank, ranks)


def _previous(rank: int, ranks: int) -> list[int]:
    return [factor((rank - 1) % ranks, 0, ranks)]


def _others(ranks: int) -> float:
    return ranks - 1


def _ring_allreduce(ranks: int) -> float:
    return 2 * (ranks - 1) / ranks


def _round_trip(send: str, receive: str) -> str:
    """A message goes once round the ranks; on two, there and back."""
    return f"if rank == 0:\n    {send}; {receive}\nelse:\n    {receive}; {send}"


def _window(size: str, then: str) -> str:
    return f"window = Win.Allocate_shared({size}, comm=comm)\n{then}\nwindow.Free()"


_ALLREDUCE = "comm.Allreduce(x, out); result = out"
_FRESH_ALLREDUCE = "result = empty_like(x); comm.Allreduce(x, result)"
_BY_HAND = """
flat = concatenate([leaf.ravel() for leaf in x.values()])
comm.Allreduce(IN_PLACE, flat)
result, start = {}, 0
for key, leaf in x.items():
    result[key] = flat[start : start + leaf.size].reshape(leaf.shape)
    start += leaf.size
"""
_BROADCAST = "comm.Bcast(x); result = x"
_ALLGATHER = "comm.Allgather(x, out); result = out"
_ROOTS_RESULT = "result = None if rank else out"
_SEND = "tnt.send(x, right)", "comm.Send(x, right)"
_SENDRECV = (
    "result = tnt.sendrecv(x, right, left, out=out)",
    "comm.Sendrecv(x, right, 0, out, left); result = out",
)
_OBJECT = "obj = {'step': 7, 'name': 'train', 'data': x.tobytes()}"
_WITH_ARRAY = (
    "from mpi4py.util.pkl5 import Intracomm; pkl5 = Intracomm(comm)\n"
    "obj = {'step': 7, 'name': 'train', 'data': x}"
)
_FORTRAN = "x, out = x.reshape(rows, -1).T, out.reshape(rows, -1).T"
_GRID_ROWS = 900
_COLUMNS = (
    f"grid = zeros((x.size, {_GRID_ROWS}), x.dtype); grid[:, 1] = x\n"
    "sent, received, x, out = x, out, grid[:, 1], grid[:, -1]"
)
_FILLED = _window("x.nbytes", "result = frombuffer(window.tomemory(), x.dtype).fill(1)")
_MIB = 1 << 20
_DICT_BYTES = 4 * DICT_LEAVES * DICT_LEAF_ELEMENTS

# Each library's module, and how it makes one of its arrays from NumPy's.
LIBRARIES = {"torch": "from_numpy", "tensorflow": "constant", "jax": "device_put"}


def _dict_of(library: str) -> Case:
    """mpi4py's side converts the leaves to NumPy and back."""
    return Case(
        "result = tnt.allreduce(leaves{, })",
        f"x = {{key: asarray(leaf) for key, leaf in leaves.items()}}\n{_BY_HAND}"
        "result = {key: convert(leaf) for key, leaf in result.items()}",
        f"from {library} import {LIBRARIES[library]} as convert\n"
        "leaves = {key: convert(leaf) for key, leaf in x.items()}",
        _DICT_BYTES,
    )


def _on_objects(call: str, method: str) -> dict[str, Case]:
    ours = f"result = tnt.{call}(obj)"
    return {
        "object": Case(ours, f"result = comm.{method}(obj)", _OBJECT),
        "array": Case(ours, f"result = pkl5.{method}(obj)", _WITH_ARRAY),
    }


BENCHMARKS = {
    "allreduce": Benchmark(
        _sum,
        {
            "out=": Case("result = tnt.allreduce(x, out=out{, })", _ALLREDUCE),
            "fresh": Case("result = tnt.allreduce(x{, })", _FRESH_ALLREDUCE),
            "new plan": Case("result = tnt.TensorAllreducer(x{, }).allreduce(x)", _FRESH_ALLREDUCE),
            "dict": Case("result = tnt.allreduce(x{, })", _BY_HAND, bytes=_DICT_BYTES),
            "Fortran": Case(
                "result = tnt.allreduce(x, out=out{, })", _ALLREDUCE, _FORTRAN, blocks="result.T"
            ),
        },
        bus_factor=_ring_allreduce,
    ),
    "broadcast": Benchmark(
        _roots,
        {
            "in place": Case("result = tnt.broadcast(x, out=x{, })", _BROADCAST),
            "to None": Case(
                "result = tnt.broadcast(None if rank else x{, })",
                "result = empty_like(x) if rank else x; comm.Bcast(result)",
            ),
            "plan": Case(
                "result = plan.broadcast(x, x)", _BROADCAST, "plan = tnt.TensorBroadcaster(x{, })"
            ),
        },
    ),
    "allgather": Benchmark(
        _all,
        {
            "out=": Case("result = tnt.allgather(x, out=out{, })", _ALLGATHER),
            "plan": Case(
                "result = plan.allgather(x, out)", _ALLGATHER, "plan = tnt.TensorAllgatherer(x{, })"
            ),
            "axis 1": Case(
                "result = tnt.allgather(x, axis=1{, })",
                "comm.Allgather(x, parts); result = concatenate(parts, 1)",
                "x, parts = x.reshape(rows, -1), out.reshape(comm.size, rows, -1)",
                blocks="split(result, comm.size, 1)",
            ),
        },
        bus_factor=_others,
    ),
    "barrier": Benchmark(
        _nothing,
        {
            "barrier": Case("result = tnt.barrier({})", "result = comm.Barrier()", bytes=0),
            "plan": Case(
                "result = plan.execute()", "result = comm.Barrier()", "plan = tnt.Barrier({})", 0
            ),
        },
    ),
    "start": Benchmark(
        _sum,
        {
            "allreduce": Case(
                "result = tnt.start(tnt.allreduce, x, out=out{, }).wait()",
                "comm.Iallreduce(x, out).Wait(); result = out",
            )
        },
        bus_factor=_ring_allreduce,
    ),
    "reduce": Benchmark(
        lambda rank, ranks: [] if rank else _sum(rank, ranks),
        {"out=": Case("result = tnt.reduce(x, out=out)", f"comm.Reduce(x, out); {_ROOTS_RESULT}")},
    ),
    "reduce_scatter": Benchmark(
        lambda rank, ranks: [sum(_column(rank, ranks))],
        {
            "out=": Case(
                "result = tnt.reduce_scatter(x, out=out)",
                "comm.Reduce_scatter_block(x, out); result = out",
            )
        },
        cuts=True,
        bus_factor=_others,
    ),
    "scan": Benchmark(
        lambda rank, ranks: [sum(_column(0, ranks)[: rank + 1])],
        {"out=": Case("result = tnt.scan(x, out=out)", "comm.Scan(x, out); result = out")},
    ),
    "gather": Benchmark(
        _all_on_root,
        {
            "out=": Case(
                "result = tnt.gather(x, out=out)", f"{_ROOTS_RESULT}; comm.Gather(x, result)"
            )
        },
        bus_factor=_others,
    ),
    "scatter": Benchmark(
        lambda rank, ranks: [factor(0, rank, ranks)],
        {
            "fresh": Case(
                "result = tnt.scatter(None if rank else x)",
                "result = empty_like(out); comm.Scatter(None if rank else x, result)",
            )
        },
        cuts=True,
        bus_factor=_others,
    ),
    "alltoall": Benchmark(
        _column,
        {
            "out=": Case(
                "result, _ = tnt.alltoall(x, out=out)", "comm.Alltoall(x, out); result = out"
            )
        },
        cuts=True,
        bus_factor=_others,
    ),
    "send": Benchmark(
        _previous,
        {
            "recv out=": Case(
                _round_trip(_SEND[0], "result = tnt.recv(left, out=out)"),
                _round_trip(_SEND[1], "comm.Recv(out, left); result = out"),
            ),
            "recv fresh": Case(
                _round_trip(_SEND[0], "result = tnt.recv(left)"),
                _round_trip(_SEND[1], "result = empty_like(x); comm.Recv(result, left)"),
            ),
            "recv_any": Case(
                _round_trip(_SEND[0], "result, _ = tnt.recv_any()"),
                _round_trip(_SEND[1], "result = empty_like(x); comm.Recv(result)"),
            ),
        },
        bus_factor=lambda ranks: ranks,
        fewest_ranks=2,
    ),
    "sendrecv": Benchmark(
        _previous,
        {
            "out=": Case(*_SENDRECV),
            "requests": Case(
                "incoming = tnt.start_recv(left, out=out); tnt.start_send(x, right).wait()\n"
                "result = incoming.wait()",
                "incoming = comm.Irecv(out, left); comm.Isend(x, right).Wait()\n"
                "incoming.Wait(); result = out",
            ),
            "Fortran": Case(*_SENDRECV, _FORTRAN, blocks="result.T"),
            "column": Case(
                _SENDRECV[0],
                "sent[:] = x; comm.Sendrecv(sent, right, 0, received, left)\n"
                "out[:] = received; result = out",
                _COLUMNS,
                4 * _GRID_ROWS,
            ),
        },
    ),
    "broadcast_object": Benchmark(
        _roots,
        _on_objects("broadcast_object", "bcast"),
    ),
    "allgather_object": Benchmark(
        _all,
        _on_objects("allgather_object", "allgather"),
        bus_factor=_others,
    ),
    "gather_object": Benchmark(
        _all_on_root,
        _on_objects("gather_object", "gather"),
        bus_factor=_others,
    ),
    "assert_identical": Benchmark(
        _nothing,
        {
            "array": Case(
                "result = tnt.assert_identical(same)",
                "result = None; assert len(set(comm.allgather(sha256(same).digest()))) == 1",
                "from hashlib import sha256; same = x / (rank + 1)",
            )
        },
        bus_factor=lambda ranks: 0,
    ),
    # These write their memory, as MPI makes a window's pages only then.
    "empty": Benchmark(
        _nothing,
        {
            "and fill": Case("result = tnt.empty(x.shape, x.dtype).fill(1)", _FILLED, bytes=_MIB),
            "empty_like": Case("result = tnt.empty_like(x).fill(1)", _FILLED, bytes=_MIB),
        },
        bus_factor=lambda ranks: 0,
    ),
    "share": Benchmark(
        _roots,
        {
            "and copy": Case(
                "result = tnt.share(None if rank else x).copy()",
                _window(
                    "0 if rank else x.nbytes",
                    "table = frombuffer(window.Shared_query(0)[0], x.dtype)\n"
                    "if rank == 0: table[:] = x\ncomm.Barrier(); result = table.copy()",
                ),
                bytes=16 * _MIB,
            )
        },
    ),
    "split": Benchmark(
        _nothing,
        {
            "and close": Case(
                "new = tnt.Group().split(0); tnt.barrier(group=new); result = new.close()",
                "new = comm.Split(0); new.Barrier(); result = new.Free()",
                bytes=0,
            )
        },
    ),
}


def _on_shared_arrays(call: str, **more: Case) -> Benchmark:
    """Of the call's first case, and any more."""
    name, first = next(iter(BENCHMARKS[call].cases.items()))
    cases = {name: first} | {name.replace("_", " "): case for name, case in more.items()}
    shared = {name: case._replace(is_shared=True) for name, case in cases.items()}
    return BENCHMARKS[call]._replace(cases=shared)


_IN_PLACE = Case("result = tnt.allreduce(x, out=x{, })", "comm.Allreduce(IN_PLACE, x); result = x")
BENCHMARKS["shared_allreduce"] = _on_shared_arrays("allreduce", in_place=_IN_PLACE)
BENCHMARKS |= {
    f"shared_{call}": _on_shared_arrays(call)
    for call in ("reduce", "reduce_scatter", "broadcast", "allgather", "alltoall")
}
# These import their library, so they run only when they are asked for.
LIBRARY_BENCHMARKS = {
    library: Benchmark(_sum, {"dict": _dict_of(library)}, bus_factor=_ring_allreduce)
    for library in LIBRARIES
}
ALL_BENCHMARKS = BENCHMARKS | LIBRARY_BENCHMARKS


def with_algorithm(case: Case, algorithm: str) -> Case:
    keyword = "" if algorithm == "auto" else f"algorithm={algorithm!r}"
    ours, setup = (
        text.replace("{, }", keyword and f", {keyword}").replace("{}", keyword)
        for text in (case.ours, case.setup)
    )
    return case._replace(ours=ours, setup=setup)


def takes_algorithm(call: str) -> bool:
    return all(with_algorithm(case, "ring") != case for case in ALL_BENCHMARKS[call].cases.values())
