"""Gives each rank a GPU of its own in the libraries that need one, without importing them."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tntcomm._arrays import kinds


class _AfterImport:
    """Waits among Python's finders for one module, and calls a function once it has loaded."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self.name, self._function, self._is_searching = name, function, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    _forget(name)
                    self._function(module)

            loader.exec_module = execute_and_call
        return spec


def _forget(name: str) -> None:
    sys.meta_path[:] = [
        each for each in sys.meta_path if not (isinstance(each, _AfterImport) and each.name == name)
    ]


def _once_imported(name: str, function: Callable[[Any], None]) -> None:
    _forget(name)
    if sys.modules.get(name) is not None:
        function(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, function))


def _choose(local_rank: int, devices_per_node: int | None, visible: int) -> int | None:
    """A rank that sees one GPU has had it chosen, by the user or by the scheduler."""
    if visible < 2 or devices_per_node == 0:
        return None
    if (devices_per_node or 0) > visible:
        raise ValueError(f"devices_per_node is {devices_per_node}, but {visible} GPUs are visible")
    return local_rank % (devices_per_node or visible)


class Selection:
    """Making one notes whether the user has chosen a GPU."""

    def __init__(self) -> None:
        self._selectors = [(kind, kind.gpu_selector()) for kind in kinds.REGISTERED.values()]

    def make(self, local_rank: int, devices_per_node: int | None) -> None:
        choose = functools.partial(_choose, local_rank, devices_per_node)
        for kind, select in self._selectors:
            if select:
                bound = functools.partial(select, choose=choose, hides_all=devices_per_node == 0)
                _once_imported(kind.packages[0], bound)
