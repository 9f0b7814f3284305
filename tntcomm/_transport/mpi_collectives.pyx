"""The MPI library's own nonblocking collectives, on a communicator of the group's own.

They run on copies, a window at a time: MPI must not write to the leaves, and knows no fused value.
"""

from libc.stdlib cimport calloc, free, malloc

from tntcomm._native cimport (
    TNT_ALLREDUCE, TNT_AND, TNT_BARRIER, TNT_BROADCAST, TNT_DONE, TNT_FAILED, TNT_INPUT, TNT_LINE,
    TNT_MEAN, TNT_MOVED, TNT_OP_COUNT, TNT_OPAQUE, TNT_OR, TNT_PROD, TNT_SUM, TNT_TYPE_COUNT,
    TNT_WAITING, pthread_create, pthread_detach, pthread_t, tnt_blocks, tnt_is_integer, tnt_layout,
    tnt_load, tnt_longest, tnt_operands, tnt_pack, tnt_part, tnt_part_type, tnt_reduce,
    tnt_round_up, tnt_span, tnt_store, tnt_type_bytes, tnt_unpack,
)
from tntcomm._transport.leases cimport leave_request
from tntcomm._transport.link cimport abandon_memory, lease_of
from tntcomm._transport.mpi cimport allows_any_thread, find, is_complete, lock_mpi, unlock_mpi

from tntcomm._native.codes import OPS, TYPE_NAMES

cdef enum:
    BUFFER_BYTES = 16 * 1024 * 1024

ctypedef uintptr_t MpiHandle

cdef struct Functions:
    int (*allreduce)(
        const void *, void *, int, MpiHandle, MpiHandle, MpiHandle, Handle *
    ) noexcept nogil
    int (*broadcast)(void *, int, MpiHandle, int, MpiHandle, Handle *) noexcept nogil
    int (*allgather)(
        const void *, int, MpiHandle, void *, const int *, const int *, MpiHandle, MpiHandle,
        Handle *,
    ) noexcept nogil
    int (*barrier)(MpiHandle, Handle *) noexcept nogil
    int (*group_of)(MpiHandle, MpiHandle *) noexcept nogil
    int (*select)(MpiHandle, int, const int *, MpiHandle *) noexcept nogil
    int (*create)(MpiHandle, MpiHandle, int, MpiHandle *) noexcept nogil
    int (*free_group)(MpiHandle *) noexcept nogil
    int (*free_comm)(MpiHandle *) noexcept nogil

cdef Functions mpi
cdef MpiHandle job
cdef MpiHandle types[<int>TNT_TYPE_COUNT]
cdef MpiHandle ops[<int>TNT_OP_COUNT]

# MPI's names, where they are not ours in capitals. It reduces no 16-bit floats.
_TYPES = {
    "bool": "UINT8_T", "float16": "BYTE", "bfloat16": "BYTE", "float32": "FLOAT",
    "float64": "DOUBLE", "complex64": "C_FLOAT_COMPLEX", "complex128": "C_DOUBLE_COMPLEX",
}
_OPS = {"mean": "SUM", "and": "LAND", "or": "LOR"}
_FUNCTIONS = (
    "Iallreduce", "Ibcast", "Iallgatherv", "Ibarrier", "Comm_group", "Group_incl",
    "Comm_create_group", "Group_free", "Comm_free",
)


def bind(module, comm):
    global job
    for index, name in enumerate(_FUNCTIONS):
        (<void **>&mpi)[index] = find(module, f"MPI_{name}")
    for index, name in enumerate(TYPE_NAMES):
        types[index] = getattr(module, _TYPES.get(name, f"{name.upper()}_T")).handle
    types[<int>TNT_OPAQUE] = module.BYTE.handle
    for index, name in enumerate(OPS):
        ops[index] = getattr(module, _OPS.get(name, name.upper())).handle
    job = comm.handle


cdef bint library_reduces(tnt_type type, tnt_op op) noexcept nogil:
    if tnt_is_integer(type):  # Open MPI 5's sums of 8 and 16 bits saturate, and should wrap
        return op != TNT_SUM or tnt_type_bytes(type) > 2
    if tnt_part_type(type) != type:
        return op == TNT_SUM or op == TNT_MEAN or op == TNT_PROD
    return tnt_type_bytes(type) > 2 and op != TNT_AND and op != TNT_OR


cdef void *_create(void *argument) noexcept nogil:
    cdef CommCreate *creation = <CommCreate *>argument
    cdef MpiHandle everyone = 0, members = 0
    lock_mpi()
    creation.error = (
        mpi.group_of(job, &everyone)
        or mpi.select(everyone, creation.size, creation.ranks, &members)
        or mpi.create(job, members, creation.tag, &creation.comm)
        or mpi.free_group(&members)
        or mpi.free_group(&everyone)
    )
    unlock_mpi(NULL, 0)
    tnt_store(&creation.is_over, True)
    return NULL


cdef bint _begin_creation(Library *library, const Link *link) noexcept nogil:
    """MPI has no way to do this that does not block, so a thread does it where MPI allows one."""
    cdef CommCreate *creation = <CommCreate *>calloc(
        1, sizeof(CommCreate) + library.size * sizeof(int)
    )
    cdef pthread_t thread
    cdef int rank
    if creation == NULL:
        return False
    library.creation, creation.size, creation.tag = creation, library.size, library.tag
    for rank in range(library.size):
        (<int *>creation.ranks)[rank] = link.peers[rank].rank
    if allows_any_thread() and pthread_create(&thread, NULL, _create, creation) == 0:
        pthread_detach(thread)
    else:
        _create(creation)
    return True


cdef inline size_t _table_bytes(const Library *library) noexcept nogil:
    return tnt_round_up(2 * library.size * sizeof(int), TNT_LINE)


cdef bint begin_in_library(
    Library *library, const Link *link, const tnt_transfer *transfer, int size
) noexcept nogil:
    """Call once the ranks have agreed. Return False if there is no memory for it."""
    cdef size_t blocks = tnt_blocks(transfer, size)
    library.transfer, library.size = transfer, size
    library.leaf, library.window, library.is_posted = 0, tnt_range(0, 0), False
    library.window_bytes = tnt_round_up(
        min(tnt_longest(transfer, size), BUFFER_BYTES // blocks), TNT_LINE
    )
    cdef size_t needed = _table_bytes(library) + (1 + blocks) * library.window_bytes
    if needed > library.memory_bytes:
        free(library.memory)
        library.memory = <char *>malloc(needed)
        library.memory_bytes = needed if library.memory != NULL else 0
    return library.memory != NULL and (library.creation != NULL or _begin_creation(library, link))


cdef bint _next_window(Library *library) noexcept nogil:
    """Return False after the last. That of a reduction holds one type."""
    cdef const tnt_layout *layout = &library.transfer.layout
    cdef size_t begin = library.window.end, end = tnt_longest(library.transfer, library.size), leaf
    cdef const tnt_span *spans = layout.spans
    if library.transfer.collective == TNT_ALLREDUCE:
        for leaf in range(library.leaf, layout.count):
            if spans[leaf].bytes and spans[leaf].offset + spans[leaf].bytes > begin:
                break
        else:
            return False
        library.leaf, begin = leaf, max(begin, spans[leaf].offset)
        end = begin
        while leaf < layout.count and end < begin + library.window_bytes and (
            spans[leaf].wire_type == spans[library.leaf].wire_type
        ):
            end = spans[leaf].offset + spans[leaf].bytes
            leaf += 1
    library.window = tnt_range(begin, min(end, begin + library.window_bytes))
    return begin < end


cdef inline tnt_range _within(const Library *library, const tnt_layout *packed) noexcept nogil:
    return tnt_range(min(library.window.begin, packed.bytes), min(library.window.end, packed.bytes))


cdef int _start(Library *library, int rank, char *sent, char *received) noexcept nogil:
    cdef const tnt_transfer *transfer = library.transfer
    cdef int length = <int>(library.window.end - library.window.begin), block
    cdef MpiHandle comm = library.creation.comm, byte = types[<int>TNT_OPAQUE]
    cdef int *counts = <int *>library.memory
    cdef int *places = counts + library.size
    cdef tnt_layout part
    cdef tnt_type type
    if transfer.collective == TNT_BARRIER:
        return mpi.barrier(comm, &library.handle)
    if transfer.collective == TNT_BROADCAST:
        return mpi.broadcast(received, length, byte, transfer.root, comm, &library.handle)
    if transfer.collective == TNT_ALLREDUCE:
        type = <tnt_type>transfer.layout.spans[library.leaf].wire_type
        return mpi.allreduce(
            sent, received, length // <int>tnt_type_bytes(type), types[<int>type],
            ops[<int>transfer.op], comm, &library.handle,
        )
    for block in range(library.size):
        part = tnt_part(transfer, block)
        counts[block] = <int>(_within(library, &part).end - _within(library, &part).begin)
        places[block] = <int>(block * library.window_bytes)
    return mpi.allgather(
        sent, counts[rank], byte, received, counts, places, byte, comm, &library.handle
    )


cdef void _deliver(const Library *library, const char *received) noexcept nogil:
    cdef const tnt_transfer *transfer = library.transfer
    cdef tnt_operands division = tnt_operands(
        op=TNT_MEAN, wires=&received, count=1, side=TNT_INPUT, first_weight=library.size,
        other_weight=0, size=library.size, to_output=True, to_wire=NULL,
    )
    cdef tnt_layout part
    cdef int block
    if transfer.collective == TNT_ALLREDUCE and transfer.op == TNT_MEAN:
        tnt_reduce(&transfer.layout, library.window, &division)
        return
    for block in range(tnt_blocks(transfer, library.size)):
        part = tnt_part(transfer, block)
        tnt_unpack(&part, _within(library, &part), received + block * library.window_bytes)


cdef tnt_progress advance_library(Library *library, Link *link) noexcept nogil:
    cdef const tnt_transfer *transfer = library.transfer
    cdef char *sent = library.memory + _table_bytes(library)
    cdef char *received = sent + library.window_bytes
    if not tnt_load(&library.creation.is_over):
        return TNT_WAITING
    link.error = link.error or library.creation.error
    if link.error:
        return TNT_FAILED
    if library.is_posted:
        if not is_complete(&link.error, &library.handle):
            return TNT_FAILED if link.error else TNT_WAITING
        library.is_posted = False
        _deliver(library, received)
        return TNT_DONE if transfer.collective == TNT_BARRIER else TNT_MOVED
    if transfer.collective != TNT_BARRIER and not _next_window(library):
        return TNT_DONE
    if transfer.collective != TNT_BROADCAST:
        tnt_pack(&transfer.layout, TNT_INPUT, _within(library, &transfer.layout), sent)
    elif link.rank == transfer.root:
        tnt_pack(&transfer.layout, TNT_INPUT, library.window, received)
    lock_mpi()
    unlock_mpi(&link.error, _start(library, link.rank, sent, received))
    library.is_posted = True
    return TNT_MOVED


cdef void abandon_library(Library *library, Link *link) noexcept nogil:
    """For a collective that has failed half way.

    MPI can neither cancel it nor drop its messages. They could reach the next communicator that
    takes this one's place, so this one is never freed.
    """
    if library.creation == NULL:
        return
    if library.is_posted:
        leave_request(lease_of(link), library.handle, False)
    abandon_memory(link, library.memory)
    if tnt_load(&library.creation.is_over):
        free(library.creation)
    else:  # its thread goes on using the tag
        lease_of(link).must_retire = True
    library.creation, library.memory, library.memory_bytes = NULL, NULL, 0


cdef void close_library(Library *library) noexcept nogil:
    cdef CommCreate *creation = library.creation
    if creation == NULL:
        return
    if not creation.error:
        lock_mpi()
        unlock_mpi(NULL, mpi.free_comm(&creation.comm))
    free(creation)
    free(library.memory)
    library.creation, library.memory, library.memory_bytes = NULL, NULL, 0
