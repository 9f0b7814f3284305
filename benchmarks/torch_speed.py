"""The PyTorch backend beside Gloo, on 2 ranks of one host.

Both backends run in the same processes and take turns. Each rank computes with one thread.
`torch_calls.py` times the backend's other calls, and tntcomm's own on tensors.
"""

import functools
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from turns import Step, in_turns, table

import tntcomm as tnt

SIZES = (8, 128, 2 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
OWN_CALLS = "allreduce", "allgather"
MLP_WIDTH, MLP_LAYERS, BATCH = 1024, 4, 8
MODEL_WIDTH, MODEL_LAYERS, HEADS, CONTEXT = 256, 6, 8, 64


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


def with_gradient(group: Any, name: str, size: int, is_compiled: bool) -> Step:
    """This is tntcomm's own function, beside PyTorch's functional collective on Gloo."""
    import torch
    from torch.distributed import _functional_collectives as functional

    ours, gloos = {
        "allreduce": (tnt.allreduce, lambda x: functional.all_reduce(x, "sum", group)),
        "allgather": (tnt.allgather, lambda x: functional.all_gather_single(x, 0, group)),
    }[name]
    call: Any = ours if group is torch.distributed.group.WORLD else gloos

    def loss(x: Any) -> Any:
        return call(x).sum()

    torch.compiler.reset()
    function = torch.compile(loss, fullgraph=True) if is_compiled else loss
    x = torch.ones(size // 4, requires_grad=True)
    assert torch.autograd.grad(function(x), x)[0].unique() == 2
    return lambda: torch.autograd.grad(function(x), x)


def _torch_cases() -> Iterator[tuple[str, Callable[[Any], Step]]]:
    for size in SIZES:
        yield f"all_reduce of {size:,} B", functools.partial(all_reduce, size=size)
    yield "DDP step", ddp_step
    yield "decoded token", decoded_token
    for name, size, is_compiled in itertools.product(OWN_CALLS, (64, 4 << 20), (False, True)):
        title = f"{name} of {size:,} B and its gradient{', compiled' * is_compiled}"
        yield title, functools.partial(with_gradient, name=name, size=size, is_compiled=is_compiled)


def time_torch(folder: Path) -> dict[str, list[float]]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    store = folder / str(tnt.broadcast(os.getpid()))
    assert tnt.torch
    dist.init_process_group("tntcomm", store.as_uri(), rank=tnt.get_rank(), world_size=2)
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    times = {name: in_turns(*map(case, groups)) for name, case in _torch_cases()}
    dist.destroy_process_group()
    return times


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        on_ranks = functools.partial(time_torch, Path(folder))
        ratios = list(table(tnt.spawn, on_ranks, "tntcomm", "Gloo").values())[: len(SIZES)]
    print(f"all_reduce, geometric mean: {statistics.geometric_mean(ratios):.3g}")


if __name__ == "__main__":
    main()
