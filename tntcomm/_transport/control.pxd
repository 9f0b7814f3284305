from libc.stdint cimport int64_t, uint64_t, uintptr_t

from tntcomm._native cimport tnt_node, tnt_queue
from tntcomm._transport.leases cimport Leases
from tntcomm._transport.mpi cimport Ticket

cdef enum:
    MOST_BLAMED = 8
    REMEMBERED_MEETINGS = 4096
    INBOXES = 4  # by purpose; OFFER's serves the later ones too
    LETTER_TAG = 0  # in block 0

# What a member says of itself.
cdef struct Standing:
    int64_t reached  # the collective that it last waited in
    int64_t heard_at
    int64_t last  # once it has left: the last collective that it takes part in
    int64_t waited  # before a timeout
    int departure  # why it left, as a Status; 0 while it has not
    int cause  # the departure that set off its own
    int blamed_count
    int blamed[MOST_BLAMED]  # the first of those for whom it left
    int uses_mail, is_listening  # it has had a point-to-point call; it is still receiving

cdef enum Purpose:
    NEWS = 0  # for the roll
    MEETING  # encloses one of a meeting's messages; the label's tag is its lane
    FLUSH  # asks for markers; the label's tag has a bit for each lane
    OFFER  # this and the rest are for `_mail.pyx`
    CLEARANCE
    ENQUIRY
    FAREWELL

# Of a point-to-point message. Its description follows the letter, and its data too if `is_whole`.
cdef struct Label:
    int64_t tag
    uint64_t number  # among its sender's
    uint64_t form
    size_t description_bytes, data_bytes
    bint is_whole

cdef struct Letter:
    tnt_node node
    uint64_t group  # 0 for the job itself
    int sender  # in the job
    int member, addressee  # in the group
    int block, senders_block  # of the group's tags; 0 for a meeting and for the job
    Purpose purpose
    bint asks
    Standing standing
    Label label

cdef struct Outgoing:
    tnt_node node
    int rank, tag
    Letter *letter  # NULL for a marker
    bint is_posted
    Ticket ticket

cdef struct Office:
    int lock  # guards all of it
    uintptr_t comm
    int rank, size
    int orderly_departure  # as a Status
    bint has_failure  # so that messages may be left over
    size_t unreceived  # offers whose groups were closed
    Leases leases
    tnt_queue outbox
    tnt_queue inboxes[<int>INBOXES]
    Ticket message, ticket
    int claimed  # the length of a letter that is not yet being fetched, or 0
    Letter *incoming
    uint64_t closed[REMEMBERED_MEETINGS]  # letters to these are dropped
    size_t closings
    # For each rank that this one gave up on and has not heard from since: how many nanoseconds to
    # wait for it at exit.
    int64_t *patience
    int suspects  # how many such ranks there are; loaded without the lock

ctypedef void (*Reader)(void *context, const Letter *letter) noexcept nogil

cdef void send_letter(Office *office, int rank, const Letter *letter) noexcept nogil
cdef void collect(Office *office, uint64_t group, Reader read, void *context) noexcept nogil
cdef void collect_mail(Office *office, uint64_t group, tnt_queue *into) noexcept nogil
cdef Letter *collect_for_meeting(
    Office *office, uint64_t meeting, int sender, int lane
) noexcept nogil
cdef void abandon_letter(Office *office, Letter *letter, Ticket ticket) noexcept nogil
cdef void return_mail(Office *office, tnt_queue *unread) noexcept nogil
cdef void send_off(Office *office) noexcept nogil
cdef void close_box(Office *office, uint64_t group, int block, bint failed) noexcept nogil
cdef void set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil

cdef inline char *enclosed(const Letter *letter) noexcept nogil:
    return <char *>(letter + 1)


cdef class PostOffice:
    cdef Office office
    cdef readonly object creation_tags
    cdef readonly set leavers
    cdef readonly dict others_suspects
