"""A tntcomm group as a `Backend` of PyTorch, which names the methods and their arguments."""

import datetime
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from tntcomm._api.group import Group
from tntcomm._calls.prepare import decline
from tntcomm.torch import _calls, _torch_private, _workarounds
from tntcomm.torch._calls import Call
from tntcomm.torch._work import Order, Work

_UNSET = datetime.timedelta(milliseconds=-1)
_SHORTEST_TIMEOUT = 0.001  # to the core, 0 means no limit
# With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch holds only the half of a backend that is in C++.
_running: set["Backend"] = set()


def _seconds(timeout: datetime.timedelta) -> float:
    return max(timeout.total_seconds(), _SHORTEST_TIMEOUT)


def seconds_unless_default(timeout: datetime.timedelta) -> float | None:
    """PyTorch's default leaves the choice to TNTCOMM_TIMEOUT."""
    return None if timeout == dist.constants.default_pg_timeout else _seconds(timeout)


def _collective(kind: str, describe: Callable[..., None]) -> Callable[..., Work | None]:
    """Return a method. `kind` is the core's name for the collective."""

    def method(self: "Backend", *arguments: Any) -> Work | None:
        call, order, options = Call(*self._of_calls), self._order, arguments[-1]
        self._count += 1
        try:
            describe(call, *arguments)
        except Exception as error:
            self._decline(kind, error)
            raise
        seconds = None if (timeout := options.timeout) == _UNSET else _seconds(timeout)
        if (order.unfinished and order.must_wait()) or (seconds and options.asyncOp):
            work = Work(call, order).start_in_turn(lambda: self._start_within(seconds, call))
            if options.asyncOp:
                self._under_way[call] = work
                return work
            work.wait()
        elif options.asyncOp:
            call.start()
            work = self._under_way[call] = Work(call, order)
            return work
        else:
            self._within(seconds, call.run) if seconds else call.run()
        return None

    return method


class Backend(_torch_private.Backend):  # type: ignore[misc]
    default: ClassVar["Backend | None"] = None  # that of PyTorch's default group
    supports_shrinking = True
    # In 2.14, reading one of these recurses for ever unless the subclass has it.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_reconfigure = supports_window = False

    def __init__(self, group: Group, after_default: Callable[[], None] | None) -> None:
        """That of the default group has a function to call once it has been shut down."""
        super().__init__(group.rank, group.size)
        self.group, self._order, self._after_default = group, Order(), after_default
        self._unfilled: dict[Call, None] = {}
        self._under_way: dict[Call, Work] = {}
        self._of_calls = group, group.rank, group.size, self._unfilled, self._under_way
        self._of_messages = group, group.rank, group.size, None, self._under_way
        self._count = 0  # of its collectives
        weakref.finalize(self, self._order.stop)
        _running.add(self)
        if after_default:
            Backend.default = self

    allreduce = allreduce_coalesced = _collective("allreduce", _calls.allreduce)
    reduce = _collective("reduce", _calls.reduce)
    broadcast = _collective("broadcast", _calls.broadcast)
    allgather = _collective("allgather", _calls.allgather)
    allgather_coalesced = _collective("allgather", _calls.allgather_coalesced)
    all_gather_single = _collective("allgather", _calls.allgather_single)
    all_gather_single_coalesced = _collective("allgather", _calls.allgather_single_coalesced)
    gather = _collective("gather", _calls.gather)
    gather_single = _collective("gather", _calls.gather_single)
    scatter = _collective("scatter", _calls.scatter)
    reduce_scatter = _collective("reduce_scatter", _calls.reduce_scatter)
    reduce_scatter_single = _collective("reduce_scatter", _calls.reduce_scatter_single)
    reduce_scatter_single_coalesced = _collective("reduce_scatter", _calls.reduce_scatter_coalesced)
    all_to_all_single = _collective("alltoall", _calls.alltoall_single)
    alltoall = _collective("alltoall", _calls.alltoall)
    barrier = _collective("barrier", _calls.barrier)

    def _decline(self, kind: str, error: Exception) -> None:
        """The peers then raise too, and later calls stay paired."""
        declining = functools.partial(decline, self.group._communicator, kind, error)
        if self._order.must_wait() and not self.group._communicator.closed:
            self._order.submit(declining)
        else:
            declining()

    def _within(self, seconds: float, wait: Callable[[], Any]) -> None:
        """The group's own timeout gives an error that names the missing ranks."""
        usual, self.group.timeout = self.group.timeout, seconds
        try:
            wait()
        finally:
            self.group.timeout = usual

    def _start_within(self, seconds: float | None, call: Call) -> None:
        """A call with a timeout of its own keeps its turn until it has ended."""
        call.start()
        if seconds:
            self._within(seconds, call.conclude)

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        options.asyncOp = False
        if seconds_unless_default(options.timeout) is None:
            options.timeout = _UNSET
        self.barrier(options)

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> Work:
        return Work(_calls.send(Call(*self._of_messages), tensors, destination, tag))

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        return Work(_calls.recv(Call(*self._of_messages), tensors, source, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _set_sequence_number_for_group(self) -> None:
        self._count = 0

    def _get_sequence_number_for_group(self) -> int:
        return self._count

    def getBackendName(self) -> str:
        return "tntcomm"

    @property
    def options(self) -> Any:
        timeout = (
            datetime.timedelta(seconds=self.group.timeout) or dist.constants.default_pg_timeout
        )
        return self.Options("tntcomm", timeout)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.group.timeout = _seconds(timeout)

    def shrink(self, excluded: list[int], flags: int, options: Any) -> "Backend":
        """Leaving comes first, as that frees the members that still wait in a call."""
        self._leave(at_once=flags == dist.distributed_c10d.SHRINK_ABORT)
        members = [member for rank, member in enumerate(self.group.ranks) if rank not in excluded]
        group = Group._open_apart(members, 0, self.group.timeout)
        after_default, self._after_default = self._after_default, None
        return Backend(group, after_default)

    def _leave(self, at_once: bool) -> None:
        if at_once and not self.group._communicator.closed:
            self.group._communicator.abandon()
        self._order.stop(None)
        self.group.close()
        _calls.fill_ended(self._unfilled)
        self._under_way.clear()

    def shutdown(self, at_once: bool = False) -> None:
        try:
            self._leave(at_once)
        finally:
            _running.discard(self)
            if after_default := self._after_default:
                Backend.default = self._after_default = None
                after_default()

    def abort(self) -> None:
        self.shutdown(at_once=True)


_workarounds.apply()
