# For the advancer, but for `add_p2p`. Messages from one rank with one tag match in order.

from libc.stdint cimport uint16_t

from tntcomm._cuda.device cimport Device, Devices
from tntcomm._engine.control cimport Control, ControlMessage, PeerState, payload_of
from tntcomm._engine.detector cimport Detector
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.status cimport CLOSED, Status
from tntcomm._native cimport *
from tntcomm._transport.executor cimport Program, Round, Run, Step
from tntcomm._transport.link cimport Link
from tntcomm._transport.transport cimport Handle, may_call

cdef enum:
    ANY_SOURCE = -1
    EAGER_BYTES = 32 * 1024

cdef enum P2pStage:
    FRESH
    SENDING_RTS, AWAITING_CTS  # of a send
    POSTED, MATCHED  # of a receive
    MOVING_DATA

# The schedule of a large message between hosts.
cdef struct Fragments:
    Step step
    Round round
    Program program
    Run run

# One send or receive. Its memory is the engine's until the operation's status leaves PENDING.
cdef struct P2pOp:
    tnt_node node
    # The builder sets these.
    Operation *operation  # a broadcast between the two; a receiver with no `out` learns the form
    bint sends
    int peer  # a receive from ANY_SOURCE gets its sender here
    int64_t tag
    bint unblocks_sender  # a receive that refuses a message takes its data all the same
    bint may_ask_for_gpu  # a receive for which a thread is sure to wait

    P2pOp *earlier  # among the open ones
    P2pOp *later
    uint64_t number  # in the order they began
    uint16_t serial  # of a receive: the low bits of its send's number
    P2pStage stage
    ControlMessage *rts  # once a receive has ended, that of a message whose form was not its own
    ControlMessage *refused  # the whole message that such a receive is filling in
    Handle handle
    bint is_large, has_cts
    size_t needed_credit  # of a send that is held; else 0
    # Of a large message on one host.
    unsigned way, ways
    bint takes_early  # of a receive
    size_t moved_bytes
    tnt_tuner *tuner  # or NULL
    int64_t began_at
    Fragments *fragments
    int is_watched  # someone wants to know if it can no longer end
    int64_t next_warning  # for the thread that waits
    int64_t awaited_since, stalled_for  # any thread may use these and `is_watched`
    int64_t nearly_due_at  # the first check that found its timeout close

cdef struct Errand:  # see gpu_messages.pxi
    P2pOp p2p
    Operation operation
    tnt_description description

# The messages in one direction between two ranks that have leaves on a GPU.
cdef struct GpuLink:
    tnt_queue messages  # that have been matched; only the first moves
    Device device
    Errand errands[2]
    tnt_span peers_item

cdef struct P2pPeer:
    tnt_node node
    bint is_busy  # it is in the matcher's queue of those
    int open_count, unexpected_count
    # Of P2pOps. Only the first of each moves.
    tnt_queue posting  # sends whose RTS the transport still has
    tnt_queue sending, receiving  # large messages that have been matched
    tnt_queue held  # sends; see allowance.pxi
    size_t sent_bytes, credited_bytes  # of eager messages to it, and of those that it has taken
    size_t taken_bytes, reported_bytes  # of its eager messages, and of those that it knows of
    GpuLink *gpu_links[2]  # from the peer, and to it; each may be NULL
    int64_t moved_at
    int64_t life_checked_at
    PeerState fin
    bint gets_fin  # when this rank leaves
    bint was_asked  # by this rank

    # The rest is for another rank of this host.
    bint is_near
    int place  # among the host's ranks
    tnt_channel outgoing, incoming
    tnt_stock stock
    P2pOp *early  # the send that may write before its CTS has come; or NULL
    uint64_t dropped  # the number of the peer's last send of which early data found no receive
    uint8_t ways[<int>TNT_TUNED_SIZES]  # that the peer has last asked for
    tnt_queue backlog  # of ControlMessages for which `outgoing` has had no room
    size_t written_bytes  # of the first
    bint is_diverted  # they go by the control plane, as one end has closed
    ControlMessage *arriving
    size_t arrived_bytes
    int64_t arrived_count, due_count  # of its backlog's messages; see `cancel_posted`
    bint is_readable, is_unreadable  # by CMA, as far as is known

# A group's point-to-point messages. All but the first six fields are for the advancer.
cdef struct Matcher:
    int lock  # guards `fresh`
    tnt_queue fresh
    int has_fresh
    int open_count  # of sends, receives and backlogs
    int backlogs
    size_t allowance
    Detector *detector
    Link *link
    Control *control
    Devices *devices
    int rank, size
    Status failure  # why the group must end, or PENDING
    P2pPeer *peers  # by rank
    tnt_queue busy  # the peers with something open
    bint uses_transport  # it has done, or may have
    bint is_cancelling
    bint owes_messages  # it has diverted some as it left
    P2pOp *newest  # of the open ones
    int receives, receives_from_any, large_sends, large_receives
    tnt_keyed_queues posted, unexpected  # receives and RTSs, by sender and tag
    tnt_keyed_queues unanswered  # sends, by receiver and number
    uint64_t count  # numbers the operations and the arrivals
    int64_t checked_at, next_check
    bint is_quiet  # nothing moved at that check, so a dead peer has left nothing unread

    tnt_mailboxes mailboxes
    int *neighbours  # the ranks of this host
    int next_place  # where a receive from any rank looks first
    bint may_use_cma
    # By size: for eager sends; and for large receives, also by whether this rank sends meanwhile.
    tnt_tuner eager_tuners[4]
    tnt_tuner tuners[2][<int>TNT_TUNED_SIZES]

cdef int open_matcher(Matcher *self, char *mailboxes, neighbours, bint may_use_cma) except -1
cdef void free_matcher(Matcher *self) noexcept nogil
cdef bint advance_matcher(Matcher *self) noexcept nogil
cdef Status check_matcher(Matcher *self) noexcept nogil
cdef bint has_left(const Matcher *self, int rank) noexcept nogil
cdef void cancel_posted(Matcher *self) noexcept nogil
cdef void divert_backlogs(Matcher *self) noexcept nogil
cdef void send_fins(Matcher *self) noexcept nogil
cdef void abandon_matcher(Matcher *self) noexcept nogil
cdef void fail_matcher(Matcher *self, Status reason) noexcept nogil
cdef void put_back(Matcher *self, const P2pOp *receive, const char *data) noexcept nogil
cdef void release_p2p(P2pOp *p2p) noexcept nogil

cdef inline void add_p2p(Matcher *self, P2pOp *p2p) noexcept nogil:
    tnt_lock(&self.lock)
    tnt_push(&self.fresh, p2p)
    tnt_store(&self.has_fresh, True)
    tnt_add(&self.open_count, 1)
    tnt_unlock(&self.lock)

cdef inline bint has_p2p(const Matcher *self) noexcept nogil:
    return tnt_load(&self.open_count)

cdef inline bint may_advance(const Matcher *self) noexcept nogil:
    """Whether there are sends or receives, and this thread may advance them."""
    return has_p2p(self) and (self.detector.is_shared or may_call(self.link.transport))

cdef inline bint has_large_messages(const Matcher *self) noexcept nogil:
    return self.large_sends or self.large_receives

cdef inline void unblock_sender(P2pOp *receive) noexcept nogil:
    receive.unblocks_sender = True

cdef inline void promise_to_wait(P2pOp *p2p) noexcept nogil:
    p2p.may_ask_for_gpu = True

cdef inline bint is_held(const P2pOp *send) noexcept nogil:
    return send.needed_credit != 0

cdef inline int source_of(const P2pOp *receive) noexcept nogil:
    return receive.peer

cdef inline int serial_of(const P2pOp *p2p) noexcept nogil:
    """For one that has ended. Both ends have the same, and the sender's nearby messages others."""
    return <uint16_t>p2p.number if p2p.sends else p2p.serial

cdef inline const char *sent_words(const P2pOp *receive, size_t *length) noexcept nogil:
    """The description of the message whose form it has learnt or refused."""
    length[0] = receive.rts.envelope.description_bytes
    return payload_of(receive.rts)

cdef inline bint was_cancelled(const P2pOp *p2p) noexcept nogil:
    return p2p.operation.status == CLOSED and p2p.stage == POSTED
