"""Lends each group a block of tags to receive on, and takes it back only once it is empty.

A tag therefore proves which opening of which group a message belongs to, however few tags there
are. When a group ends, its block is *drained*:

1. Receives that are still posted are cancelled.
2. Each member that may still send on the block is asked to *flush* it. Once the group has ended
   there too, that member sends a *marker*, an empty message, on each of the lanes in question.
3. Messages on one tag never overtake each other, so whatever comes before the markers is all that
   will ever come. It is received and dropped, which also completes the members' sends.
"""

from libc.stdlib cimport free, malloc

from tntcomm._transport.transport cimport is_complete

cdef enum:
    # A member may keep its end open for hours, so draining gets a small share of the time.
    PAUSE_PER_DRAIN = 20

cdef enum RequestKind:
    TO_CANCEL, CANCELLED, TO_COMPLETE

cdef struct Leftover:
    tnt_node node
    RequestKind kind
    Handle handle
    void *memory


cdef int take_block(Leases *leases, uint64_t group) noexcept nogil:
    """Return 0 if none is free."""
    cdef int block
    for block in range(1, leases.blocks + 1):
        if leases.by_block[block].state == FREE:
            leases.by_block[block].state, leases.by_block[block].group = OPEN, group
            leases.highest_taken = max(leases.highest_taken, block)
            return block
    return 0


cdef bint take_creation_tag(Leases *leases, int block, int tag) noexcept nogil:
    """Give up the block's earlier one. Return False if another block has this one."""
    cdef int other
    leases.by_block[block].creation_tag = 0
    for other in range(1, leases.highest_taken + 1):
        if leases.by_block[other].creation_tag == tag:
            return False
    leases.by_block[block].creation_tag = tag
    return True


cdef void *_append(Lease *lease, tnt_queue *queue, size_t length) noexcept nogil:
    cdef void *item = malloc(length)
    if item == NULL:
        lease.must_retire = True
    else:
        tnt_push(queue, item)
    return item


cdef void leave_request(Lease *lease, Handle handle, bint is_receive) noexcept nogil:
    cdef Leftover *left = <Leftover *>_append(lease, &lease.requests, sizeof(Leftover))
    tnt_store_long(&lease.buffers_of, lease.group)
    if left != NULL:
        left.kind, left.handle = TO_CANCEL if is_receive else TO_COMPLETE, handle


cdef void leave_memory(Lease *lease, void *memory) noexcept nogil:
    """It is freed once the group's requests are complete."""
    cdef Leftover *left = <Leftover *>_append(lease, &lease.memory, sizeof(Leftover))
    if left != NULL:
        left.memory = memory


cdef void expect_markers(Lease *lease, int rank, int block, unsigned lanes) noexcept nogil:
    cdef Sender *sender = <Sender *>_append(lease, &lease.senders, sizeof(Sender))
    cdef int lane
    if sender == NULL:
        return
    sender.rank, sender.block, sender.lanes = rank, block, lanes
    for lane in range(TAGS_PER_BLOCK):
        lease.markers_due[lane] += lanes >> lane & 1


cdef bint _awaits_markers(const Lease *lease) noexcept nogil:
    cdef int lane
    for lane in range(TAGS_PER_BLOCK):
        if lease.markers_due[lane]:
            return True
    return False


cdef bint _release_unused(Lease *lease) noexcept nogil:
    """Release what is no longer in use. Return whether that includes the block."""
    cdef Leftover *left
    if lease.must_retire:
        lease.state = RETIRED
        return True
    if lease.requests.first != NULL:
        return False
    while (left := <Leftover *>tnt_pop(&lease.memory)) != NULL:
        free(left.memory)
        free(left)
    if lease.buffers_of:
        tnt_store_long(&lease.buffers_of, 0)
        on_release()
    if not _awaits_markers(lease):
        lease.state, lease.creation_tag = FREE, 0
    return lease.state == FREE


cdef void end_lease(Leases *leases, int block) noexcept nogil:
    cdef Lease *lease = &leases.by_block[block]
    lease.state = DRAINING
    if not _release_unused(lease):
        tnt_push(&leases.draining, lease)
        leases.next_drain = 0


cdef bint _test_requests(Lease *lease, Transport *transport, int *error) noexcept nogil:
    """Return whether all receives are complete, so that none can take a marker."""
    cdef Leftover *earlier = NULL
    cdef Leftover *left
    cdef bint is_receiving = False
    while (left := <Leftover *>tnt_after(&lease.requests, earlier)) != NULL:
        if left.kind == TO_CANCEL:
            error[0] = error[0] or transport.cancel(transport, &left.handle)
            left.kind = CANCELLED
        if is_complete(transport, &left.handle, error):
            free(tnt_take_after(&lease.requests, earlier))
        else:
            is_receiving |= left.kind == CANCELLED
            earlier = left
    return not is_receiving


cdef void _drop_messages(Lease *lease, int block, Transport *transport, int *error) noexcept nogil:
    cdef Leftover *left
    cdef Handle probed
    cdef int lane, sender, length
    for lane in range(TAGS_PER_BLOCK):
        while lease.markers_due[lane]:
            length = -1
            error[0] = error[0] or transport.probe(
                transport, tag_of(block, lane), &probed, &sender, &length
            )
            if length < 0:
                break
            left = <Leftover *>_append(lease, &lease.requests, sizeof(Leftover) + length)
            if left == NULL:
                return
            left.kind = TO_COMPLETE
            error[0] = transport.receive_probed(transport, &probed, left + 1, length, &left.handle)
            lease.markers_due[lane] -= length == 0


cdef void drain(Leases *leases, Transport *transport, Asker ask, void *context) noexcept nogil:
    """Advance every block that is draining. `ask` is to have a sender flush it."""
    cdef Lease *earlier = NULL
    cdef Lease *lease
    cdef int block, error
    if leases.draining.first == NULL:
        return
    cdef int64_t began = tnt_now()
    if began < leases.next_drain:
        return
    while (lease := <Lease *>tnt_after(&leases.draining, earlier)) != NULL:
        block, error = <int>(lease - leases.by_block), 0
        if _test_requests(lease, transport, &error):
            while lease.senders.first != NULL:
                ask(context, lease.group, block, <Sender *>lease.senders.first)
                free(tnt_pop(&lease.senders))
            _drop_messages(lease, block, transport, &error)
            _test_requests(lease, transport, &error)
        lease.must_retire |= error != 0
        if _release_unused(lease):
            tnt_take_after(&leases.draining, earlier)
        else:
            earlier = lease
    leases.next_drain = began + (tnt_now() - began) * PAUSE_PER_DRAIN


cdef bint awaits_markers(const Leases *leases) noexcept nogil:
    cdef Lease *lease = NULL
    while (lease := <Lease *>tnt_after(&leases.draining, lease)) != NULL:
        if _awaits_markers(lease):
            return True
    return False
