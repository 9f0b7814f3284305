"""The plugin's functions."""

import contextlib
import importlib
import logging
import numbers
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

import tntcomm as tnt
from tntcomm._frameworks import tensors
from tntcomm._runtime import state
from tntcomm.compat._support import checking
from tntcomm.compat.ml_comm._team import Team

_teams: weakref.WeakKeyDictionary[Any, list[Team]] = weakref.WeakKeyDictionary()  # by job


def _check_counts(least: int, **counts: Any) -> None:
    for name, count in counts.items():
        if not (isinstance(count, numbers.Real) and count % 1 == 0 and float(count) >= least):
            raise ValueError(f"{name} must be a whole number from {least}, not {count!r}")


def _team(number: int) -> Team:
    teams = _teams.get(state.running, []) if state.running else []
    if not teams:
        raise ValueError("there are no teams yet; call init(threads_per_team, teams, max_elements)")
    if number not in range(len(teams)):
        raise ValueError(f"team must be from 0 to {len(teams) - 1}, not {number!r}")
    return teams[number]


def _tensorflow() -> Any:
    return importlib.import_module("tntcomm.compat.ml_comm._tensors")


def _read(values: Iterable[Any]) -> tuple[list[Any], list[bool]]:
    """Also return which of them are a graph's."""
    if isinstance(values, np.ndarray | dict) or tensors.is_tensor(values):
        raise TypeError(f"expected a list of arrays or tensors, not a {type(values).__name__}")
    listed = list(values)
    if not tensors.is_loaded():
        return listed, [False] * len(listed)
    listed = list(map(_tensorflow().read, listed))
    return listed, list(map(_tensorflow().is_symbolic, listed))


def init_mpi() -> None:
    """Start the job, without selecting a GPU."""
    state.start()


def init(
    threads_per_team: int, teams: int, max_elements: int, framework: str | None = None
) -> None:
    """Start the job, with `teams` independent groups. A repeated call keeps those it has.

    The other arguments have no effect.
    """
    _check_counts(1, teams=teams)
    if job := state.start():
        held = _teams.setdefault(job, [])
        held += map(Team, range(len(held), int(teams)))


def finalize() -> None:
    """Let the gradients that still travel arrive, and leave the job."""
    _teams.clear()
    tnt.finalize()


def config_team(
    team: int, algorithm: int, ksteps: int, max_steps: int, verbosity: int, perf_freq: int
) -> None:
    """Set how a team averages, and count its steps from here.

    Args:
        team: Its number.
        algorithm: Has no effect.
        ksteps: After so many steps, `gradients` returns the previous step's average while this
            one travels. With `max_steps` or more, it never does.
        max_steps: How many steps the training has.
        verbosity: If not 0, rank 0 logs timings.
        perf_freq: Every how many steps it does so.
    """
    _check_counts(0, ksteps=ksteps, max_steps=max_steps, perf_freq=perf_freq)
    _team(team).configure(ksteps if ksteps < max_steps else None, perf_freq if verbosity else 0)


def gradients(values: Iterable[Any], team: int) -> list[Any]:
    """Return the ranks' averages of a list of tensors, variables or NumPy arrays."""
    listed, symbolic = _read(values)
    if any(symbolic) or tensors.KIND.is_tracing():
        return list(_tensorflow().average_in_graph(listed, lambda: _team(team)))
    return _team(team).average(listed)


def broadcast(values: Iterable[Any], root: int) -> list[Any]:
    """Return the root's values: tensors for tensors and variables, and arrays filled in place."""
    with checking("broadcast"):
        listed, symbolic = _read(values)
    known = [None if is_later else x for x, is_later in zip(listed, symbolic, strict=True)]
    if not all(symbolic):
        # A graph cannot fill an array, so that is done while the graph is built.
        with (
            _tensorflow().tf.init_scope() if tensors.KIND.is_tracing() else contextlib.nullcontext()
        ):
            known = tnt.broadcast(known, root, out=known)
    if not any(symbolic):
        return known
    later = tnt.tf.broadcast({i: x for i, x in enumerate(listed) if symbolic[i]}, root)
    return [later.get(index, value) for index, value in enumerate(known)]


def average(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Replace a NumPy array's contents with their mean over the ranks, and return it."""
    with checking("allreduce"):
        if not isinstance(array, np.ndarray) or array.dtype.kind in "biu":
            given = f"one of {array.dtype}" if isinstance(array, np.ndarray) else repr(type(array))
            raise TypeError(
                f"average works in place, so it needs a NumPy array of floats, not {given}"
            )
    tnt.allreduce(array, "mean", out=array)
    return array


def check_buffers_match(values: Iterable[Any], verbose: int = 0) -> int:
    """Return 0 if all ranks hold the same values, else 1. With `verbose`, log which differ."""
    listed, symbolic = _read([values] if isinstance(values, np.ndarray) else values)
    if any(symbolic):
        raise TypeError("check_buffers_match needs values; fetch a graph's with Session.run first")
    try:
        tnt.assert_identical(listed)
    except tnt.MismatchError as error:
        if verbose and tnt.is_master_rank():
            logging.getLogger("tntcomm").warning("tntcomm: %s", error)
        return 1
    return 0
