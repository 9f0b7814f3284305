"""Point-to-point messages through whichever MPI library mpi4py loaded, found at run time."""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen, dlsym

from tntcomm._native cimport pthread_self, pthread_t, tnt_lock, tnt_unlock

import os

cdef extern from * nogil:
    "static _Thread_local int in_background;"
    bint in_background

ctypedef int (*Post)(const void *, int, uintptr_t, int, int, uintptr_t, Ticket *) noexcept nogil
ctypedef int (*Test)(Ticket *, int *, void *) noexcept nogil
ctypedef int (*Cancel)(Ticket *) noexcept nogil
ctypedef int (*Count)(const void *, uintptr_t, int *) noexcept nogil
ctypedef int (*Claim)(int, int, uintptr_t, int *, Ticket *, void *) noexcept nogil
ctypedef int (*Fetch)(void *, int, uintptr_t, Ticket *, Ticket *) noexcept nogil

# Larger than any library's MPI_Status, whose layout and "ignore" constant both vary.
cdef struct Status:
    uintptr_t room[16]

cdef struct Binding:
    Post send, send_synchronously, receive
    Test test
    Cancel cancel
    Count count
    Claim claim
    Fetch fetch
    uintptr_t byte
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


def bind(module):
    mpi.send = <Post>find(module, "MPI_Isend")
    mpi.send_synchronously = <Post>find(module, "MPI_Issend")
    mpi.receive = <Post>find(module, "MPI_Irecv")
    mpi.test = <Test>find(module, "MPI_Test")
    mpi.cancel = <Cancel>find(module, "MPI_Cancel")
    mpi.count = <Count>find(module, "MPI_Get_count")
    mpi.claim = <Claim>find(module, "MPI_Improbe")
    mpi.fetch = <Fetch>find(module, "MPI_Imrecv")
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


cdef void leave(int *error, int code) noexcept nogil:
    if not mpi.any_thread:
        tnt_unlock(&mpi.lock)
    if code and error != NULL and not error[0]:
        error[0] = code


cdef void post_send(
    int *error, uintptr_t comm, int rank, int tag, const void *data, size_t length,
    bint is_synchronous, Ticket *ticket,
) noexcept nogil:
    """A synchronous one is complete only once it has been received, and with it all before it."""
    cdef Post post = mpi.send_synchronously if is_synchronous else mpi.send
    enter()
    leave(error, post(data, <int>length, mpi.byte, rank, tag, comm, ticket))


cdef void post_receive(
    int *error, uintptr_t comm, int rank, int tag, void *data, size_t length, Ticket *ticket
) noexcept nogil:
    enter()
    leave(error, mpi.receive(data, <int>length, mpi.byte, rank, tag, comm, ticket))


cdef int claim(int *error, uintptr_t comm, int tag, Ticket *message) noexcept nogil:
    """Return the length of a message that has come from any rank, or -1. Follow it with `fetch`.

    A plain receive from any source can miss a message that has already arrived, in MPICH 5.0.
    """
    cdef int found = False, length = -1
    cdef Status status
    message[0] = 0
    enter()
    cdef int code = mpi.claim(mpi.any_source, tag, comm, &found, message, &status)
    leave(error, code or (found and mpi.count(&status, mpi.byte, &length)))
    return length


cdef void fetch(int *error, Ticket *message, void *data, int length, Ticket *ticket) noexcept nogil:
    enter()
    leave(error, mpi.fetch(data, length, mpi.byte, message, ticket))


cdef void cancel(int *error, Ticket *ticket) noexcept nogil:
    """For receives alone, as MPI libraries cannot be relied on to cancel a send."""
    enter()
    leave(error, mpi.cancel(ticket))


cdef bint is_complete(int *error, Ticket *ticket) noexcept nogil:
    cdef int complete = False
    cdef Status status
    if error[0]:
        return False
    enter()
    leave(error, mpi.test(ticket, &complete, &status))
    return complete and not error[0]


cdef bint may_progress_mpi() noexcept nogil:
    """Whether a thread that has no messages of its own may call MPI for the sake of others."""
    return mpi.bound and (mpi.any_thread or pthread_self() == mpi.first_thread)
