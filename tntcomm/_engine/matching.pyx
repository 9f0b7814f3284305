"""Point-to-point messages. They pass by the group's queue, so no collective holds them up.

A sender writes an *offer*: a letter with the tag and the value's description, and with its data if
that is small. Offers pair with receives in the order of both. For larger data the receiver answers
with a *clearance*, for one message from each sender at a time, and the data streams.

A member that leaves sends a *farewell*, which cannot overtake its offers, to those it has dealt
with. Any other rank that has to wait for it makes an *enquiry*, to be told too.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from tntcomm._engine.detector cimport begin_finding, blame_leaver, read_news, standing_of
from tntcomm._engine.operation cimport (
    CLOSED, MISMATCHED, MPI_FAILED, OUT_OF_MEMORY, PEER_LOST, PENDING, SUCCEEDED, TIMED_OUT,
)
from tntcomm._native cimport (
    TNT_DONE, TNT_INPUT, TNT_WAITING, tnt_add, tnt_after, tnt_allocate_result, tnt_append_span,
    tnt_layout, tnt_load_long, tnt_lock, tnt_now, tnt_pack, tnt_pop, tnt_push, tnt_push_front,
    tnt_range, tnt_store, tnt_store_long, tnt_take_after, tnt_unlock, tnt_unpack,
)
from tntcomm._transport.control cimport (
    CLEARANCE, ENQUIRY, FAREWELL, LETTER_TAG, OFFER, Label, Purpose, abandon_letter, collect_mail,
    enclosed, return_mail, send_letter, send_off,
)
from tntcomm._transport.executor cimport RECEIVE, SEND, abandon_run, advance_run, begin_run
from tntcomm._transport.leases cimport FIRST_PARCEL_LANE, PARCEL_LANES
from tntcomm._transport.link cimport address_letter, expect_strays
from tntcomm._transport.mpi cimport is_complete, post_send

from tntcomm._names import MESSAGE_BYTES

cdef enum:
    WHOLE_BYTES = 32 * 1024
    CHECK_NS = 10_000_000
    LAST_SEGMENTS_NS = 1_000_000_000  # for those that a peer sent before it failed

cdef size_t SEGMENT_BYTES = MESSAGE_BYTES


cdef void hand_in(Mail *mail, Parcel *parcel) noexcept nogil:
    tnt_lock(&mail.lock)
    tnt_push(&mail.fresh, parcel)
    tnt_add(&mail.open_parcels, 1)
    tnt_unlock(&mail.lock)


cdef Parcel *_take_fresh(Mail *mail) noexcept nogil:
    tnt_lock(&mail.lock)
    cdef Parcel *parcel = <Parcel *>tnt_pop(&mail.fresh)
    tnt_unlock(&mail.lock)
    if parcel != NULL:
        mail.is_used = True
        mail.receives += not parcel.sends
    return parcel


cdef void _end(Mail *mail, Parcel *parcel, Status status) noexcept nogil:
    mail.receives -= not parcel.sends
    tnt_add(&mail.open_parcels, -1)
    tnt_store(&parcel.operation.status, status)


cdef void _run_out_of_memory(Mail *mail, Parcel *parcel, Status *failure) noexcept nogil:
    failure[0] = OUT_OF_MEMORY
    _end(mail, parcel, OUT_OF_MEMORY)


cdef void _write(
    Mail *mail, Roll *roll, const Wires *wires, int peer, Purpose purpose, uint64_t number
) noexcept nogil:
    cdef Letter letter
    address_letter(&letter, &wires.link, peer, purpose)
    letter.label.number = number
    if purpose == FAREWELL:
        letter.standing = standing_of(roll, wires.rank)[0]
    mail.peers[peer].is_told = True
    send_letter(wires.link.office, wires.link.peers[peer].rank, &letter)


cdef bint _rules_out(
    const Mail *mail, const Standing *standing, const Parcel *parcel
) noexcept nogil:
    cdef int departure = tnt_load(&standing.departure)
    if departure != CLOSED:
        return departure and (
            parcel.stage != STREAMING
            or mail.checked_at - mail.peers[parcel.peer].moved_at > LAST_SEGMENTS_NS
        )
    if parcel.sends:
        return parcel.stage == UNCLEARED and not tnt_load(&standing.is_listening)
    return parcel.stage == LISTENING


cdef const Standing *_absence(
    const Mail *mail, const Roll *roll, const Wires *wires, const Parcel *parcel, int peer
) noexcept nogil:
    """Return the standing by which the peer will never do its part, or NULL."""
    cdef const Standing *standing = standing_of(roll, peer)
    if _rules_out(mail, &mail.peers[peer].farewell, parcel):
        return &mail.peers[peer].farewell
    if not _rules_out(mail, standing, parcel):
        return NULL
    # What shared memory says may have overtaken the peer's letters.
    if wires.shared.segment != NULL and peer != wires.rank and tnt_load(&standing.uses_mail):
        return NULL
    return standing


cdef Letter *_copy(const Letter *offer, size_t data_bytes) noexcept nogil:
    """With its description, and room for data."""
    cdef size_t head = sizeof(Letter) + offer.label.description_bytes
    cdef void *copy = malloc(head + data_bytes)
    return <Letter *>memcpy(copy, offer, head) if copy != NULL else NULL


cdef bint _accept(Mail *mail, Parcel *parcel, Letter *offer, Status *failure) noexcept nogil:
    """Return whether the receive has taken the offer. If not, it has ended, and the offer stays."""
    cdef Operation *operation = parcel.operation
    cdef tnt_layout *layout = &operation.transfer.layout
    cdef size_t length = offer.label.data_bytes
    cdef char *stream = NULL
    parcel.peer = offer.member
    if operation.learns_form:
        stream = operation.received = tnt_allocate_result(length)
    elif operation.header.form == offer.label.form:
        pass
    elif parcel.unblocks_sender and not offer.label.is_whole:
        parcel.refused = _copy(offer, length)
        if parcel.refused != NULL:
            stream = enclosed(parcel.refused) + offer.label.description_bytes
    else:
        parcel.offer = _copy(offer, 0)
        if parcel.offer != NULL:
            _end(mail, parcel, MISMATCHED)
            return False
    if stream != NULL:
        layout.count = layout.bytes = 0
        tnt_append_span(layout, length, 1).output = stream
    elif operation.header.form != offer.label.form:
        _run_out_of_memory(mail, parcel, failure)
        return False
    parcel.offer, parcel.stage = offer, MATCHED
    tnt_push(&mail.moving, parcel)
    return True


cdef inline bint _fits(const Parcel *parcel, const Letter *offer) noexcept nogil:
    return parcel.tag == offer.label.tag and (parcel.peer == ANYONE or parcel.peer == offer.member)


cdef bint _find_receive(Mail *mail, Letter *offer, Status *failure) noexcept nogil:
    """Return whether one has taken the offer."""
    cdef Parcel *earlier = NULL
    cdef Parcel *parcel
    while (parcel := <Parcel *>tnt_after(&mail.listening, earlier)) != NULL:
        if not _fits(parcel, offer):
            earlier = parcel
        elif _accept(mail, <Parcel *>tnt_take_after(&mail.listening, earlier), offer, failure):
            return True
    return False


cdef void _find_offer(Mail *mail, Parcel *parcel, Status *failure) noexcept nogil:
    cdef Letter *earlier = NULL
    cdef Letter *offer
    while (offer := <Letter *>tnt_after(&mail.unclaimed, earlier)) != NULL:
        if _fits(parcel, offer):
            if _accept(mail, parcel, offer, failure):
                tnt_take_after(&mail.unclaimed, earlier)
            return
        earlier = offer
    parcel.stage = LISTENING
    tnt_push(&mail.listening, parcel)


cdef void _offer(
    Mail *mail, Roll *roll, Wires *wires, Parcel *parcel, Status *failure
) noexcept nogil:
    cdef const Operation *operation = parcel.operation
    cdef const tnt_layout *layout = &operation.transfer.layout
    cdef bint to_self = parcel.peer == wires.rank
    cdef Label label = Label(
        parcel.tag, mail.sent, operation.header.form,
        operation.description.count * sizeof(uint64_t), layout.bytes,
        to_self or layout.bytes <= WHOLE_BYTES,
    )
    cdef size_t length = sizeof(Letter) + label.description_bytes + label.is_whole * layout.bytes
    parcel.stage = UNCLEARED
    if not to_self and _absence(mail, roll, wires, parcel, parcel.peer) != NULL:
        tnt_push(&mail.moving, parcel)
        return
    cdef Letter *offer = <Letter *>malloc(length)
    if offer == NULL:
        _run_out_of_memory(mail, parcel, failure)
        return
    address_letter(offer, &wires.link, parcel.peer, OFFER)
    offer.label = label
    mail.sent += 1
    memcpy(enclosed(offer), operation.description.words, label.description_bytes)
    if label.is_whole:
        tnt_pack(
            layout, TNT_INPUT, tnt_range(0, layout.bytes), enclosed(offer) + label.description_bytes
        )
    if to_self:
        if not _find_receive(mail, offer, failure):
            tnt_push(&mail.unclaimed, offer)
        _end(mail, parcel, SUCCEEDED)
        return
    parcel.offer, parcel.stage, mail.peers[parcel.peer].is_told = offer, OFFERING, True
    post_send(
        &wires.link.error, wires.link.office.comm, wires.link.peers[parcel.peer].rank, LETTER_TAG,
        offer, length, False, &parcel.ticket,
    )
    tnt_push(&mail.moving, parcel)


cdef void _read(
    Mail *mail, Roll *roll, const Wires *wires, Letter *letter, Status *failure
) noexcept nogil:
    cdef Parcel *parcel = NULL
    mail.peers[letter.member].is_told |= letter.purpose != FAREWELL
    if letter.purpose == OFFER:
        if not _find_receive(mail, letter, failure):
            tnt_push(&mail.unclaimed, letter)
        return
    if letter.purpose == FAREWELL:
        mail.peers[letter.member].farewell = letter.standing
    elif letter.purpose == ENQUIRY and standing_of(roll, wires.rank).departure:
        _write(mail, roll, wires, letter.member, FAREWELL, 0)
    elif letter.purpose == CLEARANCE:
        while (parcel := <Parcel *>tnt_after(&mail.moving, parcel)) != NULL:
            if parcel.sends and parcel.offer and parcel.offer.label.number == letter.label.number:
                parcel.is_cleared = True
                break
    free(letter)


cdef bint _begin_stream(Parcel *parcel) noexcept nogil:
    """Segments are sent from copies, so a send that has failed is done with the leaves."""
    parcel.step.action = SEND if parcel.sends else RECEIVE
    parcel.step.peer, parcel.step.width = parcel.peer, 1
    parcel.round = Round(&parcel.step, 1)
    parcel.program = Program(
        &parcel.round, round_count=1, chunks=1, lanes=PARCEL_LANES, widest=1, most_steps=1,
        most_places=1, segment_bytes=SEGMENT_BYTES,
    )
    parcel.run.first_lane, parcel.run.most_lanes = FIRST_PARCEL_LANE, PARCEL_LANES
    parcel.stage, parcel.operation.transfer.is_borrowed = STREAMING, True
    return begin_run(&parcel.run, &parcel.program, &parcel.operation.transfer, 2)


cdef Status _move(Mail *mail, Roll *roll, Wires *wires, Parcel *parcel, bint *moved) noexcept nogil:
    cdef Correspondent *peer = &mail.peers[parcel.peer]
    cdef const tnt_layout *layout = &parcel.operation.transfer.layout
    cdef const Letter *offer = parcel.offer
    if parcel.stage == OFFERING and is_complete(&wires.link.error, &parcel.ticket):
        if offer.label.is_whole:
            return SUCCEEDED
        parcel.stage = UNCLEARED
    if parcel.stage == MATCHED and offer.label.is_whole:
        tnt_unpack(
            layout, tnt_range(0, layout.bytes), enclosed(offer) + offer.label.description_bytes
        )
        return SUCCEEDED
    if parcel.stage == MATCHED and not peer.is_streaming:
        peer.is_streaming = parcel.is_cleared = True
        _write(mail, roll, wires, parcel.peer, CLEARANCE, offer.label.number)
        send_off(wires.link.office)
    if parcel.is_cleared and parcel.stage in (UNCLEARED, MATCHED) and not _begin_stream(parcel):
        return OUT_OF_MEMORY
    if parcel.stage != STREAMING:
        return PENDING
    progress = advance_run(&parcel.run, &wires.link)
    if progress != TNT_WAITING:
        moved[0], peer.moved_at = True, tnt_now()
    if progress != TNT_DONE:
        return PENDING
    peer.is_streaming &= parcel.sends
    return SUCCEEDED if parcel.refused == NULL else MISMATCHED


cdef void _put_back(Mail *mail, Parcel *parcel, Status *failure) noexcept nogil:
    parcel.refused.label.is_whole = True
    if not _find_receive(mail, parcel.refused, failure):
        tnt_push_front(&mail.unclaimed, parcel.refused)
    parcel.refused = NULL


cdef bint advance_mail(Mail *mail, Roll *roll, Wires *wires, Status *failure) noexcept nogil:
    """Return whether anything moved. `failure` is set if the group must end."""
    cdef tnt_queue letters
    cdef Parcel *earlier = NULL
    cdef Parcel *parcel
    cdef Status status
    letters.first = NULL
    if wires.size > 1:
        collect_mail(wires.link.office, wires.link.group, &letters)
    cdef bint moved = letters.first != NULL
    while letters.first != NULL:
        _read(mail, roll, wires, <Letter *>tnt_pop(&letters), failure)
    while (parcel := _take_fresh(mail)) != NULL:
        moved = True
        if parcel.sends:
            _offer(mail, roll, wires, parcel, failure)
        else:
            _find_offer(mail, parcel, failure)
    while (parcel := <Parcel *>tnt_after(&mail.moving, earlier)) != NULL:
        status = _move(mail, roll, wires, parcel, &moved)
        if status == PENDING:
            earlier = parcel
            continue
        if status == MISMATCHED:
            _put_back(mail, parcel, failure)
        elif status != SUCCEEDED:
            failure[0] = status
        _end(mail, <Parcel *>tnt_take_after(&mail.moving, earlier), status)
        moved = True
    if wires.link.error:
        failure[0] = MPI_FAILED
    return moved


cdef inline bint _awaits(const Parcel *parcel, const Wires *wires, int peer) noexcept nogil:
    return peer != wires.rank or parcel.peer != ANYONE or wires.size == 1


cdef Status _check(
    Mail *mail, Roll *roll, const Wires *wires, Parcel *parcel, int64_t now
) noexcept nogil:
    cdef int first = max(parcel.peer, 0), peer
    cdef int end = wires.size if parcel.peer == ANYONE else first + 1
    cdef int64_t since = tnt_load_long(&parcel.awaited_since)
    cdef int64_t timeout = tnt_load_long(&roll.timeout)
    cdef bint has_hope = False
    cdef const Standing *absence
    if parcel.peer != ANYONE and parcel.stage != LISTENING:
        since = since and max(since, mail.peers[first].moved_at)
    tnt_store_long(&parcel.stalled_for, now - since if since else 0)
    for peer in range(first, end):
        if not _awaits(parcel, wires, peer) or _absence(mail, roll, wires, parcel, peer) != NULL:
            continue
        has_hope = True
        if wires.shared.segment == NULL and peer != wires.rank and not mail.peers[peer].was_asked:
            mail.peers[peer].was_asked = True
            _write(mail, roll, wires, peer, ENQUIRY, 0)
    if has_hope and not (timeout and parcel.stalled_for > timeout):
        return PENDING

    begin_finding(roll, wires, NULL)
    roll.finding.waited, roll.finding.has_agreed = timeout, parcel.stage in (MATCHED, STREAMING)
    for peer in range(first, end):
        absence = _absence(mail, roll, wires, parcel, peer)
        if _awaits(parcel, wires, peer) and absence == NULL:
            roll.finding.blamed[peer] = True
        elif _awaits(parcel, wires, peer) and not has_hope:
            blame_leaver(roll, peer, absence)
    return TIMED_OUT if has_hope else PEER_LOST


cdef Status _check_all(Mail *mail, Roll *roll, const Wires *wires) noexcept nogil:
    cdef Status reason = PENDING
    cdef Parcel *parcel
    cdef int moving
    for moving in range(2):
        parcel = <Parcel *>(mail.moving if moving else mail.listening).first
        while parcel != NULL and reason == PENDING:
            if tnt_load(&parcel.is_watched):
                reason = _check(mail, roll, wires, parcel, mail.checked_at)
            parcel = <Parcel *>tnt_after(NULL, parcel)
    return reason


cdef Status check_mail(Mail *mail, Roll *roll, Wires *wires) noexcept nogil:
    """Return why a parcel that is watched will never end, or PENDING.

    Others may stay open for as long as they like, as a receive for a message that may never come.
    """
    cdef int64_t now = tnt_now()
    cdef Status failure = PENDING
    if now - mail.checked_at < CHECK_NS:
        return PENDING
    mail.checked_at = now
    read_news(roll, wires)
    advance_mail(mail, roll, wires, &failure)  # for the offers that came before the news
    return failure or _check_all(mail, roll, wires)


cdef void stop_listening(Mail *mail) noexcept nogil:
    """Cancel the receives that no offer has reached, as one may never come."""
    while mail.listening.first != NULL:
        _end(mail, <Parcel *>tnt_pop(&mail.listening), CLOSED)


cdef void say_farewell(Mail *mail, Roll *roll, const Wires *wires) noexcept nogil:
    """Call once the roll has this rank's departure."""
    cdef int peer
    if not mail.is_used or wires.size == 1:
        return
    for peer in range(wires.size):
        if peer != wires.rank and (mail.peers[peer].is_told or wires.shared.segment != NULL):
            _write(mail, roll, wires, peer, FAREWELL, 0)
    send_off(wires.link.office)


cdef void abandon_mail(Mail *mail, Wires *wires) noexcept nogil:
    """As `abandon_wires`. After an error of MPI a ticket may be void, so an offer is only left."""
    cdef Parcel *parcel = NULL
    while (parcel := <Parcel *>tnt_after(&mail.moving, parcel)) != NULL:
        if parcel.stage == OFFERING:
            if not wires.link.error:
                abandon_letter(wires.link.office, parcel.offer, parcel.ticket)
            parcel.offer = NULL
        elif parcel.stage == STREAMING:
            abandon_run(&parcel.run, &wires.link)
    cdef int peer
    for peer in range(wires.size if mail.is_used else 0):
        if mail.peers[peer].is_streaming:
            expect_strays(&wires.link, peer, FIRST_PARCEL_LANE, PARCEL_LANES)


cdef void drop_mail(Mail *mail, const Wires *wires, Status reason) noexcept nogil:
    cdef Parcel *parcel
    while (parcel := <Parcel *>(tnt_pop(&mail.moving) or tnt_pop(&mail.listening))) != NULL:
        _end(mail, parcel, reason)
    while (parcel := _take_fresh(mail)) != NULL:
        _end(mail, parcel, reason)
    return_mail(wires.link.office, &mail.unclaimed)


cdef void release_parcel(Parcel *parcel) noexcept nogil:
    free(parcel.refused)
    free(parcel.offer)
    free(parcel.run.memory)
