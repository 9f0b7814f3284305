# The tunnel of a *setup communicator*, which opens a group. Its messages travel as control
# messages, each of which names its communicator, so any number of groups may be opened at once.


cdef int _send_for_setup(
    const Link *link, int peer, int lane, const void *data, size_t length, LinkRequest *send
) noexcept nogil:
    cdef ControlMessage *message = enclose(link, peer, SETUP, data, length)
    if message == NULL:
        return ENOMEM
    send.message, message.envelope.tag = message, lane
    return post_control(<Control *>link.tunnel, link.peers[peer].rank, message, False, &send.handle)


cdef bint _receive_for_setup(const Link *link, const LinkRequest *receive) noexcept nogil:
    cdef Control *control = <Control *>link.tunnel
    cdef tnt_queue *inbox = &control.inboxes[<int>SETUP]
    cdef ControlMessage *earlier = NULL
    cdef ControlMessage *message
    tnt_lock(&control.lock)
    _exchange(control)
    while (message := <ControlMessage *>tnt_after(inbox, earlier)) != NULL:
        if message.group == link.group and message.sender == receive.sender and (
            message.envelope.tag == receive.lane
        ):
            tnt_take_after(inbox, earlier)
            break
        earlier = message
    tnt_unlock(&control.lock)
    if message == NULL:
        return False
    length = min(message.envelope.attached_bytes, receive.capacity)
    memcpy(receive.target, payload_of(message), length)
    free(message)
    return True


cdef void _abandon_for_setup(const Link *link, const LinkRequest *send) noexcept nogil:
    abandon_message(<Control *>link.tunnel, <ControlMessage *>send.message, send.handle)
