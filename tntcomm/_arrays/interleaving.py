"""Finds out whether views whose ranges of addresses overlap, as columns do, share an element."""

import itertools
import math
from typing import Any

import numpy as np

View = np.ndarray[Any, Any]

_ELEMENTS_FOR_A_COMPARISON = 256  # marking this many takes about as long as comparing two views
_FEW_VIEWS = 4


def axes(view: View) -> tuple[tuple[int, int], ...]:
    """Return the length and the stride of each axis whose stride matters."""
    return tuple(axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] > 1)


def _first_to_meet_an_earlier(views: list[View], offsets: list[int], extent: int) -> int | None:
    """Mark each view's elements on a map of the memory. The views themselves may be on a GPU."""
    strides = [stride for view in views for _, stride in axes(view)]
    unit = math.gcd(*offsets, *strides, *(view.itemsize for view in views))
    taken = np.zeros(extent // unit, bool)
    for index, (view, offset) in enumerate(zip(views, offsets, strict=True)):
        shape, steps = zip(*axes(view), (view.itemsize // unit, unit), strict=True)
        own: View = np.ndarray(shape, bool, taken, offset // unit, [step // unit for step in steps])
        if own.any():
            return index
        own[...] = True
    return None


def find_sharers(views: list[View], offsets: list[int], extent: int) -> tuple[int, int] | None:
    """Return the indices of two views that share memory, in time linear in their elements.

    All lie in a block of `extent` bytes, with their first elements at `offsets`.
    """
    count, elements = len(views), sum(view.size for view in views)
    pairs: Any = itertools.combinations(range(count), 2)
    if count > _FEW_VIEWS and count * count * _ELEMENTS_FOR_A_COMPARISON > elements:
        later = _first_to_meet_an_earlier(views, offsets, extent)
        pairs = () if later is None else ((earlier, later) for earlier in range(later))
    return next((pair for pair in pairs if np.shares_memory(views[pair[0]], views[pair[1]])), None)
