"""An instance's own attributes, which do not travel and so must not hold stale data."""

import collections
import enum
import functools
import numbers
from collections.abc import Collection
from typing import Any

_DEEPEST = 4  # an attribute may lead back to its owner


def _is_cached(value: Any, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), functools.cached_property)


def of(value: Any) -> dict[str, Any]:
    """Return those in the instance's own dict and slots, but for cached properties."""
    state: Any = object.__getstate__(value)
    if state is None:
        return {}
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    found = {**(in_dict or {}), **(in_slots or {})}
    return {name: held for name, held in found.items() if not _is_cached(value, str(name))}


def drop_caches(value: Any) -> None:
    for name in [name for name in getattr(value, "__dict__", ()) if _is_cached(value, str(name))]:
        del value.__dict__[name]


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
    for name, held in of(value).items():
        if not (
            _holds_entries(value, name, held) or name in fields or str(name).startswith("_")
        ) and _holds_data(held):
            raise TypeError(
                f"is a {type(value).__name__} whose attribute {name} is none of its entries, and "
                "would keep this rank's old value; make it an entry or a property"
            )
