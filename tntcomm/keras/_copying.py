"""Makes the copy of a distributed optimizer or a synchronized layer communicate as it does.

Keras makes a copy in two ways, and both build a plain object. `from_config` and `clone_model` build
it from a config. `copy` and `pickle` write a `.keras` file in memory, and load that.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, Self

import keras

from tntcomm._api.group import Group
from tntcomm.keras import _private
from tntcomm.tf._wrapping import wrap


@dataclasses.dataclass(frozen=True)
class Setup:
    """What was done to an optimizer or a layer to make it communicate in `group`."""

    repeat: Callable[[Any], Any]  # does the same to a copy
    group: Group | None

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.group is not None:
            raise TypeError(
                "an optimizer or layer that communicates in a group of its own cannot be pickled, "
                "as the group belongs to this process; use copy.deepcopy, or save a .keras file"
            )
        return Setup, (self.repeat, None)


class _Name(str):
    """The name in a config carries the setup. JSON drops it, so files hold plain objects."""

    setup: Setup

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _teach_yaml() -> None:
    """PyYAML, with which configs are often logged, refuses a subclass of str."""
    if representers := sys.modules.get("yaml.representer"):
        for kind in (representers.SafeRepresenter, representers.Representer):
            kind.add_representer(_Name, lambda dumper, name: dumper.represent_str(str(name)))


class _ConfigGetter:
    """Stands in for one object's `get_config`."""

    def __init__(self, owner: Any, setup: Setup) -> None:
        self._owner, self.setup = owner, setup

    def __call__(self) -> Any:
        config = type(self._owner).get_config(self._owner)
        if isinstance(config.get("name"), str):
            config["name"] = name = _Name(config["name"])
            name.setup = self.setup
            _teach_yaml()
        return config


def setup_of(owner: Any) -> Setup | None:
    getter = vars(owner).get("get_config")
    return getter.setup if isinstance(getter, _ConfigGetter) else None


def _construct(plain: Callable[..., None], owner: Any, *arguments: Any, **keywords: Any) -> None:
    plain(owner, *arguments, **keywords)
    if isinstance(name := owner.name, _Name):
        vars(owner)["name"] = str(name)
        name.setup.repeat(owner)


def _parts(whole: Any) -> dict[str, list[Any]]:
    """Return all in an optimizer, layer or model that may have a setup, by where it is held."""
    if isinstance(whole, keras.optimizers.Optimizer):
        return {"inner optimizers": list(_private.nested_optimizers(whole))}
    layers = _private.all_layers(whole)
    return {
        name: list(_private.nested_optimizers(held))
        for name, held in vars(whole).items()
        if isinstance(held, keras.optimizers.Optimizer)
    } | {"layers": [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]}


def _rebuild(
    build: Callable[..., Any], arguments: tuple[Any, ...], setups: dict[str, list[Setup | None]]
) -> Any:
    copy = build(*arguments)
    parts = _parts(copy)
    for place in setups.keys() & parts.keys():
        if len(parts[place]) != len(setups[place]):
            raise TypeError(
                f"Keras's copy of {copy.name!r} lacks some of its {place}, so it would not "
                "communicate; build a new one, and give it the weights with set_weights"
            )
        for part, setup in zip(parts[place], setups[place], strict=True):
            if setup:
                setup.repeat(part)
    return copy


def _reduce(plain: Callable[..., Any], whole: Any, protocol: int) -> Any:
    reduced = plain(whole, protocol)
    if len(reduced) != 2:  # the user's own `__reduce__` copies the parts one by one
        return reduced
    found = {place: list(map(setup_of, parts)) for place, parts in _parts(whole).items()}
    setups = {place: listed for place, listed in found.items() if any(listed)}
    return (_rebuild, (*reduced, setups)) if setups else reduced


def remember(owner: Any, setup: Setup) -> None:
    for kind in (keras.optimizers.Optimizer, keras.layers.BatchNormalization):
        wrap(kind, "__init__", _construct)
    for kind in (keras.optimizers.Optimizer, keras.Layer):
        wrap(kind, "__reduce_ex__", _reduce)
    vars(owner)["get_config"] = _ConfigGetter(owner, setup)


def forget(owner: Any) -> None:
    if setup_of(owner):
        del vars(owner)["get_config"]
