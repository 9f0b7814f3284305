from libc.stdint cimport int64_t, uint64_t

from tntcomm._engine.detector cimport Roll
from tntcomm._engine.operation cimport Operation, Status, Wires
from tntcomm._native cimport tnt_load, tnt_node, tnt_queue
from tntcomm._transport.control cimport Letter, Standing
from tntcomm._transport.executor cimport Program, Round, Run, Step
from tntcomm._transport.mpi cimport Ticket, may_call_mpi

cdef enum:
    ANYONE = -1

cdef enum Stage:
    FRESH
    OFFERING, UNCLEARED  # of a send
    LISTENING, MATCHED  # of a receive
    STREAMING

# One send or receive. Its memory is the engine's until the operation's status leaves PENDING.
cdef struct Parcel:
    tnt_node node
    # Set by the caller, who zeroes the rest.
    Operation *operation  # a broadcast between the two; a receiver with no `out` learns the form
    bint sends
    int peer  # a receive from ANYONE gets its sender here
    int64_t tag
    bint unblocks_sender  # a receive that refuses a message takes its data all the same

    Stage stage
    Letter *offer  # once a receive has ended, that of the message which it took or refused
    Letter *refused  # the whole message that such a receive is filling in
    Ticket ticket
    bint is_cleared
    int is_watched  # someone wants to know if it can no longer end
    int64_t awaited_since, stalled_for  # any thread may use these three
    Step step
    Round round
    Program program
    Run run

cdef struct Correspondent:
    Standing farewell
    bint is_told  # when this rank leaves
    bint was_asked, is_streaming  # to this rank
    int64_t moved_at

# A group's point-to-point messages. All but the first three are for the channel's driver.
cdef struct Mail:
    int lock  # guards `fresh`
    tnt_queue fresh
    int open_parcels
    Correspondent *peers  # by rank
    bint is_used
    int receives
    tnt_queue listening, moving  # parcels
    tnt_queue unclaimed  # offers
    uint64_t sent
    int64_t checked_at

cdef void hand_in(Mail *mail, Parcel *parcel) noexcept nogil
cdef bint advance_mail(Mail *mail, Roll *roll, Wires *wires, Status *failure) noexcept nogil
cdef Status check_mail(Mail *mail, Roll *roll, Wires *wires) noexcept nogil
cdef void stop_listening(Mail *mail) noexcept nogil
cdef void say_farewell(Mail *mail, Roll *roll, const Wires *wires) noexcept nogil
cdef void abandon_mail(Mail *mail, Wires *wires) noexcept nogil
cdef void drop_mail(Mail *mail, const Wires *wires, Status reason) noexcept nogil
cdef void release_parcel(Parcel *parcel) noexcept nogil

cdef inline bint has_mail(const Mail *mail) noexcept nogil:
    return tnt_load(&mail.open_parcels)

cdef inline bint may_carry(const Mail *mail) noexcept nogil:
    """Whether there is mail, and this thread may move it."""
    return has_mail(mail) and may_call_mpi()
