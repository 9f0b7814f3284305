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
from tntcomm._transport.leases cimport (
    TAGS_PER_BLOCK, Lease, Sender, awaits_markers, drain, end_lease, is_open, tag_of, take_block,
    take_creation_tag,
)
from tntcomm._transport.mpi cimport claim, fetch, is_complete, may_call_mpi, post_send

cdef enum:
    MOST_AT_ONCE = 256  # so that a flood of letters does not hold up the caller
    MOST_BLOCKS = 4096


cdef void _send_outbox(Office *office) noexcept nogil:
    cdef Outgoing *earlier = NULL
    cdef Outgoing *outgoing
    cdef int error
    while (outgoing := <Outgoing *>tnt_after(&office.outbox, earlier)) != NULL:
        error = 0
        if not outgoing.is_posted:
            post_send(
                &error, office.comm, outgoing.rank, outgoing.tag, outgoing.letter,
                sizeof(Letter) if outgoing.letter != NULL else 0, True, &outgoing.ticket,
            )
            outgoing.is_posted = True
        if is_complete(&error, &outgoing.ticket) or error:
            free(outgoing.letter)
            free(tnt_take_after(&office.outbox, earlier))
        else:
            earlier = outgoing


cdef Outgoing *_new_outgoing(Office *office, int rank, int tag, Letter *letter) noexcept nogil:
    """It takes over the letter, unless it returns NULL."""
    cdef Outgoing *outgoing = <Outgoing *>calloc(1, sizeof(Outgoing))
    if outgoing != NULL:
        outgoing.rank, outgoing.tag, outgoing.letter = rank, tag, letter
        tnt_push(&office.outbox, outgoing)
    return outgoing


cdef void _queue(Office *office, int rank, const Letter *letter) noexcept nogil:
    cdef Letter *copy = <Letter *>malloc(sizeof(Letter))
    if copy == NULL or _new_outgoing(office, rank, LETTER_TAG, copy) == NULL:
        free(copy)
        return
    copy[0] = letter[0]
    copy.sender = office.rank


cdef void _answer(Office *office, const Letter *letter, Purpose purpose) noexcept nogil:
    """For a member that has left the letter's group."""
    cdef Letter answer
    memset(&answer, 0, sizeof(answer))
    answer.group, answer.member, answer.purpose = letter.group, letter.addressee, purpose
    answer.block = letter.senders_block
    answer.standing.departure = answer.standing.cause = office.orderly_departure
    _queue(office, letter.sender, &answer)


cdef void _ask_to_flush(
    void *office, uint64_t group, int block, const Sender *sender
) noexcept nogil:
    cdef Letter letter
    memset(&letter, 0, sizeof(letter))
    letter.group, letter.purpose, letter.label.tag = group, FLUSH, sender.lanes
    letter.block, letter.senders_block = sender.block, block
    _queue(<Office *>office, sender.rank, &letter)


cdef void _discard(Office *office, Letter *letter) noexcept nogil:
    """For a letter whose group has ended here."""
    cdef int lane
    # The sender of a whole message waits for nothing.
    if letter.purpose == ENQUIRY or (letter.purpose == OFFER and not letter.label.is_whole):
        _answer(office, letter, FAREWELL)
    for lane in range(TAGS_PER_BLOCK if letter.purpose == FLUSH else 0):
        if letter.label.tag >> lane & 1:
            _new_outgoing(office, letter.sender, tag_of(letter.senders_block, lane), NULL)
    office.unreceived += letter.purpose == OFFER
    free(letter)


cdef void _set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_add(&office.suspects, (nanoseconds > 0) - (office.patience[rank] > 0))
    office.patience[rank] = nanoseconds


cdef bint _has_ended(const Office *office, const Letter *letter) noexcept nogil:
    """A rank leases a group's block before any peer learns of it, but a meeting may yet begin."""
    cdef size_t index
    if letter.block:
        return not is_open(&office.leases, letter.block, letter.group)
    for index in range(min(office.closings, <size_t>REMEMBERED_MEETINGS)):
        if office.closed[index] == letter.group:
            return True
    return False


cdef inline tnt_queue *_inbox(Office *office, Purpose purpose) noexcept nogil:
    return &office.inboxes[min(<int>purpose, INBOXES - 1)]


cdef void _keep(Office *office, Letter *letter) noexcept nogil:
    if letter.standing.departure:  # a sign of life
        _set_patience(office, letter.sender, 0)
    if _has_ended(office, letter):
        _discard(office, letter)
    else:
        tnt_push(_inbox(office, letter.purpose), letter)


cdef bint _receive(Office *office) noexcept nogil:
    """Return whether a letter has come in whole."""
    cdef int error = 0
    if office.incoming == NULL:
        if not office.claimed:
            office.claimed = max(claim(&error, office.comm, LETTER_TAG, &office.message), 0)
        office.incoming = <Letter *>malloc(office.claimed) if office.claimed else NULL
        if office.incoming == NULL:
            return False
        fetch(&error, &office.message, office.incoming, office.claimed, &office.ticket)
        office.claimed = 0
    if is_complete(&error, &office.ticket):
        _keep(office, office.incoming)
    elif not error:
        return False
    office.incoming = NULL
    return not error


cdef void _exchange(Office *office) noexcept nogil:
    if not may_call_mpi():
        return
    for _ in range(MOST_AT_ONCE):
        if not _receive(office):
            break
    drain(&office.leases, office.comm, _ask_to_flush, office)
    _send_outbox(office)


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
    _pick(_inbox(office, NEWS), group, &news)
    tnt_unlock(&office.lock)
    while news.first != NULL:
        read(context, <Letter *>news.first)
        free(tnt_pop(&news))


cdef void collect_mail(Office *office, uint64_t group, tnt_queue *into) noexcept nogil:
    """As `collect`, for the other letters, which the caller frees."""
    tnt_lock(&office.lock)
    _exchange(office)
    _pick(_inbox(office, OFFER), group, into)
    tnt_unlock(&office.lock)


cdef Letter *collect_for_meeting(
    Office *office, uint64_t meeting, int sender, int lane
) noexcept nogil:
    """Return the sender's next message on the lane, which the caller frees; or NULL."""
    cdef Letter *earlier = NULL
    cdef Letter *letter
    tnt_lock(&office.lock)
    _exchange(office)
    while (letter := <Letter *>tnt_after(_inbox(office, MEETING), earlier)) != NULL:
        if letter.group == meeting and letter.sender == sender and letter.label.tag == lane:
            tnt_take_after(_inbox(office, MEETING), earlier)
            break
        earlier = letter
    tnt_unlock(&office.lock)
    return letter


cdef void abandon_letter(Office *office, Letter *letter, Ticket ticket) noexcept nogil:
    """Take over a letter that its writer has posted itself, and free it once it is sent."""
    tnt_lock(&office.lock)
    cdef Outgoing *outgoing = _new_outgoing(office, 0, LETTER_TAG, letter)
    if outgoing != NULL:
        outgoing.ticket, outgoing.is_posted = ticket, True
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
        _send_outbox(office)
    tnt_unlock(&office.lock)


cdef void close_box(Office *office, uint64_t group, int block, bint failed) noexcept nogil:
    """Call once this rank has posted the last of a group's messages. A meeting has no `block`."""
    cdef tnt_queue unread
    cdef int purpose
    unread.first = NULL
    tnt_lock(&office.lock)
    if block:
        end_lease(&office.leases, block)
    else:
        office.closed[office.closings % REMEMBERED_MEETINGS] = group
        office.closings += 1
    office.has_failure = office.has_failure or failed
    for purpose in range(INBOXES):
        _pick(&office.inboxes[purpose], group, &unread)
    while unread.first != NULL:
        _discard(office, <Letter *>tnt_pop(&unread))
    _exchange(office)
    tnt_unlock(&office.lock)


cdef void set_patience(Office *office, int rank, int64_t nanoseconds) noexcept nogil:
    tnt_lock(&office.lock)
    _set_patience(office, rank, nanoseconds)
    tnt_unlock(&office.lock)


@cython.final
cdef class PostOffice:
    """A job's. A quarter of MPI's tags are `creation_tags`, and the rest are cut into blocks."""

    def __cinit__(self, comm, int largest_tag, int orderly_departure):
        cdef Leases *leases = &self.office.leases
        self.office.orderly_departure = orderly_departure
        self.office.comm = comm.handle
        self.office.rank, self.office.size = comm.Get_rank(), comm.Get_size()
        self.office.patience = <int64_t *>calloc(self.office.size, sizeof(int64_t))
        leases.blocks = min(largest_tag // 4 * 3 // TAGS_PER_BLOCK - 1, MOST_BLOCKS)
        leases.by_block = <Lease *>calloc(leases.blocks + 1, sizeof(Lease))
        if self.office.patience == NULL or leases.by_block == NULL:
            raise MemoryError
        self.creation_tags = range(tag_of(leases.blocks + 1, 0), largest_tag)
        self.leavers, self.others_suspects = {self.office.rank}, {}

    def __dealloc__(self):
        cdef int purpose
        free(self.office.patience)
        free(self.office.leases.by_block)
        for purpose in range(INBOXES):
            while self.office.inboxes[purpose].first != NULL:
                free(tnt_pop(&self.office.inboxes[purpose]))

    @property
    def blocks(self):
        return self.office.leases.blocks

    def lease(self, uint64_t group):
        """Return a block for the group, or 0 if none is free now."""
        cdef int block
        with nogil:
            tnt_lock(&self.office.lock)
            _exchange(&self.office)
            block = take_block(&self.office.leases, group)
            tnt_unlock(&self.office.lock)
        return block

    def lease_creation_tag(self, int block, int tag):
        """Return False if another of this rank's groups has it."""
        tnt_lock(&self.office.lock)
        cdef bint is_free = take_creation_tag(&self.office.leases, block, tag)
        tnt_unlock(&self.office.lock)
        return is_free

    def give_back(self, int block):
        """End the lease of a group that did not open."""
        with nogil:
            close_box(&self.office, self.office.leases.by_block[block].group, block, False)

    def has_buffers(self, int block, uint64_t group):
        """Return whether MPI may still be using the memory of a group that has failed."""
        cdef const Lease *lease = &self.office.leases.by_block[block]
        tnt_lock(&self.office.lock)
        cdef bint has_buffers = lease.group == group and lease.has_buffers
        tnt_unlock(&self.office.lock)
        return has_buffers

    # The rest are for a rank that has left the job, when no other thread uses the office.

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
        """Tell those who wait for this rank that it will not come.

        Return whether all is sent, and every block is drained.
        """
        cdef Letter *letter
        _exchange(&self.office)
        while (letter := <Letter *>tnt_pop(_inbox(&self.office, NEWS))) != NULL:
            if letter.group == 0:
                self.leavers.add(letter.sender)
                for rank in letter.standing.blamed[:letter.standing.blamed_count]:
                    self.others_suspects[rank] = letter.standing.waited / 1e9
            if letter.asks:
                _answer(&self.office, letter, NEWS)
            free(letter)
        # These are for groups that another thread was still opening.
        while (letter := <Letter *>tnt_pop(_inbox(&self.office, FLUSH))) != NULL:
            _discard(&self.office, letter)
        _send_outbox(&self.office)
        return self.office.outbox.first == NULL and not awaits_markers(&self.office.leases)
