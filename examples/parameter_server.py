"""A parameter server. Rank 0 holds the weights, and serves whichever worker is ready first.

Run it with `tntcomm run -n 3 examples/parameter_server.py`.
"""

import sys

import numpy as np

import tntcomm as tnt

SERVER, FEATURES, BATCH, STEPS, RATE = 0, 20, 64, 300, 0.02
TRUTH = np.linspace(-1, 1, FEATURES)


def serve() -> None:
    weights, workers = np.zeros(FEATURES), tnt.get_size() - 1
    while workers:
        gradient, worker = tnt.recv_any()
        if gradient is None:
            workers -= 1
        else:
            weights -= RATE * gradient
            tnt.send(weights, worker)
    print(f"largest error of a weight: {np.abs(weights - TRUTH).max():.4f}")


def work() -> None:
    random, weights = np.random.default_rng(tnt.get_rank()), np.zeros(FEATURES)
    for _ in range(STEPS):
        x = random.normal(size=(BATCH, FEATURES))
        y = x @ TRUTH + random.normal(scale=0.1, size=BATCH)
        tnt.sendrecv(x.T @ (x @ weights - y) / BATCH, SERVER, SERVER, out=weights)
    tnt.send(None, SERVER)


if __name__ == "__main__":
    if tnt.get_size() < 2:
        sys.exit("this needs a server and at least one worker: tntcomm run -n 3 ...")
    (serve if tnt.get_rank() == SERVER else work)()
