"""Carries *letters*: small MPI messages, outside any collective, that say how a rank stands.

All groups share one tag. A letter waits in the inbox until its group, which may not yet be open
here, collects it. Nothing waits for a letter to be delivered, and one that cannot be is lost: the
timeout still ends the wait that it would have ended.
"""

cimport cython
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memset

from tntcomm._native cimport tnt_add, tnt_lock, tnt_unlock
from tntcomm._transport.mpi cimport (
    Link, is_complete, may_call_mpi, start_letter, start_receiving_letter,
)


cdef void _flush(Office *office) noexcept nogil:
    cdef Outgoing **place = &office.outbox
    cdef Outgoing *outgoing
    cdef Link link
    while place[0] != NULL:
        outgoing, link.error = place[0], 0
        if not outgoing.is_posted:
            start_letter(
                &link, office.comm, outgoing.rank, &outgoing.letter, sizeof(Letter),
                &outgoing.ticket,
            )
            outgoing.is_posted = True
        if is_complete(&link, &outgoing.ticket) or link.error:
            place[0] = outgoing.next
            free(outgoing)
        else:
            place = &outgoing.next
    office.outbox_end = place


cdef void _set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_add(&office.suspects, (nanoseconds > 0) - (office.patience[rank] > 0))
    office.patience[rank] = nanoseconds


cdef void _keep(Office *office, const Letter *letter) noexcept nogil:
    cdef size_t index
    cdef void *grown
    if letter.standing.departure:  # a sign of life
        _set_patience(office, letter.sender, 0)
    for index in range(min(office.closings, <size_t>REMEMBERED_GROUPS)):
        if office.closed[index] == letter.group:
            return
    if office.count == office.room:
        grown = realloc(office.inbox, (2 * office.room + 16) * sizeof(Letter))
        if grown == NULL:
            return
        office.inbox, office.room = <Letter *>grown, 2 * office.room + 16
    office.inbox[office.count] = letter[0]
    office.count += 1


cdef void _exchange(Office *office) noexcept nogil:
    cdef Link link
    link.error = 0
    if not may_call_mpi():
        return
    _flush(office)
    while office.is_receiving or start_receiving_letter(
        &link, office.comm, &office.incoming, sizeof(Letter), &office.ticket
    ):
        office.is_receiving = not (is_complete(&link, &office.ticket) or link.error)
        if office.is_receiving or link.error:
            return
        _keep(office, &office.incoming)


cdef void send_letter(Office *office, int rank, const Letter *letter) noexcept nogil:
    """It leaves with the next `collect` or `send_off`."""
    cdef Outgoing *outgoing = <Outgoing *>calloc(1, sizeof(Outgoing))
    if outgoing == NULL:
        return
    outgoing.letter = letter[0]
    outgoing.letter.sender, outgoing.rank = office.rank, rank
    tnt_lock(&office.lock)
    office.outbox_end[0] = outgoing
    office.outbox_end = &outgoing.next
    tnt_unlock(&office.lock)


cdef void _hand_over(Office *office, uint64_t group, Reader read, void *context) noexcept nogil:
    cdef size_t index, kept = 0
    for index in range(office.count):
        if office.inbox[index].group != group:
            office.inbox[kept] = office.inbox[index]
            kept += 1
        elif read != NULL:
            read(context, &office.inbox[index])
    office.count = kept


cdef void collect(Office *office, uint64_t group, Reader read, void *context) noexcept nogil:
    """Send and receive, then hand the group's letters to `read`, which must not send."""
    tnt_lock(&office.lock)
    _exchange(office)
    _hand_over(office, group, read, context)
    tnt_unlock(&office.lock)


cdef void send_off(Office *office) noexcept nogil:
    tnt_lock(&office.lock)
    _exchange(office)
    tnt_unlock(&office.lock)


cdef void close_box(Office *office, uint64_t group, bint failed) noexcept nogil:
    tnt_lock(&office.lock)
    office.closed[office.closings % REMEMBERED_GROUPS] = group
    office.closings += 1
    office.has_failure = office.has_failure or failed
    _hand_over(office, group, NULL, NULL)
    tnt_unlock(&office.lock)


cdef void set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_lock(&office.lock)
    _set_patience(office, rank, nanoseconds)
    tnt_unlock(&office.lock)


@cython.final
cdef class PostOffice:
    """A job's. Its methods are for a rank that has left the job, when no other thread uses it."""

    def __cinit__(self, comm):
        self.office.comm = comm.handle
        self.office.rank, self.office.size = comm.Get_rank(), comm.Get_size()
        self.office.outbox_end = &self.office.outbox
        self.office.patience = <int64_t *>calloc(self.office.size, sizeof(int64_t))
        if self.office.patience == NULL:
            raise MemoryError
        self.leavers, self.others_suspects = {self.office.rank}, {}

    def __dealloc__(self):
        free(self.office.patience)
        free(self.office.inbox)

    @property
    def has_failure(self):
        return self.office.has_failure

    def suspects(self):
        """Return the seconds to wait for each rank that this one gave up on."""
        if not self.office.suspects:
            return {}
        seconds = [self.office.patience[rank] / 1e9 for rank in range(self.office.size)]
        return {rank: each for rank, each in enumerate(seconds) if each}

    def ask_who_has_left(self):
        """The answers gather in `leavers`. The letters also name this rank's suspects."""
        cdef Letter letter
        cdef int index
        memset(&letter, 0, sizeof(letter))
        letter.asks = True
        suspects = list(self.suspects())
        for first in range(0, max(len(suspects), 1), <int>MOST_BLAMED):
            letter.standing.blamed_count = min(len(suspects) - first, <int>MOST_BLAMED)
            for index in range(letter.standing.blamed_count):
                letter.standing.blamed[index] = suspects[first + index]
                letter.standing.waited = max(
                    letter.standing.waited, self.office.patience[letter.standing.blamed[index]]
                )
            for rank in range(self.office.size):
                if rank != self.office.rank:
                    send_letter(&self.office, rank, &letter)

    def answer_for_absence(self, int departure):
        """Tell those who wait for this rank that it will not come. Return whether all is sent."""
        cdef Letter answer
        cdef Letter *letter
        cdef size_t index
        _exchange(&self.office)
        memset(&answer, 0, sizeof(answer))
        answer.standing.departure = answer.standing.cause = departure
        for index in range(self.office.count):
            letter = &self.office.inbox[index]
            if letter.group == 0:
                self.leavers.add(letter.sender)
                for rank in letter.standing.blamed[:letter.standing.blamed_count]:
                    self.others_suspects[rank] = letter.standing.waited / 1e9
            if letter.asks:
                answer.group, answer.member = letter.group, letter.addressee
                send_letter(&self.office, letter.sender, &answer)
        self.office.count = 0
        _flush(&self.office)
        return self.office.outbox == NULL
