"""Sends a group's messages on the blocks of tags that its members have leased.

Ranks that are opening a group do not know each other's blocks yet. Their link sends through a
*tunnel*, which its owner provides.
"""

from libc.stdlib cimport free

from tntcomm._transport.leases cimport expect_markers, leave_memory, leave_request, tag_of
from tntcomm._transport.transport cimport is_complete


cdef void start_send(
    Link *link, int peer, int lane, const void *data, size_t length, LinkRequest *request
) noexcept nogil:
    cdef Peer to = link.peers[peer]
    request.is_receive, request.message = False, NULL
    if to.block:
        link.error = link.error or link.transport.send(
            link.transport, to.rank, tag_of(to.block, lane), data if length else &request.filler,
            max(length, 1u), False, &request.handle,
        )
    else:
        link.error = link.error or link.tunnel.send(link, peer, lane, data, length, request)
    request.is_pending = not link.error


cdef void start_receive(
    Link *link, int peer, int lane, void *data, size_t length, LinkRequest *request
) noexcept nogil:
    request.is_receive, request.message = True, NULL
    if not own_block(link):
        request.target, request.capacity = data, length
        request.sender, request.lane = link.peers[peer].rank, lane
    elif not link.error:
        link.error = link.transport.receive(
            link.transport, link.peers[peer].rank, tag_of(own_block(link), lane),
            data if length else &request.filler, max(length, 1u), &request.handle,
        )
    request.is_pending = not link.error


cdef bint has_ended(Link *link, LinkRequest *request) noexcept nogil:
    """Return False for good once the link has an error."""
    if link.error or not request.is_pending:
        return not link.error
    if request.is_receive and not own_block(link):
        if not link.tunnel.receive(link, request):
            return False
    elif is_complete(link.transport, &request.handle, &link.error):
        free(request.message)
    else:
        return False
    request.is_pending = False
    return True


cdef void abandon_request(Link *link, LinkRequest *request) noexcept nogil:
    if request.is_pending and own_block(link):
        link.lease.must_retire |= link.error != 0  # the handle may be void
        leave_request(link.lease, request.handle, request.is_receive)
    elif request.is_pending and not request.is_receive and not link.error:
        link.tunnel.abandon(link, request)
    request.is_pending = False


cdef void abandon_memory(Link *link, void *memory) noexcept nogil:
    """Free it once the transport has done with the messages that were abandoned."""
    if own_block(link) and memory != NULL:
        leave_memory(link.lease, memory)
    else:
        free(memory)


cdef void expect_unmatched(Link *link, int peer, int first_lane, int lanes) noexcept nogil:
    """Note that the peer may have sent, or may yet send, messages that no receive will take."""
    cdef Peer sender = link.peers[peer]
    if own_block(link) and peer != link.rank:
        expect_markers(link.lease, sender.rank, sender.block, (1u << lanes) - 1 << first_lane)
