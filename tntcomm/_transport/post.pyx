"""Carries *letters*: MPI messages, outside any collective, that say how a rank stands or what it
has to send.

All groups share one tag, so one rank's letters to another keep their order. A letter waits in the
inbox until its group, which may not yet be open here, collects it. Nothing waits for a letter to be
delivered, and one that cannot be is lost: the timeout still ends the wait that it would have ended.
"""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from tntcomm._native cimport (
    tnt_add, tnt_after, tnt_lock, tnt_pop, tnt_push, tnt_take_after, tnt_unlock,
)
from tntcomm._transport.mpi cimport (
    Link, claim_letter, fetch_letter, is_complete, may_call_mpi, start_letter,
)

cdef enum:
    MOST_AT_ONCE = 256  # so that a flood of letters does not hold up the caller


cdef void _flush(Office *office) noexcept nogil:
    cdef Outgoing *earlier = NULL
    cdef Outgoing *outgoing
    cdef Link link
    while (outgoing := <Outgoing *>tnt_after(&office.outbox, earlier)) != NULL:
        link.error = 0
        if not outgoing.is_posted:
            start_letter(
                &link, office.comm, outgoing.rank, &outgoing.letter, sizeof(Letter), True,
                &outgoing.ticket,
            )
            outgoing.is_posted = True
        if is_complete(&link, &outgoing.ticket) or link.error:
            free(tnt_take_after(&office.outbox, earlier))
        else:
            earlier = outgoing


cdef void _queue(Office *office, int rank, const Letter *letter) noexcept nogil:
    cdef Outgoing *outgoing = <Outgoing *>calloc(1, sizeof(Outgoing))
    if outgoing != NULL:
        outgoing.letter = letter[0]
        outgoing.letter.sender, outgoing.rank = office.rank, rank
        tnt_push(&office.outbox, outgoing)


cdef void _answer(Office *office, const Letter *letter, Purpose purpose) noexcept nogil:
    """For a member that has left the letter's group."""
    cdef Letter answer
    memset(&answer, 0, sizeof(answer))
    answer.group, answer.member, answer.purpose = letter.group, letter.addressee, purpose
    answer.standing.departure = answer.standing.cause = office.orderly_departure
    _queue(office, letter.sender, &answer)


cdef void _discard(Office *office, Letter *letter) noexcept nogil:
    # The sender of a whole message waits for nothing.
    if letter.purpose == ENQUIRY or (letter.purpose == OFFER and not letter.label.is_whole):
        _answer(office, letter, FAREWELL)
    office.unreceived += letter.purpose == OFFER
    free(letter)


cdef void _set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_add(&office.suspects, (nanoseconds > 0) - (office.patience[rank] > 0))
    office.patience[rank] = nanoseconds


cdef void _keep(Office *office, Letter *letter) noexcept nogil:
    cdef size_t index
    if letter.standing.departure:  # a sign of life
        _set_patience(office, letter.sender, 0)
    for index in range(min(office.closings, <size_t>REMEMBERED_GROUPS)):
        if office.closed[index] == letter.group:
            _discard(office, letter)
            return
    tnt_push(&office.news if letter.purpose == NEWS else &office.mail, letter)


cdef bint _receive(Office *office) noexcept nogil:
    """Return whether a letter has come in whole."""
    cdef Link link
    link.error = 0
    if office.incoming == NULL:
        office.claimed = office.claimed or claim_letter(&link, office.comm, &office.message)
        office.incoming = <Letter *>malloc(office.claimed) if office.claimed else NULL
        if office.incoming == NULL:
            return False
        fetch_letter(&link, &office.message, office.incoming, office.claimed, &office.ticket)
        office.claimed = 0
    if is_complete(&link, &office.ticket):
        _keep(office, office.incoming)
    elif not link.error:
        return False
    office.incoming = NULL
    return not link.error


cdef void _exchange(Office *office) noexcept nogil:
    if not may_call_mpi():
        return
    for _ in range(MOST_AT_ONCE):
        if not _receive(office):
            break
    _flush(office)


cdef void send_letter(Office *office, int rank, const Letter *letter) noexcept nogil:
    """It leaves with the next `collect` or `send_off`."""
    tnt_lock(&office.lock)
    _queue(office, rank, letter)
    tnt_unlock(&office.lock)


cdef void _pick(tnt_queue *inbox, uint64_t group, tnt_queue *into) noexcept nogil:
    cdef Letter *earlier = NULL
    cdef Letter *letter
    while (letter := <Letter *>tnt_after(inbox, earlier)) != NULL:
        if letter.group == group:
            tnt_push(into, tnt_take_after(inbox, earlier))
        else:
            earlier = letter


cdef void collect(Office *office, uint64_t group, Reader read, void *context) noexcept nogil:
    """Send and receive, then hand the group's news to `read`."""
    cdef tnt_queue news
    news.first = NULL
    tnt_lock(&office.lock)
    _exchange(office)
    _pick(&office.news, group, &news)
    tnt_unlock(&office.lock)
    while news.first != NULL:
        read(context, <Letter *>news.first)
        free(tnt_pop(&news))


cdef void collect_mail(Office *office, uint64_t group, tnt_queue *into) noexcept nogil:
    """As `collect`, for the other letters, which the caller frees."""
    tnt_lock(&office.lock)
    _exchange(office)
    _pick(&office.mail, group, into)
    tnt_unlock(&office.lock)


cdef void send_off(Office *office) noexcept nogil:
    tnt_lock(&office.lock)
    _exchange(office)
    tnt_unlock(&office.lock)


cdef void return_mail(Office *office, tnt_queue *unread) noexcept nogil:
    """Take back the letters of a group that has ended. A job without MPI has no office."""
    if office == NULL or unread.first == NULL:
        while unread.first != NULL:
            free(tnt_pop(unread))
        return
    tnt_lock(&office.lock)
    while unread.first != NULL:
        _discard(office, <Letter *>tnt_pop(unread))
    if may_call_mpi():
        _flush(office)
    tnt_unlock(&office.lock)


cdef void close_box(Office *office, uint64_t group, bint failed) noexcept nogil:
    cdef tnt_queue unread
    unread.first = NULL
    tnt_lock(&office.lock)
    office.closed[office.closings % REMEMBERED_GROUPS] = group
    office.closings += 1
    office.has_failure = office.has_failure or failed
    _pick(&office.news, group, &unread)
    _pick(&office.mail, group, &unread)
    tnt_unlock(&office.lock)
    return_mail(office, &unread)


cdef void set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_lock(&office.lock)
    _set_patience(office, rank, nanoseconds)
    tnt_unlock(&office.lock)


@cython.final
cdef class PostOffice:
    """A job's. Its methods are for a rank that has left the job, when no other thread uses it."""

    def __cinit__(self, comm, int orderly_departure):
        self.office.orderly_departure = orderly_departure
        self.office.comm = comm.handle
        self.office.rank, self.office.size = comm.Get_rank(), comm.Get_size()
        self.office.patience = <int64_t *>calloc(self.office.size, sizeof(int64_t))
        if self.office.patience == NULL:
            raise MemoryError
        self.leavers, self.others_suspects = {self.office.rank}, {}

    def __dealloc__(self):
        free(self.office.patience)
        while self.office.news.first != NULL or self.office.mail.first != NULL:
            free(tnt_pop(&self.office.news) or tnt_pop(&self.office.mail))

    @property
    def has_failure(self):
        return self.office.has_failure

    @property
    def unreceived(self):
        return self.office.unreceived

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

    def answer_for_absence(self):
        """Tell those who wait for this rank that it will not come. Return whether all is sent."""
        cdef Letter *letter
        _exchange(&self.office)
        while (letter := <Letter *>tnt_pop(&self.office.news)) != NULL:
            if letter.group == 0:
                self.leavers.add(letter.sender)
                for rank in letter.standing.blamed[:letter.standing.blamed_count]:
                    self.others_suspects[rank] = letter.standing.waited / 1e9
            if letter.asks:
                _answer(&self.office, letter, NEWS)
            free(letter)
        _flush(&self.office)
        return self.office.outbox.first == NULL
