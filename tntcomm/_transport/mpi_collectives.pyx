"""The MPI library's own nonblocking collectives, on a communicator of the group's own.

They run on copies, a window at a time: MPI must not write to the leaves, and knows no fused value.
"""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from tntcomm._native cimport *
from tntcomm._transport.leases cimport leave_request
from tntcomm._transport.link cimport Link, abandon_memory
from tntcomm._transport.mpi cimport find, lock_mpi, unlock_mpi
from tntcomm._transport.offload cimport Offload
from tntcomm._transport.transport cimport Handle, allows_any_thread, is_complete

from tntcomm._native.codes import OPS, TYPE_NAMES

cdef enum:
    BUFFER_BYTES = 16 * 1024 * 1024

# A communicator in the making. The thread that makes it may outlive the group.
cdef struct CommCreate:
    int is_over, error
    int size, tag
    Handle job, comm
    int ranks[1]  # and the rest

# A group's use of the MPI library's own collectives.
cdef struct State:
    Offload table
    Handle job
    int tag  # the same on all members, and no other group's on any of them
    CommCreate *creation  # NULL until the first use
    const tnt_transfer *transfer
    int size
    size_t leaf  # the first that a reduction has yet to finish
    tnt_range window
    bint is_posted
    Handle handle
    char *memory  # allgather's counts and places, what is sent, and what is received
    size_t memory_bytes, window_bytes

cdef struct Functions:
    int (*allreduce)(const void *, void *, int, Handle, Handle, Handle, Handle *) noexcept nogil
    int (*broadcast)(void *, int, Handle, int, Handle, Handle *) noexcept nogil
    int (*allgather)(
        const void *, int, Handle, void *, const int *, const int *, Handle, Handle, Handle *
    ) noexcept nogil
    int (*barrier)(Handle, Handle *) noexcept nogil
    int (*group_of)(Handle, Handle *) noexcept nogil
    int (*select)(Handle, int, const int *, Handle *) noexcept nogil
    int (*create)(Handle, Handle, int, Handle *) noexcept nogil
    int (*free_group)(Handle *) noexcept nogil
    int (*free_comm)(Handle *) noexcept nogil

cdef Functions mpi
cdef Handle types[<int>TNT_TYPE_COUNT]
cdef Handle ops[2][<int>TNT_OP_COUNT]  # for numbers, and for bools, whose every byte but 0 is true
# Intel MPI's Iallgatherv never ends if its pieces are tens of KiB long and differ in length.
cdef bint pads_pieces

# MPI's names, where they are not ours in capitals. It reduces no 16-bit floats.
_TYPES = {
    "bool": "UINT8_T", "float16": "BYTE", "bfloat16": "BYTE", "float32": "FLOAT",
    "float64": "DOUBLE", "complex64": "C_FLOAT_COMPLEX", "complex128": "C_DOUBLE_COMPLEX",
}
_OPS = {
    "mean": "SUM", "and": "LAND", "or": "LOR", "bitand": "BAND", "bitor": "BOR", "bitxor": "BXOR",
}
_FUNCTIONS = (
    "Iallreduce", "Ibcast", "Iallgatherv", "Ibarrier", "Comm_group", "Group_incl",
    "Comm_create_group", "Group_free", "Comm_free",
)


def bind(module):
    global pads_pieces
    pads_pieces = module.get_vendor()[0] == "Intel MPI"
    for index, name in enumerate(_FUNCTIONS):
        (<void **>&mpi)[index] = find(module, f"MPI_{name}")
    for index, name in enumerate(TYPE_NAMES):
        types[index] = getattr(module, _TYPES.get(name, f"{name.upper()}_T")).handle
    types[<int>TNT_OPAQUE] = module.BYTE.handle
    for index, name in enumerate(OPS):
        named = _OPS.get(name, name.upper())
        ops[0][index] = getattr(module, named).handle
        ops[1][index] = getattr(module, f"L{named[1:]}" if named[0] == "B" else named).handle


cdef void *_create(void *argument) noexcept nogil:
    cdef CommCreate *creation = <CommCreate *>argument
    cdef Handle everyone = 0, members = 0
    lock_mpi()
    creation.error = (
        mpi.group_of(creation.job, &everyone)
        or mpi.select(everyone, creation.size, creation.ranks, &members)
        or mpi.create(creation.job, members, creation.tag, &creation.comm)
        or mpi.free_group(&members)
        or mpi.free_group(&everyone)
    )
    unlock_mpi(0)
    tnt_store(&creation.is_over, True)
    return NULL


cdef bint _begin_creation(State *state, const Link *link) noexcept nogil:
    """MPI has no way to do this that does not block, so a thread does it where MPI allows one."""
    cdef CommCreate *creation = <CommCreate *>calloc(
        1, sizeof(CommCreate) + state.size * sizeof(int)
    )
    cdef pthread_t thread
    cdef int rank
    if creation == NULL:
        return False
    state.creation, creation.size, creation.tag = creation, state.size, state.tag
    state.table.is_open, creation.job = True, state.job
    for rank in range(state.size):
        (<int *>creation.ranks)[rank] = link.peers[rank].rank
    if allows_any_thread(link.transport) and pthread_create(&thread, NULL, _create, creation) == 0:
        pthread_detach(thread)
    else:
        _create(creation)
    return True


cdef inline size_t _table_bytes(const State *state) noexcept nogil:
    return tnt_round_up(2 * state.size * sizeof(int), TNT_LINE)


cdef bint _begin(
    Offload *table, const Link *link, const tnt_transfer *transfer, int size
) noexcept nogil:
    cdef State *state = <State *>table
    cdef size_t blocks = tnt_blocks(transfer, size)
    state.transfer, state.size = transfer, size
    state.leaf, state.window, state.is_posted = 0, tnt_range(0, 0), False
    state.window_bytes = tnt_round_up(
        min(tnt_longest(transfer, size), BUFFER_BYTES // blocks), TNT_LINE
    )
    cdef size_t needed = _table_bytes(state) + (1 + blocks) * state.window_bytes
    state.memory = <char *>tnt_reserve(state.memory, &state.memory_bytes, needed)
    return state.memory != NULL and (state.creation != NULL or _begin_creation(state, link))


cdef bint _next_window(State *state) noexcept nogil:
    """Return False after the last. That of a reduction holds one type."""
    cdef const tnt_layout *layout = &state.transfer.layout
    cdef size_t begin = state.window.end, end = tnt_longest(state.transfer, state.size), leaf
    cdef const tnt_span *spans = layout.spans
    if state.transfer.collective == TNT_ALLREDUCE:
        for leaf in range(state.leaf, layout.count):
            if spans[leaf].bytes and spans[leaf].offset + spans[leaf].bytes > begin:
                break
        else:
            return False
        state.leaf, begin = leaf, max(begin, spans[leaf].offset)
        end = begin
        while leaf < layout.count and end < begin + state.window_bytes and (
            spans[leaf].wire_type == spans[state.leaf].wire_type
        ):
            end = spans[leaf].offset + spans[leaf].bytes
            leaf += 1
    state.window = tnt_range(begin, min(end, begin + state.window_bytes))
    return begin < end


cdef inline tnt_range _within(const State *state, const tnt_layout *packed) noexcept nogil:
    return tnt_range(min(state.window.begin, packed.bytes), min(state.window.end, packed.bytes))


cdef int _start(State *state, int rank, char *sent, char *received) noexcept nogil:
    cdef const tnt_transfer *transfer = state.transfer
    cdef int length = <int>(state.window.end - state.window.begin), block
    cdef Handle comm = state.creation.comm, byte = types[<int>TNT_OPAQUE]
    cdef int *counts = <int *>state.memory
    cdef int *places = counts + state.size
    cdef tnt_layout part
    cdef tnt_type type
    if transfer.collective == TNT_BARRIER:
        return mpi.barrier(comm, &state.handle)
    if transfer.collective == TNT_BROADCAST:
        return mpi.broadcast(received, length, byte, transfer.root, comm, &state.handle)
    if transfer.collective == TNT_ALLREDUCE:
        type = <tnt_type>transfer.layout.spans[state.leaf].wire_type
        return mpi.allreduce(
            sent, received, length // <int>tnt_type_bytes(type), types[<int>type],
            ops[<int>(type == TNT_BOOL)][<int>transfer.op], comm, &state.handle,
        )
    for block in range(state.size):
        part = tnt_part(transfer, block)
        counts[block] = <int>(_within(state, &part).end - _within(state, &part).begin)
        places[block] = <int>(block * state.window_bytes)
    if pads_pieces:
        memset(sent + counts[rank], 0, length - counts[rank])
        for block in range(state.size):
            counts[block] = length
    return mpi.allgather(
        sent, counts[rank], byte, received, counts, places, byte, comm, &state.handle
    )


cdef void _deliver(const State *state, const char *received) noexcept nogil:
    cdef const tnt_transfer *transfer = state.transfer
    cdef tnt_operands division = tnt_operands(
        op=TNT_MEAN, wires=&received, count=1, side=TNT_INPUT, first_weight=state.size,
        other_weight=0, size=state.size, to_output=True, to_wire=NULL,
    )
    cdef tnt_layout part
    cdef int block
    if transfer.collective == TNT_ALLREDUCE and transfer.op == TNT_MEAN:
        tnt_reduce(&transfer.layout, state.window, &division)
        return
    for block in range(tnt_blocks(transfer, state.size)):
        part = tnt_part(transfer, block)
        tnt_unpack(&part, _within(state, &part), received + block * state.window_bytes)


cdef tnt_progress _advance(Offload *table, Link *link) noexcept nogil:
    cdef State *state = <State *>table
    cdef const tnt_transfer *transfer = state.transfer
    cdef char *sent = state.memory + _table_bytes(state)
    cdef char *received = sent + state.window_bytes
    if not tnt_load(&state.creation.is_over):
        return TNT_WAITING
    link.error = link.error or state.creation.error
    if link.error:
        return TNT_FAILED
    if state.is_posted:
        if not is_complete(link.transport, &state.handle, &link.error):
            return TNT_FAILED if link.error else TNT_WAITING
        state.is_posted = False
        _deliver(state, received)
        return TNT_DONE if transfer.collective == TNT_BARRIER else TNT_MOVED
    if transfer.collective != TNT_BARRIER and not _next_window(state):
        return TNT_DONE
    if transfer.collective != TNT_BROADCAST:
        tnt_pack(&transfer.layout, TNT_INPUT, _within(state, &transfer.layout), sent)
    elif link.rank == transfer.root:
        tnt_pack(&transfer.layout, TNT_INPUT, state.window, received)
    lock_mpi()
    link.error = unlock_mpi(_start(state, link.rank, sent, received))
    state.is_posted = True
    return TNT_MOVED


cdef void _abandon(Offload *table, Link *link) noexcept nogil:
    """MPI can neither cancel the collective nor drop its messages. They could reach the next
    communicator that takes this one's place, so this one is never freed.
    """
    cdef State *state = <State *>table
    if state.creation == NULL:
        return
    if state.is_posted:
        leave_request(link.lease, state.handle, False)
    abandon_memory(link, state.memory)
    if tnt_load(&state.creation.is_over):
        free(state.creation)
    else:  # its thread goes on using the tag
        link.lease.must_retire = True
    state.creation, state.memory, state.memory_bytes = NULL, NULL, 0


cdef void _close(Offload *table) noexcept nogil:
    cdef State *state = <State *>table
    cdef CommCreate *creation = state.creation
    if creation == NULL:
        return
    if not creation.error:
        lock_mpi()
        unlock_mpi(mpi.free_comm(&creation.comm))
    free(creation)
    free(state.memory)
    state.creation, state.memory, state.memory_bytes = NULL, NULL, 0


@cython.final
cdef class MpiCollectives:
    """One group's offload. Call `bind` first."""

    cdef State state
    cdef readonly uintptr_t table

    def __cinit__(self, comm, int tag):
        self.state.table = Offload(False, _begin, _advance, _abandon, _close)
        self.state.job, self.state.tag, self.table = comm.handle, tag, <uintptr_t>&self.state
