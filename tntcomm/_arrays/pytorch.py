"""Which of PyTorch's tensors hold their values in their memory, and what filling one takes.

Errors here say why a tensor cannot be used, and what to pass instead.
"""

import functools
import sys
from typing import Any

from tntcomm._arrays import dlpack, remedies

# The flags with which a view's values differ from its memory.
CONJUGATED, NEGATED = 1, 2


@functools.cache
def _carried_dtypes() -> frozenset[Any]:
    torch = sys.modules["torch"]
    return frozenset(getattr(torch, name, None) for name in dlpack.TYPES)


def _check_class(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        remedy = remedies.find(tensor) or "pass the plain tensor that it stands for"
        raise TypeError(f"its class computes its values in __torch_dispatch__; {remedy}")
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise TypeError("it has no values yet; run its lazy module once first")


def _check_format(tensor: Any) -> None:
    if tensor.is_nested:
        raise TypeError("it is nested; pass its unbind()")
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"its layout is {tensor.layout}; pass its to_dense()")
    if tensor.is_meta:
        raise TypeError("it is on the meta device, which has no data; use to_empty() or load it")
    if tensor.is_quantized:
        raise TypeError("it is quantized; pass its dequantize() or int_repr()")
    if tensor.dtype not in _carried_dtypes():
        raise TypeError(f"tntcomm does not carry {tensor.dtype}; pass its view(torch.uint8)")


def _check_storage(tensor: Any) -> None:
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()  # raises for a storage that only pretends to have memory
    except RuntimeError:
        raise TypeError(
            "it has no memory of its own; call tntcomm outside of vmap, grad, functionalize and "
            "other transforms, or pass a ZeroTensor's clone()"
        ) from None
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((length - 1) * stride for length, stride in steps)
    if count and storage.nbytes() < (tensor.storage_offset() + count) * tensor.element_size():
        raise TypeError(
            "its storage was freed or shrunk, as FSDP does between steps; gather the parameter "
            "first, or pass this rank's shard"
        )


def _check_not_traced() -> None:
    """These tracers run on real tensors, and would record the call's result as a constant."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if sys.modules["torch"].jit.is_tracing() or (proxies and proxies.get_proxy_mode() is not None):
        raise TypeError("it is being traced; call tntcomm outside of torch.jit.trace and make_fx")


def readable(tensor: Any) -> Any:
    """Return a tensor whose memory holds this one's values, or raise TypeError."""
    _check_not_traced()
    _check_class(tensor)
    _check_format(tensor)
    detached = tensor.detach()  # a mode or a transform that is active may wrap it
    if type(detached) is not type(tensor):
        _check_class(detached)
    _check_storage(detached)
    return detached.resolve_conj().resolve_neg()


def lazy_flags(tensor: Any) -> int:
    return int(CONJUGATED * tensor.is_conj() | NEGATED * tensor.is_neg())


def without_flags(tensor: Any) -> Any:
    """Return a plain tensor on the same memory."""
    empty = sys.modules["torch"].empty(0, dtype=tensor.dtype, device=tensor.device)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return empty.set_(tensor.untyped_storage(), *layout)


def undo_flags(tensor: Any) -> None:
    """Give a lazy view the values that were written to its memory."""
    memory = without_flags(tensor)
    if tensor.is_conj():
        memory.conj_physical_()
    if tensor.is_neg():
        memory.neg_()


def check_fillable(tensor: Any) -> None:
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(
            "is a dual tensor, whose tangent would not be filled; pass the primal and the tangent "
            "from unpack_dual() as two leaves"
        )


def mark_changed(tensor: Any) -> None:
    """Have autograd refuse a backward pass that needs the tensor's old values."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
