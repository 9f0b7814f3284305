"""Makes sites: collectives whose leaves' shapes and data come later, from a framework's ops.

A site is a request that was prepared for empty stand-ins and is never run. So it has passed the
same checks, and sends the same header, as a call on NumPy arrays would.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport intptr_t
from libc.stdlib cimport calloc, free

from tntcomm._arrays.leaf cimport NO_GPU, Leaf
from tntcomm._arrays.nest cimport Nest, as_bytes
from tntcomm._calls cimport flatten_for, prepare
from tntcomm._core cimport Communicator
from tntcomm._dispatch cimport communicator_of, refuse_in
from tntcomm._native cimport TNT_ALLGATHER, TNT_ALLTOALL, TNT_FLATTENED, TNT_NO_AXIS, TNT_OPAQUE
from tntcomm._options cimport Options, options_of
from tntcomm._requests cimport Request

from tntcomm._names import COLLECTIVES

# A graph may run at any later time, so sites last until exit. Equal calls share one.
cdef dict sites = {}


def refuse_call(call, error):
    """Take the turn of a call that raised `error`, unless it is only being traced."""
    refuse_in(call.group, COLLECTIVES.index(call.collective), error)


@cython.final
cdef class _KeptSite:
    cdef Site site
    cdef Request request

    def __cinit__(self, Request request, bint flatten, tuple address):
        cdef Leaf leaf
        self.request = request
        self.site.channel = &request.communicator.channel
        self.site.communicator = <PyObject *>request.communicator
        self.site.model = &request.operation
        if address is not None:
            self.site.is_message = True
            self.site.peer, self.site.tag = address
            self.site.sends = request.operation.transfer.root == request.communicator.rank
        if request.operation.transfer.collective not in (TNT_ALLGATHER, TNT_ALLTOALL):
            self.site.axis_for_all = TNT_NO_AXIS
        elif flatten:
            self.site.axis_for_all = TNT_FLATTENED
        self.site.slots = <Slot *>calloc(len(request.value.leaves) + 1, sizeof(Slot))
        if self.site.slots == NULL:
            raise MemoryError
        for index, leaf in enumerate(request.value.leaves):
            end_word = leaf.described_at + 1 + cnp.PyArray_NDIM(leaf.array)
            self.site.slots[index] = Slot(leaf.described_at, end_word, leaf.type, leaf.axis)

    def __dealloc__(self):
        free(self.site.slots)


@cython.final
cdef class Traced:
    """One use of a site. `stand_in` is called on each leaf of `x` in turn.

    It returns an empty array of the leaf's dtype and number of dimensions. `gpu` is where the
    leaves will be if the op's kernel leaves them on a GPU. An `address`, of a peer and a tag, makes
    a broadcast a message between its root and one other rank.
    """

    cdef Nest value
    cdef readonly intptr_t site
    cdef readonly int rank, size
    cdef readonly list axes, dtypes  # for each leaf: allgather's axis or -1; the result's dtype

    def __init__(self, call, x, stand_in, gpu=None, address=None):
        cdef Communicator communicator = communicator_of(call.group)
        cdef Options options
        cdef Request request
        cdef Leaf leaf
        try:
            options = options_of(call)
            self.value = flatten_for(&options, x, communicator.rank == options.root, stand_in)
            for leaf in self.value.leaves:
                if leaf.type == TNT_OPAQUE:
                    name = self.value.name_of(leaf)
                    raise TypeError(f"{name} has dtype {leaf.array.dtype}, which no op carries")
            self.value.gpu = gpu if gpu is not None and self.value.leaves else NO_GPU
            request = prepare(communicator, &options, self.value, None)
            if request.operation.learns_form:
                raise TypeError("a receiver must pass a value of the root's form to this broadcast")
        except BaseException as error:
            refuse_call(call, error)
            raise
        self.rank, self.size = communicator.rank, communicator.size
        self.axes = [leaf.axis for leaf in self.value.leaves]
        self.dtypes = [leaf.buffer.dtype for leaf in self.value.leaves]
        key = communicator, as_bytes(&self.value.description), options.flatten, address
        if key not in sites:
            sites.setdefault(key, _KeptSite(request, options.flatten, address))
            # The site must not keep the user's containers, and their tensors, alive.
            self.value = _detach(self.value)
        self.site = <intptr_t>&(<_KeptSite>sites[key]).site

    def name_of(self, Py_ssize_t index):
        return self.value.name_of(self.value.leaves[index])

    def assemble(self, results):
        """Return one result for each leaf, in the structure of `x`."""
        cdef Leaf leaf
        for leaf, result in zip(self.value.leaves, results, strict=True):
            leaf.result = result
        return self.value.assemble(in_place=False)


cdef Nest _detach(Nest value):
    """Move the containers and leaves to a new nest, leaving the description behind."""
    cdef Nest moved = Nest.__new__(Nest)
    moved.name, moved.top, moved.leaves = value.name, value.top, value.leaves
    value.top = value.leaves = value.stand_in = None
    return moved
