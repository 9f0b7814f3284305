"""Collectives on what stands for a value: its pickle, or the digests of its leaves."""

cimport cython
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
from tntcomm._calls.prepare cimport flatten_for, prepare, refuse
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport (
    Options, ask_for_sequel, gathered_rows, has_input, has_sequel, seal,
)
from tntcomm._engine.explain cimport format_place
from tntcomm._engine.router cimport SHARED
from tntcomm._native cimport *

import pickle

import numpy as np

from tntcomm._calls.prepare import gather_callers, run_own
from tntcomm._diagnostics import wording
from tntcomm._errors import MismatchError, with_ranks
from tntcomm._names import CALLS, Call

cnp.import_array()

cdef cnp.dtype BYTE = np.dtype(np.uint8), INT64 = np.dtype(np.int64)
cdef object dumps = pickle.dumps, loads = pickle.loads, NOTHING = np.empty(0, BYTE)
cdef Py_ssize_t SMALLEST_BUFFER_BYTES = 128 * 1024  # below this, copies cost less than calls
cdef tuple call_names = CALLS
cdef int BROADCAST_OBJECT = CALLS.index("broadcast_object")
cdef int ALLGATHER_OBJECT = CALLS.index("allgather_object")
cdef int GATHER_OBJECT = CALLS.index("gather_object")
cdef int ASSERT_IDENTICAL = CALLS.index("assert_identical")


@cython.final
@cython.freelist(4)
cdef class _Pickle:
    """An object's pickle, and its large buffers, which travel out of band without a copy."""

    cdef cnp.ndarray data
    cdef list buffers  # or None

    def __call__(self, buffer):
        """Return whether the buffer is to stay in the pickle."""
        if (raw := buffer.raw()).nbytes < SMALLEST_BUFFER_BYTES:
            return True
        if isinstance(memoryview(buffer).obj, (bytes, bytearray)):  # Only there does it stay one.
            return True
        self.buffers = self.buffers or []
        self.buffers.append(np.frombuffer(raw, BYTE))
        return False


cdef _Pickle _pickled(object obj):
    """cloudpickle would copy a script's own classes, and the copies would not equal them."""
    cdef _Pickle made = _Pickle.__new__(_Pickle)
    cdef bytes pickled
    try:
        pickled = dumps(obj, 5, buffer_callback=made)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        made.buffers = None
        try:
            pickled = cloudpickle.dumps(obj, 5, buffer_callback=made)
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"obj cannot be pickled: {error}") from error
    cdef cnp.npy_intp length = len(pickled)
    made.data = view_at(pickled, <char *>pickled, BYTE, 1, &length)
    return made


cdef object _unpickled(char *start, Py_ssize_t length, list buffers):
    view = PyMemoryView_FromMemory(start, length, PyBUF_READ)
    return loads(view, buffers=buffers) if buffers else loads(view)


cdef cnp.ndarray _new_bytes(cnp.npy_intp length):
    return new_array(BYTE, 1, &length)


cdef Request _prepare(Communicator communicator, const Options *options, x, out):
    request = fast_request(communicator, options, x, out, 0)
    if request is not None:
        return request
    value = flatten_for(options, x, communicator.rank == options.root)
    return prepare(communicator, options, value, out)


cdef list _share_lengths(Communicator communicator, int step, list buffers):
    """Collective. Return the lengths of each rank's buffers."""
    cdef Options options
    cdef Request request
    try:
        check_options(&options, TNT_ALLGATHER, None, 0, 0, "auto", None)
        options.code, options.name = step, <PyObject *>None
        request = _prepare(communicator, &options, np.array(list(map(len, buffers)), INT64), None)
    except BaseException as error:
        refuse(communicator, step, error)
        raise
    lengths = iter(request.run().tolist())
    return [
        [next(lengths) for _ in range(gathered_rows(&request.operation, rank))]
        for rank in range(communicator.size)
    ]


cdef list _broadcast_buffers(Communicator communicator, Options *options, list own, list lengths):
    """Collective. Each has a call of its own, as the root's may overlap."""
    cdef list buffers = []
    cdef cnp.ndarray buffer
    cdef Request request
    if communicator.router.is_shared:
        options.algorithm = SHARED
    for index, length in enumerate(lengths):
        try:
            buffer = out = own[index] if own else _new_bytes(length)
            # Only in shared memory is a root that is its own `out` sure not to be written to.
            if own and options.algorithm == SHARED:
                buffer = out = view_at(buffer, buffer.data, BYTE, 1, cnp.PyArray_DIMS(buffer))
            elif not cnp.PyArray_ISWRITEABLE(buffer):
                out = None
            request = _prepare(communicator, options, buffer, out)
        except BaseException as error:
            refuse(communicator, options.code, error)
            raise
        request.run()
        buffers.append(buffer)
    return buffers


cdef list _gather_buffers(Communicator communicator, Options *options, list own, list lengths):
    """Collective. Each buffer is a leaf, to which the other ranks give nothing."""
    cdef Request request
    cdef bint has_result = options.collective == TNT_ALLGATHER or communicator.rank == options.root
    try:
        x = [[NOTHING] * len(each) for each in lengths]
        x[communicator.rank] = own
        out = [[_new_bytes(length) for length in each] for each in lengths] if has_result else None
        request = _prepare(communicator, options, x, out)
    except BaseException as error:
        refuse(communicator, options.code, error)
        raise
    return request.run()


cdef object _move_objects(tnt_collective collective, int code, obj, root, group, name):
    """A broadcast's root is its own `out`, which saves it a copy."""
    cdef Communicator communicator = communicator_without_op(group, <str>call_names[code])
    cdef bint gathers = collective != TNT_BROADCAST
    cdef list own = None, lengths, buffers = None, objects = []
    cdef Options options
    cdef Request request
    cdef _Pickle pickled
    cdef cnp.ndarray data = None
    try:
        check_options(&options, collective, None, root, 0, "auto", None)
        options.code, options.name = code, <PyObject *>name
        if gathers or communicator.rank == options.root:
            pickled = _pickled(obj)
            data, own = pickled.data, pickled.buffers
        request = _prepare(communicator, &options, data, None if gathers else data)
        if own:
            ask_for_sequel(&request.operation)
    except BaseException as error:
        refuse_in(group, code, error)
        raise
    data = request.run()
    if has_sequel(&request.operation):
        options.code, own = call_names.index(f"step_of_{call_names[code]}"), own or []
        lengths = _share_lengths(communicator, options.code, own)
        if gathers:
            buffers = _gather_buffers(communicator, &options, own, lengths)
        else:
            buffers = _broadcast_buffers(communicator, &options, own, lengths[options.root])
    if not gathers:
        return obj if has_input(&request.operation) else _unpickled(data.data, len(data), buffers)
    if data is None:
        return None
    cdef char *start = data.data
    cdef int rank
    for rank in range(communicator.size):
        length = gathered_rows(&request.operation, rank)
        objects.append(_unpickled(start, length, buffers and buffers[rank]))
        start += length
    return objects


def broadcast_object(obj, root=0, *, group=None, name=None):
    """Return the root's `obj` on every rank. It travels pickled; the other ranks' are ignored."""
    return _move_objects(TNT_BROADCAST, BROADCAST_OBJECT, obj, root, group, name)


def allgather_object(obj, *, group=None, name=None):
    """Return a list of every rank's `obj`, in rank order. They travel pickled."""
    return _move_objects(TNT_ALLGATHER, ALLGATHER_OBJECT, obj, 0, group, name)


def gather_object(obj, root=0, *, group=None, name=None):
    """As `allgather_object`, but only `root` gets the list. The other ranks get None."""
    return _move_objects(TNT_GATHER, GATHER_OBJECT, obj, root, group, name)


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
