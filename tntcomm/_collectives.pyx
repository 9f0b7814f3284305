"""The collectives as functions."""

from tntcomm._calls cimport (
    Options, allgather_options, allreduce_options, barrier_options, broadcast_options,
    prepare_call, refuse,
)
from tntcomm._core cimport Request
from tntcomm._direct cimport Direct, prepare_direct, run_direct
from tntcomm._native cimport TNT_ALLGATHER, TNT_ALLREDUCE, TNT_BARRIER, TNT_BROADCAST

from tntcomm import _job
from tntcomm._group import Group

cdef Communicator world = None  # saves a call into Python; stale once it is closed


cdef int check_group(object group) except -1:
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be a tntcomm.Group or None, not {group!r}")
    return 0


cdef Communicator communicator_of(object group):
    global world
    cdef Communicator communicator
    if group is None:
        if world is None or world.closed:
            world = _job.current().world
        communicator = world
    else:
        check_group(group)
        communicator = group._communicator
    communicator.check_usable()
    return communicator


cdef object _run(Communicator communicator, const Options *options, object x, object out):
    cdef Direct direct
    cdef Request request = None
    try:
        if not prepare_direct(&direct, communicator, options, x, out, 0):
            request = prepare_call(communicator, options, x, out)
    except Exception as error:
        refuse(communicator, options.collective, error)
        raise
    return run_direct(&direct, communicator, x, out) if request is None else request.run()


def allreduce(x, op="sum", *, out=None, group=None, algorithm="auto", compression=None):
    """Combine every rank's `x` element by element, and return the same bits on all of them.

    Args:
        x: An array or number, or any nesting of them in dicts, lists and tuples.
        op: "sum", "mean", "prod", "min", "max", "and" or "or", or a `ReductionOp`.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring" or "tree".
        compression: Must be None.

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    cdef Communicator communicator = communicator_of(group)
    cdef Options options
    try:
        options = allreduce_options(op, algorithm, compression)
    except Exception as error:
        refuse(communicator, TNT_ALLREDUCE, error)
        raise
    return _run(communicator, &options, x, out)


def broadcast(x, root=0, *, out=None, group=None, algorithm="auto"):
    """Return the root's `x` on every rank.

    Args:
        x: On the root, the value; it may also hold str and bytes. On the other ranks, a value of
            the same form, whose contents are ignored, or None to learn the form from the root.
        root: The sender's rank in the group.
        out: A value of the result's structure to fill and return; `out=x` works in place.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring" or "tree".

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    cdef Communicator communicator = communicator_of(group)
    cdef Options options
    try:
        options = broadcast_options(root, algorithm)
    except Exception as error:
        refuse(communicator, TNT_BROADCAST, error)
        raise
    return _run(communicator, &options, x, out)


def allgather(x, axis=0, *, out=None, group=None, algorithm="auto"):
    """Join every rank's `x` in rank order, leaf by leaf, as `numpy.concatenate` does.

    Args:
        x: An array or number, or any nesting of them. A scalar gives an array of shape (size,).
        axis: The axis to join on, whose length may differ by rank; None flattens each leaf first.
        out: A value of the result's structure to fill and return.
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring" or "tree".

    Raises:
        MismatchError: The ranks' calls differ. No output was touched.
    """
    cdef Communicator communicator = communicator_of(group)
    cdef Options options
    try:
        options = allgather_options(axis, algorithm)
    except Exception as error:
        refuse(communicator, TNT_ALLGATHER, error)
        raise
    return _run(communicator, &options, x, out)


def barrier(*, group=None, algorithm="auto"):
    """Return once every rank has called this.

    Args:
        group: The ranks that take part; by default, the whole job.
        algorithm: "auto", "shared", "ring" or "tree".
    """
    cdef Communicator communicator = communicator_of(group)
    cdef Options options
    try:
        options = barrier_options(algorithm)
    except Exception as error:
        refuse(communicator, TNT_BARRIER, error)
        raise
    _run(communicator, &options, None, None)
