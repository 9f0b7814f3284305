# The path of ranks that share one GPU. Each copies its input into a buffer that it has exported,
# and computes its own result from the others' buffers, in rank order.
#
# A buffer has two halves, which take the *windows* of the input in turn. Where the input is cut, a
# half has a *slot* for each reader. A rank waits on the host until the GPU has filled a window and
# read the one before, and the ranks then tell each other so. So no stream ever waits for another
# process, and a rank that dies leaves none stuck.

# The ranks take turns on the GPU, and each turn costs more than a small value's copies to the host.
# Long windows need few turns. Both sizes are estimates; benchmarks/gpu_sharing.py can check them.
cdef size_t least_ipc_bytes = 2 * 1024 * 1024, ipc_half_bytes = 128 * 1024 * 1024

# What one window holds of a bucket, and where in the slot.
cdef struct Clipping:
    Bucket bucket
    size_t at


def set_ipc_sizes(size_t least_bytes, size_t half_bytes):
    """For tests and benchmarks. All ranks must set the same, between their calls."""
    global least_ipc_bytes, ipc_half_bytes
    least_ipc_bytes, ipc_half_bytes = least_bytes, half_bytes


cdef bint suits_ipc(const Device *device) noexcept nogil:
    return (
        device.survey.is_one_gpu and device.ipc.verdict != NEVER_WORKS
        and device.sync.method != BY_ROUNDS
        and tnt_longest(device.transfer, device.size) >= least_ipc_bytes
    )


cdef inline int _count_slots(const Device *device) noexcept nogil:
    return device.size if tnt_traits(device.transfer.collective).cuts else 1


cdef int _part_for(const Device *device, int slot) noexcept nogil:
    """Return the part that this rank puts in a slot, or -1 if no other rank would read it."""
    cdef const tnt_transfer *transfer = device.transfer
    cdef const tnt_collective_traits *traits = tnt_traits(transfer.collective)
    cdef int part = device.rank if traits.gathers else slot
    if (traits.cuts and slot == device.rank) or (traits.to_root and device.rank == transfer.root):
        return -1
    if traits.is_prefix and device.rank == device.size - 1:
        return -1
    return part if gives(&device.buckets, part) else -1


cdef int _part_from(const Device *device, int source) noexcept nogil:
    """Return the part that this rank takes from a source, or -1."""
    cdef int part = tnt_index_from(device.transfer, device.rank, device.size, source)
    if tnt_traits(device.transfer.collective).from_root and source != device.transfer.root:
        return -1
    return part if takes(&device.buckets, part) else -1


cdef Clipping _clip_next(const Device *device, Bucket bucket, size_t *offset) noexcept nogil:
    """A part's buckets lie one after another. `offset` goes from this one's to the next one's."""
    cdef size_t start = device.ipc.current * device.ipc.window_bytes
    cdef size_t begin = max(offset[0], start)
    cdef size_t end = min(offset[0] + bucket.bytes, start + device.ipc.window_bytes)
    cdef Clipping clipping
    clipping.bucket, clipping.at = bucket, begin - start
    clipping.bucket.input += begin - offset[0]
    clipping.bucket.output += begin - offset[0]
    clipping.bucket.bytes = end - begin if end > begin else 0
    offset[0] += tnt_round_up(bucket.bytes, TNT_APART)
    return clipping


cdef inline char *_slot(const Device *device, int rank, int slot) noexcept nogil:
    """In that rank's buffer, for the current window."""
    cdef size_t place = device.ipc.current % 2 * _count_slots(device) + slot
    cdef size_t offset = IPC_HEAD_BYTES + place * device.ipc.offers[rank].slot_bytes
    return <char *>device.ipc.buffers[rank] + offset


cdef void _write_window(Device *device) noexcept nogil:
    cdef Clipping clipping
    cdef size_t bucket, offset
    cdef int slot, part
    for slot in range(_count_slots(device)):
        part, offset = _part_for(device, slot), 0
        for bucket in range(device.buckets.count if part >= 0 else 0):
            clipping = _clip_next(device, parts_of(&device.buckets, bucket)[part], &offset)
            add_copy(
                &device.stream, _slot(device, device.rank, slot) + clipping.at,
                clipping.bucket.input, clipping.bucket.bytes,
            )
    launch_moves(&device.stream)


cdef inline const char *_source(const Device *device, int rank, Clipping clipping) noexcept nogil:
    if rank == device.rank:
        return clipping.bucket.input
    return _slot(device, rank, device.rank % _count_slots(device)) + clipping.at


cdef void _reduce_window(Device *device) noexcept nogil:
    cdef int rank, part = _part_from(device, device.rank)
    cdef size_t bucket, offset = 0
    cdef Clipping clipping
    for bucket in range(device.buckets.count if part >= 0 else 0):
        clipping = _clip_next(device, parts_of(&device.buckets, bucket)[part], &offset)
        for rank in range(device.size):
            device.operands[rank] = _source(device, rank, clipping)
        reduce_in_rank_order(device, device.rank, clipping.bucket)


cdef void _copy_window(Device *device) noexcept nogil:
    cdef Clipping clipping
    cdef size_t bucket, offset
    cdef int rank, part
    for rank in range(device.size):
        part, offset = _part_from(device, rank), 0
        for bucket in range(device.buckets.count if part >= 0 else 0):
            clipping = _clip_next(device, parts_of(&device.buckets, bucket)[part], &offset)
            add_copy(
                &device.stream, clipping.bucket.output, _source(device, rank, clipping),
                clipping.bucket.bytes,
            )
    launch_moves(&device.stream)


cdef size_t _part_bytes(const Buckets *buckets, int part) noexcept nogil:
    cdef size_t bucket, total = 0
    for bucket in range(buckets.count if part >= 0 else 0):
        total += tnt_round_up(parts_of(buckets, bucket)[part].bytes, TNT_APART)
    return total


cdef bint begin_ipc(Device *device) noexcept nogil:
    cdef Ipc *ipc = &device.ipc
    cdef int index, slots = _count_slots(device)
    cdef size_t written = 0
    if ipc.offers == NULL:
        ipc.offers = <IpcOffer *>calloc(device.size, sizeof(IpcOffer))
        ipc.buffers = <const char **>calloc(device.size, sizeof(char *))
    if ipc.offers == NULL or ipc.buffers == NULL or not pack_for_kernels(device):
        return False
    cdef IpcOffer *offer = &ipc.offers[device.rank]
    ipc.step, ipc.current, offer.id, offer.longest = OFFERING, 0, 0, 0
    ipc.window_bytes = ipc_half_bytes // slots // TNT_APART * TNT_APART
    for index in range(device.buckets.parts):
        offer.longest = max(offer.longest, _part_bytes(&device.buckets, index))
    for index in range(slots):
        written = max(written, _part_bytes(&device.buckets, _part_for(device, index)))
    offer.slot_bytes, ipc.verdict = min(written, ipc.window_bytes), WORKS
    if written:
        ipc.verdict = borrow_buffer(
            &ipc.lent, &device.stream, (1 + (written > ipc.window_bytes)) * slots * offer.slot_bytes
        )
    if ipc.lent != NULL:
        offer.id, offer.handle = ipc.lent.id, ipc.lent.handle
        ipc.buffers[device.rank] = ipc.lent.memory
        _write_window(device)
    ipc.filled = mark(&device.stream)
    return reserve_pinned_words(device)


cdef void _open_buffers(Device *device) noexcept nogil:
    """Map the peers' buffers. Start reading the ids of all that the device has not yet tested."""
    cdef Ipc *ipc = &device.ipc
    cdef size_t longest = 0
    cdef bint is_new
    cdef int rank
    for rank in range(device.size):
        longest = max(longest, ipc.offers[rank].longest)
        device.pinned_words[rank] = ipc.offers[rank].id
        if rank == device.rank or not ipc.offers[rank].id:
            continue
        ipc.buffers[rank] = map_buffer(device.stream.gpu, &ipc.offers[rank], &is_new)
        if is_new or not ipc.has_worked:
            device.pinned_words[rank] = 0
            if ipc.buffers[rank] != NULL:  # a copy reports an error where a kernel would crash
                cu.MemcpyAsync(
                    <char *>&device.pinned_words[rank], ipc.buffers[rank], sizeof(uint64_t),
                    device.stream.handle,
                )
                ipc.filled = 0
    ipc.windows = tnt_divide_up(longest, ipc.window_bytes)
    ipc.filled = ipc.filled or mark(&device.stream)


cdef IpcVerdict _judge(const Device *device) noexcept nogil:
    cdef int rank
    for rank in range(device.size):
        if device.pinned_words[rank] != device.ipc.offers[rank].id:
            return NEVER_WORKS
    return device.ipc.verdict


cdef tnt_progress _read_window(Device *device) noexcept nogil:
    """All ranks have filled the current window, and have read the one before."""
    cdef Ipc *ipc = &device.ipc
    ipc.verdict = <IpcVerdict>largest_word(device)
    if ipc.verdict != WORKS:
        return_buffer(&ipc.lent)
        return take_path(device, &STAGING)
    if ipc.current == ipc.windows:
        return_buffer(&ipc.lent)
        return TNT_DONE
    if tnt_traits(device.transfer.collective).reduces:
        _reduce_window(device)
    else:
        _copy_window(device)
    ipc.current, ipc.step, ipc.has_worked = ipc.current + 1, FILLING, True
    if ipc.current == ipc.windows:
        unpack_buckets(&device.buckets, &device.stream)
    else:
        _write_window(device)
    ipc.filled = mark(&device.stream)
    return TNT_MOVED


cdef tnt_progress advance_ipc(Device *device) noexcept nogil:
    cdef Ipc *ipc = &device.ipc
    if ipc.step == READING:
        return _read_window(device)
    if ipc.step == MAPPING:
        _open_buffers(device)
        ipc.step = FILLING
    if not has_passed(&device.stream, ipc.filled):
        return TNT_WAITING
    if ipc.step == OFFERING:
        ipc.step = MAPPING
        return gather_on_host(device, ipc.offers, sizeof(IpcOffer))
    ipc.step = READING
    return gather_word(device, _judge(device))


cdef void abandon_ipc(Ipc *ipc) noexcept nogil:
    """For a failed transfer. A peer that has had this rank's last word may still read the buffer,
    and then succeed. Any other will fail, whatever it reads.
    """
    if ipc.step != READING or ipc.current != ipc.windows:
        return_buffer(&ipc.lent)
