"""Arrays in the memory that a host's ranks share."""

cimport numpy as cnp
from cpython.ref cimport PyObject

from tntcomm._api.dispatch cimport communicator_without_op, refuse_in
from tntcomm._arrays.leaf cimport NO_GPU, SYMBOLIC, Leaf
from tntcomm._arrays.nest cimport FOR_BROADCAST_ROOT, FOR_REDUCTION, Nest, Use, as_bytes, flatten
from tntcomm._calls.options cimport check_options
from tntcomm._calls.prepare cimport flatten_for, prepare
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._engine.builder cimport Options
from tntcomm._native cimport *

import math

import numpy as np

from tntcomm._arrays import forms
from tntcomm._names import CALLS

cnp.import_array()


cdef object _host_memory():
    """Only a running job needs it, and `import tntcomm` is to be quick."""
    import tntcomm._runtime.host_memory

    return tntcomm._runtime.host_memory


cdef Nest _host_value(object x, Use use, str call):
    cdef Nest value = flatten(x, "x", use, 0)
    cdef Leaf leaf
    if value.tracing >= SYMBOLIC:
        raise TypeError(f"{call} cannot be used inside {value.tracer.traced_scope}")
    for leaf in value.leaves:
        if leaf.elements is not None and use == FOR_REDUCTION:  # `share` builds them anew
            raise TypeError(
                f"{value.name_of(leaf)} holds {leaf.elements.title}, which {call} cannot put into "
                "a NumPy array; leave them out, or broadcast them"
            )
        if leaf.gpu != NO_GPU:
            raise TypeError(
                f"{value.name_of(leaf)} is on GPU {leaf.gpu}, but {call} is for the host's memory; "
                "pass a copy that is on the host"
            )
    return value


cdef list _offsets(Nest value):
    """Of the leaves, each at the start of a cache line, and then of their end."""
    cdef list offsets = [0]
    for leaf in value.leaves:
        offsets.append(offsets[-1] + tnt_round_up(cnp.PyArray_NBYTES((<Leaf>leaf).array), TNT_LINE))
    return offsets


cdef object _array_like(Leaf leaf, object memory, object offset):
    return np.ndarray((<object>leaf.array).shape, leaf.array.dtype, memory, offset)


cdef inline bint _keeps_kind(Leaf leaf) except -1:
    return leaf.library is not None and leaf.library.wraps_shared_memory


cdef Request _prepare(
    Communicator communicator, tnt_collective collective, str call, root, name, object x
):
    """Return the collective in which the ranks compare their calls."""
    cdef Options options
    check_options(&options, collective, None, root, 0, "auto", None)
    options.code, options.name = CALLS.index(call), <PyObject *>name
    return prepare(
        communicator, &options, flatten_for(&options, x, communicator.rank == options.root), None
    )


cdef Request _claim(Communicator communicator, str call, name, length):
    return _prepare(communicator, TNT_ALLGATHER, call, 0, name, _host_memory().own_claim(length))


def empty(shape, dtype=float, *, group=None, name=None):
    """Return a new NumPy array for this rank, in memory that the other ranks of its host can see.

    Every rank calls this. Collectives on such arrays, and on their contiguous views, save a copy.

    Args:
        shape: As in `numpy.empty`. It may differ by rank.
        dtype: As in `numpy.empty`, but without Python objects.
        group: The ranks that take part; by default, the whole job.
        name: As in `allreduce`.

    Raises:
        MemoryError: On every rank, if any host has too little memory.
    """
    cdef Communicator communicator = communicator_without_op(group, "empty")
    try:
        model = np.empty(0, dtype)  # a dtype may have a shape of its own
        if model.dtype.hasobject:
            raise TypeError(f"dtype is {model.dtype}, whose elements are references, not data")
        shape = np.broadcast_shapes(shape) + model.shape[1:]
        request = _claim(communicator, "empty", name, math.prod(shape) * model.itemsize)
    except BaseException as error:
        refuse_in(group, CALLS.index("empty"), error)
        raise
    memory = _host_memory().own_part(communicator, request.run(), "empty")
    return np.ndarray(shape, model.dtype, memory)


def empty_like(x, *, group=None, name=None):
    """As `empty`, for each array of a nested value. The new arrays are in C order.

    PyTorch's tensors give tensors. All other arrays, and numbers too, give NumPy arrays.
    """
    cdef Communicator communicator = communicator_without_op(group, "empty_like")
    cdef Nest value
    cdef Leaf leaf
    try:
        value = _host_value(x, FOR_REDUCTION, "empty_like")
        offsets = _offsets(value)
        request = _claim(communicator, "empty_like", name, offsets[-1])
    except BaseException as error:
        refuse_in(group, CALLS.index("empty_like"), error)
        raise
    memory = _host_memory().own_part(communicator, request.run(), "empty_like")
    for leaf, offset in zip(value.leaves, offsets):
        leaf.result = _array_like(leaf, memory, offset)
        if _keeps_kind(leaf):
            leaf.result = leaf.library.wrap(leaf.result, leaf.array.dtype, leaf.value)
    return value.assemble(in_place=False)


def share(x, root=0, *, group=None, name=None):
    """Return the root's `x` on every rank, read-only, and stored once on each host.

    Args:
        x: On the root, any value that `broadcast` takes, not on a GPU. The other ranks pass None.
        root: The sender's rank in the group.
        group: The ranks that take part; by default, the whole job.
        name: As in `allreduce`.

    Returns:
        A copy of `x`. PyTorch's tensors give tensors, and all other arrays give NumPy arrays.

    Raises:
        MemoryError: On every rank, if any host has too little memory.
    """
    cdef Communicator communicator = communicator_without_op(group, "share")
    cdef Options options
    cdef Nest value = None
    cdef Leaf leaf
    try:
        check_options(&options, TNT_BROADCAST, None, root, 0, "auto", None)
        host_memory = _host_memory()  # here, as the peers must hear if its import fails
        notice = None
        if communicator.rank == options.root:
            value = _host_value(x, FOR_BROADCAST_ROOT, "share")
            offsets = _offsets(value)
            # A tensor cannot be made read-only, so a write to one must not fault.
            stays_writable = any([_keeps_kind(leaf) for leaf in value.leaves])
            description = np.frombuffer(as_bytes(&value.description), np.uint8)
            notice = description, offsets[-1], stays_writable
        request = _prepare(communicator, TNT_BROADCAST, "share", root, name, notice)
    except BaseException as error:
        refuse_in(group, CALLS.index("share"), error)
        raise
    description, length, stays_writable = request.run()
    common = host_memory.Common(communicator, length, stays_writable)
    with common.filled_by(options.root) as memory:
        for leaf, offset in zip(value.leaves, offsets) if value is not None else ():
            np.copyto(_array_like(leaf, memory, offset), leaf.array)
    return forms.materialise(description.tobytes(), common.seal(), is_shared=True)
