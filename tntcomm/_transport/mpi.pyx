"""The transport over whichever MPI library mpi4py has loaded, which it finds at run time."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen, dlsym

from tntcomm._native cimport *
from tntcomm._transport.transport cimport Handle, Transport, may_call

import os

cdef extern from "<dlfcn.h>":
    void *RTLD_DEFAULT

# MPI's handles are ints in some libraries and pointers in others. A Handle holds either.
ctypedef int (*Post)(const void *, int, Handle, int, int, Handle, Handle *) noexcept nogil

cdef struct Functions:
    Post send, send_synchronously, receive
    int (*probe)(int, int, Handle, int *, Handle *, void *) noexcept nogil
    int (*count)(const void *, Handle, int *) noexcept nogil
    int (*receive_probed)(void *, int, Handle, Handle *, Handle *) noexcept nogil
    int (*cancel)(Handle *) noexcept nogil
    int (*test)(Handle *, int *, void *) noexcept nogil

# Open MPI's extension for fault tolerance, and what it takes to read its answer.
cdef struct UlfmFunctions:
    int (*acknowledge)(Handle, int, int *) noexcept nogil
    int (*get_failed)(Handle, Handle *) noexcept nogil
    int (*translate)(Handle, int, const int *, Handle, int *) noexcept nogil
    int (*free_group)(Handle *) noexcept nogil

# Larger than any library's MPI_Status, whose layout and "ignore" constant both vary.
cdef struct MpiStatus:
    uintptr_t words[16]

cdef struct State:
    Transport table
    Handle comm
    # The rest are for ULFM.
    Handle group
    int failures_lock, failure_count
    char *has_failed  # by rank

_FUNCTIONS = "Isend", "Issend", "Irecv", "Improbe", "Get_count", "Imrecv", "Cancel", "Test"
_ULFM_FUNCTIONS = (
    "MPIX_Comm_ack_failed", "MPIX_Comm_get_failed", "MPI_Group_translate_ranks", "MPI_Group_free",
)

cdef Functions mpi
cdef UlfmFunctions ulfm
cdef Handle byte
cdef int any_source, lock = 0
cdef int source_index  # of MPI_SOURCE among the ints of an MPI_Status
cdef bint needs_lock  # for a library that cannot serve two threads at once


cdef void *find(object module, str name) except NULL:
    """`module` is `mpi4py.MPI`. As for its own calls, a preloaded library comes first."""
    cdef void *library = dlopen(os.fsencode(module.__file__), RTLD_LAZY)
    if library == NULL:
        raise OSError(os.fsdecode(dlerror()))
    cdef void *symbol = dlsym(RTLD_DEFAULT, name.encode())
    if symbol == NULL:
        symbol = dlsym(library, name.encode())
    if symbol == NULL:
        raise OSError(f"the MPI library lacks {name}")
    return symbol


cdef int _find_source_index(object module) except -1:
    status = module.Status()
    status.source = 12345
    cdef const int *words = <const int *><uintptr_t>module._addressof(status)
    return [words[index] for index in range(module._sizeof(status) // sizeof(int))].index(12345)


cdef void lock_mpi() noexcept nogil:
    if needs_lock:
        tnt_lock(&lock)


cdef int unlock_mpi(int code) noexcept nogil:
    """Return the code, so that this can wrap the call."""
    if needs_lock:
        tnt_unlock(&lock)
    return code


cdef int _send(
    Transport *table, int rank, int tag, const void *data, size_t length, bint is_synchronous,
    Handle *request,
) noexcept nogil:
    cdef Post post = mpi.send_synchronously if is_synchronous else mpi.send
    lock_mpi()
    return unlock_mpi(post(data, <int>length, byte, rank, tag, (<State *>table).comm, request))


cdef int _receive(
    Transport *table, int rank, int tag, void *data, size_t length, Handle *request
) noexcept nogil:
    cdef Handle comm = (<State *>table).comm
    lock_mpi()
    return unlock_mpi(mpi.receive(data, <int>length, byte, rank, tag, comm, request))


cdef void _note_failures(State *self) noexcept nogil:
    """Under `lock_mpi`. Until a failure is acknowledged, no probe of any source succeeds."""
    cdef Handle failed
    cdef int count = 0, index, rank
    if ulfm.acknowledge(self.comm, self.table.size, &count) or count == self.failure_count:
        return
    if ulfm.get_failed(self.comm, &failed):
        return
    for index in range(count):
        if not ulfm.translate(failed, 1, &index, self.group, &rank) and rank >= 0:
            self.has_failed[rank] = True
    self.failure_count = count
    ulfm.free_group(&failed)


cdef bint _has_failed(Transport *table, int rank) noexcept nogil:
    cdef State *self = <State *>table
    tnt_lock(&self.failures_lock)
    if may_call(table):
        lock_mpi()
        _note_failures(self)
        unlock_mpi(0)
    cdef bint has_failed = self.has_failed[rank]
    tnt_unlock(&self.failures_lock)
    return has_failed


cdef int _probe(Transport *table, int tag, Handle *probed, int *rank, int *length) noexcept nogil:
    """A plain receive from any source can miss a message that has already arrived, in MPICH 5.0."""
    cdef int found = False
    cdef MpiStatus status
    probed[0] = 0
    lock_mpi()
    cdef int code = mpi.probe(any_source, tag, (<State *>table).comm, &found, probed, &status)
    rank[0] = (<int *>&status)[source_index] if found else 0
    code = unlock_mpi(code or (found and mpi.count(&status, byte, length)))
    if code and table.has_failed != NULL:
        _has_failed(table, 0)
    return code


cdef int _receive_probed(
    Transport *table, Handle *probed, void *data, int length, Handle *request
) noexcept nogil:
    lock_mpi()
    return unlock_mpi(mpi.receive_probed(data, length, byte, probed, request))


cdef int _cancel(Transport *table, Handle *request) noexcept nogil:
    lock_mpi()
    return unlock_mpi(mpi.cancel(request))


cdef int _test(Transport *table, Handle *request, int *is_complete) noexcept nogil:
    cdef MpiStatus status
    lock_mpi()
    return unlock_mpi(mpi.test(request, is_complete, &status))


@cython.final
cdef class MpiTransport:
    cdef State state
    cdef readonly uintptr_t table
    cdef object group

    def __dealloc__(self):
        free(self.state.has_failed)

    def __cinit__(self, module, comm, bint has_ulfm):
        global any_source, byte, needs_lock, source_index
        for index, name in enumerate(_FUNCTIONS):
            (<void **>&mpi)[index] = find(module, f"MPI_{name}")
        byte, any_source = module.BYTE.handle, module.ANY_SOURCE
        source_index = _find_source_index(module)
        needs_lock = module.Query_thread() != module.THREAD_MULTIPLE
        self.state.table = Transport(
            b"MPI", NULL, pthread_self(), module.Query_thread() < module.THREAD_SERIALIZED,
            comm.rank, comm.size, _send, _receive, _probe, _receive_probed, _cancel, _test, NULL,
        )
        if needs_lock:
            self.state.table.thread_limit = b"MPI was started below MPI_THREAD_MULTIPLE"
        self.state.comm, self.table = comm.handle, <uintptr_t>&self.state
        if has_ulfm:
            for index, name in enumerate(_ULFM_FUNCTIONS):
                (<void **>&ulfm)[index] = find(module, name)
            self.group, self.state.has_failed = comm.Get_group(), <char *>calloc(comm.size, 1)
            if self.state.has_failed == NULL:
                raise MemoryError
            self.state.group, self.state.table.has_failed = self.group.handle, _has_failed
