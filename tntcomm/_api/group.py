"""Groups: sets of ranks with a communicator of their own."""

import numbers
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from tntcomm import _core
from tntcomm._bootstrap import startup
from tntcomm._diagnostics.wording import name_group
from tntcomm._runtime import splitting, state

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def _check_members(ranks: Iterable[int], own: int, size: int) -> tuple[int, ...]:
    try:
        members = tuple(map(operator.index, ranks))
    except TypeError:
        raise TypeError(f"ranks must be a sequence of integers, not {ranks!r}") from None
    outside = [rank for rank in members if not 0 <= rank < size]
    if outside:
        raise ValueError(f"the job has ranks 0 to {size - 1}, and no rank {outside[0]}")
    if len(set(members)) != len(members):
        raise ValueError(f"ranks lists a rank twice: {list(members)}")
    if own not in members:
        raise ValueError(f"rank {own} is not among {list(members)}; only members open a group")
    return members


def _open(ranks: Iterable[int], salt: int = 0, timeout: float | None = None) -> _core.Communicator:
    job = state.current()
    members = _check_members(ranks, job.membership.rank, job.membership.size)
    return job.factory.open(name_group(members), members, salt, timeout)


class Group:
    """Ranks that take part in collectives together.

    The members' collectives on a group are matched in the order in which they were started. They
    never wait for those of another group.

    Args:
        ranks: The members' ranks in the job, in the order of their ranks in the group. Every
            member, and no other rank, makes this call with the same list. Without it, you get the
            default group of all ranks, and no other rank has to take part.
    """

    __module__ = "tntcomm"

    def __init__(self, ranks: Iterable[int] | None = None) -> None:
        self._is_default = ranks is None
        self._communicator = state.current().world if ranks is None else _open(ranks)
        self._sites: set[object] = set()  # of the TensorFlow ops that have used it

    @classmethod
    def from_mpi(cls, comm: "Intracomm") -> Self:
        """Open a group of the members of an mpi4py communicator, in its order. All call this."""
        job = state.current()
        ranks = job.membership.ranks_of(comm)
        if min(ranks) < 0:
            raise ValueError("comm has members outside the communicator that was given to init()")
        job.factory.await_members(
            name_group(ranks), ranks
        )  # which names a missing one, as MPI cannot
        return cls._open_apart(ranks, startup.draw_number(comm, job.settings))

    @classmethod
    def _open_apart(cls, ranks: Iterable[int], salt: int, timeout: float | None = None) -> Self:
        """A random salt keeps this opening apart from one that another thread has under way."""
        return cls._around(_open(ranks, salt, timeout))

    @classmethod
    def _around(cls, communicator: _core.Communicator) -> Self:
        group = cls.__new__(cls)
        group._is_default, group._communicator, group._sites = False, communicator, set()
        return group

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._communicator.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return self._communicator.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the job."""
        return self._communicator.ranks

    @property
    def timeout(self) -> float:
        """Seconds that this rank waits without progress before it gives up; 0 for no limit."""
        return self._communicator.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        if not isinstance(seconds, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, or 0 for none, not {seconds!r}")
        if not seconds >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {seconds}")
        self._communicator.timeout = seconds

    def to_global_rank(self, rank: int) -> int:
        """Return the rank in the job of the member that has `rank` in the group."""
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"the group has ranks 0 to {self.size - 1}, and no rank {rank}")
        return self.ranks[rank]

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Open a group for each color. Every member calls this.

        Returns:
            The group of the members that gave this color, ordered by `key` and then by their rank
            here; None if `color` is None.
        """
        number = self._communicator.count_split()
        opened = splitting.split(state.current().factory, self._communicator, number, color, key)
        return opened and self._around(opened)

    def shrink(self) -> Self:
        """Return a new group of the members that are left. Each of them calls this, once.

        From now on, this group's calls raise on every member. `shrink` does not wait for members
        that have died or closed the group, and waits `timeout` seconds for any other. The new group
        has the same members on all of them, in their old order, and keeps the `timeout`. If another
        member is lost meanwhile, the new group's first call may fail; then shrink that group too.

        Raises:
            PeerLostError: The others have gone on without this rank. Or the group spans hosts, and
                this rank cannot reach a majority of its members.
        """
        self._communicator.revoke()
        return self._around(state.current().shrink(self._communicator))

    def close(self) -> None:
        """Finish this rank's open requests and leave the group. The default group stays open."""
        if not self._is_default:
            self._communicator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # Waiting for open requests could hide the exception for as long as the timeout.
        if kind and not self._is_default and self._communicator.has_open_requests:
            self._communicator.abandon()
        if kind and not self._is_default and issubclass(kind, Exception):
            self._communicator.mark_failing()
        self.close()

    def __repr__(self) -> str:
        return "Group()" if self._is_default else f"Group({list(self.ranks)})"


def check_group(group: object) -> None:
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be a tntcomm.Group or None, not {group!r}")
