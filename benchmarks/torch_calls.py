"""Every call of the PyTorch backend beside Gloo, and beside a backend that does nothing.

It runs on 2 ranks of one host. A last table has `tnt.allreduce` of a tensor beside NumPy's array.
"""

import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from turns import LAUNCHES, Step, Times, in_turns, table

import tntcomm as tnt

SMALL, LARGE = 64, 4 << 20  # the bytes that a rank has for each other
ROUND_SECONDS = 0.02
METHODS = """allreduce reduce broadcast allgather all_gather_single gather scatter
    reduce_scatter reduce_scatter_single all_to_all_single alltoall barrier"""


def register_idle_backend() -> None:
    """As tntcomm's does, it returns no work from a blocking collective."""
    import torch

    c10d = torch._C._distributed_c10d
    work = type("Work", (c10d.Work,), {"wait": lambda *_: True})
    methods: dict[str, Any] = {name: lambda *_: work() for name in ("send", "recv")}
    methods |= dict.fromkeys(METHODS.split(), lambda *given: work() if given[-1].asyncOp else None)
    backend = type("Idle", (c10d.Backend,), methods | {"getBackendName": lambda _: "idle"})
    torch.distributed.Backend.register_backend(
        "idle", lambda store, rank, size, timeout: backend(rank, size), devices=["cpu"]
    )


def calls_on(size: int) -> dict[str, Callable[..., Any]]:
    import torch
    import torch.distributed as dist

    x, y, *pair = (torch.zeros(size // 4) for _ in range(4))
    whole, other = (torch.zeros(size // 2) for _ in range(2))
    on_root, bind = None if tnt.get_rank() else pair, functools.partial
    return {
        "all_reduce": bind(dist.all_reduce, x),
        "reduce": bind(dist.reduce, x, 0),
        "broadcast": bind(dist.broadcast, x, 0),
        "all_gather": bind(dist.all_gather, pair, x),
        "all_gather_single": bind(dist.all_gather_single, whole, x),
        "gather": bind(dist.gather, x, on_root, 0),
        "scatter": bind(dist.scatter, x, on_root, 0),
        "reduce_scatter": bind(dist.reduce_scatter, x, pair),
        "reduce_scatter_single": bind(dist.reduce_scatter_single, x, whole),
        "all_to_all": bind(dist.all_to_all, pair, [x, y]),
        "all_to_all_single": bind(dist.all_to_all_single, whole, other),
    } | ({"barrier": dist.barrier} if size == SMALL else {})


def exchange(size: int, is_async: bool, group: Any) -> Step:
    """Each rank sends one message and receives one."""
    import torch
    import torch.distributed as dist

    x, y, peer = torch.zeros(size // 4), torch.zeros(size // 4), 1 - tnt.get_rank()

    def at_once() -> None:
        for work in (dist.irecv(y, peer, group), dist.isend(x, peer, group)):
            work.wait()

    def in_turn() -> None:
        for call in (dist.send, dist.recv) if peer else (dist.recv, dist.send):
            call(x, peer, group)

    return at_once if is_async else in_turn


def collective(call: Callable[..., Any], is_async: bool, group: Any) -> Step:
    if is_async:
        return lambda: call(group=group, async_op=True).wait()
    return lambda: call(group=group)


def cases() -> Iterator[tuple[str, int, bool, Callable[[Any], Step]]]:
    for size in (SMALL, LARGE):
        for is_async in (False, True):
            for name, call in calls_on(size).items():
                yield name, size, is_async, functools.partial(collective, call, is_async)
            yield "send and recv", size, is_async, functools.partial(exchange, size, is_async)


def time_backend(folder: Path) -> dict[tuple[str, int, bool], list[float]]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    store = folder / str(tnt.broadcast(os.getpid()))
    assert tnt.torch
    register_idle_backend()
    dist.init_process_group("tntcomm", store.as_uri(), rank=tnt.get_rank(), world_size=2)
    groups = dist.group.WORLD, dist.new_group(backend="gloo"), dist.new_group(backend="idle")
    times = {
        (name, size, is_async): in_turns(*map(make, groups), round_seconds=ROUND_SECONDS)
        for name, size, is_async, make in cases()
    }
    dist.destroy_process_group()
    return times


def time_own_calls() -> Times:
    import torch

    def steps(x: Any, y: Any) -> dict[str, Step]:
        return {
            "no `out`": lambda: tnt.allreduce(x),
            "`out=x`": lambda: tnt.allreduce(x, out=x),
            "`out=y`": lambda: tnt.allreduce(x, out=y),
        }

    tensors, arrays = (
        steps(
            module.zeros(SMALL // 4, dtype=module.float32),
            module.zeros(SMALL // 4, dtype=module.float32),
        )
        for module in (torch, np)
    )
    return {name: in_turns(arrays[name], tensors[name]) for name in tensors}


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        job = functools.partial(time_backend, Path(folder))
        launches = [tnt.spawn(job, 2, timeout=900)[0] for _ in range(LAUNCHES)]

    def cell(figure: Callable[..., float], name: str, size: int) -> str:
        """For the blocking call, and then for that with `async_op`."""
        keys = [key for key in launches[0] if key[:2] == (name, size)]
        medians = (statistics.median(figure(*each[key]) for each in launches) for key in keys)
        return ", ".join(f"{median:.{median < 20:d}f}" for median in medians)

    print("| | 64 B: µs | µs over nothing | ratio to Gloo | 4 MiB: µs | ratio to Gloo |")
    print("|---|---|---|---|---|---|")
    micros, ratio = (lambda ours, *_: ours * 1e6), (lambda ours, gloo, _: gloo / ours)
    for name in dict.fromkeys(name for name, *_ in launches[0]):
        excess = cell(lambda ours, _, idle: (ours - idle) * 1e6, name, SMALL)
        cells = [cell(each, name, size) for size in (SMALL, LARGE) for each in (micros, ratio)]
        print(f"| `{name}` | {' | '.join([cells[0], excess, *cells[1:]])} |")
    print()
    table(tnt.spawn, time_own_calls, "NumPy", "PyTorch")


if __name__ == "__main__":
    main()
