"""The PyTorch backend beside Gloo, and the cost of a traced call in JAX, on 2 ranks of one host.

Both backends run in the same processes and take turns. Each rank computes with one thread.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tntcomm as tnt

LAUNCHES, ROUNDS, ROUND_SECONDS = 3, 7, 0.1
SIZES = (8, 128, 2 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
MLP_WIDTH, MLP_LAYERS, BATCH = 1024, 4, 8
MODEL_WIDTH, MODEL_LAYERS, HEADS, CONTEXT = 256, 6, 8, 64

Step = Callable[[], object]


def all_reduce(group: Any, size: int) -> Step:
    """The input is written anew for each call, as a real one is. That is timed on both sides."""
    import torch

    x = torch.empty(size // 4)

    def step() -> None:
        torch.distributed.all_reduce(x.fill_(1), group=group)

    step()
    assert x.min() == x.max() == 2
    return step


def ddp_step(group: Any) -> Step:
    import torch
    from torch import nn

    layers = [(nn.Linear(MLP_WIDTH, MLP_WIDTH), nn.ReLU()) for _ in range(MLP_LAYERS)]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*sum(layers, ())), process_group=group
    )
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(BATCH, MLP_WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def decoded_token(group: Any) -> Step:
    """Each rank has half of the heads and of the MLP, so a layer ends with two allreduces."""
    import torch
    from torch.nn import functional

    width, half, heads = MODEL_WIDTH, MODEL_WIDTH // 2, HEADS // 2
    shapes = (3 * half, width), (width, half), (4 * half, width), (width, 4 * half)
    layers = [[torch.randn(shape) / width for shape in shapes] for _ in range(MODEL_LAYERS)]
    caches = torch.randn(MODEL_LAYERS, 2, heads, CONTEXT, half // heads)

    def summed(x: Any) -> Any:
        torch.distributed.all_reduce(x, group=group)
        return x

    def step() -> None:
        x = torch.ones(1, width)
        for (qkv, joining, up, down), cache in zip(layers, caches, strict=True):
            parts = functional.linear(functional.layer_norm(x, [width]), qkv).view(3, heads, 1, -1)
            cache[:, :, -1:] = parts[1:]
            attended = functional.scaled_dot_product_attention(parts[0], *cache).view(1, half)
            x = x + summed(functional.linear(attended, joining))
            hidden = functional.gelu(functional.linear(functional.layer_norm(x, [width]), up))
            x = x + summed(functional.linear(hidden, down))

    return functools.partial(torch.inference_mode()(step))


def _seconds(step: Step, calls: int) -> float:
    tnt.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    return float(tnt.allreduce(time.perf_counter() - began, "max")) / calls


def _in_turns(*steps: Step) -> list[float]:
    counts = [max(3, int(ROUND_SECONDS / min(_seconds(step, 3) for _ in "ab"))) for step in steps]
    rounds = [list(map(_seconds, steps, counts)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _torch_cases() -> Iterator[tuple[str, Callable[[Any], Step]]]:
    for size in SIZES:
        yield f"all_reduce of {size:,} B", functools.partial(all_reduce, size=size)
    yield "DDP step", ddp_step
    yield "decoded token", decoded_token


def time_torch(folder: Path) -> dict[str, list[float]]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    store = folder / str(tnt.broadcast(os.getpid()))
    assert tnt.torch
    dist.init_process_group("tntcomm", store.as_uri(), rank=tnt.get_rank(), world_size=2)
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    times = {name: _in_turns(*map(case, groups)) for name, case in _torch_cases()}
    dist.destroy_process_group()
    return times


def time_jax() -> dict[str, list[float]]:
    import jax

    def case(leaves: int) -> list[float]:
        x, traced = [jax.numpy.ones(64) for _ in range(leaves)], jax.jit(tnt.allreduce)
        return _in_turns(lambda: jax.block_until_ready(traced(x)), lambda: tnt.allreduce(x))

    return {f"a list of {leaves}": case(leaves) for leaves in (1, 100)}


def _table(function: Callable[[], dict[str, list[float]]], *sides: str) -> dict[str, float]:
    launches = [tnt.spawn(function, 2, timeout=900)[0] for _ in range(LAUNCHES)]
    print(f"| | {sides[0]}, µs | {sides[1]}, µs | ratio (least and most) |\n|---|---|---|---|")
    medians = {}
    for name in launches[0]:
        firsts, seconds = zip(*(launch[name] for launch in launches), strict=True)
        ratios = [second / first for first, second in zip(firsts, seconds, strict=True)]
        medians[name] = statistics.median(ratios)
        times = " | ".join(f"{statistics.median(side) * 1e6:,.0f}" for side in (firsts, seconds))
        print(f"| {name} | {times} | {medians[name]:.3g} ({min(ratios):.3g}-{max(ratios):.3g}) |")
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if parser.parse_args().framework == "jax":
        _table(time_jax, "inside jit", "outside")
        return
    with tempfile.TemporaryDirectory() as folder:
        on_ranks = functools.partial(time_torch, Path(folder))
        ratios = list(_table(on_ranks, "tntcomm", "Gloo").values())[: len(SIZES)]
    print(f"all_reduce, geometric mean: {statistics.geometric_mean(ratios):.3g}")


if __name__ == "__main__":
    main()
