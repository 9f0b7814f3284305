"""The classes that are registered with JAX as pytree nodes."""

import sys
from typing import Any

from tntcomm._arrays.kinds import NO_MAKER, Node
from tntcomm._frameworks import jax_statics


def _is_plain(static: Any) -> bool:
    """Whether a peer would receive an equal value."""
    if type(static) is tuple:
        return all(map(_is_plain, static))
    return type(static) in (type(None), bool, int, float, str, bytes)


def take_apart(value: Any, maker: int) -> Node | None:
    trees = getattr(sys.modules.get("jax"), "tree_util", None)
    if trees is None:
        return None
    is_child = iter([False])  # JAX asks about the value itself first
    entries, structure = trees.tree_flatten_with_path(value, lambda _: next(is_child, True))
    if structure.node_data() is None:
        return None
    static = structure.node_data()[1]
    comparable = jax_statics.comparable(static)
    return Node(
        steps=tuple(trees.keystr(path) for path, _ in entries),
        children=[child for _, child in entries],
        rebuild=structure.unflatten,
        maker=maker if _is_plain(static) and comparable == static else NO_MAKER,
        static=comparable,
        spell_staying=jax_statics.spell,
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
