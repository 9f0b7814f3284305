"""Runs your own code on several ranks, from a test."""

from collections.abc import Callable
from typing import TypeVar

from tntcomm._launch import spawner

__all__ = ["run"]

_T = TypeVar("_T")


def run(function: Callable[[], _T], ranks: int, *, timeout: float = 60) -> list[_T]:
    """As `tntcomm.spawn`, but with a timeout, and with MPI if a library is installed.

    That library's launcher then starts the ranks, so the function may use mpi4py too. All that the
    ranks print goes to `sys.stdout`.

    Raises:
        RuntimeError: A rank raised or died. The message holds the first failure's traceback.
        TimeoutError: The job ran for `timeout` seconds. The message shows where each rank was.
    """
    return spawner.call_on_ranks(function, ranks, (), timeout, with_mpi=True, merges_output=True)
