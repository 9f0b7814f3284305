"""Collectives on what stands for a value: its pickle, or the digests of its leaves."""

from tntcomm._api.dispatch cimport communicator_of, refuse_in
from tntcomm._arrays.leaf cimport SYMBOLIC, Leaf
from tntcomm._arrays.nest cimport Nest
from tntcomm._calls.options cimport options_of
from tntcomm._calls.prepare cimport flatten_for, prepare_own
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport Options, seal

import pickle

import numpy as np

from tntcomm._calls.prepare import gather_callers, run_own
from tntcomm._diagnostics import wording
from tntcomm._errors import MismatchError
from tntcomm._names import CALLS, Call


cdef object _dumps(object obj):
    """cloudpickle would copy a script's own classes, and the copies would not equal them."""
    try:
        pickled = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(obj)
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"obj cannot be pickled: {error}") from error
    return np.frombuffer(pickled, np.uint8)


cdef object _run(Communicator communicator, object call, object obj):
    try:
        if call.collective == "broadcast_object":
            x = _dumps(obj) if communicator.rank == call.root else None
        else:
            own = _dumps(obj)
            x = own.size, own
        request = prepare_own(communicator, call, x)
    except BaseException as error:
        refuse_in(call.group, CALLS.index(call.collective), error)
        raise
    return request.run()


cdef list _unpickle_all(tuple gathered):
    lengths, joined = gathered
    return [pickle.loads(pickled) for pickled in np.split(joined, lengths.cumsum()[:-1])]


def broadcast_object(obj, root=0, *, group=None, name=None):
    """Return the root's `obj` on every rank. It travels pickled; the other ranks' are ignored."""
    cdef Communicator communicator = communicator_of(group)
    pickled = _run(communicator, Call("broadcast_object", group, root=root, name=name), obj)
    return obj if communicator.rank == root else pickle.loads(pickled)


def allgather_object(obj, *, group=None, name=None):
    """Return a list of every rank's `obj`, in rank order. They travel pickled."""
    return _unpickle_all(
        _run(communicator_of(group), Call("allgather_object", group, name=name), obj)
    )


def gather_object(obj, root=0, *, group=None, name=None):
    """As `allgather_object`, but only `root` gets the list. The other ranks get None."""
    gathered = _run(communicator_of(group), Call("gather_object", group, root=root, name=name), obj)
    return None if gathered is None else _unpickle_all(gathered)


def assert_identical(x, *, group=None, name=None):
    """Check that `x` has the same bits on every rank. Only 16 bytes travel for each leaf.

    Raises:
        MismatchError: On every rank, naming the first leaf that differs and the ranks that do.
    """
    from tntcomm._arrays.digest import digest  # hashlib is slow to import

    cdef Communicator communicator = communicator_of(group)
    call = Call("assert_identical", op="min", name=name)
    cdef Options options = options_of(call)
    cdef Request request
    cdef Nest value
    try:
        value = flatten_for(&options, x, is_root=False)
        if value.tracing >= SYMBOLIC:
            raise TypeError(f"assert_identical cannot be used inside {value.tracer.traced_scope}")
        value.bring_to_host(with_data=True)
        own = np.array([digest((<Leaf>leaf).array) for leaf in value.leaves], np.int64)
        request = prepare_own(communicator, call, np.stack([own, ~own]))
        # So that the ranks compare the forms of their values, and not of the digests.
        seal(&request.operation, &value.description)
        request.held = value
    except BaseException as error:
        refuse_in(group, options.code, error)
        raise
    lowest, inverted_highest = request.run()
    differing = np.flatnonzero(lowest != ~inverted_highest)
    if differing.size:
        by_rank = run_own(communicator, Call("allgather"), own[differing[0]])
        text = wording.different_bits(
            communicator.place(&request.operation), value.name_of(value.leaves[differing[0]]),
            by_rank.tolist(), differing.size - 1,
        )
        raise MismatchError(text + gather_callers(communicator))
