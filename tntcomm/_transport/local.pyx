"""The transport of a job that lies on one host and has no MPI: a channel for each pair of ranks.

A short message travels in one frame. A longer one is announced by an RTS, and follows in pieces
once a receive has answered with a CTS. So a message that nobody wants yet never blocks its channel,
and takes little memory.
"""

cimport cython
from libc.errno cimport EMSGSIZE, ENOMEM
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from tntcomm._native cimport *
from tntcomm._transport.mapping cimport Mapping
from tntcomm._transport.transport cimport Handle, Transport

cdef enum FrameKind:
    EAGER = 1, RTS, CTS, DATA
    RECEIPT  # for a synchronous message that was eager

cdef enum:
    MOST_FRAMES_AT_ONCE = 64  # from one peer, so that a flood does not hold up the caller

# Each frame begins with this. A request's address means something only to its own rank.
cdef struct Head:
    Request *send  # NULL if it needs no answer
    Request *receive
    size_t length  # of the message
    int tag

cdef struct Request:
    tnt_node node
    Head head
    FrameKind kind  # of the frame that it is to write next
    int rank
    char *data
    size_t capacity, done
    bint is_complete

# An EAGER or RTS frame that no receive has taken.
cdef struct Unexpected:
    tnt_node node
    Head head
    FrameKind kind
    int rank

cdef struct Peer:
    tnt_channel outgoing, incoming
    tnt_queue outbox, posted

cdef struct State:
    Transport table
    int lock  # guards all of it
    tnt_mailboxes mailboxes
    Peer *peers
    tnt_queue unexpected
    int waiting_frames  # requests in all outboxes
    int error  # once a frame could not be handled, every call fails


cdef Request *_new_request(State *self, int rank, Head head, const void *data) noexcept nogil:
    cdef Request *request = <Request *>calloc(1, sizeof(Request))
    if request == NULL:
        self.error = ENOMEM
    else:
        request.rank, request.head, request.capacity = rank, head, head.length
        request.data = <char *>data
    return request


cdef bint _write_frame(tnt_channel *channel, Request *request) noexcept nogil:
    """Return False if the ring is full."""
    cdef size_t length = 0
    if request.kind == EAGER or request.kind == DATA:
        length = min(request.head.length - request.done, _longest_piece(channel))
    cdef char *frame = tnt_reserve_frame(channel, sizeof(Head) + length)
    if frame == NULL:
        return False
    memcpy(frame, &request.head, sizeof(Head))
    if length:
        memcpy(frame + sizeof(Head), request.data + request.done, length)
    tnt_commit_frame(channel, request.kind, sizeof(Head) + length)
    request.done += length
    return True


cdef inline size_t _longest_piece(const tnt_channel *channel) noexcept nogil:
    return tnt_longest_payload(channel) - sizeof(Head)


cdef void _write_outbox(State *self, Peer *peer) noexcept nogil:
    cdef Request *request
    while (request := <Request *>peer.outbox.first) != NULL:
        if not _write_frame(&peer.outgoing, request):
            return
        if request.kind == DATA and request.done < request.head.length:
            continue
        tnt_pop(&peer.outbox)
        self.waiting_frames -= 1
        if request.kind == RECEIPT:
            free(request)
        elif request.kind == DATA or (request.kind == EAGER and request.head.send == NULL):
            request.is_complete = True


cdef bint _open(State *self, int rank) noexcept nogil:
    cdef tnt_channel *channel = &self.peers[rank].outgoing
    if channel.ring == NULL and not tnt_open_writer(&self.mailboxes, rank, channel):
        self.error = ENOMEM
    return channel.ring != NULL


cdef void _enqueue(State *self, Request *request, FrameKind kind) noexcept nogil:
    cdef Peer *peer = &self.peers[request.rank if request != NULL else 0]
    if request != NULL and _open(self, request.rank):
        request.kind = kind
        tnt_push(&peer.outbox, request)
        self.waiting_frames += 1
        _write_outbox(self, peer)


cdef void _match(
    State *self, Request *receive, FrameKind kind, Head head, const void *data
) noexcept nogil:
    if head.length > receive.capacity:
        self.error = EMSGSIZE
    elif kind == RTS:
        receive.head = Head(head.send, receive, head.length, head.tag)
        _enqueue(self, receive, CTS)
    else:
        if head.length:
            memcpy(receive.data, data, head.length)
        receive.is_complete = True
        if head.send != NULL:
            _enqueue(self, _new_request(self, receive.rank, head, NULL), RECEIPT)


cdef void _arrive(State *self, int rank, FrameKind kind, const Head *head) noexcept nogil:
    cdef tnt_queue *posted = &self.peers[rank].posted
    cdef Request *earlier = NULL
    cdef Request *receive
    while (receive := <Request *>tnt_after(posted, earlier)) != NULL:
        if receive.head.tag == head.tag:
            _match(self, <Request *>tnt_take_after(posted, earlier), kind, head[0], head + 1)
            return
        earlier = receive
    cdef size_t length = head.length if kind == EAGER else 0
    cdef Unexpected *message = <Unexpected *>malloc(sizeof(Unexpected) + length)
    if message == NULL:
        self.error = ENOMEM
        return
    message.head, message.kind, message.rank = head[0], kind, rank
    memcpy(message + 1, head + 1, length)
    tnt_push(&self.unexpected, message)


cdef void _read_frame(State *self, int rank, const tnt_frame *frame) noexcept nogil:
    cdef const Head *head = <const Head *>(frame + 1)
    cdef Request *own = head.receive if frame.kind == DATA else head.send
    cdef size_t length = frame.bytes - sizeof(Head)
    if frame.kind == EAGER or frame.kind == RTS:
        _arrive(self, rank, <FrameKind>frame.kind, head)
    elif frame.kind == RECEIPT:
        own.is_complete = True
    elif frame.kind == CTS:
        own.head.receive = head.receive
        _enqueue(self, own, DATA)
    else:
        memcpy(own.data + own.done, head + 1, length)
        own.done += length
        own.is_complete = own.done == head.length


cdef void _progress(State *self) noexcept nogil:
    cdef const tnt_frame *frame
    cdef tnt_channel *channel
    cdef int rank = -1
    while not self.error and (rank := tnt_next_writer(&self.mailboxes, rank + 1)) >= 0:
        channel = &self.peers[rank].incoming
        if channel.ring == NULL:
            tnt_open_reader(&self.mailboxes, rank, channel)
        for _ in range(MOST_FRAMES_AT_ONCE):
            if (frame := tnt_next_frame(channel)) == NULL:
                break
            _read_frame(self, rank, frame)
            tnt_consume_frame(channel, frame)
    for rank in range(self.table.size if self.waiting_frames and not self.error else 0):
        _write_outbox(self, &self.peers[rank])


cdef inline State *_lock(Transport *table) noexcept nogil:
    tnt_lock(&(<State *>table).lock)
    return <State *>table


cdef inline int _unlock(State *self) noexcept nogil:
    cdef int error = self.error
    tnt_unlock(&self.lock)
    return error


cdef int _send(
    Transport *table, int rank, int tag, const void *data, size_t length, bint is_synchronous,
    Handle *handle,
) noexcept nogil:
    cdef State *self = _lock(table)
    cdef Request *send = _new_request(self, rank, Head(NULL, NULL, length, tag), data)
    cdef bint is_eager
    if send != NULL and not self.error and _open(self, rank):
        is_eager = length <= _longest_piece(&self.peers[rank].outgoing)
        send.head.send = send if is_synchronous or not is_eager else NULL
        _enqueue(self, send, EAGER if is_eager else RTS)
    handle[0] = <Handle>send
    return _unlock(self)


cdef Unexpected *_take_unexpected(State *self, int rank, int tag) noexcept nogil:
    """A `rank` of -1 stands for any."""
    cdef Unexpected *earlier = NULL
    cdef Unexpected *message
    while (message := <Unexpected *>tnt_after(&self.unexpected, earlier)) != NULL:
        if message.head.tag == tag and (rank < 0 or message.rank == rank):
            return <Unexpected *>tnt_take_after(&self.unexpected, earlier)
        earlier = message
    return NULL


cdef int _start_receive(
    State *self, int rank, int tag, Unexpected *message, void *data, size_t length, Handle *handle
) noexcept nogil:
    cdef Request *receive = _new_request(self, rank, Head(NULL, NULL, length, tag), data)
    if receive != NULL and message == NULL:
        tnt_push(&self.peers[rank].posted, receive)
    elif receive != NULL:
        _match(self, receive, message.kind, message.head, message + 1)
    free(message)
    handle[0] = <Handle>receive
    return _unlock(self)


cdef int _receive(
    Transport *table, int rank, int tag, void *data, size_t length, Handle *handle
) noexcept nogil:
    cdef State *self = _lock(table)
    return _start_receive(self, rank, tag, _take_unexpected(self, rank, tag), data, length, handle)


cdef int _probe(Transport *table, int tag, Handle *probed, int *rank, int *length) noexcept nogil:
    cdef State *self = _lock(table)
    _progress(self)
    cdef Unexpected *message = _take_unexpected(self, -1, tag)
    probed[0] = <Handle>message
    if message != NULL:
        rank[0], length[0] = message.rank, <int>message.head.length
    return _unlock(self)


cdef int _receive_probed(
    Transport *table, Handle *probed, void *data, int length, Handle *handle
) noexcept nogil:
    cdef Unexpected *message = <Unexpected *>probed[0]
    return _start_receive(
        _lock(table), message.rank, message.head.tag, message, data, length, handle
    )


cdef int _cancel(Transport *table, Handle *handle) noexcept nogil:
    """A receive that has been matched runs on, as in MPI."""
    cdef State *self = _lock(table)
    cdef Request *receive = <Request *>handle[0]
    cdef tnt_queue *posted = &self.peers[receive.rank if receive != NULL else 0].posted
    cdef void *earlier = NULL
    cdef void *each
    while (each := tnt_after(posted, earlier)) != NULL and each != receive:
        earlier = each
    if each != NULL:
        tnt_take_after(posted, earlier)
        receive.is_complete = True
    return _unlock(self)


cdef int _test(Transport *table, Handle *handle, int *is_complete) noexcept nogil:
    cdef State *self = _lock(table)
    cdef Request *request = <Request *>handle[0]
    if request != NULL and not request.is_complete:
        _progress(self)
    is_complete[0] = request == NULL or request.is_complete
    if is_complete[0]:
        free(request)
        handle[0] = 0
    return _unlock(self)


cdef size_t _mailboxes_at(int size) noexcept:
    return tnt_round_up(size * sizeof(int), TNT_APART)


def file_bytes(int size):
    """Return how much of the job's file must be reserved, and the length of all of it.

    It holds a word for each rank that says whether it has left, the mailboxes and the channels.
    """
    cdef size_t reserved = _mailboxes_at(size) + tnt_mailboxes_bytes(size)
    return reserved, reserved + tnt_channels_bytes(size)


@cython.final
cdef class LocalTransport:
    """No rank may send to itself."""

    cdef State state
    cdef Mapping mapping
    cdef readonly uintptr_t table

    def __cinit__(self, Mapping mapping not None, int rank, int size):
        self.mapping, self.table = mapping, <uintptr_t>&self.state
        self.state.table = Transport(
            b"shared memory", NULL, pthread_self(), False, rank, size, _send, _receive, _probe,
            _receive_probed, _cancel, _test, NULL,
        )
        self.state.mailboxes = tnt_mailboxes(mapping.memory + _mailboxes_at(size), rank, size)
        self.state.peers = <Peer *>calloc(size, sizeof(Peer))
        if self.state.peers == NULL:
            raise MemoryError

    def __dealloc__(self):
        while self.state.unexpected.first != NULL:
            free(tnt_pop(&self.state.unexpected))
        free(self.state.peers)

    def mark_left(self):
        tnt_store(<int *>self.mapping.memory + self.state.table.rank, True)

    def has_left(self, int rank):
        return bool(tnt_load(<int *>self.mapping.memory + rank))
