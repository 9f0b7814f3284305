"""Starting a job from a script or a notebook."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


def spawn(
    function: Callable[..., _T],
    ranks: int,
    *,
    args: Sequence[Any] = (),
    timeout: float | None = None,
    survive: bool = False,
) -> list[_T]:
    """Call `function(*args)` on every rank of a fresh job on this host, and return the results.

    It needs no MPI, and no `if __name__ == "__main__"` guard. What the ranks print appears on this
    process's `sys.stdout` and `sys.stderr` as they print it. Ctrl-C interrupts them all, and they
    die with this process.

    Args:
        function: It may be a lambda, a closure or a notebook's function. It must be picklable by
            cloudpickle, as must `args` and its results.
        ranks: How many processes to start. They inherit the environment and `sys.path`.
        args: Every rank gets a copy.
        timeout: The seconds that the whole job may take; by default, there is no limit.
        survive: Let the other ranks go on if one raises or dies; see `Group.shrink`.

    Returns:
        Each rank's result, in rank order. With `survive`, a lost rank's entry is a `PeerLostError`
        that gives the cause.

    Raises:
        RuntimeError: A rank raised or died, and the others were ended; with `survive`, all ranks
            were lost. The message holds the first one's traceback.
        TimeoutError: The time ran out. The message shows where each rank was.
    """
    from tntcomm._launch import spawner

    seconds = math.inf if timeout is None else timeout
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple of arguments, such as (x,), not {type(args).__name__}"
        )
    return spawner.call_on_ranks(function, ranks, tuple(args), seconds, survives=bool(survive))
