"""Calls a function once another library has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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


def once_imported(name: str, function: Callable[[Any], None]) -> None:
    _forget(name)
    if sys.modules.get(name) is not None:
        function(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, function))
