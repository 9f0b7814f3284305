"""Has the members that are left of a group agree on who they are."""

import json
import logging
import math
import time
from collections.abc import Callable

from tntcomm._core import Communicator
from tntcomm._diagnostics.wording import format_deadline, format_ranks
from tntcomm._errors import PeerLostError, with_ranks
from tntcomm._runtime import consensus
from tntcomm._runtime.consensus import Members, View, Vote
from tntcomm._runtime.host_log import HostLog

_SHORTEST_NAP, _LONGEST_NAP = 0.0002, 0.02
# A longer pause was this rank's own, as when the whole job is suspended, and does not count.
_LONGEST_PAUSE = 0.25
_log = logging.getLogger("tntcomm")


class _Agreement:
    """One member's part. It names members by their ranks in the group."""

    def __init__(
        self, communicator: Communicator, log: HostLog | None, warning_after: float
    ) -> None:
        self._communicator, self._log = communicator, log
        self._next_warning = warning_after or math.inf
        self._votes = {communicator.rank: Vote()}
        self.view = View(communicator.rank, communicator.size, self._votes)
        self.gone: set[int] = set()  # these have died or closed the group

    def in_job(self, members: "set[int] | Members") -> list[int]:
        return sorted(self._communicator.ranks[member] for member in members)

    def _listen(self) -> None:
        # First, as a member may vote and then close the group.
        gone, abstainers = self._communicator.find_absent(reads_states=bool(self._log)), set()
        for member, data in self._communicator.collect_votes():
            if data:
                vote = Vote(*json.loads(data))
                self._votes[member] = vote._replace(accepted=tuple(vote.accepted))
            else:
                gone.add(member)
                abstainers |= {member} - self._votes.keys()
        self.gone |= gone
        self.view = self.view._replace(
            absent=self.view.absent | gone, abstainers=self.view.abstainers | abstainers
        )

    def _cast(self, vote: Vote) -> None:
        self._votes[self.view.rank] = vote
        self._communicator.send_vote(json.dumps(vote).encode())

    def _decide(self) -> Members | None:
        view, own = self.view, self._votes[self.view.rank]
        if self._log:
            group = self._communicator.identity
            if (view.is_complete or own.is_overdue) and not self._log.decision(group):
                self._log.propose(group, view.present)
            return self._log.decision(group)
        if (vote := consensus.next_vote(view)) != own:
            self._cast(vote)
        return vote.accepted if vote.is_decided else None

    def _time_out(self) -> bool:
        """Stop waiting for members, or else for the leader. Return False if that is this one."""
        own = self._votes[self.view.rank]
        if not own.is_overdue:
            self._cast(own._replace(is_overdue=True))
        elif own.leader == self.view.rank:
            return False
        else:
            self.view = self.view._replace(absent=self.view.absent | {own.leader})
        return True

    def _warn(self, waited: float) -> None:
        missing = set(range(self.view.size)) - self._votes.keys() - self.view.absent
        if waited > self._next_warning and missing and self.view.rank == self.view.present[0]:
            _log.warning(
                "tntcomm: the shrinking of %s has waited %g s for %s of the job. %s",
                self._communicator.name,
                self._next_warning,
                format_ranks(self.in_job(missing)),
                format_deadline(self._communicator.timeout).replace("fails", "goes on"),
            )
            self._next_warning *= 2

    def reach(self) -> Members | None:
        """Return None if this member has given up."""
        self._cast(Vote())
        waited, last = 0.0, time.monotonic()
        while True:
            before = self._votes[self.view.rank]
            self._listen()
            if members := self._decide():
                return members
            if before.is_overdue and before.leader != self._votes[self.view.rank].leader:
                waited = 0  # the members' timeouts end together, so a new leader needs its own
            if not self._log and consensus.is_hopeless(self.view):
                return None
            self._warn(waited)
            if waited > (self._communicator.timeout or math.inf):
                waited = 0
                if not self._time_out():
                    return None
                continue
            time.sleep(min(max(waited / 16, _SHORTEST_NAP), _LONGEST_NAP))
            now = time.monotonic()
            waited, last = waited + min(now - last, _LONGEST_PAUSE), now


def _exclusion(communicator: Communicator, agreement: _Agreement, members: Members | None) -> str:
    rank, present = communicator.ranks[communicator.rank], agreement.view.present
    if members:
        return (
            f"rank {rank} of the job is left out of {communicator.name}: it did not answer in "
            f"time, and {format_ranks(agreement.in_job(members))} went on without it"
        )
    return (
        f"rank {rank} of the job cannot go on with {communicator.name}: across hosts a shrink "
        f"takes {agreement.view.majority} of its {communicator.size} members, and this rank "
        f"reached no agreement with {format_ranks(agreement.in_job(present))}"
    )


def _log_losses(communicator: Communicator, gone: list[int], silent: list[int]) -> None:
    causes = [f"{format_ranks(gone)}, which ended or left"] if gone else []
    causes += [f"{format_ranks(silent)}, which did not answer in time"] if silent else []
    if causes:
        _log.warning(
            "tntcomm: %s goes on without %s", communicator.name, ", and without ".join(causes)
        )


def find_survivors(
    communicator: Communicator,
    log: HostLog | None,
    warning_after: float,
    note: Callable[[list[int], list[int]], None],
) -> list[int]:
    """Return their ranks in the job. `log` is None unless all members are on this host.

    `note` is given the ranks that are left out, and those of them that may yet be alive.
    """
    agreement = _Agreement(communicator, log, warning_after)
    try:
        members = agreement.reach() if communicator.size > 1 else (0,)
    finally:
        communicator.refuse_votes()
    everyone = set(range(communicator.size))
    if members is None or communicator.rank not in members:
        note([communicator.ranks[communicator.rank]], [])
        others = set(members or everyone.difference(agreement.view.present))
        error = PeerLostError(_exclusion(communicator, agreement, members))
        raise with_ranks(error, agreement.in_job(others))
    lost = everyone.difference(members)
    gone, silent = agreement.in_job(lost & agreement.gone), agreement.in_job(lost - agreement.gone)
    note(gone + silent, silent)
    if communicator.rank == members[0]:
        _log_losses(communicator, gone, silent)
    return [communicator.ranks[member] for member in members]
