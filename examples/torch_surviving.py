"""DDP that goes on after a rank is lost, and ends with the weights that one process would.

tntcomm run --survive -n 3 examples/torch_surviving.py --kill 0
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import tntcomm as tnt
import tntcomm.torch

STEPS, KILL_STEP = 60, 25


def train(saved: list[Any], victims: list[int]) -> nn.Module:
    """`saved` holds this rank's last step, with the state of the model and the optimizer."""
    torch.manual_seed(0)
    x = torch.randn(240, 4, dtype=torch.float64)
    layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.05, momentum=0.9)
    dist.broadcast_object_list(saved)  # the survivors may be a step apart
    first = 0
    if saved[0]:
        first, weights, momenta = saved[0]
        layers.load_state_dict(weights)
        optimizer.load_state_dict(momenta)
    model = nn.parallel.DistributedDataParallel(layers)
    own = x[dist.get_rank() :: dist.get_world_size()]  # the whole batch stays the same
    for step in range(first, STEPS):
        if tnt.get_rank() in victims and step == KILL_STEP + victims.index(tnt.get_rank()):
            os.kill(os.getpid(), 9)
        errors = model(own) - own.sin().sum(dim=1, keepdim=True)
        optimizer.zero_grad()
        (errors.square().sum() * dist.get_world_size() / len(x)).backward()  # DDP takes the mean
        optimizer.step()
        saved[0] = step + 1, layers.state_dict(), optimizer.state_dict()
    dist.barrier()  # so that no rank ends while another has a step to repeat
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill", type=int, nargs="+", default=[], metavar="RANK")
    victims = parser.parse_args().kill
    # PyTorch's usual store lives in rank 0, and would be lost with it.
    place = {"rank": tnt.get_rank(), "world_size": tnt.get_size(), "store": dist.HashStore()}
    dist.init_process_group("tntcomm", **place)
    survivors, saved = tnt.Group(), [None]
    members = survivors.ranks  # of PyTorch's group
    while True:
        try:
            if lost := [rank for rank, each in enumerate(members) if each not in survivors.ranks]:
                dist.shrink_group(lost, shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
                members = survivors.ranks
            layers = train(saved, victims)
            break
        except RuntimeError:  # which is how DDP reports any error of a backend
            count, survivors = survivors.size, survivors.shrink()  # they agree on who is left
            if survivors.size == count:
                raise
    if dist.get_rank() == 0:
        total = sum(parameter.detach().abs().sum() for parameter in layers.parameters())
        print(f"ranks {members} end with weights of {total:.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
