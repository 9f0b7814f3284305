"""Runs an action on every rank, so that all go on or all raise."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from tntcomm._api.collectives import allreduce
from tntcomm._api.group import Group
from tntcomm._api.objects import allgather_object
from tntcomm._runtime.job import find_disagreement

_Result = TypeVar("_Result")


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy


def _shared(error: Exception) -> Exception:
    vars(error)["_tnt_is_shared"] = True
    return error


def attempt(action: Callable[[], _Result]) -> tuple[_Result | None, Exception | None]:
    try:
        return action(), None
    except Exception as error:
        return None, error


def report(group: Group, result: _Result | None, error: Exception | None) -> dict[int, _Result]:
    """Return the results that are not None, by rank; or raise this rank's error, or the first."""
    reports = allgather_object((result, error and _portable(error)), group=group)
    for rank, (_, others) in enumerate(reports):
        if error is None and others is not None:
            error = others
            error.add_note(f"This was raised on rank {group.to_global_rank(rank)}.")
    if error is not None:
        raise _shared(error)
    return {rank: each for rank, (each, _) in enumerate(reports) if each is not None}


def is_shared(error: BaseException) -> bool:
    """Whether every rank is known to have raised at the same point."""
    return "_tnt_is_shared" in vars(error)


def conclude(group: Group, result: _Result | None, error: Exception | None) -> dict[int, _Result]:
    """As `report`, and cheap if no rank has anything to say."""
    if not allreduce(result is not None or error is not None, "or", group=group):
        return {}
    return report(group, result, error)


def together(group: Group, action: Callable[[], _Result | None]) -> dict[int, _Result]:
    return conclude(group, *attempt(action))


def check_alike(group: Group, settings: dict[int, dict[str, Any]]) -> None:
    """`settings` holds some ranks' arguments by name."""
    if flaw := find_disagreement({group.to_global_rank(r): own for r, own in settings.items()}):
        raise _shared(ValueError(flaw))
