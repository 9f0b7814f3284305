"""The agreement round over MPI messages: all ranks merge their headers.

Its pattern is the same whatever the call, and every receive has room for the largest packet, so
ranks that disagree still meet. A small value rides along and needs no transfer of its own.
"""

from libc.string cimport memcpy, memset

from tntcomm._interpreter cimport RECEIVE, REDUCE, SEND, Round, Step, reduce_step
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLREDUCE, TNT_DONE, TNT_FAILED, TNT_INPUT, TNT_MOVED, TNT_WAITING,
    tnt_blocks, tnt_layout, tnt_merge_header, tnt_pack, tnt_part, tnt_range, tnt_unpack,
)
from tntcomm._transport.mpi cimport AGREEMENT_LANE, is_complete, start_receive, start_send


cdef void begin_agreement(
    Agreement *agreement, tnt_header *header, const tnt_transfer *transfer, bint may_ride, int rank
) noexcept nogil:
    cdef tnt_range stream = tnt_range(0, transfer.layout.bytes)
    cdef size_t payload_bytes = stream.end * tnt_blocks(transfer, agreement.size)
    cdef char *payload = agreement.own.payload
    agreement.header = header
    agreement.own.header = header[0]
    agreement.round = 0
    agreement.pending = -1
    agreement.rider = transfer if may_ride and payload_bytes <= RIDE_BYTES else NULL
    agreement.payload_bytes = payload_bytes if agreement.rider != NULL else 0
    if agreement.rider == NULL:
        return
    # Data that is only moved lies among zeros, so that a bitwise or merges it.
    memset(payload, 0, payload_bytes)
    if transfer.collective == TNT_ALLGATHER:
        tnt_pack(&transfer.layout, TNT_INPUT, stream, payload + rank * stream.end)
    elif transfer.collective == TNT_ALLREDUCE or rank == transfer.root:
        tnt_pack(&transfer.layout, TNT_INPUT, stream, payload)


cdef void _merge(Agreement *agreement, const Step *step, int rank) noexcept nogil:
    cdef char *own = agreement.own.payload
    cdef const char *incoming = agreement.incoming.payload
    cdef const tnt_transfer *rider = agreement.rider
    cdef size_t i
    tnt_merge_header(&agreement.own.header, &agreement.incoming.header)
    if agreement.own.header.flags or rider == NULL:
        return
    if rider.collective == TNT_ALLREDUCE:
        reduce_step(
            step, rank, agreement.size, rider.op, &rider.layout, tnt_range(0, rider.layout.bytes),
            incoming, own,
        )
    else:
        for i in range(agreement.payload_bytes):
            own[i] |= incoming[i]


cdef void _deliver(Agreement *agreement) noexcept nogil:
    cdef tnt_layout part
    cdef int block
    agreement.header[0] = agreement.own.header
    if agreement.header.flags or agreement.rider == NULL:
        return
    for block in range(tnt_blocks(agreement.rider, agreement.size)):
        part = tnt_part(agreement.rider, block)
        tnt_unpack(&part, tnt_range(0, part.bytes), agreement.own.payload + block * part.bytes)


cdef tnt_progress advance_agreement(Agreement *agreement, Link *link) noexcept nogil:
    cdef Round now = agreement.pattern.rounds[agreement.round]
    cdef size_t length = sizeof(tnt_header) + agreement.payload_bytes
    cdef Ticket *tickets = agreement.tickets
    cdef int i, peer
    if agreement.pending < 0:
        for i in range(now.count):
            peer = now.steps[i].peer
            if now.steps[i].action == SEND:
                start_send(link, peer, AGREEMENT_LANE, &agreement.own, length, &tickets[i])
            else:
                start_receive(
                    link, peer, AGREEMENT_LANE, &agreement.incoming, sizeof(Packet), &tickets[i]
                )
        agreement.pending = now.count
    while agreement.pending:
        if not is_complete(link, &tickets[agreement.pending - 1]):
            return TNT_FAILED if link.error else TNT_WAITING
        agreement.pending -= 1

    for i in range(now.count):
        if now.steps[i].action == REDUCE:
            _merge(agreement, &now.steps[i], link.rank)
        elif now.steps[i].action == RECEIVE:
            memcpy(&agreement.own, &agreement.incoming, length)
    agreement.pending = -1
    agreement.round += 1
    if agreement.round < agreement.pattern.round_count:
        return TNT_MOVED
    _deliver(agreement)
    return TNT_DONE
