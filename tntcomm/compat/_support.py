"""What the maps have in common."""

import contextlib
from collections.abc import Iterator, Mapping

from tntcomm._api.ffi.sites import refuse_call
from tntcomm._api.group import Group
from tntcomm._names import Call


class NotProvidedError(NotImplementedError, AttributeError):
    """For a name that the other library has. `hasattr` takes it for absent."""


def missing(module: str, name: str, alternatives: Mapping[str, str]) -> AttributeError:
    """For a module's `__getattr__`."""
    if name in alternatives:
        return NotProvidedError(f"{module} does not provide {name}; {alternatives[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")


@contextlib.contextmanager
def checking(collective: str, group: Group | None = None) -> Iterator[None]:
    """A call whose arguments fail here still counts, so that later calls stay paired."""
    try:
        yield
    except Exception as error:
        refuse_call(Call(collective, group), error)
        raise
