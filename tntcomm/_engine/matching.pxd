# For the driver, but for `add_p2p`. Messages from one rank with one tag match in order.

from tntcomm._engine.detector cimport Detector
from tntcomm._engine.operation cimport Operation
from tntcomm._native cimport *
from tntcomm._transport.control cimport ControlMessage, PeerState
from tntcomm._transport.executor cimport Program, Round, Run, Step
from tntcomm._transport.link cimport Link
from tntcomm._transport.status cimport CLOSED, Status
from tntcomm._transport.transport cimport Handle, may_call

cdef enum:
    ANY_SOURCE = -1

cdef enum P2pStage:
    FRESH
    SENDING_RTS, AWAITING_CTS  # of a send
    POSTED, MATCHED  # of a receive
    MOVING_DATA

# One send or receive. Its memory is the engine's until the operation's status leaves PENDING.
cdef struct P2pOp:
    tnt_node node
    # The builder sets these.
    Operation *operation  # a broadcast between the two; a receiver with no `out` learns the form
    bint sends
    int peer  # a receive from ANY_SOURCE gets its sender here
    int64_t tag
    bint unblocks_sender  # a receive that refuses a message takes its data all the same

    P2pStage stage
    ControlMessage *rts  # once a receive has ended, that of the message which it took or refused
    ControlMessage *refused  # the whole message that such a receive is filling in
    Handle handle
    bint has_cts
    int is_watched  # someone wants to know if it can no longer end
    int64_t next_warning  # for the thread that waits
    int64_t awaited_since, stalled_for  # any thread may use these and `is_watched`
    Step step
    Round round
    Program program
    Run run

cdef struct P2pPeer:
    PeerState fin
    bint gets_fin  # when this rank leaves
    bint was_asked, is_moving_data  # to this rank
    int64_t moved_at

# A group's point-to-point messages. All but the first three fields are for the driver.
cdef struct Matcher:
    int lock  # guards `fresh`
    tnt_queue fresh
    int open_count
    Detector *detector
    Link *link
    int rank, size
    Status failure  # why the group must end, or PENDING
    P2pPeer *peers  # by rank
    bint is_used
    int receives
    tnt_queue posted, moving  # of P2pOps
    tnt_queue unexpected  # of RTSs
    uint64_t sent
    int64_t checked_at

cdef void add_p2p(Matcher *self, P2pOp *p2p) noexcept nogil
cdef bint advance_matcher(Matcher *self) noexcept nogil
cdef Status check_matcher(Matcher *self) noexcept nogil
cdef void cancel_posted(Matcher *self) noexcept nogil
cdef void send_fins(Matcher *self) noexcept nogil
cdef void abandon_matcher(Matcher *self) noexcept nogil
cdef void fail_matcher(Matcher *self, Status reason) noexcept nogil
cdef void release_p2p(P2pOp *p2p) noexcept nogil

cdef inline bint has_p2p(const Matcher *self) noexcept nogil:
    return tnt_load(&self.open_count)

cdef inline bint may_advance(const Matcher *self) noexcept nogil:
    """Whether there are sends or receives, and this thread may advance them."""
    return has_p2p(self) and may_call(self.link.transport)

cdef inline void unblock_sender(P2pOp *receive) noexcept nogil:
    receive.unblocks_sender = True

cdef inline int source_of(const P2pOp *receive) noexcept nogil:
    return receive.peer

cdef inline bint was_cancelled(const P2pOp *p2p) noexcept nogil:
    return p2p.operation.status == CLOSED and p2p.stage == POSTED
