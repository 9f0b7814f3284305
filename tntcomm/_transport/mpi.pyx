"""Point-to-point messages through whichever MPI library mpi4py loaded, found at run time."""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen, dlsym

from tntcomm._native cimport pthread_self, pthread_t, tnt_lock, tnt_unlock

import os

cdef extern from * nogil:
    "static _Thread_local int in_background;"
    bint in_background

TAGS_PER_GROUP = 32
cdef int LETTER_TAG = TAGS_PER_GROUP - 1  # beyond the lanes

ctypedef int (*Post)(const void *, int, uintptr_t, int, int, uintptr_t, Ticket *) noexcept nogil
ctypedef int (*Test)(Ticket *, int *, void *) noexcept nogil
ctypedef int (*Count)(const void *, uintptr_t, int *) noexcept nogil
ctypedef int (*Claim)(int, int, uintptr_t, int *, Ticket *, void *) noexcept nogil
ctypedef int (*Fetch)(void *, int, uintptr_t, Ticket *, Ticket *) noexcept nogil

# Larger than any library's MPI_Status, whose layout and "ignore" constant both vary.
cdef struct Status:
    uintptr_t room[16]

cdef struct Binding:
    Post send, send_synchronously, receive
    Test test
    Count count
    Claim claim
    Fetch fetch
    uintptr_t comm, byte
    int any_source
    bint bound, any_thread
    pthread_t first_thread
    int lock  # takes turns for a library that cannot serve two threads at once

cdef Binding mpi


cdef void *find(object module, str name) except NULL:
    """`module` is `mpi4py.MPI`."""
    cdef void *library = dlopen(os.fsencode(module.__file__), RTLD_LAZY)
    if library == NULL:
        raise OSError(os.fsdecode(dlerror()))
    cdef void *symbol = dlsym(library, name.encode())
    if symbol == NULL:
        raise OSError(f"the MPI library lacks {name}")
    return symbol


def bind(module, comm):
    """Send all messages on `comm`, a communicator of `module`."""
    mpi.send = <Post>find(module, "MPI_Isend")
    mpi.send_synchronously = <Post>find(module, "MPI_Issend")
    mpi.receive = <Post>find(module, "MPI_Irecv")
    mpi.test = <Test>find(module, "MPI_Test")
    mpi.count = <Count>find(module, "MPI_Get_count")
    mpi.claim = <Claim>find(module, "MPI_Improbe")
    mpi.fetch = <Fetch>find(module, "MPI_Imrecv")
    mpi.comm = comm.handle
    mpi.byte = module.BYTE.handle
    mpi.any_source = module.ANY_SOURCE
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


cdef void enter() noexcept nogil:
    if not mpi.any_thread:
        tnt_lock(&mpi.lock)


cdef void leave(Link *link, int error) noexcept nogil:
    if not mpi.any_thread:
        tnt_unlock(&mpi.lock)
    if error and link != NULL and not link.error:
        link.error = error


cdef void start_send(
    Link *link, int peer, int lane, const void *data, size_t length, Ticket *ticket
) noexcept nogil:
    cdef Peer to = link.peers[peer]
    cdef int tag = to.first_tag + lane
    enter()
    leave(link, mpi.send(data, <int>length, mpi.byte, to.rank, tag, mpi.comm, ticket))


cdef void start_receive(
    Link *link, int peer, int lane, void *data, size_t length, Ticket *ticket
) noexcept nogil:
    cdef int source = link.peers[peer].rank
    cdef int tag = link.peers[link.rank].first_tag + lane
    enter()
    leave(link, mpi.receive(data, <int>length, mpi.byte, source, tag, mpi.comm, ticket))


cdef void start_letter(
    Link *link, uintptr_t comm, int rank, const void *data, int length, bint is_registered,
    Ticket *ticket,
) noexcept nogil:
    """A registered one is complete only once it has been received, and with it all before it."""
    cdef Post post = mpi.send_synchronously if is_registered else mpi.send
    enter()
    leave(link, post(data, length, mpi.byte, rank, LETTER_TAG, comm, ticket))


cdef int claim_letter(Link *link, uintptr_t comm, Ticket *message) noexcept nogil:
    """Return the length of one that has come, or 0.

    A plain receive from any source can miss a message that has already arrived, in MPICH 5.0.
    """
    cdef int found = False, length = 0
    cdef Status status
    message[0] = 0
    enter()
    cdef int error = mpi.claim(mpi.any_source, LETTER_TAG, comm, &found, message, &status)
    leave(link, error or (found and mpi.count(&status, mpi.byte, &length)))
    return length


cdef void fetch_letter(
    Link *link, Ticket *message, void *data, int length, Ticket *ticket
) noexcept nogil:
    enter()
    leave(link, mpi.fetch(data, length, mpi.byte, message, ticket))


cdef bint is_complete(Link *link, Ticket *ticket) noexcept nogil:
    cdef int complete = False
    cdef Status status
    if link.error:
        return False
    enter()
    leave(link, mpi.test(ticket, &complete, &status))
    return complete and not link.error


cdef bint may_progress_mpi() noexcept nogil:
    """Whether a thread that has no messages of its own may call MPI for the sake of others."""
    return mpi.bound and (mpi.any_thread or pthread_self() == mpi.first_thread)
