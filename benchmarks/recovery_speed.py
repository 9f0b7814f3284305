"""How long it takes on one host from a rank's death to the survivors' next result."""

import argparse
import logging
import os
import signal
import statistics
import time

import numpy as np

import tntcomm as tnt

JOBS = 20


def recover(length: int, victim: int) -> float:
    """The victim dies in mid-loop, at a time that all know. The clock is the same on one host."""
    group, x = tnt.Group(), np.ones(length)
    dies_at = tnt.broadcast(time.monotonic() + 0.2)
    if group.rank == victim:
        signal.setitimer(signal.ITIMER_REAL, dies_at - time.monotonic())  # SIGALRM kills at once
    try:
        while True:
            tnt.allreduce(x)
    except tnt.PeerLostError:
        survivors = group.shrink()
    assert tnt.allreduce(x, group=survivors)[0] == group.size - 1
    return float(time.monotonic() - dies_at)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.getLogger("tntcomm").setLevel(logging.ERROR)
    os.environ["TNTCOMM_LOG_LEVEL"] = "error"
    print("| ranks | bytes | median, ms | worst, ms |\n|---|---|---|---|")
    for ranks, length in [(2, 1), (4, 1), (4, 1 << 17), (8, 1), (8, 1 << 17)]:
        times = []
        for job in range(JOBS):
            results = tnt.spawn(
                recover, ranks, args=(length, job % ranks), timeout=60, survive=True
            )
            del results[job % ranks]
            times.append(1e3 * max(results))
        print(f"| {ranks} | {8 * length:,} | {statistics.median(times):.0f} | {max(times):.0f} |")


if __name__ == "__main__":
    main()
