"""How members on several hosts agree on who is left: Paxos, with each leader's rank as its ballot.

Each member sends its whole `Vote` to all whenever that changes. A member follows ever higher
leaders. A leader that a majority follows proposes the latest members that any of them has accepted,
or else those it has heard from. What a majority has accepted from one leader is decided.

No two members decide differently, whatever is lost or late and whoever is wrongly thought dead.
`tests/schedules/test_consensus.py` checks that in every order of events.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

Members = tuple[int, ...]


class Vote(NamedTuple):
    is_overdue: bool = False  # its time to wait for further members is up
    leader: int = -1
    proposer: int = -1  # of the members that it has accepted
    accepted: Members = ()
    is_decided: bool = False


class View(NamedTuple):
    """What one member knows."""

    rank: int
    size: int
    votes: Mapping[int, Vote]  # the latest of each member that has arrived, its own too
    absent: frozenset[int] = frozenset()  # thought to have died, closed the group or stalled
    abstainers: frozenset[int] = frozenset()  # those of them that closed it without ever voting

    @property
    def present(self) -> Members:
        return tuple(sorted(self.votes.keys() - self.absent))

    @property
    def is_complete(self) -> bool:
        return len(self.votes.keys() | self.absent) == self.size

    @property
    def majority(self) -> int:
        """Members may know of different abstainers, and any two majorities still overlap."""
        return (self.size - len(self.abstainers)) // 2 + 1


def _propose(view: View, own: Vote) -> Vote:
    followers = [
        vote for vote in {**view.votes, view.rank: own}.values() if vote.leader == view.rank
    ]
    if min(len(followers), len(view.present)) < view.majority:
        return own
    latest = max(followers, key=lambda vote: vote.proposer)
    return own._replace(proposer=view.rank, accepted=latest.accepted or view.present)


def next_vote(view: View) -> Vote:
    own, votes = view.votes[view.rank], view.votes.values()
    if decided := next((vote for vote in (own, *votes) if vote.is_decided), None):
        return decided
    has_waited = view.is_complete or any(vote.is_overdue for vote in votes)
    leader = max(vote.leader for vote in votes)
    if has_waited:
        leader = next((rank for rank in view.present if rank >= leader), leader)
    own = own._replace(leader=leader)
    if proposal := next((vote for vote in votes if 0 <= vote.proposer == leader), None):
        own = own._replace(proposer=leader, accepted=proposal.accepted)
    elif leader == view.rank and has_waited:
        own = _propose(view, own)
    tally = collections.Counter(
        (vote.proposer, vote.accepted) for vote in {**view.votes, view.rank: own}.values()
    )
    for (proposer, accepted), count in tally.items():
        if accepted and count >= view.majority:
            return Vote(proposer=proposer, accepted=accepted, is_decided=True)
    return own


def is_hopeless(view: View) -> bool:
    """Whether the member should give up. That never leads to two decisions."""
    own = view.votes[view.rank]
    if own.is_decided or not (view.is_complete or own.is_overdue):
        return False
    return len(view.present) < view.majority or own.leader not in view.present
