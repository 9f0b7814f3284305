"""Carries the votes of a shrink. The first that a member is sent revokes its group.

They travel as control messages, since the group's own means have failed.
"""

from libc.stdlib cimport free

from tntcomm._engine.control cimport (
    VOTE, ControlMessage, close_inbox, collect, enclose, has_died, payload_of, progress_control,
    send_whole,
)
from tntcomm._engine.detector cimport state_of, votes_address
from tntcomm._native cimport *
from tntcomm._transport.link cimport Link


cdef int send_vote(WorkQueue *queue, bytes vote) except -1:
    """To all other members. Call it once the queue is shut down."""
    cdef Link *link = &queue.paths.link
    cdef ControlMessage *message
    cdef int member
    for member in range(queue.paths.size):
        if member == link.rank or has_died(queue.control, link.peers[member].rank):
            continue
        message = enclose(link, member, VOTE, <char *>vote, len(vote))
        if message == NULL:
            raise MemoryError
        message.group, message.block, message.senders_block = votes_address(link), 0, 0
        message.asks, message.state = True, state_of(&queue.detector, link.rank)[0]
        send_whole(queue.control, link.peers[member].rank, message)
    with nogil:
        progress_control(queue.control)
    return 0


cdef list collect_votes(WorkQueue *queue):
    """Return pairs of a member and its vote, which is empty if that member has closed the group."""
    cdef tnt_queue messages
    cdef ControlMessage *message
    with nogil:
        messages = collect(queue.control, votes_address(&queue.paths.link), 0, VOTE)
    votes = []
    while (message := <ControlMessage *>tnt_pop(&messages)) != NULL:
        votes.append((message.member, payload_of(message)[:message.envelope.attached_bytes]))
        free(message)
    return votes


cdef set find_absent(WorkQueue *queue, bint reads_states):
    """Return the members that have died, or whose states say that they have closed the group.

    A state may overtake its member's last vote.
    """
    cdef Link *link = &queue.paths.link
    cdef int member
    absent = set()
    for member in range(queue.paths.size):
        if has_died(queue.control, link.peers[member].rank) or (
            reads_states and tnt_load(&state_of(&queue.detector, member).refuses_votes)
        ):
            absent.add(member)
    return absent


cdef void close_votes(WorkQueue *queue) noexcept nogil:
    """From now on the control plane answers each with an empty one."""
    cdef Link *link = &queue.paths.link
    cdef int *refuses = &state_of(&queue.detector, link.rank).refuses_votes
    if queue.paths.size > 1 and not refuses[0]:
        tnt_store(refuses, True)
        close_inbox(queue.control, votes_address(link), 0, False)
