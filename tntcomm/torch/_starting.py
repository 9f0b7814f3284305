"""Registers the backend, and finds the job and the members for each group that PyTorch makes."""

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
    is_shared = _torch_private.is_shared(store)
    # MPI starts only once, so it must not start as a job of one if the store could serve it.
    if _is_launched_as(rank, size) and not (is_shared and launch_env.lacks_process_manager()):
        try:
            if state.current(None, timeout).place[:2] == (rank, size):
                return False
            state.finalize()
        except LaunchError:  # as under srun with no MPI library, where a store will do
            if not is_shared:
                raise
    state.start_with_store(Given(rank, size, store, is_store_new=False), timeout)
    return True


def _end_own_job() -> None:
    if state.running in _owners:
        state.finalize()


def _find_members(request: Any, timeout: float | None) -> list[int]:
    """Start the job if need be, in which each process then has the rank that PyTorch gives it."""
    is_default = not request.global_ranks_in_group
    rank = request.group_rank if is_default else dist.get_rank()
    size = request.group_size if is_default else dist.get_world_size()
    members = request.global_ranks_in_group or list(range(size))
    world = request.process_group if is_default else dist.group.WORLD
    if state.running in _owners and _owners[state.running]() is not world:
        state.finalize()
    if len(members) < size and not state.is_running():
        raise LaunchError(
            f"all ranks must start tntcomm's job together, but only {members} are in this "
            'group; first call new_group(backend="tntcomm") on every rank'
        )
    if _join(request.store, rank, size, timeout):
        _owners[state.running] = weakref.ref(world)
    return members


def _create(request: Any, options: Any) -> Any:
    _torch_private.check_release()
    from tntcomm.torch._backend import Backend, seconds_unless_default

    timeout, ranks = seconds_unless_default(request.timeout), request.global_ranks_in_group
    if ranks and Backend.default:  # whose ranks are not the job's, once it has been shrunk
        members = list(map(Backend.default.group.to_global_rank, ranks))
    else:
        members = _find_members(request, timeout)
    return Backend(Group._open_apart(members, 0, timeout), None if ranks else _end_own_job)


def register() -> None:
    if "tntcomm" not in dist.Backend.backend_list:
        # PyTorch gives every group the default one's `device_id`, and needs a backend for that.
        dist.Backend.register_backend("tntcomm", _create, True, devices=["cpu", "cuda"])
        kinds.PACKAGES.extend(("torch", "threading", "typing_extensions"))
