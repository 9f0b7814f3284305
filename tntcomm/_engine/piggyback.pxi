# The data of a small collective between hosts, which travels as the payload of its agreement.
#
# Every rank ends up with the same payload, and takes its own result from it. A rank's input is its
# packed buffer or, where that is cut, its parts one after another. The payload holds the inputs
# reduced, or side by side, or the root's alone.

cdef enum:
    MOST_SCANNED = 256  # ranks


cdef inline bint _scans(const tnt_transfer *transfer) noexcept nogil:
    return tnt_traits(transfer.collective).is_prefix


cdef inline bint _lies_side_by_side(const tnt_transfer *transfer) noexcept nogil:
    cdef const tnt_collective_traits *traits = tnt_traits(transfer.collective)
    return traits.gathers or traits.exchanges or _scans(transfer)


cdef inline int _part_count(const tnt_transfer *transfer, int size) noexcept nogil:
    return size if tnt_traits(transfer.collective).cuts else 1


cdef size_t _bytes_before(const tnt_transfer *transfer, int part) noexcept nogil:
    cdef size_t length = 0
    cdef int earlier
    for earlier in range(part):
        length += tnt_part(transfer, earlier).bytes
    return length


cdef void _pack_parts(const tnt_transfer *transfer, int size, char *target) noexcept nogil:
    cdef tnt_layout part
    cdef int index
    for index in range(_part_count(transfer, size)):
        part = tnt_part(transfer, index)
        tnt_pack(&part, TNT_INPUT, tnt_range(0, part.bytes), target)
        target += part.bytes


cdef inline void _unpack_part(
    const tnt_transfer *transfer, int index, const char *source
) noexcept nogil:
    cdef tnt_layout part = tnt_part(transfer, index)
    tnt_unpack(&part, tnt_range(0, part.bytes), source)


cdef void load_payload(Agreement *agreement, const Operation *operation) noexcept nogil:
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef const tnt_collective_traits *traits = tnt_traits(transfer.collective)
    cdef Packet *own = agreement.own
    own.payload_bytes, agreement.piggybacked, agreement.is_from_root = 0, NULL, traits.from_root
    if operation.header.flags or not operation.route.may_piggyback:
        return
    cdef int size = operation.size, blocks = size if _lies_side_by_side(transfer) else 1
    cdef size_t length = _bytes_before(transfer, _part_count(transfer, size))
    cdef size_t most = <size_t>SURPLUS_BYTES if traits.cuts or _scans(transfer) else PIGGYBACK_BYTES
    cdef bint fits = length * blocks <= most and (size <= MOST_SCANNED or not _scans(transfer))
    if traits.from_root and operation.has_input:
        own.payload_bytes = write_note(operation, <Note *>own.payload, NOTE_BYTES, fits)
        if fits and own.payload_bytes:
            _pack_parts(transfer, size, own.payload + own.payload_bytes)
            own.payload_bytes += length
    elif fits and not traits.from_root:
        agreement.piggybacked, own.payload_bytes = transfer, length * blocks
        # Data that is only moved lies among zeros, so that a bitwise or merges it.
        memset(own.payload, 0, own.payload_bytes)
        _pack_parts(transfer, size, own.payload + agreement.rank % blocks * length)


cdef void merge_payload(
    const Agreement *agreement, const Step *step, int rank, Packet *own, const Packet *incoming
) noexcept nogil:
    """Call once the headers are merged."""
    cdef const tnt_transfer *transfer = agreement.piggybacked
    cdef int size = agreement.size
    cdef size_t index, start = 0
    cdef tnt_layout part
    if agreement.is_from_root and incoming.payload_bytes:
        own.payload_bytes = incoming.payload_bytes
        memcpy(own.payload, incoming.payload, own.payload_bytes)
    if own.header.flags or transfer == NULL:
        return
    if _lies_side_by_side(transfer) or not tnt_traits(transfer.collective).reduces:
        for index in range(tnt_divide_up(own.payload_bytes, sizeof(size_t))):
            (<size_t *>own.payload)[index] |= (<const size_t *>incoming.payload)[index]
        return
    for index in range(<size_t>_part_count(transfer, size)):
        part = tnt_part(transfer, <int>index)
        reduce_step(
            step, rank, size, transfer.op, &part, tnt_range(0, part.bytes),
            incoming.payload + start, own.payload + start, own.payload + start,
        )
        start += part.bytes


cdef void _scan_payload(const Operation *operation, const char *inputs) noexcept nogil:
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef const char *wires[MOST_SCANNED]
    cdef int index, count = tnt_count_operands(transfer, operation.rank, operation.size)
    for index in range(count):
        wires[index] = inputs + index * transfer.layout.bytes
    cdef tnt_operands operands = tnt_operands(
        transfer.op, &wires[0], count, TNT_INPUT, 1, 1, count, True, NULL
    )
    tnt_reduce(&transfer.layout, tnt_range(0, transfer.layout.bytes), &operands)


cdef bint unload_payload(const Agreement *agreement, const Operation *operation) noexcept nogil:
    """For an agreement that has found no flag. Return whether it has carried the data."""
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef const tnt_collective_traits *traits = tnt_traits(transfer.collective)
    cdef const char *payload = &agreement.merged.payload[0]
    cdef int rank = operation.rank, size = operation.size, source, index
    if traits.from_root:
        return agreement.merged.payload_bytes and unpack_after(<Note *>payload, operation, transfer)
    if agreement.piggybacked == NULL or not operation.has_result:
        return agreement.piggybacked != NULL
    cdef size_t length = agreement.merged.payload_bytes // size
    cdef size_t own_start = _bytes_before(transfer, rank) if traits.cuts else 0
    if _scans(transfer):
        _scan_payload(operation, payload)
        return True
    for source in range(size if _lies_side_by_side(transfer) else 1):
        index = tnt_index_from(transfer, rank, size, source)
        _unpack_part(transfer, index, payload + source * length + own_start)
    return True
