"""CuPy's arrays as leaves."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tntcomm._arrays import gpu
from tntcomm._arrays.kinds import Kind, View
from tntcomm._cuda import driver


class CuPy(Kind):
    title, packages = "CuPy", ("cupy",)

    def matches(self, value: Any) -> bool:
        return gpu.is_cupy(value)

    def view(self, value: Any) -> View:
        return View(gpu.storage(value), value.dtype, is_mutable=True)

    def shortcut(self, value: Any) -> Any:
        from tntcomm._frameworks import shortcuts

        return shortcuts.CuPyShortcut()

    def wrap(self, data: Any, dtype: np.dtype[Any], like: Any) -> Any:
        return data if data.dtype is dtype else data.view(dtype)

    def gpu_selector(self) -> Callable[..., None]:
        is_chosen = "cupy" in sys.modules and gpu.is_available() and driver.has_current_gpu()

        def select(cupy: Any, choose: Callable[[int], int | None], hides_all: bool) -> None:
            index = choose(gpu.count())
            torch = sys.modules.get("torch")  # shares the thread's current GPU with CuPy
            if index is not None and not (is_chosen or (torch and torch.cuda.is_initialized())):
                cupy.cuda.Device(index).use()

        return select
