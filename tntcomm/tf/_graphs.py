"""What an op needs of the graph that is being traced: its lifetime, and the user's line."""

import functools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tntcomm._arrays.kinds import PACKAGES

_ATTRIBUTE = "_tntcomm_kept"


def keep(needed: object) -> None:
    """Keep it alive for as long as the graph that is being traced, or any graph around that."""
    graphs = [] if tf.executing_eagerly() else [tf.compat.v1.get_default_graph()]
    while graphs and graphs[-1].building_function and graphs[-1].outer_graph.building_function:
        graphs.append(graphs[-1].outer_graph)
    if not tf.compat.v1.executing_eagerly_outside_functions():  # else that graph never ends
        with tf.init_scope():
            graphs.append(tf.compat.v1.get_default_graph())
    for graph in graphs:
        setattr(graph, _ATTRIBUTE, getattr(graph, _ATTRIBUTE, []))
        getattr(graph, _ATTRIBUTE).append(needed)


def as_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph, `tf.custom_gradient` would keep the function, and so its group, until exit."""
    if tf.executing_eagerly():
        return function
    keep(function)
    proxy = weakref.proxy(function)
    return lambda *upstream: proxy(*upstream)


@functools.cache
def _library_paths(loaded: tuple[str, ...]) -> tuple[str, ...]:
    files = [Path(str(sys.modules[name].__file__)) for name in loaded]
    return tuple(f"{file.parent}/" if file.stem == "__init__" else str(file) for file in files)


def location() -> str | None:
    """Return the user's file and line, where AutoGraph may have put its own code on the stack."""
    if tf.executing_eagerly():
        return None
    libraries = _library_paths(tuple(name for name in PACKAGES if name in sys.modules))
    for frame in reversed(tf.no_op().traceback):
        if not frame.filename.startswith((*libraries, "<frozen")):
            return f"{frame.filename}:{frame.lineno}"
    return None
