"""Point-to-point messages through whichever MPI library mpi4py loaded, found at run time."""

from libc.stdint cimport uintptr_t
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen, dlsym

from tntcomm._native cimport pthread_self, pthread_t, tnt_lock, tnt_unlock

import os

cdef extern from * nogil:
    "static _Thread_local int in_background;"
    bint in_background

ctypedef int (*Post)(const void *, int, uintptr_t, int, int, uintptr_t, Handle *) noexcept nogil
ctypedef int (*Test)(Handle *, int *, void *) noexcept nogil
ctypedef int (*Cancel)(Handle *) noexcept nogil
ctypedef int (*Count)(const void *, uintptr_t, int *) noexcept nogil
ctypedef int (*Claim)(int, int, uintptr_t, int *, Handle *, void *) noexcept nogil
ctypedef int (*Fetch)(void *, int, uintptr_t, Handle *, Handle *) noexcept nogil

# Larger than any library's MPI_Status, whose layout and "ignore" constant both vary.
cdef struct MpiStatus:
    uintptr_t words[16]

cdef struct Binding:
    Post send, send_synchronously, receive
    Test test
    Cancel cancel
    Count count
    Claim probe
    Fetch receive_probed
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
    mpi.probe = <Claim>find(module, "MPI_Improbe")
    mpi.receive_probed = <Fetch>find(module, "MPI_Imrecv")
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


cdef void lock_mpi() noexcept nogil:
    if not mpi.any_thread:
        tnt_lock(&mpi.lock)


cdef void unlock_mpi(int *error, int code) noexcept nogil:
    if not mpi.any_thread:
        tnt_unlock(&mpi.lock)
    if code and error != NULL and not error[0]:
        error[0] = code


cdef void post_send(
    int *error, uintptr_t comm, int rank, int tag, const void *data, size_t length,
    bint is_synchronous, Handle *handle,
) noexcept nogil:
    """A synchronous one is complete only once it has been received, and with it all before it."""
    cdef Post post = mpi.send_synchronously if is_synchronous else mpi.send
    lock_mpi()
    unlock_mpi(error, post(data, <int>length, mpi.byte, rank, tag, comm, handle))


cdef void post_receive(
    int *error, uintptr_t comm, int rank, int tag, void *data, size_t length, Handle *handle
) noexcept nogil:
    lock_mpi()
    unlock_mpi(error, mpi.receive(data, <int>length, mpi.byte, rank, tag, comm, handle))


cdef int probe(int *error, uintptr_t comm, int tag, Handle *probed) noexcept nogil:
    """Return the length of a message that has come from any rank, or -1. Follow it with
    `receive_probed`.

    A plain receive from any source can miss a message that has already arrived, in MPICH 5.0.
    """
    cdef int found = False, length = -1
    cdef MpiStatus status
    probed[0] = 0
    lock_mpi()
    cdef int code = mpi.probe(mpi.any_source, tag, comm, &found, probed, &status)
    unlock_mpi(error, code or (found and mpi.count(&status, mpi.byte, &length)))
    return length


cdef void receive_probed(
    int *error, Handle *probed, void *data, int length, Handle *handle
) noexcept nogil:
    lock_mpi()
    unlock_mpi(error, mpi.receive_probed(data, length, mpi.byte, probed, handle))


cdef void cancel(int *error, Handle *handle) noexcept nogil:
    """For receives alone, as MPI libraries cannot be relied on to cancel a send."""
    lock_mpi()
    unlock_mpi(error, mpi.cancel(handle))


cdef bint is_complete(int *error, Handle *handle) noexcept nogil:
    cdef int complete = False
    cdef MpiStatus status
    if error[0]:
        return False
    lock_mpi()
    unlock_mpi(error, mpi.test(handle, &complete, &status))
    return complete and not error[0]


cdef bint may_progress_mpi() noexcept nogil:
    """Whether a thread that has no messages of its own may call MPI for the sake of others."""
    return mpi.bound and (mpi.any_thread or pthread_self() == mpi.first_thread)
