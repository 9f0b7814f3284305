"""Registers the backend, and makes a process group when PyTorch asks for one."""

import datetime
import sys
import weakref
from typing import Any

import torch.distributed as dist

from tntcomm._api.group import Group
from tntcomm._arrays import kinds
from tntcomm._bootstrap import launch_env
from tntcomm._bootstrap.launch_env import Given
from tntcomm._errors import LaunchError
from tntcomm._runtime import state
from tntcomm.torch import _torch_private
from tntcomm.torch._process_group import NAME, ProcessGroup

# For each job that was started from PyTorch's store, the default process group of that time.
_owners: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def _is_launched_as(rank: int, size: int) -> bool:
    """A launcher may have started only one process on each host, which has spawned the ranks."""
    place = launch_env.launched_rank(), launch_env.launched_size()
    return place == (rank, size) and size > 1 and not state.is_ranks_child()


def _join(store: Any, rank: int, size: int, timeout: float | None) -> bool:
    """Make this process that rank of a job of that size. Return whether that took the store."""
    if state.is_running():
        place = state.get_rank(), state.get_size()
        if place != (rank, size):
            raise LaunchError(
                f"PyTorch has this process as rank {rank} of {size}, but it is already rank "
                f"{place[0]} of {place[1]} in a tntcomm job; call init_process_group() before any "
                "call that needs the job, or tntcomm.finalize() first"
            )
        return False
    if _is_launched_as(rank, size):
        try:
            if state.current(None, timeout).place[:2] == (rank, size):
                return False
            state.finalize()
        except LaunchError:  # as under srun with no MPI library, where a store will do
            if not _torch_private.is_shared(store):
                raise
    state.start_with_store(Given(rank, size, store, is_store_new=False), timeout)
    return True


def _end_own_job() -> None:
    if state.running in _owners:
        state.finalize()


def _seconds(timeout: datetime.timedelta) -> float | None:
    """PyTorch's default leaves the choice to TNTCOMM_TIMEOUT."""
    return None if timeout == dist.constants.default_pg_timeout else timeout.total_seconds()


def _create(request: Any, options: Any) -> ProcessGroup:
    is_default, timeout = not request.global_ranks_in_group, _seconds(request.timeout)
    rank = request.group_rank if is_default else dist.get_rank()
    size = request.group_size if is_default else dist.get_world_size()
    members = request.global_ranks_in_group or range(size)
    if state.running in _owners and (is_default or _owners[state.running]() != dist.group.WORLD):
        _end_own_job()
    if len(members) < size and not state.is_running():
        raise LaunchError(
            f"all ranks must start tntcomm's job together, but only {list(members)} are in this "
            f'group; first call new_group(backend="{NAME}") on every rank'
        )
    others = _torch_private.other_backends(sys._getframe(1), NAME, request, options)
    took_store = _join(request.store, rank, size, timeout)
    group = Group._open_apart(members, 0, timeout)
    created = ProcessGroup(request.store, group, others, _end_own_job if is_default else None)
    if took_store:
        _owners[state.running] = weakref.ref(created if is_default else dist.group.WORLD)
    return created


def register() -> None:
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        kinds.PACKAGES.extend(("torch", "threading", "typing_extensions"))
