"""Sends a group's messages on the blocks of tags that its members have leased.

The members of a *meeting*, which opens a group, do not know each other's blocks yet. Their messages
travel as letters, each of which names its meeting, so any number of meetings may run at once.
"""

from libc.errno cimport ENOMEM
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from tntcomm._transport.control cimport (
    LETTER_TAG, MEETING, abandon_letter, collect_for_meeting, enclosed,
)
from tntcomm._transport.leases cimport expect_markers, leave_memory, leave_request, tag_of
from tntcomm._transport.mpi cimport is_complete, post_receive, post_send


cdef void address_letter(
    Letter *letter, const Link *link, int peer, Purpose purpose
) noexcept nogil:
    memset(letter, 0, sizeof(Letter))
    letter.group, letter.member, letter.addressee = link.group, link.rank, peer
    letter.sender, letter.purpose = link.peers[link.rank].rank, purpose
    letter.block, letter.senders_block = link.peers[peer].block, own_block(link)


cdef Letter *_enclose(
    const Link *link, int peer, int lane, const void *data, size_t length
) noexcept nogil:
    cdef Letter *letter = <Letter *>malloc(sizeof(Letter) + length)
    if letter != NULL:
        address_letter(letter, link, peer, MEETING)
        letter.label.tag, letter.label.data_bytes = lane, length
        memcpy(enclosed(letter), data, length)
    return letter


cdef void start_send(
    Link *link, int peer, int lane, const void *data, size_t length, Message *message
) noexcept nogil:
    cdef Peer to = link.peers[peer]
    cdef int tag = tag_of(to.block, lane)
    message.is_receive, message.letter = False, NULL
    if not to.block:
        message.letter = _enclose(link, peer, lane, data, length)
        if message.letter == NULL:
            link.error = link.error or ENOMEM
        data, length, tag = message.letter, sizeof(Letter) + length, LETTER_TAG
    elif not length:
        data, length = &message.filler, 1
    if not link.error:
        post_send(&link.error, link.office.comm, to.rank, tag, data, length, False, &message.ticket)
    message.is_pending = not link.error


cdef void start_receive(
    Link *link, int peer, int lane, void *data, size_t length, Message *message
) noexcept nogil:
    message.is_receive, message.letter = True, NULL
    if not own_block(link):
        message.target, message.room = data, length
        message.sender, message.lane = link.peers[peer].rank, lane
    elif not link.error:
        post_receive(
            &link.error, link.office.comm, link.peers[peer].rank, tag_of(own_block(link), lane),
            data if length else &message.filler, max(length, 1u), &message.ticket,
        )
    message.is_pending = not link.error


cdef bint has_ended(Link *link, Message *message) noexcept nogil:
    """Return False for good once the link has an error."""
    cdef Letter *letter
    if link.error or not message.is_pending:
        return not link.error
    if message.is_receive and not own_block(link):
        letter = collect_for_meeting(link.office, link.group, message.sender, message.lane)
        if letter == NULL:
            return False
        memcpy(message.target, enclosed(letter), min(letter.label.data_bytes, message.room))
        free(letter)
    elif is_complete(&link.error, &message.ticket):
        free(message.letter)
    else:
        return False
    message.is_pending = False
    return True


cdef void abandon_message(Link *link, Message *message) noexcept nogil:
    if message.is_pending and own_block(link):
        lease_of(link).must_retire |= link.error != 0  # the ticket may be void
        leave_request(lease_of(link), message.ticket, message.is_receive)
    elif message.is_pending and not message.is_receive and not link.error:
        abandon_letter(link.office, message.letter, message.ticket)
    message.is_pending = False


cdef void abandon_memory(Link *link, void *memory) noexcept nogil:
    """Free it once MPI has done with the messages that were abandoned."""
    if own_block(link) and memory != NULL:
        leave_memory(lease_of(link), memory)
    else:
        free(memory)


cdef void expect_strays(Link *link, int peer, int first_lane, int lanes) noexcept nogil:
    """Note that the peer may have sent, or may yet send, messages that no receive will take."""
    cdef Peer sender = link.peers[peer]
    if own_block(link) and peer != link.rank:
        expect_markers(lease_of(link), sender.rank, sender.block, (1u << lanes) - 1 << first_lane)
