# Lays a value's GPU leaves out as a few *buckets* for NCCL, and runs its own collectives on them.
#
# Every rank must make the same NCCL calls, so only sizes and types decide the buckets.

cdef enum:
    # From this size a leaf's two copies take 6 µs on an H100, about what a NCCL call should add.
    IN_PLACE_BYTES = 4 * 1024 * 1024
    KEPT_SCRATCH_BYTES = 256 * 1024 * 1024
    ACCESS_BYTES = 16

cdef enum Pass:
    MEASURE, PACK, UNPACK


cdef inline bint _sums_for_mean(const Buckets *buckets) noexcept nogil:
    return buckets.by_nccl and buckets.whole.op == TNT_MEAN


cdef float _divisor(const Buckets *buckets, int type, Pass action) noexcept nogil:
    """A mean is summed, and divided as it is unpacked.

    A float16 sum could overflow before that, so its terms are first divided by a power of two.
    """
    cdef float early = 1
    if not _sums_for_mean(buckets):
        return 1
    while type == TNT_FLOAT16 and early < buckets.size:
        early *= 2
    return early if action == PACK else buckets.size / early


cdef bint _travels_in_place(const Buckets *buckets, size_t leaf, bint is_alone) noexcept nogil:
    cdef const tnt_span *span = &buckets.whole.layout.spans[leaf]
    cdef size_t total = 0
    cdef int block
    if span.input_type != span.wire_type or _divisor(buckets, span.wire_type, PACK) != 1:
        return False
    for block in range(buckets.blocks):
        total += tnt_span_of(buckets.whole, block, leaf).bytes
    return is_alone or total >= <size_t>IN_PLACE_BYTES * buckets.blocks


cdef void _add(Buckets *buckets, Bucket bucket) noexcept nogil:
    buckets.all[buckets.count] = bucket
    buckets.count += 1


cdef void _sort_leaves(Buckets *buckets) noexcept nogil:
    """Make a bucket of each leaf that travels in place, and note which others are to be packed."""
    cdef const tnt_layout *layout = &buckets.whole.layout
    cdef size_t leaf, on_gpu = 0
    cdef tnt_span span
    cdef int block
    for leaf in range(layout.count):
        on_gpu += layout.spans[leaf].on_gpu
    for leaf in range(layout.count):
        span = layout.spans[leaf]
        buckets.is_packed[leaf] = span.on_gpu and not _travels_in_place(buckets, leaf, on_gpu == 1)
        if buckets.is_packed[leaf]:
            buckets.packed_types |= 1u << span.wire_type
        elif span.on_gpu:
            for block in range(buckets.blocks):
                span = tnt_span_of(buckets.whole, block, leaf)
                _add(buckets, Bucket(
                    span.input, span.output, span.bytes, <tnt_type>span.wire_type, False
                ))


cdef size_t _pass_over_bucket(
    Buckets *buckets, Stream *stream, Pass action, int type, int block, size_t start
) noexcept nogil:
    """Return where in the scratch it ends."""
    cdef bint is_own = tnt_contributes(buckets.whole, buckets.rank, block)
    cdef float divisor = _divisor(buckets, type, action)
    cdef char *scratch = buckets.scratch.memory
    cdef size_t leaf, end = start
    cdef tnt_span span
    for leaf in range(buckets.whole.layout.count):
        if not buckets.is_packed[leaf] or buckets.whole.layout.spans[leaf].wire_type != type:
            continue
        span = tnt_span_of(buckets.whole, block, leaf)
        if action == PACK and is_own:
            pack_span(stream, &span, scratch + end, divisor)
        elif action == UNPACK:
            unpack_span(stream, buckets.whole, &span, scratch + end, is_own, divisor)
        end += tnt_round_up(span.bytes, ACCESS_BYTES)
    if action == PACK:
        _add(buckets, Bucket(scratch + start, scratch + start, end - start, <tnt_type>type, True))
    return end


cdef size_t _pass_over_packed(Buckets *buckets, Stream *stream, Pass action) noexcept nogil:
    cdef size_t end = 0
    cdef int type, block
    for type in range(<int>TNT_TYPE_COUNT):
        for block in range(buckets.blocks if buckets.packed_types >> type & 1 else 0):
            end = _pass_over_bucket(buckets, stream, action, type, block, end)
    launch_moves(stream)
    return end


cdef void _leave_to_host(Buckets *buckets) noexcept nogil:
    cdef tnt_span span
    cdef tnt_span *kept
    cdef size_t leaf
    cdef int block
    for block in range(buckets.blocks):
        for leaf in range(buckets.whole.layout.count):
            span = tnt_span_of(buckets.whole, block, leaf)
            if not span.on_gpu:
                kept = tnt_append_span(
                    &buckets.host_parts[block], span.bytes, tnt_type_bytes(<tnt_type>span.wire_type)
                )
                span.offset = kept.offset
                kept[0] = span
    cdef bint gathers = buckets.whole.collective == TNT_ALLGATHER
    buckets.on_host = buckets.whole[0]
    buckets.on_host.layout = buckets.host_parts[buckets.rank if gathers else 0]
    buckets.on_host.parts = buckets.host_parts if gathers else NULL


cdef bint pack_buckets(
    Buckets *buckets, Stream *stream, const tnt_transfer *transfer, int rank, int size, bint by_nccl
) noexcept nogil:
    """Return False if the host has no memory for it."""
    cdef size_t leaves = transfer.layout.count
    cdef int blocks = tnt_blocks(transfer, size)
    cdef size_t capacity = (leaves + 1) * blocks
    free(buckets.all)
    free(buckets.host_parts)
    buckets.all = <Bucket *>malloc(capacity * sizeof(Bucket) + leaves)
    buckets.host_parts = tnt_new_parts(blocks, leaves)
    if buckets.all == NULL or buckets.host_parts == NULL:
        return False
    buckets.is_packed = <char *>(buckets.all + capacity)
    buckets.whole, buckets.rank, buckets.size, buckets.blocks = transfer, rank, size, blocks
    buckets.by_nccl, buckets.count, buckets.packed_types = by_nccl, 0, 0
    _sort_leaves(buckets)
    _leave_to_host(buckets)
    reserve(stream, &buckets.scratch, max(_pass_over_packed(buckets, stream, MEASURE), 1u))
    _pass_over_packed(buckets, stream, PACK)
    buckets.count //= blocks
    return True


cdef void _gather(const Buckets *buckets, const Bucket *blocks, Nccl *nccl) noexcept nogil:
    cdef bint is_even = True
    cdef int rank
    for rank in range(buckets.size):
        is_even = is_even and blocks[rank].bytes == blocks[0].bytes
    if is_even:
        allgather(nccl, blocks[buckets.rank].input, blocks[0].output, blocks[0].bytes)
        return
    for rank in range(buckets.size):
        broadcast(nccl, blocks[rank].input, blocks[rank].output, blocks[rank].bytes, rank)


cdef void run_collectives(const Buckets *buckets, Nccl *nccl) noexcept nogil:
    cdef const tnt_transfer *whole = buckets.whole
    cdef const Bucket *bucket
    cdef size_t index
    begin_batch(nccl)
    if whole.collective == TNT_BARRIER:  # NCCL has none
        allreduce(nccl, buckets.scratch.memory, buckets.scratch.memory, 1, TNT_UINT8, TNT_SUM)
    for index in range(buckets.count):
        bucket = &buckets.all[index * buckets.blocks]
        if whole.collective == TNT_ALLREDUCE:
            allreduce(nccl, bucket.input, bucket.output, bucket.bytes, bucket.type, whole.op)
        elif whole.collective == TNT_BROADCAST:
            broadcast(nccl, bucket.input, bucket.output, bucket.bytes, whole.root)
        else:
            _gather(buckets, bucket, nccl)
    end_batch(nccl)


cdef void run_alone(const Buckets *buckets, Stream *stream) noexcept nogil:
    """In a group of one, only a logical op changes anything."""
    cdef bint is_logical = buckets.whole.op in (TNT_AND, TNT_OR)
    cdef Bucket bucket
    cdef size_t index
    for index in range(buckets.count):
        bucket = buckets.all[index]
        if is_logical:
            launch_reduction(stream, tnt_pair(
                bucket.input, bucket.input, bucket.output, bucket.bytes, 1, 1, 1, bucket.type,
                buckets.whole.op,
            ))
        else:
            add_move(stream, bucket.output, TNT_OPAQUE, bucket.input, TNT_OPAQUE, bucket.bytes, 1)
    launch_moves(stream)


cdef void _divide_in_place(const Buckets *buckets, Stream *stream) noexcept nogil:
    cdef Bucket bucket
    cdef size_t index
    for index in range(buckets.count):
        bucket = buckets.all[index]
        if not bucket.is_packed:
            add_move(
                stream, bucket.output, bucket.type, bucket.output, bucket.type,
                bucket.bytes // tnt_type_bytes(bucket.type), buckets.size,
            )


cdef void unpack_buckets(Buckets *buckets, Stream *stream) noexcept nogil:
    if _sums_for_mean(buckets):
        _divide_in_place(buckets, stream)
    _pass_over_packed(buckets, stream, UNPACK)
    if buckets.scratch.bytes > KEPT_SCRATCH_BYTES:
        release(stream, &buckets.scratch)
