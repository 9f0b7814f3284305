# Every rank of a group gets the same routes. A route lasts as long as its router.

from tntcomm._engine.paths cimport Paths
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Compiled, Route
from tntcomm._transport.link cimport Peer

cdef int AUTO, SHARED, NCCL, HIERARCHICAL, ORDERED, MPI  # the codes of these algorithms


cdef class Router:
    cdef str name
    cdef int rank, size
    cdef object hosts
    cdef bint is_shared  # all ranks are on one host
    cdef int preferred
    cdef dict routes
    cdef Compiled agreement_pattern
    cdef bytes ranks, starts
    cdef Peer *rail

    cdef int connect(
        self, Paths *paths, char *segment, bint may_use_cma, bint oversubscribed
    ) except -1
    cdef int resolve(self, tnt_collective collective, int algorithm) except -1
    cdef const Route *route(self, tnt_collective collective, int algorithm, int root) except NULL
    cdef const Route *schedules(
        self, tnt_collective collective, int algorithm, int root, bint minds_hosts
    ) except NULL
    cdef Compiled between_hosts(self, object schedule)
