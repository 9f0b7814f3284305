r"""Binary trees, numbered in order so that each subtree is a run of consecutive ranks.

Allreduce uses two trees, one for each half of the value (Sanders, Speck and Traeff's two-tree
algorithm). The second is the first shifted by one rank. No rank is an inner node of both, so each
sends and receives about as much as in a ring. For seven ranks:

          3                  2
        /   \              /   \
       1     5            0     4
      / \   / \          / \   / \
     0   2 4   6        6   1 3   5

Restrictions: none.
Cost: allreduce  2 log2(P) a + 2n b + n c, once the pipeline is full
      allgather  2 log2(P) a + n log2(P) b
      broadcast  log2(P) a + 2n b, once the pipeline is full; reduce adds 2n c
      barrier    2 log2(P) a
"""

from collections.abc import Iterator
from typing import NamedTuple

from tntcomm._algorithms.schedule import Action, Schedule, Step, by_round


class _Edge(NamedTuple):
    """The link between a rank and its parent or one of its children."""

    peer: int
    to_parent: bool
    subtree: range  # the ranks below the edge, modulo P
    up_time: int
    down_time: int


def _reach(node: int) -> int:
    """Nodes count from 1. A node's subtree holds the nodes nearer to it than its lowest set bit."""
    return node & -node


def _top(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def _parent(node: int, size: int) -> int:
    while True:
        node = (node - _reach(node)) | (2 * _reach(node))
        if node <= size:
            return node


def _children(node: int, size: int) -> list[int]:
    distances = [_reach(node) >> shift for shift in range(1, _reach(node).bit_length())]
    right = [node + distance for distance in distances if node + distance <= size]
    return [node - distance for distance in distances[:1]] + right[:1]


def _edges(rank: int, size: int, shift: int = 0) -> Iterator[_Edge]:
    node = (rank + shift) % size + 1
    links = [(child, child) for child in _children(node, size)]
    if node != _top(size):
        links.append((_parent(node, size), node))
    for other, lower in links:
        height = _reach(lower).bit_length()
        subtree = range(lower - _reach(lower) - shift, min(lower + _reach(lower) - 1, size) - shift)
        peer = (other - 1 - shift) % size
        yield _Edge(peer, lower == node, subtree, height, 2 * size.bit_length() - height)


def _up(
    edge: _Edge, arrival: Action, first: int, width: int, aside: bool = False
) -> tuple[int, Step]:
    if edge.to_parent:
        return edge.up_time, Step(Action.SEND, edge.peer, first, width)
    return edge.up_time, Step(arrival, edge.peer, first, width, edge.subtree, aside)


def _down(edge: _Edge, first: int, width: int) -> tuple[int, Step]:
    action = Action.RECEIVE if edge.to_parent else Action.SEND
    return edge.down_time, Step(action, edge.peer, first, width)


def _height(size: int) -> int:
    return size.bit_length() - 1


def _lanes(size: int) -> int:
    """One fragment for each level on the way up and down keeps every link busy."""
    return 2 * (size - 1).bit_length()


def allreduce(rank: int, size: int, root: int) -> Schedule:
    steps = []
    for half in (0, 1):
        for edge in _edges(rank, size, shift=half):
            steps += [_up(edge, Action.REDUCE, half, 1), _down(edge, half, 1)]
    return Schedule(2, by_round(steps), 2 * _height(size), _lanes(size))


def allgather(rank: int, size: int, root: int) -> Schedule:
    """Subtrees' values go up; what lies on either side of a subtree comes down."""
    steps = [(0, Step(Action.COPY, rank, rank))]
    for edge in _edges(rank, size):
        start, stop = edge.subtree.start, edge.subtree.stop
        steps.append(_up(edge, Action.RECEIVE, start, stop - start))
        sides = (range(start), range(stop, size))
        steps += [_down(edge, side.start, len(side)) for side in sides if side]
    return Schedule(size, by_round(steps), 2 * _height(size), _lanes(size), widest=size - 1)


def broadcast(rank: int, size: int, root: int) -> Schedule:
    edges = _edges(rank, size, shift=_top(size) - 1 - root)
    rounds = by_round(_down(edge, 0, 1) for edge in edges)
    if rank == root:
        rounds[-1].append(Step(Action.COPY, rank))
    return Schedule(1, rounds, _height(size), _lanes(size))


def reduce(rank: int, size: int, root: int) -> Schedule:
    edges = _edges(rank, size, shift=_top(size) - 1 - root)
    rounds = by_round(_up(edge, Action.REDUCE, 0, 1, aside=rank != root) for edge in edges)
    return Schedule(1, rounds, _height(size), _lanes(size))


def barrier(rank: int, size: int, root: int) -> Schedule:
    steps = []
    for edge in _edges(rank, size):
        steps += [_up(edge, Action.RECEIVE, 0, 0), _down(edge, 0, 0)]
    return Schedule(0, by_round(steps), 2 * _height(size))
