from libc.stdint cimport int64_t, uint64_t

from tntcomm._engine.detector cimport Detector
from tntcomm._engine.operation cimport Operation, Paths, Status
from tntcomm._native cimport tnt_load, tnt_node, tnt_queue
from tntcomm._transport.control cimport ControlMessage, PeerState
from tntcomm._transport.executor cimport Program, Round, Run, Step
from tntcomm._transport.mpi cimport Handle, may_call_mpi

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
    # Set by the caller, who zeroes the rest.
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
    int64_t awaited_since, stalled_for  # any thread may use these three
    Step step
    Round round
    Program program
    Run run

cdef struct P2pPeer:
    PeerState fin
    bint gets_fin  # when this rank leaves
    bint was_asked, is_moving_data  # to this rank
    int64_t moved_at

# A group's point-to-point messages. All but the first three are for the work queue's driver.
cdef struct Matcher:
    int lock  # guards `fresh`
    tnt_queue fresh
    int open_count
    P2pPeer *peers  # by rank
    bint is_used
    int receives
    tnt_queue posted, moving  # sends and receives
    tnt_queue unexpected  # offers
    uint64_t sent
    int64_t checked_at

cdef void add_p2p(Matcher *matcher, P2pOp *p2p) noexcept nogil
cdef bint advance_matcher(
    Matcher *matcher, Detector *detector, Paths *paths, Status *failure
) noexcept nogil
cdef Status check_matcher(Matcher *matcher, Detector *detector, Paths *paths) noexcept nogil
cdef void cancel_posted(Matcher *matcher) noexcept nogil
cdef void send_fins(Matcher *matcher, Detector *detector, const Paths *paths) noexcept nogil
cdef void abandon_matcher(Matcher *matcher, Paths *paths) noexcept nogil
cdef void fail_matcher(Matcher *matcher, const Paths *paths, Status reason) noexcept nogil
cdef void release_p2p(P2pOp *p2p) noexcept nogil

cdef inline bint has_p2p(const Matcher *matcher) noexcept nogil:
    return tnt_load(&matcher.open_count)

cdef inline bint may_advance(const Matcher *matcher) noexcept nogil:
    """Whether there is mail, and this thread may move it."""
    return has_p2p(matcher) and may_call_mpi()
