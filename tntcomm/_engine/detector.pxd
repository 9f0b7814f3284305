from libc.stdint cimport int64_t, uint64_t

from tntcomm._engine.operation cimport BY_AGREEMENT, Operation, Status, Wires
from tntcomm._native cimport tnt_load, tnt_now, tnt_store
from tntcomm._transport.control cimport Standing

cdef enum:
    STALE_NS = 50_000_000

# In shared memory each member writes its own standing. Otherwise letters fill in the others'.
cdef struct Roster:
    int departures
    Standing members[1]  # and the rest

# Why a collective stalls or failed.
cdef struct Finding:
    int64_t sequence, waited
    uint64_t call  # as in a description
    bint has_agreed  # so all had arrived
    Status cause  # PEER_LOST: why the first of them left
    char *blamed  # by rank
    int unnamed  # further ranks, which a letter had no room for

cdef struct Roll:
    Roster *roster
    bint is_meeting  # it opens a group, so a rank that never came has sent no farewell
    int64_t timeout, warning_after  # nanoseconds without movement; 0 for none

    int64_t stalled_since, next_warning
    int64_t asked_at, asked_for  # the last roll call, and the deadline that it was for
    char *askers  # by rank: who awaits an answer
    bint was_asked
    int64_t collected_at  # the letters
    Finding finding
    bint follows  # the finding is another member's
    int warning_is_due  # any thread may take it

cdef size_t roster_bytes(int size) noexcept nogil
cdef void read_news(Roll *roll, const Wires *wires) noexcept nogil
cdef void begin_finding(Roll *roll, const Wires *wires, const Operation *operation) noexcept nogil
cdef void blame_leaver(Roll *roll, int rank, const Standing *standing) noexcept nogil
cdef Status hear_departures(
    Roll *roll, const Wires *wires, const Operation *operation
) noexcept nogil
cdef Status hear_failures(Roll *roll, const Wires *wires) noexcept nogil
cdef bint has_failed_member(Roll *roll, const Wires *wires) noexcept nogil
cdef Status check_stall(Roll *roll, const Wires *wires, const Operation *operation) noexcept nogil
cdef Status blame_gpu(Roll *roll, const Wires *wires) noexcept nogil
cdef void clear_suspects(const Wires *wires) noexcept nogil
cdef bint depart(
    Roll *roll, const Wires *wires, Status reason, int64_t last, bint uses_mail, bint is_listening
) noexcept nogil
cdef void close_roll(Roll *roll, const Wires *wires, Status reason) noexcept nogil

cdef inline Standing *standing_of(const Roll *roll, int rank) noexcept nogil:
    return <Standing *>roll.roster.members + rank

cdef inline void note_movement(Roll *roll) noexcept nogil:
    if roll.stalled_since:
        roll.stalled_since = 0
        tnt_store(&roll.warning_is_due, False)

cdef inline void note_success(const Wires *wires) noexcept nogil:
    """It shows that the members live."""
    if wires.link.office != NULL and tnt_load(&wires.link.office.suspects):
        clear_suspects(wires)

cdef inline bint may_have_news(const Roll *roll, const Wires *wires) noexcept nogil:
    """Whether a collective that has run to its end must yet ask if a member had given up on it.

    That member may think this rank dead, or have changed the leaves that MPI was still sending.
    """
    if wires.shared.segment != NULL:
        return tnt_load(&roll.roster.departures)
    return wires.mover != BY_AGREEMENT or tnt_now() - roll.collected_at > STALE_NS
