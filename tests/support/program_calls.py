"""The calls that programs make, each with NumPy's answer.

A call is a function of a `Turn`. Its other parameters are drawn by their names, in their order, by
`program_steps.Arguments`. Where it yields, the rank may go on with later steps first.
"""

import time

import numpy as np
import pytest
import values
from jobs import open_group
from program_turns import NEEDS_GROUP, assert_value, bits, leaves
from values import Leaf, map_leaves

CALLS = {}


def call(function):
    CALLS[function.__name__] = function
    return function


@call
def allreduce(turn, op, form, algorithm, compression):
    options = {"op": op, "algorithm": turn.usable(algorithm), "compression": compression}
    return turn.collective(turn.own(form), turn.reduced(form, op), **options)


@call
def reduce(turn, op, form, root):
    expected = turn.reduced(form, op) if turn.rank == root else None
    return turn.collective(turn.own(form), expected, op=op, root=root)


@call
def reduce_scatter(turn, op, table):
    rows = map_leaves(lambda x: np.array_split(x, turn.size)[turn.rank], turn.reduced(table, op))
    return turn.collective(turn.own(table), rows, op=op)


@call
def scan(turn, op, form, exclusive):
    expected = turn.reduced(form, op, turn.rank + (not exclusive))
    return turn.collective(turn.own(form), expected, op=op, exclusive=exclusive)


@call
def broadcast(turn, form, root, learners, algorithm):
    x = None if turn.rank in learners and turn.rank != root else turn.own(form)
    return turn.collective(x, turn.data(form, root), root=root, algorithm=turn.usable(algorithm))


def gathering(turn, axis, form, uneven):
    """Return this rank's piece of the form, and all pieces joined."""

    def piece(leaf, rank):
        return turn.data(values.shortened(leaf, rank, axis) if uneven else leaf, rank)

    def whole(leaf):
        pieces = [piece(leaf, rank) for rank in range(turn.size)]
        return np.concatenate(pieces, axis if leaf.shape else None)

    return map_leaves(lambda leaf: piece(leaf, turn.rank), form), map_leaves(whole, form)


@call
def allgather(turn, axis, form, uneven, algorithm):
    x, whole = gathering(turn, axis, form, uneven)
    return turn.collective(x, whole, axis=axis, algorithm=turn.usable(algorithm))


@call
def gather(turn, axis, form, uneven, root):
    x, whole = gathering(turn, axis, form, uneven)
    return turn.collective(x, whole if turn.rank == root else None, root=root, axis=axis)


@call
def scatter(turn, axis, table, root, learners, uneven):
    splits = turn.splits(leaves(table)[0].shape[axis], root) if uneven else None
    cuts = splits.cumsum() if uneven else turn.size
    piece = map_leaves(lambda x: np.array_split(x, cuts, axis)[turn.rank], turn.data(table, root))
    x = None if turn.rank in learners and turn.rank != root else turn.own(table)
    splits = splits if turn.rank == root else None
    return turn.collective(x, piece, root=root, axis=axis, splits=splits)


@call
def alltoall(turn, table, splitters, uneven):
    def rows(leaf, rank):
        # All leaves must lose the same number of rows, so their own seeds do not count.
        shortened = values.shortened(Leaf(leaf.dtype, leaf.shape, 1), rank, 0) if uneven else leaf
        return turn.data(Leaf(leaf.dtype, shortened.shape, leaf.seed), rank)

    def sent_here(leaf, rank):
        x = rows(leaf, rank)
        cuts = turn.splits(len(x), rank).cumsum() if rank in splitters else turn.size
        return np.array_split(x, cuts)[turn.rank]

    ranks = range(turn.size)
    x = map_leaves(lambda leaf: rows(leaf, turn.rank), table)
    joined = map_leaves(lambda leaf: np.concatenate([sent_here(leaf, r) for r in ranks]), table)
    counts = np.array([len(sent_here(leaves(table)[0], rank)) for rank in ranks])
    own_splits = turn.splits(len(leaves(x)[0]), turn.rank) if turn.rank in splitters else None
    return turn.collective(x, joined, beside=counts, splits=own_splits)


@call
def barrier(turn, algorithm):
    options = turn.options | {"algorithm": turn.usable(algorithm)}
    arrived = time.monotonic()
    {
        "call": lambda: turn.tnt.barrier(**options),
        "start": lambda: turn.tnt.start(turn.tnt.barrier, **options).wait(),
        "plan": lambda: turn.tnt.Barrier(**options).execute(),
        "plan.start": lambda: turn.tnt.Barrier(**options).start().wait(),
    }[turn.style.how]()
    assert time.monotonic() >= turn.tnt.allreduce(arrived, "max", group=turn.group)


@call
def broadcast_object(turn, form, root):
    result = turn.tnt.broadcast_object(turn.own(form), root, **turn.options)
    assert_value(result, turn.data(form, root))


@call
def allgather_object(turn, form):
    result = turn.tnt.allgather_object(turn.own(form), **turn.options)
    assert_value(result, [turn.data(form, rank) for rank in range(turn.size)])


@call
def gather_object(turn, form, root):
    result = turn.tnt.gather_object(turn.own(form), root, **turn.options)
    everyones = [turn.data(form, rank) for rank in range(turn.size)]
    assert_value(result, everyones if turn.rank == root else None)


@call
def assert_identical(turn, form, root):
    turn.tnt.assert_identical(turn.hold(turn.data(form, root)), **turn.options)
    if len({bits(turn.data(form, rank)) for rank in range(turn.size)}) > 1:
        with pytest.raises(turn.tnt.MismatchError):
            turn.tnt.assert_identical(turn.hold(turn.own(form)), **turn.options)


@call
def send(turn, form, root):
    """The messages pass along a chain that begins at the root."""
    dest, source = turn.neighbours(1)
    if turn.rank != root:
        turn.receive(turn.data(form, source), source)
    if dest != root:
        turn.send(turn.own(form), dest)


@call
def recv(turn, lengths):
    """Small messages wait for their receiver, in order."""
    dest, source = turn.neighbours(1)
    for message in turn.messages(lengths, turn.rank):
        turn.send(message, dest)
    yield NEEDS_GROUP
    for message in turn.messages(lengths, source):
        assert_value(turn.tnt.recv(source, **turn.envelope), message)


@call
def recv_any(turn, form, root):
    if turn.rank != root:
        turn.send(turn.own(form), root)
        return
    senders = set(range(turn.size)) - {root}
    while senders:
        message, sender = turn.tnt.recv_any(**turn.envelope)
        senders.remove(sender)
        assert_value(message, turn.data(form, sender))


@call
def sendrecv(turn, form, distance, has_ends):
    dest, source = turn.neighbours(distance or 1)
    if has_ends:
        dest, source = dest if dest > turn.rank else None, source if source < turn.rank else None
    expected = None if source is None else turn.data(form, source)
    x, out = turn.hold_both(turn.own(form), expected)
    assert_value(turn.tnt.sendrecv(x, dest, source, out=out, **turn.envelope), expected, out)


@call
def start_send(turn, form, distance):
    dest, source = turn.neighbours(distance)
    expected = turn.data(form, source)
    x, out = turn.hold(turn.own(form)), turn.blank(expected)
    starts = {
        "send": lambda: turn.tnt.start_send(x, dest, **turn.envelope),
        "recv": lambda: turn.tnt.start_recv(source, out=out, **turn.envelope),
    }
    requests = {half: starts[half]() for half in turn.random.sample(list(starts), 2)}
    yield NEEDS_GROUP
    results = {half: requests[half].wait() for half in turn.random.sample(list(starts), 2)}
    assert_value(results["recv"], expected, out)


@call
def last_words(turn, root, lengths):
    """The root calls `finalize` next, and the others receive only later."""
    if turn.rank != root:
        time.sleep(0.02)
    for message in turn.messages(lengths, root):
        if turn.rank != root:
            turn.receive(message, root)
            continue
        for dest in set(range(turn.size)) - {root}:
            turn.send(message, dest)


@call
def share(turn, form, root, distance):
    expected = turn.data(form, root)
    x = turn.hold(expected) if turn.rank == root else None
    shared = turn.tnt.share(x, root, **turn.options)
    sender = (root + distance) % turn.size
    assert_value(turn.tnt.broadcast(shared, sender, **turn.options), expected)
    yield
    assert_value(shared, expected)


@call
def empty(turn, array, uneven):
    own, whole = gathering(turn, 0, array, uneven)
    x = turn.tnt.empty(own.shape, own.dtype, **turn.options)
    x[...] = own
    assert_value(turn.tnt.allgather(x, **turn.options), whole)
    turn.run.memories["latest"] = x.reshape(-1).view(np.uint8)


@call
def empty_like(turn, op, form):
    own = turn.own(form)
    x = turn.tnt.empty_like(turn.hold(own), **turn.options)
    for contents, array in values.pair_leaves(own, x):
        array[...] = contents
    result = turn.tnt.allreduce(x, op, out=None if op == "mean" else x, **turn.options)
    assert_value(result, turn.reduced(form, op), tolerances=turn.tolerances(own, op))


@call
def Group(turn, path, preferred):
    members = turn.step.members
    group = open_group(path, members, preferred) if path else turn.tnt.Group(members)
    assert (tuple(group.ranks), group.rank) == (members, turn.rank)
    turn.run.groups[turn.step.group] = group


@call
def split(turn, colors, keys):
    color = colors[turn.rank]
    group = (turn.group or turn.tnt.Group()).split(color, keys[turn.rank])
    if color is None:
        assert group is None
        return
    assert tuple(group.ranks) == values.split(turn.step.members, colors, keys, color)
    turn.run.groups[f"{turn.step.number}.{color}"] = group


@call
def close(turn):
    """The requests of collectives stay open, as closing is to finish them."""
    turn.run.finish_messages()
    turn.run.groups.pop(turn.step.group).close()
