# For the advancer. A Status other than PENDING comes with a `Diagnosis`, and must end the group.

from tntcomm._engine.control cimport Control, PeerState
from tntcomm._engine.operation cimport Operation
from tntcomm._engine.paths cimport BY_AGREEMENT, Paths
from tntcomm._engine.status cimport Status
from tntcomm._native cimport *
from tntcomm._transport.link cimport Link

cdef enum:
    STALE_NS = 50_000_000
    LIFE_CHECK_NS = 20_000_000

# In shared memory each member writes its own state. Otherwise control messages fill in the others'.
cdef struct PeerTable:
    int departures
    int vacated  # how many members have closed in order, and will never touch the segment again
    PeerState members[1]  # and the rest

# Why a collective stalls or failed.
cdef struct Diagnosis:
    int64_t sequence, waited
    uint64_t call  # as in a description
    bint has_agreed  # so all had arrived
    Status cause  # PEER_LOST: why the first of them left
    char *suspected  # by rank
    int unnamed  # further ranks, which a control message had no room for

cdef struct Detector:
    const Paths *paths
    const Link *link
    Control *control
    int rank, size
    bint is_shared  # the table is in shared memory
    PeerTable *table
    bint is_setup  # it opens a group, so a rank that never came has sent no FIN
    int64_t timeout, warning_after  # nanoseconds without movement; 0 for none

    int64_t stalled_since, next_warning
    int64_t probed_at, probed_for  # the last probe, and the deadline that it was for
    char *askers  # by rank: who awaits an answer
    bint was_asked
    int64_t collected_at  # the peers' states
    int64_t lives_checked_at
    Diagnosis diagnosis
    bint follows  # the diagnosis is another member's
    int warning_is_due  # any thread may take it

ctypedef bint (*DeathTest)(Detector *self, int rank) noexcept nogil

cdef void read_states(Detector *self) noexcept nogil
cdef void begin_diagnosis(Detector *self, const Operation *operation) noexcept nogil
cdef void suspect_leaver(Detector *self, int rank, const PeerState *state) noexcept nogil
cdef Status check_departures(Detector *self, const Operation *operation) noexcept nogil
cdef bint has_failed_member(Detector *self, int peer) noexcept nogil
cdef bint has_lost_member(Detector *self) noexcept nogil
cdef Status check_stall(Detector *self, const Operation *operation) noexcept nogil
cdef Status check_votes(Detector *self, const Operation *operation) noexcept nogil
cdef bint is_dead(Detector *self, int rank) noexcept nogil
cdef bint has_vanished(Detector *self, int rank) noexcept nogil
cdef Status suspect_dead(Detector *self, const Operation *operation, DeathTest test) noexcept nogil
cdef Status check_vanished(Detector *self, int peer, int64_t *checked_at) noexcept nogil
cdef Status suspect_gpu(Detector *self) noexcept nogil
cdef void clear_suspects(const Detector *self) noexcept nogil
cdef bint announce_departure(
    Detector *self, Status reason, int64_t last, bint sends_fin,
    bint is_receiving,
) noexcept nogil
cdef void close_detector(Detector *self, Status reason) noexcept nogil

cdef inline int64_t notice_before(int64_t deadline) noexcept nogil:
    """How long before a warning or timeout a waiting rank starts to look for signs of life."""
    return min(deadline // 2, <int64_t>5 * 1_000_000_000)

cdef inline uint64_t votes_address(const Link *link) noexcept nogil:
    """It is not the group's own, whose messages are dropped once the group has failed."""
    return ~link.group

cdef inline bint may_be_revoked(const Detector *self) noexcept nogil:
    return self.control != NULL and tnt_load(&self.control.has_votes)

cdef inline size_t peer_table_bytes(int size) noexcept nogil:
    return sizeof(PeerTable) + (size - 1) * sizeof(PeerState)

cdef inline PeerState *state_of(const Detector *self, int rank) noexcept nogil:
    return <PeerState *>self.table.members + rank

cdef inline void note_movement(Detector *self) noexcept nogil:
    if self.stalled_since:
        self.stalled_since = 0
        tnt_store(&self.warning_is_due, False)

cdef inline void note_success(const Detector *self) noexcept nogil:
    """It shows that the members live."""
    if self.control != NULL and tnt_load(&self.control.suspects):
        clear_suspects(self)

cdef inline bint may_have_departures(const Detector *self) noexcept nogil:
    """Whether a collective that has run to its end must yet ask if a member had given up on it.

    That member may think this rank dead, or have changed the leaves that were still being sent.
    """
    if self.is_shared:
        return tnt_load(&self.table.departures)
    return self.paths.active != BY_AGREEMENT or tnt_now() - self.collected_at > STALE_NS
