from libc.stdint cimport uintptr_t

# An MPI request. Handles are ints in some libraries and pointers in others; this holds either.
ctypedef uintptr_t Ticket

cdef enum:
    LANES = 16  # messages on different lanes never mix
    AGREEMENT_LANE = 16
    FIRST_PARCEL_LANE = 17
    PARCEL_LANES = 4
    FOUNDING_LANE = 30  # of a meeting's tags

cdef struct Peer:
    int rank  # in the job's communicator
    int first_tag  # of the block on which this peer receives the group's messages

cdef struct Link:
    Peer *peers  # by rank in the group
    int rank
    int error  # the first MPI error code; a caller checks it after a batch of calls

cdef void start_send(
    Link *link, int peer, int lane, const void *data, size_t length, Ticket *ticket
) noexcept nogil
cdef void start_receive(
    Link *link, int peer, int lane, void *data, size_t length, Ticket *ticket
) noexcept nogil
cdef void start_letter(
    Link *link, uintptr_t comm, int rank, const void *data, int length, bint is_registered,
    Ticket *ticket,
) noexcept nogil
cdef int claim_letter(Link *link, uintptr_t comm, Ticket *message) noexcept nogil
cdef void fetch_letter(
    Link *link, Ticket *message, void *data, int length, Ticket *ticket
) noexcept nogil
cdef void *find(object module, str name) except NULL
cdef void enter() noexcept nogil
cdef void leave(Link *link, int error) noexcept nogil
cdef void enter_background() noexcept nogil
cdef bint may_call_mpi() noexcept nogil
cdef bint is_complete(Link *link, Ticket *ticket) noexcept nogil
cdef bint may_progress_mpi() noexcept nogil
cdef bint allows_any_thread() noexcept nogil
