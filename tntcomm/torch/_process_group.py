"""A tntcomm group behind PyTorch's `ProcessGroup`. PyTorch names the methods and the arguments."""

import datetime
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from tntcomm._api import collectives
from tntcomm._api.group import Group
from tntcomm._api.p2p import start_recv, start_recv_any, start_send
from tntcomm._calls.prepare import decline
from tntcomm.torch import _calls, _torch_private
from tntcomm.torch._calls import Call
from tntcomm.torch._work import FutureThread, StartedWork, Work

NAME = "tntcomm"
_CPU = torch.device("cpu")


def _first_tensor(arguments: Sequence[Any]) -> Tensor | None:
    for argument in arguments:
        found = _first_tensor(argument) if type(argument) in (list, tuple) else argument
        if isinstance(found, Tensor):
            return found
    return None


def _listed(function: Callable[..., Call]) -> Callable[..., Call]:
    """Turn the coalesced form of a call into that for one output and one input."""
    return lambda group, output, own, options: function(group, [output], [own], options)


def _collective(
    name: str, kind: str, describe: Callable[..., Call], options_class: Any
) -> Callable[..., Any]:
    """Return the method `name`. `kind` is the core's name for the collective."""

    def method(self: "ProcessGroup", *arguments: Any, opts: Any = None, **short: Any) -> Any:
        if opts is None and arguments and type(arguments[-1]) is options_class:
            arguments, opts = arguments[:-1], arguments[-1]
        elif opts is None:
            arguments, opts = _with_default_options(name, options_class, *arguments, **short)
        tensor = _first_tensor(arguments)
        if tensor is not None and not tensor.is_cpu:
            return getattr(self._serving(name, tensor), name)(*arguments, opts)
        return self._run(kind, describe, arguments, opts)

    return method


def _with_default_options(
    name: str, options_class: Any, *arguments: Any, op: Any = None, root: int | None = None
) -> tuple[tuple[Any, ...], Any]:
    """Serve the short forms, such as `allreduce(tensor, op)` and `broadcast(tensor, root)`."""
    options, rest = options_class(), []
    for argument in (*arguments, *(given for given in (op, root) if given is not None)):
        if isinstance(argument, dist.ReduceOp):
            options.reduceOp = argument
        elif isinstance(argument, int):
            options.rootRank = argument
        else:
            rest.append(argument)
    if name in _TAKE_LISTS and any(isinstance(argument, Tensor) for argument in rest):
        rest = [[argument] if isinstance(argument, Tensor) or argument else [] for argument in rest]
    return tuple(rest), options


_TAKE_LISTS = (
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "gather",
    "scatter",
    "reduce_scatter",
)
# By PyTorch's method: the core's collective, how to call it, and the class of the options.
_COLLECTIVES: dict[str, tuple[str, Callable[..., Call], Any]] = {
    "allreduce": ("allreduce", _calls.allreduce, c10d.AllreduceOptions),
    "allreduce_coalesced": ("allreduce", _calls.allreduce, c10d.AllreduceCoalescedOptions),
    "reduce": ("reduce", _calls.reduce, c10d.ReduceOptions),
    "broadcast": ("broadcast", _calls.broadcast, c10d.BroadcastOptions),
    "allgather": ("allgather", _calls.allgather, c10d.AllgatherOptions),
    "allgather_coalesced": ("allgather", _calls.allgather_by_rank, c10d.AllgatherOptions),
    "all_gather_single": ("allgather", _listed(_calls.allgather_single), c10d.AllgatherOptions),
    "all_gather_single_coalesced": ("allgather", _calls.allgather_single, c10d.AllgatherOptions),
    "gather": ("gather", _calls.gather, c10d.GatherOptions),
    "gather_single": ("gather", _calls.gather_single, c10d.GatherOptions),
    "scatter": ("scatter", _calls.scatter, c10d.ScatterOptions),
    "reduce_scatter": ("reduce_scatter", _calls.reduce_scatter, c10d.ReduceScatterOptions),
    "reduce_scatter_single": (
        "reduce_scatter",
        _listed(_calls.reduce_scatter_single),
        c10d.ReduceScatterOptions,
    ),
    "reduce_scatter_single_coalesced": (
        "reduce_scatter",
        _calls.reduce_scatter_single,
        c10d.ReduceScatterOptions,
    ),
    "all_to_all_single": ("alltoall", _calls.alltoall_single, c10d.AllToAllOptions),
    "alltoall": ("alltoall", _calls.alltoall, c10d.AllToAllOptions),
}
_OLDER_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "gather_into_tensor": "gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """It also stands for its own CPU backend, of which PyTorch asks what it supports."""

    supports_coalescing = supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(
        self, store: Any, group: Group, others: Any, after_shutdown: Callable[[], None] | None
    ) -> None:
        """`others` is a process group for tensors on other devices, or None."""
        super().__init__(group.rank, group.size)
        self._group, self._others, self._after_shutdown = group, others, after_shutdown
        self._store, self._name, self._description = store, "", ""
        self._futures = FutureThread()
        weakref.finalize(self, self._futures.stop)

    def _serving(self, name: str, tensor: Tensor) -> Any:
        if self._others is None:
            raise TypeError(
                f"the {NAME} backend is for CPU tensors, but {name} was given one on "
                f'{tensor.device}; start the group with "cpu:{NAME},cuda:nccl"'
            )
        return self._others

    def _run(
        self, kind: str, describe: Callable[..., Call], arguments: Sequence[Any], options: Any
    ) -> Work:
        group, futures = self._group, self._futures
        try:
            call = describe(group, *arguments, options)
        except Exception as error:
            # The peers then raise too, and later calls stay paired.
            declining = functools.partial(decline, group._communicator, kind, error)
            if futures.has_earlier_tasks() and not group._communicator.closed:
                futures.submit(declining)
            else:
                declining()
            raise
        if not options.asyncOp and not futures.has_earlier_tasks():
            call.finish(call.function(*call.arguments, group=group, **call.keywords))
            return Work(call.result)
        start = functools.partial(
            collectives.start, call.function, *call.arguments, group=group, **call.keywords
        )
        return StartedWork(call, start, futures)

    def barrier(self, opts: Any = None, timeout: datetime.timedelta | None = None) -> Work:
        opts = opts or c10d.BarrierOptions()
        opts.timeout = timeout or opts.timeout
        if opts.timeout <= datetime.timedelta():
            return self._run("barrier", _calls.barrier, (), opts)
        # The group's own timeout gives an error that names the missing ranks.
        usual, self._group.timeout = self._group.timeout, opts.timeout.total_seconds()
        try:
            work = self._run("barrier", _calls.barrier, (), opts)
            if not opts.asyncOp:
                work.wait()
        finally:
            self._group.timeout = usual
        work.default_timeout = opts.timeout
        return work

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        options = c10d.BarrierOptions()
        options.asyncOp = False
        self.barrier(options, timeout).wait()

    def _message(self, name: str, tensors: Sequence[Tensor], *address: int) -> Any:
        tensor, call, group = _calls.only(tensors), Call(tensors), self._group
        if not tensor.is_cpu:
            return getattr(self._serving(name, tensor), name)(tensors, *address)
        if name == "send":
            start = functools.partial(start_send, _calls.flat(tensor), address[0])
        elif name == "recv":
            start = functools.partial(start_recv, address[0], out=call.into(tensor))
        else:
            start = functools.partial(start_recv_any, call.into(tensor))
        return StartedWork(call, functools.partial(start, tag=address[-1], group=group))

    def send(self, tensors: Sequence[Tensor], destination: int, tag: int) -> Any:
        return self._message("send", tensors, destination, tag)

    def recv(self, tensors: Sequence[Tensor], source: int, tag: int) -> Any:
        return self._message("recv", tensors, source, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Any:
        return self._message("recv_anysource", tensors, tag)

    def _start_coalescing(self, device: Any) -> None:
        if device.type == "cpu" or self._others is None:
            raise NotImplementedError(
                f"the {NAME} backend has no _start_coalescing; give _coalescing_manager no device"
            )
        self._others._start_coalescing(device)

    def _end_coalescing(self, device: Any) -> Any:
        return self._others._end_coalescing(device)

    def split_group(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"the {NAME} backend has no split_group; use new_group")

    def merge_remote_group(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"the {NAME} backend has no merge_remote_group")

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._group.timeout = timeout.total_seconds()
        if self._others is not None:
            self._others.set_timeout(timeout)

    def shutdown(self) -> None:
        try:
            self._futures.stop(None)
            self._group.close()
            if self._others is not None:
                self._others.shutdown()
        finally:
            if after_shutdown := self._after_shutdown:
                self._after_shutdown = None
                after_shutdown()

    def abort(self) -> None:
        if not self._group._communicator.closed:
            self._group._communicator.abandon()
        if others := self._others:
            self._others = None
            others.abort()
        self.shutdown()

    @property
    def _device_types(self) -> list[Any]:
        return [_CPU, *(self._others._device_types if self._others is not None else ())]

    def _get_backend(self, device: Any) -> Any:
        if torch.device(device).type == "cpu":
            return self
        if self._others is None:
            raise RuntimeError(f"the {NAME} backend is for CPU tensors, not {device}")
        return self._others._get_backend(device)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        if self._others is not None:
            self._others._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        if self._others is not None:
            self._others._set_group_desc(description)


for _name, _entry in _COLLECTIVES.items():
    setattr(ProcessGroup, _name, _collective(_name, *_entry))
for _older, _name in _OLDER_NAMES.items():
    setattr(ProcessGroup, _older, getattr(ProcessGroup, _name))
for _class in (ProcessGroup, Work, StartedWork):
    _torch_private.hide_from_compiler(_class)
