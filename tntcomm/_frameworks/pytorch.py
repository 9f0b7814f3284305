"""Which of PyTorch's tensors hold their values in their memory, and what filling one takes.

Errors here say why a tensor cannot be used, and what to pass instead.
"""

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tntcomm._arrays import dlpack
from tntcomm._arrays.kinds import Ended, Tracing, View
from tntcomm._frameworks import remedies
from tntcomm._frameworks.dlpack_arrays import DLPack
from tntcomm._names import Call
from tntcomm._runtime.imports import once_imported

# The flags with which a view's values differ from its memory.
CONJUGATED, NEGATED = 1, 2
_TRACED = ("_compiler", "_compiler_private", "_names")  # by the compiler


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
    # Libraries hang their bookkeeping on plain tensors, and on parameters of any class.
    if type(tensor) is not torch.Tensor and not isinstance(tensor, torch.nn.Parameter):
        for name in (name for name in vars(tensor) if not name.startswith("_")):
            raise TypeError(
                f"its attribute {name} would be ignored, as only numbers travel; pass its "
                "as_subclass(torch.Tensor), in the same unit on all ranks"
            )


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
    jit = sys.modules["torch"].jit
    if (hasattr(jit, "trace") and jit.is_tracing()) or (proxies and proxies.get_proxy_mode()):
        raise TypeError("it is being traced; call tntcomm outside of torch.jit.trace and make_fx")


def _check_not_captured(tensor: Any) -> None:
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and cuda.is_current_stream_capturing() and tensor.is_cuda:
        raise ValueError(
            "is on a stream that is being captured; tntcomm cannot be captured in a CUDA graph"
        )


def _without_flags(tensor: Any) -> Any:
    """Return a plain tensor on the same memory."""
    empty = sys.modules["torch"].empty(0, dtype=tensor.dtype, device=tensor.device)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return empty.set_(tensor.untyped_storage(), *layout)


def _hide_from(dynamo: Any) -> None:
    """After a break of the graph, Dynamo would compile the Python that a call runs through."""
    root = Path(__file__).parents[1]
    own = [*root.glob("_*"), *root.glob("torch/_*.py")]
    dynamo.trace_rules.SKIP_DIRS += [str(path) for path in own if path.stem not in _TRACED]
    dynamo.trace_rules._recompile_re()


def is_dual(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


class PyTorch(DLPack):
    title, may_export_copy, wraps_shared_memory = "PyTorch", False, True

    def __init__(self, autograd: str, compiler: str) -> None:
        """The arguments name the modules that serve those parts of PyTorch."""
        self._autograd, self._compiler = autograd, compiler

    def await_compiler(self) -> None:
        """The compiler must know tntcomm's functions before it meets one, and is slow to import."""

        def teach(dynamo: Any) -> None:
            release = sys.modules["torch"].__version__
            try:
                _hide_from(dynamo)
                if release >= "2.14":  # it compares as a version
                    importlib.import_module(self._compiler)
            except (AttributeError, ImportError, TypeError) as error:  # the user's import goes on
                logging.getLogger("tntcomm").warning(
                    "tntcomm: PyTorch %s lacks what it needs to compile tntcomm's calls (%s), so "
                    "they will break the graph; upgrade tntcomm",
                    *(release, error),
                )

        once_imported("torch._dynamo", teach)

    def recorder(
        self, call: Call, communicator: Any, inputs: dict[int, Any], has_out: bool
    ) -> Callable[[Ended], None]:
        autograd = importlib.import_module(self._autograd)
        return autograd.recorder(call, communicator, inputs, has_out)  # type: ignore[no-any-return]

    def forget_traces(self) -> None:
        if self._compiler in sys.modules:
            sys.modules[self._compiler].forget_job()

    def matches(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))

    def readable(self, value: Any) -> Any:
        _check_not_traced()
        _check_class(value)
        _check_format(value)
        detached = value.detach()  # a mode or a transform that is active may wrap it
        if type(detached) is not type(value):
            _check_class(detached)
        _check_storage(detached)
        return detached.resolve_conj().resolve_neg()

    def view(self, value: Any) -> View:
        _check_not_captured(value)
        view = super().view(value)
        is_recorded = value.requires_grad and sys.modules["torch"].is_grad_enabled()
        return view._replace(tracing=Tracing.RECORDED) if is_recorded or is_dual(value) else view

    def check_stream(self, value: Any) -> None:
        _check_not_captured(value)

    def shortcut(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        from tntcomm._frameworks import pytorch_shortcut

        return pytorch_shortcut.PyTorchShortcut(torch)

    def importer(self, like: Any) -> Any:
        return getattr(sys.modules.get("torch"), "from_dlpack", None)

    def copier(self, like: Any) -> Any:
        return sys.modules["torch"].clone

    def prepare_to_fill(self, value: Any, dtype: np.dtype[Any]) -> tuple[int, Any]:
        if is_dual(value):
            raise TypeError(
                "is a dual tensor, whose tangent would not be filled; pass the primal and the "
                "tangent from unpack_dual() as two leaves"
            )
        flags = CONJUGATED * value.is_conj() | NEGATED * value.is_neg()
        return flags, _without_flags(value) if flags else None

    def mark_changed(self, value: Any) -> None:
        """Have autograd refuse a backward pass that needs the tensor's old values or history."""
        torch = sys.modules["torch"]
        torch.autograd.graph.increment_version(value)
        if value.requires_grad and torch.is_grad_enabled():
            importlib.import_module(self._autograd).refuse("call with out=", value, [])

    def undo_flags(self, value: Any) -> None:
        memory = _without_flags(value)
        if value.is_conj():
            memory.conj_physical_()
        if value.is_neg():
            memory.neg_()
