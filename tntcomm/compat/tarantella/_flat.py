"""Collectives on a flat array of a fixed length and dtype."""

import operator
from typing import Any

import numpy as np

import tntcomm as tnt
from tntcomm.compat._support import checking
from tntcomm.compat.tarantella._plans import Waiting

_ALGORITHMS = {
    None: "auto",
    "linear": "ring",
    "sendtoall": "auto",
    "recursivedoubling": "recursive_doubling",
}


def _algorithm(name: str | None) -> str:
    return _ALGORITHMS.get(name) or str(name)


class _Flat(Waiting):
    _plan: tnt.TensorAllreducer | tnt.TensorBroadcaster | tnt.TensorAllgatherer

    def __init__(self, collective: str, group: tnt.Group, nelems: int, dtype: Any) -> None:
        if operator.index(nelems) < 0:
            raise ValueError(f"nelems must be 0 or more, not {nelems}")
        self._collective, self._group = collective, group
        self._example = np.empty(nelems, np.float64 if dtype is None else dtype)

    def _flattened(self, data: Any) -> np.ndarray[Any, Any]:
        if data is None:
            raise TypeError("data must be an array, a list or a number, not None")
        given, length, dtype = np.ravel(data), self._example.size, self._example.dtype
        if given.size != length:
            raise ValueError(f"data has {given.size} elements, but nelems is {length}")
        with np.errstate(invalid="ignore"):
            flat = given.astype(dtype)
        if dtype.kind in "biu" and not np.array_equal(flat, given):
            raise ValueError(f"data has values that dtype {dtype} cannot hold")
        return flat

    def _start_with(self, data: Any) -> tnt.Request:
        with checking(self._collective, self._group):
            flat = self._flattened(data)
        return self._plan.start(flat)

    def start(self, data: Any = None) -> None:
        """Start the collective on a copy of an array, a list or a number."""
        self._start(self._start_with, data)


class Allreduce(_Flat):
    """Reduces `nelems` elements of `dtype`, which is float64 by default."""

    def __init__(
        self,
        group: tnt.Group,
        nelems: int,
        op: str,
        *,
        algorithm: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("allreduce", group, nelems, dtype)
        self._plan = tnt.TensorAllreducer(
            self._example, group, op=op, algorithm=_algorithm(algorithm)
        )


class Broadcast(_Flat):
    """Broadcasts `nelems` elements from `root`, a rank in the group. Only it need pass data."""

    def __init__(
        self,
        group: tnt.Group,
        nelems: int,
        root: int,
        *,
        algorithm: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__("broadcast", group, nelems, dtype)
        self._plan = tnt.TensorBroadcaster(
            self._example, root, group, algorithm=_algorithm(algorithm)
        )
        self._root = root

    def _flattened(self, data: Any) -> np.ndarray[Any, Any]:
        is_root = (self._group or tnt.Group()).rank == self._root
        return super()._flattened(data) if is_root else self._example


class Allgatherv(_Flat):
    """Joins the ranks' elements in rank order. `nelems` is this rank's count."""

    def __init__(
        self, group: tnt.Group, nelems: int, *, algorithm: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__("allgather", group, nelems, dtype)
        self._plan = tnt.TensorAllgatherer(self._example, group, algorithm=_algorithm(algorithm))
