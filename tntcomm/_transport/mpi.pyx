"""Point-to-point messages through whichever MPI library mpi4py loaded, found at run time."""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen, dlsym

from tntcomm._native cimport tnt_lock, tnt_unlock

import os

cdef extern from "<pthread.h>" nogil:
    unsigned long pthread_self()

cdef extern from * nogil:
    "static _Thread_local int in_background;"
    bint in_background

TAGS_PER_GROUP = 32
cdef int LETTER_TAG = TAGS_PER_GROUP - 1  # beyond the lanes

ctypedef int (*Post)(const void *, int, uintptr_t, int, int, uintptr_t, Ticket *) noexcept nogil
ctypedef int (*Test)(Ticket *, int *, void *) noexcept nogil
ctypedef int (*Probe)(int, int, uintptr_t, int *, void *) noexcept nogil
ctypedef int (*Claim)(int, int, uintptr_t, int *, Ticket *, void *) noexcept nogil
ctypedef int (*Fetch)(void *, int, uintptr_t, Ticket *, Ticket *) noexcept nogil

# Larger than any library's MPI_Status, whose layout and "ignore" constant both vary.
cdef struct Status:
    uintptr_t room[16]

cdef struct Library:
    Post send, send_synchronously, receive
    Test test
    Probe probe
    Claim claim
    Fetch fetch
    uintptr_t comm, byte
    int rank, any_source
    bint bound, any_thread
    unsigned long first_thread
    int lock  # takes turns for a library that cannot serve two threads at once

cdef Library mpi


cdef void *_find(void *library, const char *name) except NULL:
    cdef void *symbol = dlsym(library, name)
    if symbol == NULL:
        raise OSError(f"the MPI library lacks {name.decode()}")
    return symbol


def bind(module, comm):
    """Send all messages on `comm`, a communicator of `module`, which is `mpi4py.MPI`."""
    cdef void *library = dlopen(os.fsencode(module.__file__), RTLD_LAZY)
    if library == NULL:
        raise OSError(os.fsdecode(dlerror()))
    mpi.send = <Post>_find(library, "MPI_Isend")
    mpi.send_synchronously = <Post>_find(library, "MPI_Issend")
    mpi.receive = <Post>_find(library, "MPI_Irecv")
    mpi.test = <Test>_find(library, "MPI_Test")
    mpi.probe = <Probe>_find(library, "MPI_Iprobe")
    mpi.claim = <Claim>_find(library, "MPI_Improbe")
    mpi.fetch = <Fetch>_find(library, "MPI_Imrecv")
    mpi.comm = comm.handle
    mpi.byte = module.BYTE.handle
    mpi.rank, mpi.any_source = comm.Get_rank(), module.ANY_SOURCE
    mpi.any_thread = module.Query_thread() == module.THREAD_MULTIPLE
    mpi.first_thread = pthread_self()
    mpi.bound = True


def unbind():
    mpi.bound = False


cdef bint allows_any_thread() noexcept nogil:
    return mpi.any_thread


cdef void enter_background() noexcept nogil:
    """The progress thread calls this as it starts."""
    global in_background
    in_background = True


cdef bint may_call_mpi() noexcept nogil:
    return mpi.any_thread or not in_background


cdef inline void _enter() noexcept nogil:
    if not mpi.any_thread:
        tnt_lock(&mpi.lock)


cdef inline void _leave(Link *link, int error) noexcept nogil:
    if not mpi.any_thread:
        tnt_unlock(&mpi.lock)
    if error and link != NULL and not link.error:
        link.error = error


cdef void start_send(
    Link *link, int peer, int lane, const void *data, size_t length, Ticket *ticket
) noexcept nogil:
    cdef Peer to = link.peers[peer]
    cdef int tag = to.first_tag + lane
    _enter()
    _leave(link, mpi.send(data, <int>length, mpi.byte, to.rank, tag, mpi.comm, ticket))


cdef void start_receive(
    Link *link, int peer, int lane, void *data, size_t length, Ticket *ticket
) noexcept nogil:
    cdef int source = link.peers[peer].rank
    cdef int tag = link.peers[link.rank].first_tag + lane
    _enter()
    _leave(link, mpi.receive(data, <int>length, mpi.byte, source, tag, mpi.comm, ticket))


cdef void start_letter(
    Link *link, uintptr_t comm, int rank, const void *data, int length, Ticket *ticket
) noexcept nogil:
    """It is complete once it has been received, so that none is left over at exit."""
    _enter()
    _leave(link, mpi.send_synchronously(data, length, mpi.byte, rank, LETTER_TAG, comm, ticket))


cdef bint start_receiving_letter(
    Link *link, uintptr_t comm, void *data, int length, Ticket *ticket
) noexcept nogil:
    """Return False if none has come.

    A plain receive from any source can miss a message that has already arrived, in MPICH 5.0.
    """
    cdef int found = False
    cdef Ticket message = 0
    cdef Status status
    _enter()
    cdef int error = mpi.claim(mpi.any_source, LETTER_TAG, comm, &found, &message, &status)
    if found and not error:
        error = mpi.fetch(data, length, mpi.byte, &message, ticket)
    _leave(link, error)
    return found and not error


cdef bint is_complete(Link *link, Ticket *ticket) noexcept nogil:
    cdef int complete = False
    cdef Status status
    if link.error:
        return False
    _enter()
    _leave(link, mpi.test(ticket, &complete, &status))
    return complete and not link.error


cdef void keep_progressing() noexcept nogil:
    """Advance the user's own MPI messages, which a peer may need before it joins a collective."""
    cdef int found
    cdef Status status
    if mpi.bound and (mpi.any_thread or pthread_self() == mpi.first_thread):
        _enter()
        _leave(NULL, mpi.probe(mpi.rank, 0, mpi.comm, &found, &status))
