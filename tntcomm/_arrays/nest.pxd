# A nest keeps the value alive, and owns its description. Flattening does not change the value.

from tntcomm._arrays.leaf cimport Leaf
from tntcomm._arrays.shortcut cimport Shortcut
from tntcomm._native cimport *

cdef enum Use:
    FOR_REDUCTION
    FOR_SENDING  # the order of each dict's keys is described, and a scatter's axis
    FOR_BROADCAST  # text is allowed
    FOR_BROADCAST_ROOT  # both
    FOR_ALLGATHER  # lengths along the axis are hashed apart
    FOR_FLAT_ALLGATHER


cdef class Nest:
    cdef object top  # a Leaf, a Branch or None
    cdef list leaves  # in the order they travel: by sorted key; text is left out
    cdef list texts  # or None
    cdef str name
    cdef Use use
    cdef int axis
    cdef object stand_in  # turns each leaf into the array that is described in its place, or None
    cdef object spell_staying  # of the nearest node around the walk's place that has one, or None
    cdef int tracing  # the furthest of its leaves
    cdef object tracer  # the `Kind` of that leaf, unless all are eager
    cdef Shortcut shortcut  # the last that was found to apply
    cdef Leaf streamed  # one on a GPU whose shortcut has streams, or None
    cdef Py_ssize_t entries  # of its containers so far
    cdef bint may_be_donated  # some leaf on a GPU may
    cdef int gpu  # of its leaves, or NO_GPU
    cdef tnt_description description
    # Of `out`; each is None if empty:
    cdef list ties  # two of its leaves, and the two whose results they get
    cdef list library_leaves  # that are filled
    # Of a value that is reduced, to tell how its results may be rounded:
    cdef bint is_reduced
    cdef int reordered_ranks
    cdef object narrow_dtype

    cdef inline Leaf _try_shortcut(self, object value)
    cdef inline bint _carries_text(self) noexcept
    cdef object _as_node(self, object value)
    cdef object _walk(self, object value, int depth)
    cdef object _walk_container(self, object value, object node, int depth)
    cdef inline int _choose_axis(self, Leaf leaf) except -1
    cdef int _describe_leaf(self, Leaf leaf) except -1
    cdef int _write(self, object literal) except -1
    cdef inline void _mark(self, uint64_t word) noexcept
    cdef int _hash(self, object literal, uint64_t *signature) except -1
    cdef int bring_to_host(self, bint with_data) except -1
    cdef int order_streams(self, bint cupy_first) except -1
    cdef str name_of(self, Leaf leaf)
    cdef list repeated_leaves(self)
    cdef object assemble(self, bint in_place)

cdef Nest flatten(object value, str name, Use use, int axis, object stand_in=*)

cdef inline bytes as_bytes(const tnt_description *description):
    return (<const char *>description.words)[:description.count * sizeof(uint64_t)]
