"""A model checker for the agreement of a shrink across hosts.

It runs the real `next_vote`. At each step a member sees any vote that another has ever sent, or
none, which covers delay, loss and a cut link. It thinks any of them dead, rightly or not, which
also covers a timeout. It may never take another step, which covers deaths and stalls. Members
beyond the `voters` have closed the group. Each group is shrunk once, so one decision for each group
gives one line of groups over any series of shrinks.
"""

import functools
import itertools
import random

import pytest

from tntcomm._runtime import consensus
from tntcomm._runtime.consensus import View, Vote

pytestmark = pytest.mark.no_mpi

# A state has, for each voter, all the votes that it has sent.


def vote_on(rank, size, heard, absent, abstainers):
    votes = {other: vote for other, vote in enumerate(heard) if vote}
    return consensus.next_vote(View(rank, size, votes, frozenset(absent), frozenset(abstainers)))


def visible(state, rank):
    return [sent[-1:] if other == rank else (None, *sent) for other, sent in enumerate(state)]


def cast(state, rank, vote):
    return (
        state
        if vote == state[rank][-1]
        else (*state[:rank], (*state[rank], vote), *state[rank + 1 :])
    )


def subsets(items):
    return [
        each for count in range(len(items) + 1) for each in itertools.combinations(items, count)
    ]


def decisions(state):
    found = {sent[-1].accepted for sent in state if sent[-1].is_decided}
    assert len(found) <= 1, f"two parts go on: {state}"
    return found


def search(size, voters):
    """Return all decisions that can be reached, and how many states there are."""

    @functools.cache
    def choices(rank, heard):
        return {
            vote_on(rank, size, heard, absent, abstainers)
            for absent in subsets([other for other in range(size) if other != rank])
            for abstainers in subsets([other for other in absent if other >= voters])
        }

    seen, stack, found = set(), [((Vote(),),) * voters], set()
    while stack:
        found |= decisions(state := stack.pop())
        for rank in range(voters):
            votes = (choices(rank, heard) for heard in itertools.product(*visible(state, rank)))
            following = {cast(state, rank, vote) for vote in set().union(*votes)} - seen
            seen |= following
            stack.extend(following)
    return found, len(seen)


def walk(size, voters, seed):
    draw, state = random.Random(seed), ((Vote(),),) * voters
    for rank in draw.choices(range(voters), k=12 * size):
        heard = tuple(draw.choice([*votes[-1:] * 4, *votes]) for votes in visible(state, rank))
        absent = tuple(other for other in range(size) if other != rank and draw.random() < 0.25)
        abstainers = tuple(other for other in absent if other >= voters and draw.random() < 0.5)
        state = cast(state, rank, vote_on(rank, size, heard, absent, abstainers))
    return decisions(state)


@pytest.mark.parametrize(
    ("size", "voters", "expected"),
    [
        (2, 2, {(0, 1)}),
        (4, 2, {(0, 1)}),
        pytest.param(3, 3, {(0, 1), (0, 2), (1, 2), (0, 1, 2)}, marks=pytest.mark.exhaustive),
    ],
)
def test_no_order_of_events_gives_two_decisions(size, voters, expected):
    found, states = search(size, voters)
    print(states, "states")
    assert found == expected


@pytest.mark.parametrize("walks", [200, pytest.param(5000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("size", "voters"), [(3, 3), (4, 4), (5, 5), (7, 5)])
def test_nor_does_a_random_one_in_larger_groups(size, voters, walks):
    assert len(set().union(*(walk(size, voters, seed) for seed in range(walks)))) > 2


def test_the_checker_finds_a_majority_that_is_too_small(monkeypatch):
    monkeypatch.setattr(View, "majority", property(lambda view: view.size // 2))
    with pytest.raises(AssertionError, match="two parts go on"):
        search(2, 2)


def test_the_checker_finds_a_leader_that_ignores_what_was_accepted(monkeypatch):
    real = consensus._propose

    def propose(view, own):
        proposed = real(view, own)
        return proposed._replace(accepted=view.present) if proposed != own else own

    monkeypatch.setattr(consensus, "_propose", propose)
    with pytest.raises(AssertionError, match="two parts go on"):
        [walk(3, 3, seed) for seed in range(3000)]


@pytest.mark.parametrize("size", [3, 5])
def test_a_majority_decides_whenever_the_others_die(size):
    """The members that die first run for some rounds, and the living learn of it at once."""
    for dead in itertools.combinations(range(size), size // 2):
        for last_rounds in itertools.product(range(5), repeat=len(dead)):
            votes, ends = (
                dict.fromkeys(range(size), Vote()),
                dict(zip(dead, last_rounds, strict=True)),
            )
            for number in range(30):
                absent = frozenset(rank for rank in dead if ends[rank] <= number)
                views = {rank: View(rank, size, votes, absent) for rank in votes.keys() - absent}
                assert not any(
                    consensus.is_hopeless(
                        view._replace(votes=votes | {r: consensus.next_vote(view)})
                    )
                    for r, view in views.items()
                )
                votes = votes | {rank: consensus.next_vote(view) for rank, view in views.items()}
            (decided,) = {votes[rank] for rank in set(range(size)).difference(dead)}
            assert decided.is_decided
            assert set(range(size)).difference(dead) <= set(decided.accepted)
