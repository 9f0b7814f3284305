"""Containers other than dicts, lists and tuples: dataclasses, and classes that a library registers.

Such a *node* has children, which travel, and may have static data, which ranks only compare.
A *staying* leaf, such as a function in a library's node, is treated as a node without children.
"""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from tntcomm._arrays import attributes, kinds, literals
from tntcomm._arrays.kinds import DATACLASS, NO_MAKER, STAYS, Node


def _set_fields(instance: Any, names: list[str], values: list[Any]) -> Any:
    """No `__init__` runs, as it might change the values once more."""
    attributes.drop_caches(instance)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def _field_names(dataclass: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(dataclass)]


def _of_dataclass(value: Any) -> Node:
    names = _field_names(value)
    if unset := [name for name in names if not hasattr(value, name)]:
        raise TypeError(f"is a {type(value).__name__} whose field {unset[0]} has no value")
    if others := attributes.of(value).keys() - {*names, "__orig_class__"}:
        raise TypeError(
            f"is a {type(value).__name__} whose attribute {min(others)} is no field, and would "
            "keep this rank's old value; make it a property, a cached_property or a field"
        )
    return Node(
        steps=tuple(f".{name}" for name in names),
        children=[getattr(value, name) for name in names],
        rebuild=lambda children: _set_fields(copy.copy(value), names, children),
        maker=DATACLASS,
    )


def _others(dataclass: Any) -> dict[str, Any]:
    """Return the attributes that are no fields. Flax's `List` keeps its children in such."""
    fields = _field_names(dataclass)
    return {name: held for name, held in attributes.of(dataclass).items() if name not in fields}


def _check_registered(value: Any, node: Node) -> None:
    """An attribute that the library puts back is a child or static data, so it is not stale."""
    if others := _others(value):
        rebuilt = _others(node.rebuild(node.children))
        kept = [name for name, held in others.items() if rebuilt.get(name) is held]
        attributes.check_container(value, [*_field_names(value), *kept])


def take_apart(value: Any) -> Node | None:
    """Return None if the value is no node.

    A library's registration comes first, then being an array, and then the fields.
    """
    node = next(filter(None, (kind.take_apart(value) for kind in kinds.REGISTERED.values())), None)
    if node is None and (not dataclasses.is_dataclass(type(value)) or kinds.kind_of(value)):
        return None
    if kinds.remedy_for(value):
        return None
    if node and dataclasses.is_dataclass(type(value)):
        _check_registered(value, node)
    return node or _of_dataclass(value)


def staying(value: Any, spell: Callable[[Any], str]) -> Node | None:
    """Return None for a library's array, whether it is dense or not."""
    if kinds.kind_of(value) or kinds.remedy_for(value):
        return None
    return Node(steps=(), children=[], rebuild=lambda _: value, maker=STAYS, static=spell(value))


def is_mutable(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]


def rebuild(value: Any, node: Node, items: list[Any], in_place: bool) -> Any:
    """Return the value, or a new one like it, holding `items`."""
    if in_place:
        attributes.drop_caches(value)
        if all(map(operator.is_, node.children, items)):
            return value
    rebuilt = node.rebuild(items)
    if not (in_place and is_mutable(value)):
        return rebuilt
    names = [*_field_names(value), *_others(rebuilt)]
    return _set_fields(value, names, [getattr(rebuilt, name) for name in names])


def make(
    class_name: tuple[str, str], maker: int, steps: tuple[str, ...], static: Any, items: list[Any]
) -> Any:
    """Build a peer's node from its description alone."""
    cls = literals.find_class(*class_name)
    reason = "its class is not defined here as it is there"
    if maker == NO_MAKER:
        reason = "it has static data that does not travel"
    elif maker == STAYS:
        reason = f"it is no array, and does not travel ({static})"
    elif cls and maker == DATACLASS and hasattr(cls, "__dataclass_fields__"):
        names = _field_names(cls)
        if steps == tuple(f".{name}" for name in names):
            return _set_fields(object.__new__(cls), names, items)
    elif cls and maker in kinds.REGISTERED:
        made = kinds.REGISTERED[maker].make_node(cls, static, items)
        if made is not None:
            return made
    raise TypeError(
        f"the sender's value holds a {'.'.join(class_name)}, which this rank cannot build, as "
        f"{reason}; pass a value of the same form, in place of None or as out="
    )
