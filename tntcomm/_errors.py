"""The errors that a job as a whole can meet. Bad arguments raise TypeError or ValueError."""

from collections.abc import Iterable
from typing import TypeVar

CUDA_EXTRA = "install tntcomm's cuda12 or cuda13 extra, whichever the driver supports"


class CommError(RuntimeError):
    """Communication failed.

    Attributes:
        ranks: The ranks of the job that were lost, were late or disagreed with this one. It is
            empty if they are not known, and may lack some if many were lost at once.
    """

    __module__ = "tntcomm"
    ranks: tuple[int, ...] = ()


class MismatchError(CommError):
    """The ranks made different calls. No `out` was changed, and the group stays usable."""

    __module__ = "tntcomm"


class PeerLostError(CommError):
    """A member died, left or shrank the group, which now refuses further calls."""

    __module__ = "tntcomm"


class CommTimeoutError(CommError, TimeoutError):
    """Members did not arrive in time. The group now refuses further calls."""

    __module__ = "tntcomm"


class LaunchError(CommError):
    """The job was started wrongly. The message gives the remedy."""

    __module__ = "tntcomm"


_Error = TypeVar("_Error", bound=CommError)


def with_ranks(error: _Error, ranks: Iterable[int]) -> _Error:
    error.ranks = tuple(sorted(map(int, ranks)))
    return error
