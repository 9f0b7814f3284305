"""Finds the way that each of a group's calls takes, from its algorithm and where the ranks are."""

cimport cython
from libc.stdlib cimport calloc, free

from tntcomm._engine.agreement cimport PIGGYBACK_BYTES, Packet
from tntcomm._transport.executor cimport Choice
from tntcomm._transport.hierarchical cimport Hosts
from tntcomm._transport.leases cimport LANES

import array

from tntcomm._names import ALGORITHMS, COLLECTIVES, SERVED_BY

AUTO, SHARED, NCCL, HIERARCHICAL, ORDERED, MPI = map(
    ALGORITHMS.index, ("auto", "shared", "nccl", "hierarchical", "ordered", "mpi")
)

PIGGYBACKS_UP_TO = PIGGYBACK_BYTES

cdef Route through_shared_memory, through_offload
through_shared_memory.shared = through_offload.offloaded = True


cdef object _algorithms():
    """Only a running job needs them, and `import tntcomm` is to be quick."""
    import tntcomm._algorithms

    return tntcomm._algorithms


@cython.final
cdef class _ScheduledRoute:
    cdef Route route
    cdef list compiled

    def __cinit__(self, choices, compile, bint across_hosts, bint may_piggyback):
        cdef Choice *listed = <Choice *>calloc(len(choices), sizeof(Choice))
        if listed == NULL:
            raise MemoryError
        self.route = Route(False, across_hosts, False, may_piggyback, listed)
        self.compiled = [compile(schedule) for _, schedule in choices]
        for index, (limit, _) in enumerate(choices):
            listed[index] = Choice(limit, &(<Compiled>self.compiled[index]).program)

    def __dealloc__(self):
        free(<void *>self.route.choices)


@cython.final
@cython.no_gc_clear
cdef class Router:
    """`preferred` is the algorithm for calls that name none, where it can run."""

    def __cinit__(self, str name, int rank, hosts, str preferred):
        self.name, self.rank, self.size, self.hosts = name, rank, len(hosts.of), hosts
        self.is_shared, self.routes = hosts.count == 1, {}
        self.preferred = ALGORITHMS.index(preferred)
        if self.preferred == SHARED and not self.is_shared:
            self.preferred = AUTO

    def __dealloc__(self):
        free(self.rail)

    cdef int connect(
        self, Paths *paths, char *segment, bint may_use_cma, bint oversubscribed
    ) except -1:
        """Set up paths that have their link. `segment` is this host's, or NULL."""
        paths.run.most_lanes = LANES
        paths.report_route = self.route(TNT_ALLGATHER, AUTO, 0)
        if self.is_shared:
            tnt_shared_open(&paths.shared, segment, self.rank, self.size, oversubscribed)
            paths.shared.may_use_cma = may_use_cma
            return 0
        cdef Hosts *placed = &paths.hierarchy.hosts
        hosts = self.hosts
        cdef int host = hosts.of[self.rank], place = hosts.members[host].index(self.rank)
        self.ranks = array.array("i", hosts.ranks).tobytes()
        self.starts = array.array("i", hosts.starts).tobytes()
        self.rail = <Peer *>calloc(hosts.count, sizeof(Peer))
        paths.agreement.own = <Packet *>calloc(2, sizeof(Packet))
        if self.rail == NULL or paths.agreement.own == NULL:
            raise MemoryError
        for other, members in enumerate(hosts.members if place < hosts.rails else ()):
            self.rail[<int>other] = paths.link.peers[<int>members[place]]
        placed.count, placed.size, placed.most_rails = hosts.count, self.size, hosts.rails
        placed.most_ranks = max(map(len, hosts.members))
        placed.ranks = <const int *><const char *>self.ranks
        placed.starts = <const int *><const char *>self.starts
        placed.rail = paths.link
        placed.rail.peers, placed.rail.rank = self.rail, host
        if segment != NULL:
            tnt_shared_open(
                &placed.shared, segment, place, len(hosts.members[host]), oversubscribed
            )
        (_, pattern), = _algorithms().plan("allreduce", "recursive_doubling", host, hosts.count, 0)
        self.agreement_pattern = self.between_hosts(pattern)
        paths.agreement.pattern, paths.agreement.rank = &self.agreement_pattern.program, self.rank
        paths.agreement.size = self.size
        paths.agreement.incoming = paths.agreement.own + 1
        return 0

    cdef int resolve(self, tnt_collective collective, int algorithm) except -1:
        if algorithm == SHARED and not self.is_shared:
            raise ValueError(
                f'algorithm="shared" needs ranks that share memory, and those of {self.name} do '
                'not; use "auto" or "hierarchical"'
            )
        if algorithm != AUTO or self.preferred == AUTO:
            return algorithm
        serves = COLLECTIVES[collective] in SERVED_BY[ALGORITHMS[self.preferred]]
        return self.preferred if serves else AUTO

    cdef const Route *route(self, tnt_collective collective, int algorithm, int root) except NULL:
        if algorithm == NCCL:  # which moves nothing that is on the host
            algorithm = AUTO
        # Shared memory adds in rank order. A lone rank sends nothing, whatever the algorithm.
        if self.is_shared and (
            algorithm in (AUTO, SHARED, HIERARCHICAL, ORDERED) or self.size == 1
        ):
            return &through_shared_memory
        if algorithm == MPI:
            return &through_offload
        return self.schedules(collective, algorithm, root, minds_hosts=True)

    cdef const Route *schedules(
        self, tnt_collective collective, int algorithm, int root, bint minds_hosts
    ) except NULL:
        key = <int64_t>root << 24 | minds_hosts << 16 | algorithm << 8 | collective
        found = self.routes.get(key)
        if found is None:
            found = self.routes.setdefault(
                key, self._plan(collective, algorithm, root, minds_hosts)
            )
        return &(<_ScheduledRoute>found).route

    def _plan(self, tnt_collective collective, int algorithm, int root, bint minds_hosts):
        hosts, name = self.hosts, COLLECTIVES[collective]
        cdef bint chooses = algorithm == AUTO or algorithm == HIERARCHICAL
        # The agreement is a hierarchical barrier already.
        cdef bint may_piggyback = algorithm == AUTO or (chooses and collective == TNT_BARRIER)
        if not (chooses and minds_hosts) or hosts.count == self.size or collective == TNT_BARRIER:
            named = "auto" if chooses else ALGORITHMS[algorithm]
            choices = _algorithms().plan(name, named, self.rank, self.size, root)
        elif name in SERVED_BY["hierarchical"]:
            choices = _algorithms().plan(
                name, "auto", hosts.of[self.rank], hosts.count, hosts.of[root]
            )
            return _ScheduledRoute(
                choices, lambda each: self.between_hosts(each), True, may_piggyback
            )
        else:
            choices = _algorithms().plan_by_host(name, self.rank, hosts, root)
        return _ScheduledRoute(choices, Compiled, False, may_piggyback)

    cdef Compiled between_hosts(self, object schedule):
        neighbours = self.hosts.members[self.hosts.of[self.rank]]
        return Compiled(schedule, self.hosts.weigh, len(neighbours))
