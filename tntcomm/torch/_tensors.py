"""The backend's tensors as NumPy's vectors, which take the core's quickest path.

PyTorch asks that ranks agree on numbers of elements and not on shapes, so tensors travel flat.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tntcomm._api import collectives
from tntcomm._api.group import Group
from tntcomm._arrays import kinds
from tntcomm._calls.request import Request
from tntcomm._frameworks.pytorch_shortcut import PyTorchShortcut

Vector = np.ndarray[Any, Any]
Step = Callable[[Any], None]

_on_memory_of = PyTorchShortcut(torch).flat


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"the call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def check_device(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise TypeError(
            f"the tntcomm backend is for CPU tensors, but was given one on {tensor.device}; "
            'start the group with "cpu:tntcomm,cuda:nccl"'
        )


def _copy(tensor: Tensor) -> tuple[Vector, Tensor]:
    """Return a contiguous copy, as a vector and as a tensor."""
    check_device(tensor)
    if tensor.layout != torch.strided:
        raise TypeError("of sparse tensors, the backend takes only all_reduce's")
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.data)
    if (vector := _on_memory_of(copy)) is None:  # it is empty, or of a rare dtype
        view = kinds.kind_of(copy).view(copy.view(-1))  # type: ignore[union-attr]
        vector = view.data.view(view.dtype)
    return vector, copy


def flat(tensor: Tensor) -> Vector:
    """For an input."""
    vector: Vector | None = _on_memory_of(tensor)
    return _copy(tensor)[0] if vector is None else vector


def _copy_back(target: Tensor, copy: Tensor) -> None:
    # This thread's mode may not be the caller's. Under any backend, autograd sees no change.
    with torch.inference_mode():
        target.data.copy_(copy)


class Call:
    """A call of the core, and what is left to do once it has ended."""

    __slots__ = ("arguments", "function", "group", "name", "out", "result", "steps")
    arguments: tuple[Any, ...]
    function: Any

    def __init__(self, group: Group, result: Sequence[Tensor] = ()) -> None:
        self.group, self.result = group, result  # the latter is the future's value
        self.function = None
        self.out: Any = None
        self.name: str | None = None
        self.steps: list[Step] = []  # each is given the core's result; the last runs first

    def into(self, target: Tensor) -> Vector:
        """Return a vector that has the target's values, and whose values the target will get."""
        vector: Vector | None = _on_memory_of(target)
        if vector is None:
            vector, copy = _copy(target)
            self.steps.append(lambda _: _copy_back(target, copy))
        return vector

    def run(self) -> None:
        if self.arguments:
            outcome = self.function(*self.arguments, out=self.out, group=self.group, name=self.name)
        else:
            outcome = self.function(group=self.group)
        while self.steps:
            self.steps.pop()(outcome)

    def start(self) -> Request:
        if not self.arguments:
            return collectives.start(self.function, group=self.group)
        return collectives.start(
            self.function, *self.arguments, out=self.out, group=self.group, name=self.name
        )
