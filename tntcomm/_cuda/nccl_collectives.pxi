# The path by NCCL's own collectives, in one batch. Where it has none, that is sends and receives.


cdef bint _keeps_our_rules(const tnt_span *span, tnt_op op) noexcept nogil:
    """NCCL's min and max drop NaN, and its float16 sum has less range than a running mean."""
    if op == TNT_MIN or op == TNT_MAX:
        return tnt_is_integer(<tnt_type>span.wire_type)
    return op != TNT_MEAN or span.input_type != TNT_FLOAT16


cdef bint suits_nccls_own(const Device *device) noexcept nogil:
    cdef const tnt_transfer *transfer = device.transfer
    cdef const tnt_collective_traits *traits = tnt_traits(transfer.collective)
    cdef const tnt_span *span
    cdef size_t leaf
    if traits.is_prefix or device.sync.method not in (BY_QUICKEST, BY_NCCL):
        return False
    for leaf in range(transfer.layout.count if traits.reduces else 0):
        span = &transfer.layout.spans[leaf]
        if span.on_gpu and not (
            nccl_reduces(<tnt_type>span.wire_type, transfer.op)
            and (device.sync.method == BY_NCCL or _keeps_our_rules(span, transfer.op))
        ):
            return False
    return True


cdef bint _are_even(const Bucket *parts, int size) noexcept nogil:
    cdef int rank
    for rank in range(size):
        if parts[rank].bytes != parts[0].bytes:
            return False
    return True


cdef void _post_reduction(Device *device, const Bucket *parts) noexcept nogil:
    cdef const tnt_transfer *transfer = device.transfer
    cdef Nccl *nccl = &device.launch.nccl
    cdef int owner
    if transfer.collective != TNT_REDUCE_SCATTER:
        add_reduction(
            nccl, NCCL_ALLREDUCE if transfer.collective == TNT_ALLREDUCE else NCCL_REDUCE,
            parts.input, parts.output, parts.bytes, parts.type, transfer.op, transfer.root,
        )
    elif _are_even(parts, device.size):
        add_reduction(
            nccl, NCCL_REDUCE_SCATTER, parts.input, parts[device.rank].output, parts.bytes,
            parts.type, transfer.op, 0,
        )
    else:
        for owner in range(device.size):
            add_reduction(
                nccl, NCCL_REDUCE, parts[owner].input, parts[owner].output, parts[owner].bytes,
                parts.type, transfer.op, owner,
            )


cdef inline void _post_broadcast(Nccl *nccl, const Bucket *part, int root) noexcept nogil:
    add_transfer(nccl, NCCL_BROADCAST, part.input, part.output, part.bytes, root)


cdef void _post_allgather(Device *device, const Bucket *parts) noexcept nogil:
    cdef Nccl *nccl = &device.launch.nccl
    cdef int rank
    if _are_even(parts, device.size):
        add_transfer(nccl, NCCL_ALLGATHER, parts[device.rank].input, parts.output, parts.bytes, 0)
        return
    for rank in range(device.size):
        _post_broadcast(nccl, &parts[rank], rank)


cdef void _post_messages(Device *device, const Bucket *parts) noexcept nogil:
    """For a gather, a scatter or an alltoall, in which each part has one giver and one taker."""
    cdef const tnt_collective_traits *traits = tnt_traits(device.transfer.collective)
    cdef Nccl *nccl = &device.launch.nccl
    cdef int part, peer, root = device.transfer.root
    cdef bint is_given, is_taken
    for part in range(device.buckets.parts):
        is_given, is_taken = gives(&device.buckets, part), takes(&device.buckets, part)
        peer = part % device.size if traits.exchanges or device.rank == root else root
        if is_given and is_taken:
            add_copy(&device.stream, parts[part].output, parts[part].input, parts[part].bytes)
        elif is_given or is_taken:
            add_transfer(
                nccl, NCCL_SEND if is_given else NCCL_RECEIVE, parts[part].input,
                parts[part].output, parts[part].bytes, peer,
            )


cdef void post_collectives(Device *device) noexcept nogil:
    cdef tnt_collective collective = device.transfer.collective
    cdef char *scratch = device.buckets.scratch.memory
    cdef const Bucket *parts
    cdef size_t bucket
    if collective == TNT_BARRIER:  # NCCL has none
        add_reduction(
            &device.launch.nccl, NCCL_ALLREDUCE, scratch, scratch, 1, TNT_UINT8, TNT_SUM, 0
        )
    for bucket in range(device.buckets.count):
        parts = parts_of(&device.buckets, bucket)
        if tnt_traits(collective).reduces:
            _post_reduction(device, parts)
        elif collective == TNT_BROADCAST:
            _post_broadcast(&device.launch.nccl, parts, device.transfer.root)
        elif collective == TNT_ALLGATHER:
            _post_allgather(device, parts)
        else:
            _post_messages(device, parts)
    launch_moves(&device.stream)
