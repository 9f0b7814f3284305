"""Training that survives preemption. On a signal to any rank, all stop at one step and save.

Run again, it resumes, and ends with the very bits of a run that was never stopped.
`preemptible.sbatch` submits it to SLURM.
"""

import argparse
import hashlib
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

import tntcomm as tnt

FEATURES, BATCH, RATE, MOMENTUM = 100, 32, 0.01, 0.9
TRUTH = np.linspace(-1, 1, FEATURES)
STOP_SIGNALS = signal.SIGUSR1, signal.SIGTERM
STOPPED = 75  # the exit status that asks to be run again

State = dict[str, Any]


def load(path: Path) -> State:
    if not path.exists():
        return {"version": 1, "step": 0, "weights": 0 * TRUTH, "velocity": 0 * TRUTH}
    with np.load(path) as saved:
        return dict(saved)


def save(path: Path, state: State) -> None:
    """A kill in mid-write leaves the older file whole."""
    draft = path.with_suffix(".draft.npz")
    np.savez(draft, **state)
    draft.replace(path)


def gradient(state: State) -> Any:
    """The data follows from the step and the rank, so there is no generator's state to save."""
    random = np.random.default_rng([int(state["step"]), tnt.get_rank()])
    x = random.normal(size=(BATCH, FEATURES))
    return x.T @ (x @ (state["weights"] - TRUTH) + random.normal(size=BATCH)) / BATCH


def main(path: Path, steps: int, pause: float) -> int:
    told_to_stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: told_to_stop.set())

    state = tnt.broadcast(load(path) if tnt.is_master_rank() else None)
    if tnt.is_master_rank():
        print(f"starting at step {state['step']}", flush=True)
    votes = 0.0
    while state["step"] < steps and not votes:
        time.sleep(pause)
        # The vote travels with the gradient. "ordered" gives the same bits on any other hosts.
        own = gradient(state), float(told_to_stop.is_set())
        mean, votes = tnt.allreduce(own, "mean", algorithm="ordered")
        state["velocity"] = MOMENTUM * state["velocity"] - RATE * mean
        state["weights"] = state["weights"] + state["velocity"]
        state["step"] = state["step"] + 1

    # Python drops its handlers as it exits, and another host's signal may come that late.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    tnt.assert_identical(state)
    if tnt.is_master_rank():
        save(path, state)
        digest = hashlib.sha256(state["weights"].tobytes()).hexdigest()[:16]
        print(f"saved at step {state['step']}; the weights' digest is {digest}", flush=True)
    tnt.barrier()  # a rank that exits as a failure ends the job
    return STOPPED if state["step"] < steps else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the checkpoint, such as run.npz")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--pause", type=float, default=0.01, help="seconds; stands for real work")
    sys.exit(main(**vars(parser.parse_args())))
