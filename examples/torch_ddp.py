"""An ordinary DDP script. Only the import of `tntcomm.torch` and the backend's name are ours.

tntcomm run -n 2 examples/torch_ddp.py
torchrun --nproc-per-node 2 examples/torch_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import tntcomm.torch  # noqa: F401


def main() -> None:
    dist.init_process_group("tntcomm")
    torch.manual_seed(0)
    x = torch.randn(240, 4)[dist.get_rank() :: dist.get_world_size()]
    layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(201):
        loss = nn.functional.mse_loss(model(x), x.sin().sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
