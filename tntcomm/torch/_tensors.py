"""The backend's rarer tensors, which need a copy or some arithmetic before and after the call."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tntcomm._arrays import kinds

Vector = np.ndarray[Any, Any]
Step = Callable[[Any], None]  # it is given the core's result


def _check_device(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise TypeError(
            f"the tntcomm backend is for CPU tensors, but was given one on {tensor.device}; "
            'start the group with "cpu:tntcomm,cuda:nccl"'
        )


def memory_of(tensor: Tensor) -> Vector:
    """Return an array with the tensor's addresses, to test for overlaps and never to read."""
    _check_device(tensor)
    layout: dict[str, Any]
    if tensor.layout == torch.strided and tensor.numel():
        width = tensor.element_size()
        strides = tuple(stride * width for stride in tensor.stride())
        start, layout = tensor.data_ptr(), {"shape": tuple(tensor.shape), "strides": strides}
    else:  # a sparse result gets new memory, so the object stands for it
        start, width, layout = id(tensor), 1, {"shape": (int(tensor.numel() > 0),)}
    layout |= {"data": (start, True), "typestr": f"|V{width}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def copy(tensor: Tensor, on_memory_of: Callable[[Tensor], Vector | None]) -> tuple[Vector, Step]:
    """Return a contiguous copy, and a step that copies it back."""
    _check_device(tensor)
    if tensor.layout != torch.strided:
        raise TypeError("only all_reduce takes a sparse tensor; pass its to_dense()")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.data)
    if (vector := on_memory_of(dense)) is None:  # it is empty, or of a rare dtype
        try:
            view = kinds.kind_of(dense).view(dense.view(-1))  # type: ignore[union-attr]
        except TypeError as error:
            raise TypeError(f"the call's tensor {error}") from None
        vector = view.data.view(view.dtype)

    def copy_back(_: Any) -> None:
        # This thread's mode may not be the caller's. As under any backend, autograd sees no change.
        with torch.inference_mode():
            tensor.data.copy_(dense)

    return vector, copy_back


def truncated_mean(
    operands: list[Vector], targets: list[Vector], size: int
) -> tuple[list[Vector], Step]:
    """Return quotients and remainders, whose sums cannot overflow, and a step that joins those."""

    def divide(outcome: Any) -> None:
        for target, sums in zip(targets, outcome or (), strict=False):
            carried, left = np.divmod(sums[:, 1], size)
            floor = sums[:, 0] + carried
            target[:] = floor + ((floor < 0) & (left != 0))

    wide = [each.astype(np.uint64 if each.dtype.kind == "u" else np.int64) for each in operands]
    return [np.stack(np.divmod(each, size), 1) for each in wide], divide


def sparse_sum(tensor: Tensor, reduce_op: Any) -> tuple[Any, Step]:
    """Return what to gather, and a step that adds it up."""
    _check_device(tensor)
    if reduce_op.op != ReduceOp.SUM or tensor.layout != torch.sparse_coo:
        raise TypeError("of sparse tensors, all_reduce takes only the COO layout and ReduceOp.SUM")
    own = tensor.detach().coalesce()

    def add_up(gathered: Any) -> None:
        # This thread's mode may not be the caller's.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            indices, values = gathered[0].T.clone(), gathered[1].clone()
            total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
            tensor.copy_(total.coalesce())

    return (own.indices().T, own.values().detach()), add_up
