"""Sums up an array's bits, whatever its strides and byte order, and without its padding."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

_X87_MANTISSA_BITS, _X87_BYTES = 63, 10


def bits(array: np.ndarray[Any, Any]) -> Iterator[np.ndarray[Any, Any]]:
    for name in array.dtype.names or ():
        yield from bits(array[name])
    if array.dtype.names or not array.nbytes:
        return
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    raw = np.ascontiguousarray(array, native).reshape(-1).view(np.uint8)
    if array.dtype.char in "gG" and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS:
        raw = raw.reshape(-1, np.longdouble().itemsize)[:, :_X87_BYTES].copy()
    yield raw


def digest(array: np.ndarray[Any, Any]) -> int:
    """Return a signed 64-bit number."""
    hashed = hashlib.sha256()
    for raw in bits(array):
        hashed.update(raw.data)
    return int.from_bytes(hashed.digest()[:8], signed=True)
