"""k-means on several ranks, checked against one process.

Run it with `tntcomm run -n 2 examples/kmeans.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tntcomm as tnt

POINTS, DIMENSIONS, CLUSTERS, STEPS = 200_000, 16, 8, 15

Matrix = NDArray[np.float64]


def make_points() -> Matrix:
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLUSTERS, DIMENSIONS))
    return centres[random.integers(CLUSTERS, size=POINTS)] + random.normal(
        size=(POINTS, DIMENSIONS)
    )


def tally(points: Matrix, centres: Matrix) -> dict[str, Any]:
    """Assign each point to its nearest centre, and sum up each cluster."""
    distances = (centres**2).sum(axis=1) - 2 * points @ centres.T
    members = np.eye(CLUSTERS)[distances.argmin(axis=1)]
    return {
        "sums": members.T @ points,
        "counts": members.sum(axis=0),
        "error": float(distances.min(axis=1).sum() + (points**2).sum()),
    }


def kmeans(points: Matrix, centres: Matrix, combine: Callable[[Any], Any]) -> tuple[Matrix, float]:
    for _ in range(STEPS):
        total = combine(tally(points, centres))
        centres = total["sums"] / total["counts"][:, None]
    return centres, total["error"] / POINTS


def main() -> None:
    points = make_points()
    shard = np.array_split(points, tnt.get_size())[tnt.get_rank()]

    start = tnt.broadcast(shard[:CLUSTERS] if tnt.is_master_rank() else None)
    plan = tnt.TensorAllreducer(tally(shard, start))
    centres, error = kmeans(shard, start, combine=plan.allreduce)
    shard_sizes = tnt.allgather(len(shard))

    if tnt.is_master_rank():
        serial_centres, serial_error = kmeans(points, start, combine=lambda total: total)
        np.testing.assert_allclose(centres, serial_centres, atol=1e-9)
        print(f"points on each rank: {shard_sizes.tolist()}")
        print(f"mean squared error: {error:.6f}; in one process: {serial_error:.6f}")
        print(f"the centres match to {np.abs(centres - serial_centres).max():.0e}")


if __name__ == "__main__":
    main()
