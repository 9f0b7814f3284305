# Lays each part of a value's GPU leaves out as a few *buckets*, for NCCL or for our own kernels.
#
# Every rank must find the same buckets, so only what all of them know decides those.

cdef enum:
    # From this size a leaf's two copies take 6 µs on an H100, about what a NCCL call should add.
    IN_PLACE_BYTES = 4 * 1024 * 1024
    KEPT_SCRATCH_BYTES = 256 * 1024 * 1024
    ACCESS_BYTES = 16

cdef enum Pass:
    MEASURE, PACK, UNPACK


cdef inline bint gives(const Buckets *buckets, int part) noexcept nogil:
    return tnt_gives_part(buckets.whole, buckets.rank, buckets.size, part)


cdef inline bint takes(const Buckets *buckets, int part) noexcept nogil:
    return tnt_takes_part(buckets.whole, buckets.rank, buckets.size, part)


cdef inline Bucket *parts_of(const Buckets *buckets, size_t bucket) noexcept nogil:
    """Those that this rank neither gives nor takes are empty."""
    return &buckets.all[bucket * buckets.parts]


cdef float _divisor(const Buckets *buckets, int type, Pass action) noexcept nogil:
    """A float16 sum could overflow, so its terms are first divided by a power of two."""
    cdef float early = 1
    if not buckets.sums_for_mean:
        return 1
    while type == TNT_FLOAT16 and early < buckets.size:
        early *= 2
    return early if action == PACK else buckets.size / early


cdef bint _travels_in_place(const Buckets *buckets, size_t leaf, size_t least) noexcept nogil:
    """It does if its parts have `least` bytes on average."""
    cdef const tnt_transfer *whole = buckets.whole
    cdef const tnt_span *span = &whole.layout.spans[leaf]
    cdef size_t total = 0
    cdef int part
    if span.input_type != span.wire_type or _divisor(buckets, span.wire_type, PACK) != 1:
        return False
    if tnt_traits(whole.collective).cuts:  # a rank may not know the others' parts
        return whole.longest >= least * whole.layout.count
    for part in range(buckets.parts):
        total += tnt_span_of(whole, part, leaf).bytes
    return total >= least * buckets.parts


cdef void _add(Buckets *buckets, Bucket bucket) noexcept nogil:
    buckets.all[buckets.count] = bucket
    buckets.count += 1


cdef void _add_in_place(Buckets *buckets, size_t leaf) noexcept nogil:
    cdef tnt_type type = <tnt_type>buckets.whole.layout.spans[leaf].wire_type
    cdef tnt_span span
    cdef int part
    for part in range(buckets.parts):
        if gives(buckets, part) or takes(buckets, part):
            span = tnt_span_of(buckets.whole, part, leaf)
            _add(buckets, Bucket(span.input, span.output, span.bytes, type, False))
        else:
            _add(buckets, Bucket(NULL, NULL, 0, type, False))


cdef void _sort_leaves(Buckets *buckets, size_t least_in_place) noexcept nogil:
    """Make a bucket of each leaf that travels in place, and note which others are to be packed."""
    cdef const tnt_layout *layout = &buckets.whole.layout
    cdef size_t leaf, on_gpu = 0
    for leaf in range(layout.count):
        on_gpu += layout.spans[leaf].on_gpu
    buckets.has_host_leaves = on_gpu < layout.count
    for leaf in range(layout.count):
        buckets.is_packed[leaf] = layout.spans[leaf].on_gpu and not _travels_in_place(
            buckets, leaf, least_in_place if on_gpu > 1 else 0
        )
        if buckets.is_packed[leaf]:
            buckets.packed_types |= 1u << layout.spans[leaf].wire_type
        elif layout.spans[leaf].on_gpu:
            _add_in_place(buckets, leaf)


cdef size_t _pass_over_bucket(
    Buckets *buckets, Stream *stream, Pass action, int type, int part, size_t start
) noexcept nogil:
    """Return where in the scratch it ends."""
    cdef bint is_given = gives(buckets, part), is_taken = takes(buckets, part)
    cdef float divisor = _divisor(buckets, type, action)
    cdef char *scratch = buckets.scratch.memory
    cdef size_t leaf, end = start
    cdef tnt_span span
    for leaf in range(buckets.whole.layout.count if is_given or is_taken else 0):
        if not buckets.is_packed[leaf] or buckets.whole.layout.spans[leaf].wire_type != type:
            continue
        span = tnt_span_of(buckets.whole, part, leaf)
        if action == PACK and is_given:
            pack_span(stream, &span, scratch + end, divisor)
        elif action == UNPACK and is_taken:
            unpack_span(stream, buckets.whole, &span, scratch + end, is_given, divisor)
        end += tnt_round_up(span.bytes, ACCESS_BYTES)
    if action == PACK:
        _add(buckets, Bucket(scratch + start, scratch + start, end - start, <tnt_type>type, True))
    return end


cdef size_t _pass_over_packed(Buckets *buckets, Stream *stream, Pass action) noexcept nogil:
    cdef size_t end = 0
    cdef int type, part
    for type in range(<int>TNT_TYPE_COUNT if buckets.packed_types else 0):
        for part in range(buckets.parts if buckets.packed_types >> type & 1 else 0):
            end = _pass_over_bucket(buckets, stream, action, type, part, end)
    launch_moves(stream)
    return end


cdef bint pack_buckets(Device *device, size_t least_in_place, bint sums_for_mean) noexcept nogil:
    """Return False if the host has no memory for it."""
    cdef Buckets *buckets = &device.buckets
    cdef size_t leaves = device.transfer.layout.count
    cdef int parts = tnt_count_parts(device.transfer, device.size)
    cdef size_t needed = leaves * parts * sizeof(Bucket) + leaves + 1
    buckets.all = <Bucket *>tnt_reserve(buckets.all, &buckets.capacity_bytes, needed)
    if buckets.all == NULL:
        return False
    buckets.is_packed = <char *>(buckets.all + leaves * parts)
    buckets.whole, buckets.rank, buckets.size = device.transfer, device.rank, device.size
    buckets.parts, buckets.count, buckets.packed_types = parts, 0, 0
    buckets.sums_for_mean = sums_for_mean
    _sort_leaves(buckets, least_in_place)
    needed = max(_pass_over_packed(buckets, &device.stream, MEASURE), 1u)
    reserve(&device.stream, &buckets.scratch, needed)
    _pass_over_packed(buckets, &device.stream, PACK)
    buckets.count //= parts
    return True


cdef bint pack_for_kernels(Device *device) noexcept nogil:
    """One launch copies any number of buckets, but reduces only one."""
    cdef bint reduces = tnt_traits(device.transfer.collective).reduces
    return pack_buckets(device, IN_PLACE_BYTES if reduces else 0, False)


cdef void unpack_buckets(Buckets *buckets, Stream *stream) noexcept nogil:
    cdef const Bucket *bucket
    cdef size_t index
    for index in range(buckets.count * buckets.parts if buckets.sums_for_mean else 0):
        bucket = &buckets.all[index]
        if not bucket.is_packed and takes(buckets, index % buckets.parts):
            add_move(
                stream, bucket.output, bucket.type, bucket.output, bucket.type,
                bucket.bytes // tnt_type_bytes(bucket.type), buckets.size,
            )
    _pass_over_packed(buckets, stream, UNPACK)
    if buckets.scratch.bytes > KEPT_SCRATCH_BYTES:
        release(stream, &buckets.scratch)


cdef void reduce_in_rank_order(Device *device, int rank, Bucket into) noexcept nogil:
    """Compute that rank's result from `device.operands`, as the host does in one pass."""
    cdef int count = tnt_count_operands(device.transfer, rank, device.size)
    launch_reduction(&device.stream, Reduction(
        device.operands, count, into.output, into.bytes, into.type, device.transfer.op, 1, 1, count
    ))


cdef tnt_progress run_alone(Device *device) noexcept nogil:
    """The path of a group of one."""
    cdef const Bucket *bucket
    cdef size_t index
    for index in range(device.buckets.count):
        bucket = parts_of(&device.buckets, index)
        if tnt_traits(device.transfer.collective).reduces:
            device.operands[0] = bucket.input
            reduce_in_rank_order(device, 0, bucket[0])
        else:
            add_copy(&device.stream, bucket.output, bucket.input, bucket.bytes)
    launch_moves(&device.stream)
    unpack_buckets(&device.buckets, &device.stream)
    return TNT_DONE


cdef bint list_host_leaves(Buckets *buckets) noexcept nogil:
    """Make `on_host` a transfer of the other leaves. Return False if there is no memory."""
    cdef tnt_span span
    cdef tnt_span *kept
    cdef size_t leaf
    cdef int part
    free(buckets.host_parts)
    buckets.host_parts = tnt_new_parts(buckets.parts, buckets.whole.layout.count)
    if buckets.host_parts == NULL:
        return False
    for part in range(buckets.parts):
        for leaf in range(tnt_part(buckets.whole, part).count):
            span = tnt_span_of(buckets.whole, part, leaf)
            if not span.on_gpu:
                kept = tnt_append_span(
                    &buckets.host_parts[part], span.bytes, tnt_type_bytes(<tnt_type>span.wire_type)
                )
                span.offset = kept.offset
                kept[0] = span
    buckets.on_host = with_parts(buckets.whole, buckets.host_parts, buckets.rank)
    return True
