# An *offload* runs a group's collectives in the transport's own library, for algorithm="mpi". In
# Python, it is an object whose `table` is this table's address. Only the advancer calls it.

from tntcomm._native cimport *
from tntcomm._transport.link cimport Link

cdef struct Offload:
    bint is_open  # it has begun to make its communicator, which it does on first use
    # Call once the ranks have agreed. It returns False if there is no memory.
    bint (*begin)(Offload *, const Link *, const tnt_transfer *, int size) noexcept nogil
    tnt_progress (*advance)(Offload *, Link *) noexcept nogil
    void (*abandon)(Offload *, Link *) noexcept nogil  # a collective that has failed half way
    void (*close)(Offload *) noexcept nogil
