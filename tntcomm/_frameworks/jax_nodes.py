"""The classes that are registered with JAX as pytree nodes."""

import enum
import sys
from typing import Any

import numpy as np

from tntcomm._arrays import nodes
from tntcomm._arrays.kinds import Node

_DEEPEST = 20


def _is_plain(static: Any) -> bool:
    """Whether a peer would receive an equal value."""
    if type(static) is tuple:
        return all(map(_is_plain, static))
    return type(static) in (type(None), bool, int, float, str, bytes)


def _comparable(static: Any, depth: int = 0) -> Any:
    """Return what is the same in every process. Of a function, say, that is only its class."""
    is_unit = type(static).__name__.endswith("Unit")  # of astropy, pint and their relatives
    if is_unit or isinstance(static, enum.Enum | np.dtype | np.generic):
        return str(static)
    if isinstance(static, int | float | str | bytes | None):
        return static
    if depth == _DEEPEST or not isinstance(static, tuple | list | dict | set | frozenset):
        return type(static).__name__
    entries = static.items() if isinstance(static, dict) else static
    items = [_comparable(entry, depth + 1) for entry in entries]
    return tuple(items if isinstance(static, tuple | list) else sorted(items, key=repr))


def take_apart(value: Any, maker: int) -> Node | None:
    trees = getattr(sys.modules.get("jax"), "tree_util", None)
    if trees is None:
        return None
    is_child = iter([False])  # JAX asks about the value itself first
    entries, structure = trees.tree_flatten_with_path(value, lambda _: next(is_child, True))
    if structure.node_data() is None:
        return None
    static = structure.node_data()[1]
    comparable = _comparable(static)
    return Node(
        steps=tuple(trees.keystr(path) for path, _ in entries),
        children=[child for _, child in entries],
        rebuild=structure.unflatten,
        maker=maker if _is_plain(static) and comparable == static else nodes.NO_MAKER,
        static=comparable,
    )


def make(cls: type, static: Any, children: list[Any]) -> Any:
    """Return None if the class is not registered in this process."""
    trees = getattr(sys.modules.get("jax"), "tree_util", None)
    if trees is None or not trees.is_tree_node(cls):
        return None
    leaves = [trees.tree_structure(0)] * len(children)
    return trees.PyTreeDef.from_node_data_and_children(
        trees.default_registry, (cls, static), leaves
    ).unflatten(children)
