"""Training that goes on when ranks are lost, and ends with the result of one process.

    tntcomm run --survive -n 4 examples/surviving.py --kill 0:50 --kill 2:120

Without `--kill`, raise `--steps` and kill or stop some of the printed processes yourself.
"""

import argparse
import os
import signal
from typing import Any

import numpy as np

import tntcomm as tnt

random = np.random.default_rng(0)
X = random.normal(size=(6000, 20))
Y = X @ random.normal(size=20) + random.normal(size=6000) > 0


def gradient(weights: Any, step: int, rank: int, size: int) -> Any:
    """A step's batch is the same on any number of ranks, and each takes its part of it."""
    rows = np.random.default_rng(step).choice(len(X), 600)[rank::size]
    return X[rows].T @ (1 / (1 + np.exp(-X[rows] @ weights)) - Y[rows]) / 600


def train(steps: int, kills: list[str]) -> tuple[Any, tnt.Group]:
    group = tnt.Group()
    group.timeout = 10  # for a rank that stalls; one that dies is noticed at once
    saved = {0: np.zeros(20)}  # the weights after so many steps
    while True:
        try:
            # A failed allreduce may have completed on some ranks, so they can be one step apart.
            step = int(tnt.allreduce(max(saved), "min", group=group))
            saved = {step: saved[step]}
            while step < steps:
                if f"{tnt.get_rank()}:{step}" in kills:
                    os.kill(os.getpid(), signal.SIGKILL)
                weights = saved[step]
                total = tnt.allreduce(gradient(weights, step, group.rank, group.size), group=group)
                saved, step = {step: weights, step + 1: weights - total}, step + 1
            tnt.barrier(group=group)  # so no rank ends while another may have to repeat a step
            return saved[steps], group
        except (tnt.PeerLostError, tnt.CommTimeoutError):
            group = group.shrink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--kill", action="append", default=[], metavar="RANK:STEP")
    arguments = parser.parse_args()
    print(f"rank {tnt.get_rank()} is process {os.getpid()}")
    weights, group = train(arguments.steps, arguments.kill)
    if group.rank == 0:
        serial = np.zeros(20)
        for step in range(arguments.steps):
            serial -= gradient(serial, step, 0, 1)
        np.testing.assert_allclose(weights, serial, rtol=1e-9)
        print(f"ranks {list(group.ranks)} ended with the weights of one process")


if __name__ == "__main__":
    main()
