"""Refuses leaves that mean more than the data that travels, such as arrays with units."""

import enum
import functools
import numbers
from typing import Any

import numpy as np

from tntcomm._arrays import attributes

# These only say where the elements lie, or how to name their fields.
_PLAIN_CLASSES = (np.ndarray, np.memmap, np.recarray, int, float, complex, object)
_MEMMAPS_ATTRIBUTES = {"_mmap", "filename", "offset", "mode"}
_OPERATORS = ["__array_ufunc__", "__array_function__", "__add__", "__mul__", "__eq__", "__lt__"]


def _is_plain(cls: type) -> bool:
    library = cls.__module__.partition(".")[0]
    is_scalar = library == "numpy" and issubclass(cls, np.generic)
    return cls in _PLAIN_CLASSES or is_scalar or library == "cupy"


@functools.lru_cache(maxsize=256)
def _addition_of(cls: type) -> str | None:
    for base in cls.__mro__:
        for name, member in () if _is_plain(base) else vars(base).items():
            if name in _OPERATORS:
                return "own arithmetic"
            if not (name.startswith("_") or callable(member) or hasattr(member, "__get__")):
                return f"attribute {name}"
    return None


def check_leaf(value: Any) -> None:
    """For a subclass of an array or of a number. The error reads on from the leaf's name."""
    cls: type = type(value)
    if hasattr(cls, "mask") and hasattr(cls, "filled"):  # not only NumPy's own
        raise TypeError(
            "is a masked array, whose mask would be lost; pass its filled() and its mask apart"
        )
    if isinstance(value, enum.Enum):  # its members equal their numbers
        return
    own = attributes.of(value).keys() - (
        _MEMMAPS_ATTRIBUTES if isinstance(value, np.memmap) else ()
    )
    if addition := _addition_of(cls) or (own and f"attribute {min(own)}"):
        plain = "the plain number" if isinstance(value, numbers.Number) else "asarray() of it"
        raise TypeError(
            f"is a {cls.__name__}, whose {addition} would be ignored, as only numbers travel; "
            f"pass {plain}, in the same unit on all ranks, or move it with broadcast_object or "
            "allgather_object"
        )
