"""Wraps functions of Keras and TensorFlow for the whole process, and checks that they are called.

The checks are plain Python, so a traced step pays for them only while it is traced.
"""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from tntcomm.tf._tf_private import bypassed

_calls = collections.Counter[str]()  # by the function's name


def note_call(name: str) -> None:
    _calls[name] += 1


@contextlib.contextmanager
def expecting(*names: str) -> Iterator[None]:
    """Raise unless the block calls a wrapped function of each of these names."""
    before = [_calls[name] for name in names]
    yield
    for name, count in zip(names, before, strict=True):
        if _calls[name] == count:
            raise bypassed(name)


@functools.cache
def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the plain function, and then its arguments.

    If Keras has no such function, `expecting` raises where a step depends on it.
    """
    plain = getattr(owner, name, None)
    if plain is None:
        return

    @functools.wraps(plain)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        note_call(name)
        return wrapper(plain, *arguments, **keywords)

    vars(wrapped)["__signature__"] = inspect.signature(plain)  # Keras reads a layer's
    setattr(owner, name, wrapped)


@contextlib.contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Set one object's attributes for the block, without Keras tracking them."""
    attributes = vars(owner)
    earlier = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(earlier)


def definers(kind: Any, name: str) -> Iterator[type]:
    """Yield the class, and those of its subclasses that override `name`."""
    yield kind
    for subclass in kind.__subclasses__():
        yield from (each for each in definers(subclass, name) if name in vars(each))


def is_keras_own(kind: type, name: str) -> bool:
    """Whether no class of the user's overrides the method. Theirs may call whatever they like."""
    definer = next((each for each in kind.__mro__ if name in vars(each)), None)
    return definer is None or definer.__module__.startswith("keras.")
