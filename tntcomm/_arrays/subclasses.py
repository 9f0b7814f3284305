"""Refuses values that mean more than the data that travels, such as arrays with units."""

import collections
import enum
import functools
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

# These only say where the elements lie, or how to name their fields.
_PLAIN_CLASSES = (np.ndarray, np.memmap, np.recarray, int, float, complex, object)
_DEEPEST = 4  # an attribute may lead back to its owner
_MEMMAPS_ATTRIBUTES = {"_mmap", "filename", "offset", "mode"}
_OPERATORS = ["__array_ufunc__", "__array_function__", "__add__", "__mul__", "__eq__", "__lt__"]


def _is_cached(value: Any, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), functools.cached_property)


def attributes(value: Any) -> dict[str, Any]:
    """Return those in the instance's own dict and slots, but for cached properties."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    found = {**(in_dict or {}), **(in_slots or {})}
    return {name: held for name, held in found.items() if not _is_cached(value, str(name))}


def drop_caches(value: Any) -> None:
    for name in [name for name in getattr(value, "__dict__", ()) if _is_cached(value, str(name))]:
        del value.__dict__[name]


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
    own = attributes(value).keys() - (_MEMMAPS_ATTRIBUTES if isinstance(value, np.memmap) else ())
    if addition := _addition_of(cls) or (own and f"attribute {min(own)}"):
        plain = "the plain number" if isinstance(value, numbers.Number) else "asarray() of it"
        raise TypeError(
            f"is a {cls.__name__}, whose {addition} would be ignored, as only numbers travel; "
            f"pass {plain}, in the same unit on all ranks, or move it with broadcast_object or "
            "allgather_object"
        )


def _holds_data(held: Any, depth: int = 0) -> bool:
    if isinstance(held, dict | list | tuple | set | collections.deque) and depth < _DEEPEST:
        items = held.values() if isinstance(held, dict) else held
        return any(_holds_data(item, depth + 1) for item in items)
    is_number = isinstance(held, numbers.Number) and not isinstance(held, bool | enum.Enum)
    return is_number or hasattr(type(held), "shape")


def _holds_entries(value: Any, name: str, held: Any) -> bool:
    """A dict may mirror an entry in an attribute, or keep them all in one."""
    if not isinstance(value, dict):
        return False
    if isinstance(held, dict) and issubclass(type(value), dict) and not dict.__len__(value):
        return held.keys() == set(value)
    return name in value and value[name] is held


def check_container(value: Any, fields: Collection[str] = ()) -> None:
    """Data in a public attribute would keep its old value, unless that mirrors an entry."""
    for name, held in attributes(value).items():
        if not (
            _holds_entries(value, name, held) or name in fields or str(name).startswith("_")
        ) and _holds_data(held):
            raise TypeError(
                f"is a {type(value).__name__} whose attribute {name} is none of its entries, and "
                "would keep this rank's old value; make it an entry or a property"
            )
