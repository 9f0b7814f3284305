# Begin once the ranks have agreed, and advance until TNT_DONE. Nothing here blocks.

from tntcomm._native cimport *
from tntcomm._transport.executor cimport Program, Route, Run
from tntcomm._transport.link cimport Link

cdef enum:
    RUNS = 2  # windows between the hosts at once, so that the link never falls idle

# A transfer that is put together from ranges of another.
cdef struct SubTransfer:
    tnt_transfer transfer
    tnt_layout *parts  # followed in memory by their spans
    size_t capacity
    int count  # of the parts so far

# How the ranks of a group that spans hosts are placed, as in `_algorithms/topology.py`.
cdef struct Hosts:
    int count, size, most_rails, most_ranks  # hosts; ranks; of the smallest and the largest host
    const int *ranks  # host after host
    const int *starts  # of each host in `ranks`, and their end
    tnt_shared shared  # among this host's ranks; no segment if all hosts have one
    Link rail  # whose ranks are the hosts; no peers if this rank is not a rail

cdef struct Hierarchy:
    Hosts hosts
    const tnt_transfer *whole
    const Program *program
    int rails, root_host, root_place
    size_t window_bytes, windows
    size_t collected, launched, spread  # counts of windows
    bint is_collecting, is_spreading
    bint is_running[RUNS]
    SubTransfer local
    SubTransfer far[RUNS]
    Run runs[RUNS]

cdef bint begin_hierarchy(Hierarchy *, const Route *, const tnt_transfer *) noexcept nogil
cdef tnt_progress advance_hierarchy(Hierarchy *hierarchy, bint *is_out_of_memory) noexcept nogil
cdef void abandon_hierarchy(Hierarchy *hierarchy) noexcept nogil
cdef void free_hierarchy(Hierarchy *hierarchy) noexcept nogil
