"""Puts results into a subclass of dict, list or tuple, which may not be built as its base is."""

import copy
import operator
from typing import Any

from tntcomm._arrays import attributes


def _copy(container: Any) -> Any:
    cls = type(container)
    keeps_entries_apart = issubclass(cls, dict) and dict.__len__(container) != len(container)
    copied = copy.copy(container)
    if copied is container or (keeps_entries_apart and not hasattr(cls, "__copy__")):
        raise TypeError("its copies share their entries")
    if getattr(container, "__dict__", None) is container:  # its entries double as its attributes
        copied.__dict__ = copied
    return copied


def _new_tuple(container: Any, items: list[Any]) -> Any:
    rebuilt = container._make(items) if hasattr(container, "_fields") else type(container)(items)
    if len(rebuilt) != len(items) or any(item is items for item in rebuilt):
        raise TypeError("its constructor does not take the items as tuple() does")
    for name, held in attributes.of(container).items():
        if not name.startswith("_"):  # the constructor has been given only the items
            object.__setattr__(rebuilt, name, held)
    return rebuilt


def rebuild(container: Any, keys: list[Any] | None, items: list[Any], in_place: bool) -> Any:
    """Return the container, or a new one like it, holding `items`. `keys` are a dict's."""
    held = container if keys is None else (container[key] for key in keys)
    if in_place:
        attributes.drop_caches(container)
        if len(container) == len(items) and all(map(operator.is_, held, items)):
            return container
    if isinstance(container, tuple):
        return _new_tuple(container, items)
    if not in_place:  # one that is neither is a proxy that poses as a dict
        container = _copy(container) if isinstance(container, dict | list) else dict(container)
        attributes.drop_caches(container)
    if keys is None:
        container[:] = items
        return container
    mirrors = getattr(container, "__dict__", {})
    for key, item in zip(keys, items, strict=True):
        if key in mirrors and mirrors[key] is container[key]:
            mirrors[key] = item
        container[key] = item
    return container
