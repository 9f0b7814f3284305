"""The collectives as functions."""

from tntcomm._dispatch cimport perform, refuse_in
from tntcomm._native cimport TNT_ALLGATHER, TNT_ALLREDUCE, TNT_BARRIER, TNT_BROADCAST
from tntcomm._options cimport (
    Options, allgather_options, allreduce_options, barrier_options, broadcast_options,
)


def allreduce(x, op="sum", *, out=None, group=None, algorithm="auto", compression=None):
    """Combine every rank's `x` element by element, and return the same bits on all of them.

    Args:
        x: An array, tensor or number, or any nesting of them in dicts, lists and tuples.
        op: "sum", "mean", "prod", "min", "max", "and" or "or", or a `ReductionOp`.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring", "tree" or "nccl".
        compression: "fp16" or "bf16" narrows float32 and float64 leaves while they travel.

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    cdef Options options
    try:
        options = allreduce_options(op, algorithm, compression)
    except BaseException as error:
        refuse_in(group, TNT_ALLREDUCE, error)
        raise
    return perform(group, &options, x, out, blocking=True, plan=None)


def broadcast(x, root=0, *, out=None, group=None, algorithm="auto"):
    """Return the root's `x` on every rank.

    Args:
        x: On the root, the value; it may also hold str and bytes. On the other ranks, a value of
            the same form, whose contents are ignored, or None to learn the form from the root.
        root: The sender's rank in the group.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring", "tree" or "nccl".

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    cdef Options options
    try:
        options = broadcast_options(root, algorithm)
    except BaseException as error:
        refuse_in(group, TNT_BROADCAST, error)
        raise
    return perform(group, &options, x, out, blocking=True, plan=None)


def allgather(x, axis=0, *, out=None, group=None, algorithm="auto"):
    """Join every rank's `x` in rank order, leaf by leaf, as `numpy.concatenate` does.

    Args:
        x: An array, tensor or number, or any nesting of them. A scalar gives shape (size,).
        axis: The axis to join on, whose length may differ by rank; None flattens each leaf first.
        out: A value of the result's structure to fill and return.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring", "tree" or "nccl".

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    cdef Options options
    try:
        options = allgather_options(axis, algorithm)
    except BaseException as error:
        refuse_in(group, TNT_ALLGATHER, error)
        raise
    return perform(group, &options, x, out, blocking=True, plan=None)


def barrier(*, group=None, algorithm="auto"):
    """Return once every rank has called this.

    Args:
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring", "tree" or "nccl".
    """
    cdef Options options
    try:
        options = barrier_options(algorithm)
    except BaseException as error:
        refuse_in(group, TNT_BARRIER, error)
        raise
    perform(group, &options, None, None, blocking=True, plan=None)
