"""Makes sites: collectives whose leaves' shapes and data come later, from a framework's ops.

A site is a request that was prepared for empty stand-ins and is never run. So it has passed the
same checks, and sends the same header, as a call on NumPy arrays would.

A site keeps its group open. It lasts while a graph or the `Group` object holds its handle, or an op
runs it. A graph knows it by a number that is never reused, so a copy of the graph that outlives it
gets an error. The number is the same in each run of a program, so that a cache of compiled graphs
still serves. It holds a checksum of the call, so that a graph from another program gets an error.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport calloc, free

from tntcomm._api.dispatch cimport communicator_of, refuse_in
from tntcomm._arrays.leaf cimport NO_GPU, Leaf
from tntcomm._arrays.nest cimport FOR_ALLGATHER, FOR_FLAT_ALLGATHER, Nest, as_bytes
from tntcomm._calls.options cimport options_of
from tntcomm._calls.prepare cimport ANY_GPU, flatten_for, prepare
from tntcomm._calls.request cimport Request
from tntcomm._core cimport Communicator
from tntcomm._diagnostics.location cimport locate
from tntcomm._engine.builder cimport Options, has_input, place_message_on_gpu, place_on_gpu
from tntcomm._engine.requests cimport forks
from tntcomm._engine.router cimport NCCL

import weakref
import zlib

from tntcomm._arrays import literals
from tntcomm._names import COLLECTIVES

ON_ANY_GPU = ANY_GPU

cdef struct Registry:
    int lock  # also guards each site's count of users
    Site **by_index  # NULL for one that has ended
    size_t count, capacity

cdef Registry registry
cdef object handles = weakref.WeakValueDictionary()  # so that equal calls share a site
cdef set default_groups_handles = set()


cdef int _register(Site *site, uint32_t checksum) except -1:
    tnt_lock(&registry.lock)
    registry.by_index = <Site **>tnt_grow(
        registry.by_index, &registry.capacity, registry.count, sizeof(Site *)
    )
    cdef bint has_room = registry.count < registry.capacity
    if has_room:
        site.number, site.users = <int64_t>(checksum >> 1) << 32 | registry.count, 1
        registry.by_index[registry.count] = site
        registry.count += 1
    tnt_unlock(&registry.lock)
    if not has_room:
        raise MemoryError
    Py_INCREF(<object>site.owner)
    return 0


cdef Site *acquire_site(int64_t number) noexcept nogil:
    """Return NULL for a site that has ended. Otherwise follow this with `release_site`."""
    tnt_lock(&registry.lock)
    cdef Site *site = NULL
    if <uint32_t>number < registry.count:
        site = registry.by_index[<uint32_t>number]
    if site != NULL and site.number == number:
        site.users += 1
    else:
        site = NULL
    tnt_unlock(&registry.lock)
    return site


cdef void release_site(Site *site) noexcept nogil:
    tnt_lock(&registry.lock)
    site.users -= 1
    cdef bint has_ended = not site.users
    if has_ended:
        registry.by_index[<uint32_t>site.number] = NULL
    tnt_unlock(&registry.lock)
    if has_ended:
        with gil:
            if site.gpu_model != NULL and (<Communicator>site.communicator).forks == forks:
                (<Communicator>site.communicator).count_gpu_sites(-1)
            Py_DECREF(<object>site.owner)


cdef int prepare_for_gpu(Site *site, int ordinal) except -1:
    """Give it its `gpu_model`. Raise if the group cannot use that GPU."""
    cdef _KeptSite kept = <_KeptSite>site.owner
    cdef Communicator communicator = kept.request.communicator
    cdef Operation model = site.model[0]
    if site.is_message:
        place_message_on_gpu(&model, site.queue, communicator.router, ordinal)
    else:
        place_on_gpu(&model, site.queue, communicator.router, &kept.options, ordinal)
    if site.gpu_model == NULL:  # another thread may have been quicker
        kept.gpu_model = model
        tnt_store_long(<int64_t *>&site.gpu_model, <int64_t>&kept.gpu_model)
        communicator.count_gpu_sites(1)
    return 0


def refuse_call(call, error):
    """Take the sequence number of a call that raised `error`, unless it is only being traced."""
    refuse_in(call.group, COLLECTIVES.index(call.collective), error)


@cython.final
cdef class _KeptSite:
    cdef Site site
    cdef Request request
    cdef Options options  # for their collective and their algorithm
    cdef Operation gpu_model

    def __cinit__(self, Request request, int kind, bint flatten, tuple address):
        cdef Leaf leaf
        self.request, self.site.needs_gpu = request, request.value.gpu == ANY_GPU
        self.site.returned = &request.communicator.returned
        self.site.owner = <PyObject *>self
        self.site.queue = &request.communicator.queue
        self.site.communicator = <PyObject *>request.communicator
        self.site.model, self.site.description = &request.operation, &request.value.description
        self.site.size, self.site.kind = request.communicator.size, kind
        if address is not None:
            self.site.is_message = True
            self.site.sends, self.site.peer, self.site.tag = address
        if request.value.use not in (FOR_ALLGATHER, FOR_FLAT_ALLGATHER):
            self.site.axis_for_all = TNT_NO_AXIS
        elif flatten:
            self.site.axis_for_all = TNT_FLATTENED
        self.site.placeholders = <Placeholder *>calloc(
            len(request.value.leaves) + 1, sizeof(Placeholder)
        )
        if self.site.placeholders == NULL:
            raise MemoryError
        for index, leaf in enumerate(request.value.leaves):
            end_word = leaf.described_at + 1 + cnp.PyArray_NDIM(leaf.array)
            spelled = b""
            if leaf.type == TNT_OPAQUE:
                spelled = literals.encode(literals.spell_dtype(leaf.native_dtype()))
            self.site.placeholders[index] = Placeholder(
                leaf.described_at, end_word, len(spelled) // sizeof(uint64_t), leaf.type,
                cnp.PyArray_ITEMSIZE(leaf.array), leaf.axis,
            )

    def __dealloc__(self):
        free(self.site.placeholders)


@cython.final
cdef class _Handle:
    cdef Site *site
    cdef tuple names
    cdef object __weakref__

    def __cinit__(self, _KeptSite kept, uint32_t checksum):
        _register(&kept.site, checksum)
        self.site = &kept.site

    def __dealloc__(self):
        if self.site != NULL:
            release_site(self.site)


@cython.final
cdef class Traced:
    """One use of a site. `stand_in` is called on each leaf of `x` in turn.

    It returns an empty array of the leaf's dtype and number of dimensions. `gpu` is where the
    leaves will be if the op's kernel leaves them on a GPU, or ON_ANY_GPU if only the op will know.
    An `address`, of whether it sends, a peer and a tag, makes a broadcast a message. `location` is
    the user's file and line, if the stack does not show them. `structure` is that of a call from
    which this one was derived, and the ranks must agree on it too.
    """

    cdef Nest value
    cdef readonly Communicator communicator
    cdef readonly int64_t site
    cdef readonly uint64_t structure
    cdef readonly _Handle handle
    cdef readonly int rank, size
    cdef readonly list axes, dtypes  # for each leaf: allgather's axis or -1; the result's dtype

    def __init__(
        self, kind, call, x, stand_in, gpu=None, address=None, location=None, uint64_t structure=0
    ):
        cdef Communicator communicator = communicator_of(call.group)
        cdef Options options
        cdef Request request
        cdef Leaf leaf
        try:
            options = options_of(call)
            if address is not None:
                options.root = communicator.rank
            self.value = flatten_for(&options, x, communicator.rank == options.root, stand_in)
            if structure:
                structure = tnt_mix(self.value.description.structure, structure)
                self.value.description.structure = structure
            self.value.gpu = _gpu_to_prepare_for(gpu, self.value, &options)
            request = prepare(communicator, &options, self.value, None)
            if self.value.top is None and not has_input(&request.operation):
                raise TypeError("a receiver must pass a value of the root's form to this broadcast")
        except BaseException as error:
            if address is None:
                refuse_call(call, error)
            raise
        self.communicator, self.structure = communicator, self.value.description.structure
        self.rank, self.size = communicator.rank, communicator.size
        self.axes = [leaf.axis for leaf in self.value.leaves]
        self.dtypes = [leaf.buffer.dtype for leaf in self.value.leaves]
        request.locate_at(location.encode(errors="backslashreplace") if location else locate())
        described = as_bytes(&self.value.description)
        what = kind.code, described, structure, options.flatten, address, call.name, call.algorithm
        key = communicator, what, request.location
        self.handle = handles.get(key)
        if self.handle is None:
            checksum = zlib.crc32(repr((what, communicator.name, self.rank, self.size)).encode())
            kept = _KeptSite(request, kind.code, options.flatten, address)
            kept.options = options
            self.handle = handles[key] = _Handle(kept, checksum)
        self.value = _detach(self.value)
        self.site = self.handle.site.number

    def keep_with(self, group):
        """For graphs that may be copied without their handles."""
        is_default = group is None or group._is_default
        (default_groups_handles if is_default else group._sites).add(self.handle)

    @property
    def location(self):
        return (<_KeptSite>self.handle.site.owner).request.location.decode()

    @property
    def names(self):
        """What errors call each leaf. Ask before `assemble`."""
        if self.handle.names is None:
            self.handle.names = tuple([self.value.name_of(leaf) for leaf in self.value.leaves])
        return self.handle.names

    def assemble(self, results):
        """Return one result for each leaf, in the structure of `x`, which is then let go."""
        cdef Nest value = self.value
        cdef Leaf leaf
        self.value = None
        for leaf, result in zip(value.leaves, results, strict=True):
            leaf.result = result
        return value.assemble(in_place=False)


cdef int _gpu_to_prepare_for(gpu, Nest value, const Options *options) except -3:
    """Where the op will choose, that is the host, unless the call cannot run there."""
    if gpu != ANY_GPU:
        return gpu if gpu is not None and value.leaves else NO_GPU
    if options.algorithm == NCCL and (value.leaves or options.collective == TNT_BARRIER):
        return ANY_GPU
    return NO_GPU


cdef Nest _detach(Nest value):
    """Move the containers and leaves to a new nest, so that a site does not keep them alive.

    The garbage collector cannot see into a nest, so none may stay in a cycle through its `stand_in`
    or its tensors.
    """
    cdef Nest moved = Nest.__new__(Nest)
    moved.name, moved.top, moved.leaves = value.name, value.top, value.leaves
    value.top = value.leaves = value.stand_in = None
    return moved
