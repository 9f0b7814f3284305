"""The collectives as plans: built once from an example value, then run or started many times."""

cimport cython
from libc.stdint cimport uint64_t

from tntcomm._arrays.leaf cimport Leaf
from tntcomm._arrays.nest cimport Nest, as_bytes
from tntcomm._calls cimport (
    Options, allgather_options, allreduce_options, barrier_options, broadcast_options, flatten_for,
    prepare, refuse,
)
from tntcomm._collectives cimport check_group, communicator_of
from tntcomm._core cimport Communicator, Request
from tntcomm._direct cimport Direct, describe_plain, prepare_direct, run_direct
from tntcomm._native cimport TNT_BROADCAST, tnt_description, tnt_form

from tntcomm import _messages


@cython.freelist(4)
cdef class _Plan:
    cdef Options options
    cdef object group
    cdef uint64_t form  # 0 accepts any value
    cdef bytes described
    cdef object blank  # what a broadcast's receiver stands in for None

    cdef int _learn(self, object example, object group) except -1:
        cdef tnt_description plain
        cdef tnt_description *description = &plain
        cdef Nest nest
        check_group(group)
        if not describe_plain(&plain, &self.options, example):
            nest = flatten_for(&self.options, example, is_root=False)
            description = &nest.description
        self.group = group
        self.form = tnt_form(description)
        self.described = as_bytes(description)
        return 0

    cdef Request _prepare(self, Communicator communicator, object x, object out):
        cdef bint is_root = communicator.rank == self.options.root
        if x is None and self.options.collective == TNT_BROADCAST and not is_root:
            x = self.blank if out is None else out
        cdef Nest nest = flatten_for(&self.options, x, is_root)
        if self.form and tnt_form(&nest.description) != self.form:
            raise ValueError(_messages.different_form(as_bytes(&nest.description), self.described))
        return prepare(communicator, &self.options, nest, out)

    cdef object _call(self, object x, object out, bint blocking):
        cdef Communicator communicator = communicator_of(self.group)
        cdef Direct direct
        cdef Request request = None
        try:
            if not blocking or not prepare_direct(
                &direct, communicator, &self.options, x, out, self.form
            ):
                request = self._prepare(communicator, x, out)
        except Exception as error:
            refuse(communicator, self.options.collective, error)
            raise
        if request is None:
            return run_direct(&direct, communicator, x, out)
        return request.run() if blocking else request.start()


cdef class TensorAllreducer(_Plan):
    """An `allreduce` for values of the form of `x`. Building it sends nothing."""

    def __init__(self, x, group=None, *, op="sum", algorithm="auto", compression=None):
        self.options = allreduce_options(op, algorithm, compression)
        self._learn(x, group)

    def allreduce(self, x, out=None):
        """Run the collective and return its result."""
        return self._call(x, out, blocking=True)

    def start(self, x, out=None):
        """Start the collective in the background and return a `Request`."""
        return self._call(x, out, blocking=False)


cdef class TensorBroadcaster(_Plan):
    """A `broadcast` for values of the form of `x`. Building it sends nothing.

    A receiver may build it from None, and then learns the form from the root at each call.
    """

    def __init__(self, x, root_rank=0, group=None, *, algorithm="auto"):
        self.options = broadcast_options(root_rank, algorithm)
        self._learn(x, group)
        cdef Nest nest = flatten_for(&self.options, x, is_root=False)
        for leaf in nest.leaves + (nest.texts or []):
            (<Leaf>leaf).result = (<Leaf>leaf).placeholder()
        self.blank = nest.assemble(in_place=False)
        if x is None:
            self.form = 0

    def broadcast(self, x=None, out=None):
        """Run the collective and return its result. Only the root need pass `x`."""
        return self._call(x, out, blocking=True)

    def start(self, x=None, out=None):
        """Start the collective in the background and return a `Request`."""
        return self._call(x, out, blocking=False)


cdef class TensorAllgatherer(_Plan):
    """An `allgather` for values of the form of `x`, of any length on `axis`.

    With `axis=None` each leaf is flattened. Building it sends nothing.
    """

    def __init__(self, x, group=None, *, axis=None, algorithm="auto"):
        self.options = allgather_options(axis, algorithm)
        self._learn(x, group)

    def allgather(self, x, out=None):
        """Run the collective and return its result."""
        return self._call(x, out, blocking=True)

    def start(self, x, out=None):
        """Start the collective in the background and return a `Request`."""
        return self._call(x, out, blocking=False)


cdef class Barrier(_Plan):
    """A `barrier` that can also run in the background. Building it sends nothing."""

    def __init__(self, group=None, *, algorithm="auto"):
        self.options = barrier_options(algorithm)
        self._learn(None, group)

    def execute(self):
        """Return once every rank has reached the barrier."""
        self._call(None, None, blocking=True)

    def start(self):
        """Reach the barrier, and return a `Request` that is done once every rank has."""
        return self._call(None, None, blocking=False)
