"""Steady heat in a plate by Jacobi iteration. Each rank has a band of rows, and trades its edges.

Run it with `tntcomm run -n 3 examples/heat.py`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import tntcomm as tnt

ROWS, COLUMNS, TOLERANCE = 50, 40, 1e-3

Plate = NDArray[np.float64]


def cold_plate(rows: int, *, is_top: bool) -> Plate:
    """With a frame of one cell: the plate's border, or a halo that copies a neighbour's edge."""
    plate = np.zeros((rows + 2, COLUMNS + 2))
    plate[0] = 100 * is_top
    return plate


def relax(plate: Plate, exchange: Callable[[Plate, float], float]) -> int:
    sweeps, change = 0, np.inf
    while change > TOLERANCE:
        new = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
        own_change = np.abs(new - plate[1:-1, 1:-1]).max()
        plate[1:-1, 1:-1] = new
        sweeps, change = sweeps + 1, exchange(plate, own_change)
    return sweeps


def with_neighbours(band: Plate, change: float) -> float:
    rank = tnt.get_rank()
    above = rank - 1 if rank > 0 else None
    below = rank + 1 if rank + 1 < tnt.get_size() else None
    tnt.sendrecv(band[1], dest=above, source=below, out=band[-1])
    tnt.sendrecv(band[-2], dest=below, source=above, out=band[0])
    return float(tnt.allreduce(change, "max"))


def main() -> None:
    rows = len(np.array_split(np.arange(ROWS), tnt.get_size())[tnt.get_rank()])
    band = cold_plate(rows, is_top=tnt.is_master_rank())
    sweeps = relax(band, with_neighbours)
    whole = tnt.gather(band[1:-1])

    if tnt.is_master_rank():
        serial = cold_plate(ROWS, is_top=True)
        relax(serial, lambda _, change: change)
        np.testing.assert_array_equal(whole, serial[1:-1])
        print(f"{sweeps} sweeps; the plate matches one process's bit for bit")


if __name__ == "__main__":
    main()
