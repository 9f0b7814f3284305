"""What the backend needs of PyTorch's private names. Tested with 2.13 and 2.14."""

from types import FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist

Work = torch._C._distributed_c10d.Work


def is_shared(store: Any) -> bool:
    """Whether other processes can see the store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return not isinstance(store, dist.HashStore)


def _make_backend(name: str, device: str, request: Any, options: Any) -> Any:
    store = dist.PrefixStore(f"{device}/", request.store)
    rank, size, timeout = request.group_rank, request.group_size, request.timeout
    if plugin := dist.Backend._plugins.get(name.upper()):  # from 2.14 on, PyTorch's own are too
        if not plugin.extended_api:
            return plugin.creator_fn(store, rank, size, timeout)
        own_store, request.store = request.store, store
        try:
            return plugin.creator_fn(request, options)
        finally:
            request.store = own_store
    if name == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    if name != "nccl" or not dist.is_nccl_available():
        raise RuntimeError(
            f"this build of PyTorch has no {name} backend that tntcomm can pair with"
        )
    options = options or dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = timeout, request.group_id
    options.global_ranks_in_group = request.global_ranks_in_group
    return dist.ProcessGroupNCCL(store, rank, size, options)


def other_backends(caller: FrameType, own: str, request: Any, options: Any) -> Any:
    """Return a plain process group for the other devices of "cpu:tntcomm,cuda:nccl", or None.

    PyTorch takes a process group that is written in Python for the whole group, and drops the other
    backends. Which they are it tells nobody, so they are read from its frame.
    """
    config = caller.f_locals.get("backend_config")
    names = config.get_device_backend_map() if config else {}
    if wrong := [device for device, name in names.items() if name == own and device != "cpu"]:
        raise ValueError(
            f'the {own} backend is for CPU tensors, not {wrong[0]}; use "cpu:{own},cuda:nccl"'
        )
    if set(names.values()) <= {own}:
        return None
    if caller.f_locals.get("device_id") is not None:
        raise ValueError(
            f"the {own} backend cannot share a group that is bound to a device; leave out "
            f'device_id, or use "nccl" here and new_group(backend="{own}") for CPU tensors'
        )
    others = dist.ProcessGroup(request.store, request.group_rank, request.group_size)
    for device, name in names.items():
        if name != own:
            kind = dist.Backend.backend_type_map[name]
            backend = _make_backend(name, device, request, options)
            others._register_backend(torch.device(device), kind, backend)
            others._set_default_backend(kind)
    return others


def hide_from_compiler(cls: type) -> None:
    """As `torch.compiler.disable` on each method, which would import the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            frames.set_code_exec_strategy(method.__code__, skip)


def without_history(tensor: Any) -> Any:
    """Return a tensor on the same memory that autograd does not watch, as under any backend."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    return tensor.data
