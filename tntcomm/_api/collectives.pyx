"""The collectives as functions."""

cimport cython
from cpython.ref cimport PyObject

from tntcomm._api.dispatch cimport perform, refuse_in
from tntcomm._calls.options cimport check_options
from tntcomm._engine.builder cimport Options
from tntcomm._native cimport *

import reprlib


@cython.final
cdef class _InBackground:
    """What `start` passes in place of a group, so that a collective needs no second signature."""

    cdef object group


cdef inline object _unwrapped(object group):
    return (<_InBackground>group).group if type(group) is _InBackground else group


cdef inline object _perform(
    tnt_collective collective, x, out, group, name, op, root, axis, algorithm, compression,
    splits=None,
):
    cdef Options options
    cdef bint blocking = type(group) is not _InBackground
    if not blocking:
        group = _unwrapped(group)
    if op is "sum" and root is 0 and axis is 0 and algorithm is "auto" and compression is None:
        check_options(&options, collective, op, root, axis, algorithm, compression)
    else:  # even a `try` is a cost in a small call
        try:
            check_options(&options, collective, op, root, axis, algorithm, compression)
        except BaseException as error:
            refuse_in(group, collective, error)
            raise
    options.name, options.splits = <PyObject *>name, NULL if splits is None else <PyObject *>splits
    return perform(group, &options, x, out, blocking, plan=None)


def allreduce(x, op="sum", *, out=None, group=None, algorithm="auto", compression=None, name=None):
    """Combine every rank's `x` element by element, and return the same result on all ranks.

    Args:
        x: An array, tensor or number, or dicts, lists, tuples and dataclasses of them.
        op: "sum", "mean", "prod", "min", "max", "and", "or", "bitand", "bitor" or "bitxor", or a
            `ReductionOp`.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "hierarchical", "ring", "tree", "recursive_doubling",
            "halving_doubling", "ordered", "mpi" or "nccl".
        compression: "fp16" or "bf16" sends float32 and float64 arrays as 16-bit floats.
        name: A label that all ranks must give alike. It catches two calls that were swapped.

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
        OverflowError: On every rank, if a sum or product of Python's ints does not fit in int64.
    """
    return _perform(TNT_ALLREDUCE, x, out, group, name, op, 0, 0, algorithm, compression)


def broadcast(x, root=0, *, out=None, group=None, algorithm="auto", name=None):
    """Return the root's `x` on every rank.

    Args:
        x: On the root, the value; it may also hold str and bytes. The other ranks pass None,
            or a value with the root's nesting, dtypes and shapes, whose contents are ignored.
        root: The sender's rank in the group.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "hierarchical", "ring", "tree", "mpi" or "nccl".
        name: As in `allreduce`.

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    return _perform(TNT_BROADCAST, x, out, group, name, "sum", root, 0, algorithm, None)


def allgather(x, axis=0, *, out=None, group=None, algorithm="auto", name=None):
    """Join the ranks' arrays in rank order, as `numpy.concatenate` does.

    Args:
        x: An array, tensor or number, or any nesting of them. A scalar gives shape (size,).
        axis: The axis to join on, whose length may differ by rank; None flattens each array first.
        out: A value of the result's structure to fill and return.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "hierarchical", "ring", "tree", "recursive_doubling", "mpi" or
            "nccl".
        name: As in `allreduce`.

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    return _perform(TNT_ALLGATHER, x, out, group, name, "sum", 0, axis, algorithm, None)


def barrier(*, group=None, algorithm="auto", name=None):
    """Return once every rank has called this.

    Args:
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "hierarchical", "ring", "tree", "recursive_doubling", "mpi" or
            "nccl".
        name: As in `allreduce`.
    """
    return _perform(TNT_BARRIER, None, None, group, name, "sum", 0, 0, algorithm, None)


def reduce(x, op="sum", root=0, *, out=None, group=None, name=None):
    """As `allreduce`, but only `root` gets the result.

    The other ranks get None, and their `out` is ignored.
    """
    return _perform(TNT_REDUCE, x, out, group, name, op, root, 0, "auto", None)


def reduce_scatter(x, op="sum", *, out=None, group=None, name=None):
    """As `allreduce`, but return only this rank's rows of each array.

    Axis 0 is cut as `numpy.array_split` cuts it: the first ranks get one more row if need be.
    The arrays of `out` must have this rank's number of rows.
    """
    return _perform(TNT_REDUCE_SCATTER, x, out, group, name, op, 0, 0, "auto", None)


def scan(x, op="sum", *, exclusive=False, out=None, group=None, name=None):
    """Combine the `x` of ranks 0 up to this one, element by element and in rank order.

    Args:
        x: An array, tensor or number, or any nesting of them.
        op: As in `allreduce`.
        exclusive: Leave out this rank's own `x`. Rank 0 then gets the op's identity, such as 0 for
            "sum", or the dtype's largest value for "min". "mean" has none, and is refused.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        name: As in `allreduce`.
    """
    try:
        collective = TNT_EXCLUSIVE_SCAN if exclusive else TNT_SCAN
        if exclusive and op == "mean":
            raise ValueError('an exclusive scan has no "mean", as rank 0 would average nothing')
    except BaseException as error:
        refuse_in(_unwrapped(group), TNT_SCAN, error)
        raise
    return _perform(collective, x, out, group, name, op, 0, 0, "auto", None)


def gather(x, root=0, axis=0, *, out=None, group=None, name=None):
    """As `allgather`, but only `root` gets the result.

    The other ranks get None, and their `out` is ignored.
    """
    return _perform(TNT_GATHER, x, out, group, name, "sum", root, axis, "auto", None)


def scatter(x, root=0, axis=0, splits=None, *, out=None, group=None, name=None):
    """Cut each array of the root's `x` into a piece for each rank, and return this rank's.

    Args:
        x: On the root, an array or tensor, or any nesting of them. The other ranks pass None.
        root: The sender's rank in the group.
        axis: The axis to cut. A rank that passes None takes the root's.
        splits: The length of each rank's piece; by default, as `numpy.array_split` cuts. Only the
            root's is used.
        out: Arrays to fill and return, with the nesting, dtypes and shapes of this rank's piece.
        group: The ranks that take part; by default, the whole job.
        name: As in `allreduce`.

    Raises:
        ValueError: `out` does not fit the piece. If this is the root, all ranks raise.
    """
    return _perform(TNT_SCATTER, x, out, group, name, "sum", root, axis, "auto", None, splits)


def alltoall(x, splits=None, *, out=None, group=None, name=None):
    """Send the first `splits[0]` rows of `x` to rank 0, the next `splits[1]` to rank 1, and so on.

    Args:
        x: An array or tensor, or any nesting of ones that have equally many rows.
        splits: A count for each rank; by default, as `numpy.array_split` cuts.
        out: A value to fill and return, with exactly as many rows as this rank is sent.
        group: The ranks that take part; by default, the whole job.
        name: As in `allreduce`.

    Returns:
        The rows that this rank was sent, in the order of their senders and in the structure of `x`;
        and an int64 array of how many came from each rank.
    """
    return _perform(TNT_ALLTOALL, x, out, group, name, "sum", 0, 0, "auto", None, splits)


cdef tuple STARTABLE = (
    allreduce, broadcast, allgather, barrier, reduce, reduce_scatter, scan, gather, scatter,
    alltoall,
)


def start(collective, /, *args, **kwargs):
    """Start a collective in the background, and return a `Request` for its result.

    `start(tnt.allreduce, x, "mean").wait()` gives what `tnt.allreduce(x, "mean")` gives. Leave `x`
    and `out` alone until `wait` has returned.

    Args:
        collective: `allreduce`, `broadcast`, `allgather`, `barrier`, `reduce`, `reduce_scatter`,
            `scan`, `gather`, `scatter` or `alltoall`.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.
    """
    for known in STARTABLE:
        if collective is known:
            break
    else:
        names = ", ".join([known.__name__ for known in STARTABLE])
        raise TypeError(
            f"start takes one of tntcomm's functions {names}, followed by its arguments, not "
            f"{reprlib.repr(collective)}; messages have start_send and start_recv"
        )
    cdef _InBackground wrapped = _InBackground.__new__(_InBackground)
    wrapped.group, kwargs["group"] = kwargs.get("group"), wrapped
    return collective(*args, **kwargs)
