"""Where PyTorch serves a backend in Python worse than one in C++. Other backends are unaffected."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from tntcomm.torch._torch_private import Work

_DRIVE_REDUCER = ("torch.autograd.graph", "torch.nn.parallel.distributed")
_asking = threading.local()
_kernels = torch.library.Library("c10d", "IMPL")  # they are registered as long as this lives


def may_be_builtin_hook(tensors: Sequence[Any], caller: FrameType | None) -> bool:
    """DDP's built-in fp16 hook needs a future whose type is that of a list of tensors."""
    is_half = len(tensors) == 1 and tensors[0].dtype is torch.float16
    return is_half and caller is not None and caller.f_globals.get("__name__") in _DRIVE_REDUCER


def typed_future(tensors: list[Any]) -> Any:
    """Python can make such a future only when it has the value already."""
    return torch._C.fork(lambda: tensors)


def tell_holder(work: Any) -> Any:
    """Return a future for `get_future` to return, if its caller only asks which work this is."""
    found = getattr(_asking, "found", None)
    if found is None:
        return None
    found.append(work)
    return torch.futures.Future()


def _forwarding(name: str) -> Callable[..., Any]:
    """PyTorch hands the program a *holder* in place of our work, which passes few methods on.

    Before 2.16, `is_completed()` would be false for ever. It does pass `get_future` on.
    """
    original = getattr(Work, name)

    def method(holder: Any) -> Any:
        found = _asking.found = []
        try:
            with contextlib.suppress(RuntimeError):  # another backend's work may have no future
                if type(holder) is Work:
                    holder.get_future()
        finally:
            _asking.found = None
        return getattr(found[0], name)() if found else original(holder)

    return method


def _route_gather_single() -> None:
    """Before 2.16, that call never reaches the backend."""
    original = dist.ProcessGroup.gather_single

    def gather_single(group: Any, output: Any, own: Any, opts: Any = None) -> Any:
        opts = opts or dist.GatherOptions()
        if not (own.is_cpu and "cpu:tntcomm" in dist.get_backend_config(group)):
            return original(group, output, own, opts)
        is_root = group.rank() == opts.rootRank
        return group.gather([output.tensor_split(group.size())] if is_root else [], [own], opts)

    dist.ProcessGroup.gather_single = gather_single


def _mend_shrunk_groups() -> None:
    """`shrink_group` labels any backend for the CPU as Gloo, so DDP would cast it and crash.

    It also takes the excluded ranks of the group for global ones, as it lists the others.
    """
    c10d = dist.distributed_c10d
    original = c10d._finalize_shrunk_group

    def finalize(old: Any, excluded: set[int], backend: Any, *arguments: Any) -> Any:
        if backend.name() != "tntcomm":
            return original(old, excluded, backend, *arguments)
        ranks = dist.get_process_group_ranks(old["process_group"])
        group = original(old, excluded, backend, *arguments)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), group.BackendType.CUSTOM, backend)
        group._set_default_backend(group.BackendType.CUSTOM)
        left = [rank for place, rank in enumerate(ranks) if place not in excluded]
        numbered = enumerate(range(len(left)) if old["is_default_group"] else left)
        c10d._world.pg_group_ranks[group] = {rank: place for place, rank in numbered}
        return group

    c10d._finalize_shrunk_group = finalize


def _pass_on_lazy_views(name: str, key: Any) -> None:
    """The dispatcher would give the backend a copy of `x.conj().imag`, and so lose the result."""
    operator = getattr(torch.ops.c10d, name).default
    parameters = [argument.name for argument in operator._schema.arguments]
    if "process_group" not in parameters:
        return
    original, place = torch.library.get_kernel(operator, key), parameters.index("process_group")

    def kernel(keys: Any, *arguments: Any) -> Any:
        group, cpu = dist.ProcessGroup.unbox(arguments[place]), torch.device("cpu")
        is_ours = cpu in group._device_types and group._get_backend(cpu).name() == "tntcomm"
        if is_ours and keys.has(torch.DispatchKey.CPU):
            return operator.redispatch(keys.remove(key), *arguments)
        return original.call_boxed(keys, *arguments)

    _kernels.impl(name, kernel, key.name, with_keyset=True)


def apply() -> None:
    names = ["is_success", "exception"]
    if torch.__version__ < "2.16":
        names += ["is_completed", "result", "source_rank", "_source_rank"]
        _route_gather_single()
    for name in names:
        if hasattr(Work, name):
            setattr(Work, name, _forwarding(name))
    _mend_shrunk_groups()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            for key in (torch.DispatchKey.Negative, torch.DispatchKey.Conjugate):
                _pass_on_lazy_views(name.removeprefix("c10d::"), key)
