"""Checks how an alltoall or a scatter is asked to cut its value."""

import operator
from typing import Any

import numpy as np

from tntcomm._arrays import gpu


def unequal(leaf: str, rows: int, first_leaf: str, first_rows: int) -> str:
    return (
        f"{leaf} has {rows} rows, but {first_leaf} has {first_rows}; the leaves must have "
        "equally many, as there is one count for each rank"
    )


def check_splits(splits: Any, size: int, rows: int | None) -> np.ndarray[Any, Any]:
    """Return them as a fresh array of int64. `rows` is None for a value without leaves."""
    try:
        counts = [
            operator.index(count) for count in (splits.get() if gpu.is_cupy(splits) else splits)
        ]
    except TypeError:
        raise TypeError(f"splits must be a sequence of integers, not {splits!r}") from None
    if len(counts) != size:
        raise ValueError(f"splits must have a count for each of {size} ranks, not {len(counts)}")
    if not all(0 <= count < 1 << 63 for count in counts):
        raise ValueError(f"splits must be counts of rows, not {counts}")
    if rows is not None and sum(counts) != rows:
        raise ValueError(f"splits add up to {sum(counts)}, but x has {rows} rows")
    return np.array(counts, np.int64)
