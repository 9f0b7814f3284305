from libc.stdint cimport uintptr_t

from tntcomm._native cimport tnt_op, tnt_progress, tnt_range, tnt_transfer, tnt_type
from tntcomm._transport.link cimport Link
from tntcomm._transport.mpi cimport Handle

# A communicator in the making. The thread that makes it may outlive the group.
cdef struct CommCreate:
    int is_over, error
    int size, tag
    uintptr_t comm
    int ranks[1]  # and the rest

# A group's use of the MPI library's own collectives.
cdef struct Library:
    int tag  # its owner sets this: the same on all members, and no other group's on any of them
    CommCreate *creation  # NULL until the first use
    const tnt_transfer *transfer
    int size
    size_t leaf  # the first that a reduction has yet to finish
    tnt_range window
    bint is_posted
    Handle handle
    char *memory  # allgather's counts and places, what is sent, and what is received
    size_t memory_bytes, window_bytes

cdef bint library_reduces(tnt_type type, tnt_op op) noexcept nogil
cdef bint begin_in_library(
    Library *library, const Link *link, const tnt_transfer *transfer, int size
) noexcept nogil
cdef tnt_progress advance_library(Library *library, Link *link) noexcept nogil
cdef void abandon_library(Library *library, Link *link) noexcept nogil
cdef void close_library(Library *library) noexcept nogil
