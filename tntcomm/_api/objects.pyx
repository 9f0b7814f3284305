"""Collectives on what stands for a value: its pickle, or the digests of its leaves."""

cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.ref cimport PyObject

from tntcomm._api.dispatch cimport communicator_without_op, refuse_in
from tntcomm._arrays.digest cimport digest
from tntcomm._arrays.leaf cimport SYMBOLIC, Leaf, new_array, view_at
from tntcomm._arrays.nest cimport Nest
from tntcomm._calls.fast_path cimport fast_request
from tntcomm._calls.options cimport check_options
from tntcomm._calls.prepare cimport flatten_for, prepare
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport Options, gathered_rows, has_input, seal
from tntcomm._engine.explain cimport format_place
from tntcomm._native cimport *

import pickle

import numpy as np

from tntcomm._calls.prepare import gather_callers, run_own
from tntcomm._diagnostics import wording
from tntcomm._errors import MismatchError, with_ranks
from tntcomm._names import CALLS, Call

cnp.import_array()

cdef cnp.dtype BYTE = np.dtype(np.uint8), INT64 = np.dtype(np.int64)
cdef object dumps = pickle.dumps, loads = pickle.loads, PROTOCOL = pickle.HIGHEST_PROTOCOL
cdef tuple call_names = CALLS
cdef int BROADCAST_OBJECT = CALLS.index("broadcast_object")
cdef int ALLGATHER_OBJECT = CALLS.index("allgather_object")
cdef int GATHER_OBJECT = CALLS.index("gather_object")
cdef int ASSERT_IDENTICAL = CALLS.index("assert_identical")


cdef cnp.ndarray _pickled(object obj):
    """cloudpickle would copy a script's own classes, and the copies would not equal them."""
    cdef bytes pickled
    try:
        pickled = dumps(obj, PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(obj)
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"obj cannot be pickled: {error}") from error
    cdef cnp.npy_intp length = len(pickled)
    return view_at(pickled, <char *>pickled, BYTE, 1, &length)


cdef Request _prepare(Communicator communicator, const Options *options, x, out):
    request = fast_request(communicator, options, x, out, 0)
    if request is not None:
        return request
    value = flatten_for(options, x, communicator.rank == options.root)
    return prepare(communicator, options, value, out)


cdef Request _prepare_object(tnt_collective collective, int code, obj, root, group, name):
    """A broadcast's root is its own `out`, which saves it a copy."""
    cdef Communicator communicator = communicator_without_op(group, <str>call_names[code])
    cdef Options options
    try:
        check_options(&options, collective, None, root, 0, "auto", None)
        options.code, options.name = code, <PyObject *>name
        if collective != TNT_BROADCAST:
            return _prepare(communicator, &options, _pickled(obj), None)
        x = _pickled(obj) if communicator.rank == options.root else None
        return _prepare(communicator, &options, x, x)
    except BaseException as error:
        refuse_in(group, code, error)
        raise


cdef object _gather(Request request):
    cdef cnp.ndarray joined = request.run()
    if joined is None:
        return None
    cdef char *start = cnp.PyArray_BYTES(joined)
    cdef list objects = []
    cdef int rank
    for rank in range(request.communicator.size):
        length = gathered_rows(&request.operation, rank)
        objects.append(loads(PyMemoryView_FromMemory(start, length, PyBUF_READ)))
        start += length
    return objects


def broadcast_object(obj, root=0, *, group=None, name=None):
    """Return the root's `obj` on every rank. It travels pickled; the other ranks' are ignored."""
    request = _prepare_object(TNT_BROADCAST, BROADCAST_OBJECT, obj, root, group, name)
    pickled = request.run()
    if has_input(&request.operation):
        return obj
    cdef cnp.ndarray array = pickled
    return loads(PyMemoryView_FromMemory(cnp.PyArray_BYTES(array), len(array), PyBUF_READ))


def allgather_object(obj, *, group=None, name=None):
    """Return a list of every rank's `obj`, in rank order. They travel pickled."""
    return _gather(_prepare_object(TNT_ALLGATHER, ALLGATHER_OBJECT, obj, 0, group, name))


def gather_object(obj, root=0, *, group=None, name=None):
    """As `allgather_object`, but only `root` gets the list. The other ranks get None."""
    return _gather(_prepare_object(TNT_GATHER, GATHER_OBJECT, obj, root, group, name))


cdef cnp.ndarray _digests(Nest value):
    """Each leaf's, beside its complement. The ranks' minimum then shows their maximum too."""
    cdef cnp.npy_intp index, length = 2 * len(value.leaves)
    cdef cnp.ndarray digests = new_array(INT64, 1, &length)
    cdef int64_t *words = <int64_t *>cnp.PyArray_DATA(digests)
    for index, leaf in enumerate(value.leaves):
        words[2 * index] = digest((<Leaf>leaf).array)
        words[2 * index + 1] = ~words[2 * index]
    return digests


def assert_identical(x, *, group=None, name=None):
    """Check that `x` is the same on every rank, bit for bit. Only a hash of each array travels.

    Raises:
        MismatchError: On every rank, naming the first array that differs, and on which ranks.
    """
    cdef Communicator communicator = communicator_without_op(group, "assert_identical")
    cdef Options options
    cdef Request request
    cdef Nest value
    check_options(&options, TNT_ALLREDUCE, "min", 0, 0, "auto", None)
    options.code, options.name = ASSERT_IDENTICAL, <PyObject *>name
    try:
        value = flatten_for(&options, x, is_root=False)
        if value.tracing >= SYMBOLIC:
            raise TypeError(f"assert_identical cannot be used inside {value.tracer.traced_scope}")
        value.bring_to_host(with_data=True)
        own = _digests(value)
        request = _prepare(communicator, &options, own, None)
        # So that the ranks compare the forms of their values, and not of the digests.
        seal(&request.operation, &value.description)
    except BaseException as error:
        refuse_in(group, options.code, error)
        raise
    cdef cnp.ndarray lowest = request.run()
    cdef const int64_t *words = <const int64_t *>cnp.PyArray_DATA(lowest)
    cdef Py_ssize_t i
    differing = [i for i in range(len(value.leaves)) if words[2 * i] != ~words[2 * i + 1]]
    if differing:
        step_of = CALLS[ASSERT_IDENTICAL]
        by_rank = run_own(communicator, Call("allgather"), own[2 * differing[0]], step_of=step_of)
        text = wording.different_bits(
            format_place(&communicator.queue, communicator.name, &request.operation),
            value.name_of(value.leaves[differing[0]]), by_rank.tolist(), len(differing) - 1,
        )
        own_digest = by_rank[communicator.rank]
        others = [rank for rank, digest in zip(communicator.ranks, by_rank) if digest != own_digest]
        raise with_ranks(MismatchError(text + gather_callers(communicator, step_of)), others)
