"""CuPy's arrays as leaves."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tntcomm._arrays import gpu, subclasses
from tntcomm._arrays.kinds import Kind, View
from tntcomm._cuda import driver


def _note_choice(asks_cupy: bool) -> bool:
    """Return whether the user has chosen this thread's GPU, which CuPy and PyTorch share."""
    torch = sys.modules.get("torch")
    if asks_cupy and gpu.is_available():
        current = gpu.current
    elif torch and torch.cuda.is_initialized():  # which a mere query does too, on no GPU
        current = torch.cuda.current_device
    else:
        return False
    if has_chosen := driver.has_current_gpu():
        gpu.note_choice(current())
    return has_chosen


class CuPy(Kind):
    title, packages = "CuPy", ("cupy",)

    def matches(self, value: Any) -> bool:
        return gpu.is_cupy(value)

    def view(self, value: Any) -> View:
        if type(value) is not gpu.cupy().ndarray:
            subclasses.check_leaf(value)
        return View(gpu.storage(value), value.dtype, is_mutable=True)

    def shortcut(self, value: Any) -> Any:
        from tntcomm._frameworks import shortcuts

        return shortcuts.CuPyShortcut(gpu.cupy())

    def wrap(self, data: Any, dtype: np.dtype[Any], like: Any) -> Any:
        return data if data.dtype is dtype else data.view(dtype)

    def gpu_selector(self) -> Callable[..., None]:
        has_cupy = "cupy" in sys.modules
        is_chosen = _note_choice(has_cupy)

        def select(cupy: Any, choose: Callable[[int], int | None], hides_all: bool) -> None:
            index = choose(gpu.count())
            if index is not None and not (is_chosen or (not has_cupy and _note_choice(False))):
                cupy.cuda.Device(index).use()
                gpu.note_choice(index)

        return select
