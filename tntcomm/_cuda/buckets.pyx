"""Lays a value's GPU leaves out as a few *bundles* for NCCL, and runs its own collectives on them.

Every rank must make the same NCCL calls, so only sizes and types decide the bundles.
"""

from libc.stdlib cimport free, malloc

from tntcomm._cuda.nccl cimport allgather, allreduce, begin_batch, broadcast, end_batch
from tntcomm._cuda.spans cimport pack_span, unpack_span
from tntcomm._cuda.stream cimport (
    add_move, launch_moves, launch_reduction, release, reserve, tnt_pair,
)
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLREDUCE, TNT_AND, TNT_BARRIER, TNT_BROADCAST, TNT_FLOAT16, TNT_MEAN,
    TNT_OPAQUE, TNT_SUM, TNT_TYPE_COUNT, TNT_UINT8, tnt_append_span, tnt_blocks, tnt_contributes,
    tnt_new_parts, tnt_round_up, tnt_span, tnt_span_of, tnt_type_bytes,
)

cdef enum:
    # From this size a leaf's two copies should cost more than a NCCL call. Not tuned on a GPU.
    IN_PLACE_BYTES = 4 * 1024 * 1024
    KEPT_SCRATCH_BYTES = 256 * 1024 * 1024
    ACCESS_BYTES = 16

cdef enum Visit:
    MEASURE, PACK, UNPACK


cdef inline bint _sums_for_mean(const Bundles *bundles) noexcept nogil:
    return bundles.by_nccl and bundles.whole.op == TNT_MEAN


cdef float _divisor(const Bundles *bundles, int type, Visit visit) noexcept nogil:
    """A mean is summed, and divided as it is unpacked.

    A float16 sum could overflow before that, so its terms are first divided by a power of two.
    """
    cdef float early = 1
    if not _sums_for_mean(bundles):
        return 1
    while type == TNT_FLOAT16 and early < bundles.size:
        early *= 2
    return early if visit == PACK else bundles.size / early


cdef bint _travels_in_place(const Bundles *bundles, size_t leaf, bint is_alone) noexcept nogil:
    cdef const tnt_span *span = &bundles.whole.layout.spans[leaf]
    cdef size_t total = 0
    cdef int block
    if span.input_type != span.wire_type or _divisor(bundles, span.wire_type, PACK) != 1:
        return False
    for block in range(bundles.blocks):
        total += tnt_span_of(bundles.whole, block, leaf).bytes
    return is_alone or total >= <size_t>IN_PLACE_BYTES * bundles.blocks


cdef void _add(Bundles *bundles, Bundle bundle) noexcept nogil:
    bundles.all[bundles.count] = bundle
    bundles.count += 1


cdef void _sort_leaves(Bundles *bundles) noexcept nogil:
    """Make a bundle of each leaf that travels in place, and note which others are to be packed."""
    cdef const tnt_layout *layout = &bundles.whole.layout
    cdef size_t leaf, on_gpu = 0
    cdef tnt_span span
    cdef int block
    for leaf in range(layout.count):
        on_gpu += layout.spans[leaf].on_gpu
    for leaf in range(layout.count):
        span = layout.spans[leaf]
        bundles.is_packed[leaf] = span.on_gpu and not _travels_in_place(bundles, leaf, on_gpu == 1)
        if bundles.is_packed[leaf]:
            bundles.packed_types |= 1u << span.wire_type
        elif span.on_gpu:
            for block in range(bundles.blocks):
                span = tnt_span_of(bundles.whole, block, leaf)
                _add(bundles, Bundle(
                    span.input, span.output, span.bytes, <tnt_type>span.wire_type, False
                ))


cdef size_t _visit_bundle(
    Bundles *bundles, Stream *stream, Visit visit, int type, int block, size_t start
) noexcept nogil:
    """Return where in the scratch it ends."""
    cdef bint is_own = tnt_contributes(bundles.whole, bundles.rank, block)
    cdef float divisor = _divisor(bundles, type, visit)
    cdef char *scratch = bundles.scratch.memory
    cdef size_t leaf, end = start
    cdef tnt_span span
    for leaf in range(bundles.whole.layout.count):
        if not bundles.is_packed[leaf] or bundles.whole.layout.spans[leaf].wire_type != type:
            continue
        span = tnt_span_of(bundles.whole, block, leaf)
        if visit == PACK and is_own:
            pack_span(stream, &span, scratch + end, divisor)
        elif visit == UNPACK:
            unpack_span(stream, bundles.whole, &span, scratch + end, is_own, divisor)
        end += tnt_round_up(span.bytes, ACCESS_BYTES)
    if visit == PACK:
        _add(bundles, Bundle(scratch + start, scratch + start, end - start, <tnt_type>type, True))
    return end


cdef size_t _visit_packed(Bundles *bundles, Stream *stream, Visit visit) noexcept nogil:
    cdef size_t end = 0
    cdef int type, block
    for type in range(<int>TNT_TYPE_COUNT):
        for block in range(bundles.blocks if bundles.packed_types >> type & 1 else 0):
            end = _visit_bundle(bundles, stream, visit, type, block, end)
    launch_moves(stream)
    return end


cdef void _leave_to_host(Bundles *bundles) noexcept nogil:
    cdef tnt_span span
    cdef tnt_span *kept
    cdef size_t leaf
    cdef int block
    for block in range(bundles.blocks):
        for leaf in range(bundles.whole.layout.count):
            span = tnt_span_of(bundles.whole, block, leaf)
            if not span.on_gpu:
                kept = tnt_append_span(
                    &bundles.host_parts[block], span.bytes, tnt_type_bytes(<tnt_type>span.wire_type)
                )
                span.offset = kept.offset
                kept[0] = span
    cdef bint gathers = bundles.whole.collective == TNT_ALLGATHER
    bundles.on_host = bundles.whole[0]
    bundles.on_host.layout = bundles.host_parts[bundles.rank if gathers else 0]
    bundles.on_host.parts = bundles.host_parts if gathers else NULL


cdef bint pack_bundles(
    Bundles *bundles, Stream *stream, const tnt_transfer *transfer, int rank, int size, bint by_nccl
) noexcept nogil:
    """Return False if the host has no memory for it."""
    cdef size_t leaves = transfer.layout.count
    cdef int blocks = tnt_blocks(transfer, size)
    cdef size_t room = (leaves + 1) * blocks
    free(bundles.all)
    free(bundles.host_parts)
    bundles.all = <Bundle *>malloc(room * sizeof(Bundle) + leaves)
    bundles.host_parts = tnt_new_parts(blocks, leaves)
    if bundles.all == NULL or bundles.host_parts == NULL:
        return False
    bundles.is_packed = <char *>(bundles.all + room)
    bundles.whole, bundles.rank, bundles.size, bundles.blocks = transfer, rank, size, blocks
    bundles.by_nccl, bundles.count, bundles.packed_types = by_nccl, 0, 0
    _sort_leaves(bundles)
    _leave_to_host(bundles)
    reserve(stream, &bundles.scratch, max(_visit_packed(bundles, stream, MEASURE), 1u))
    _visit_packed(bundles, stream, PACK)
    bundles.count //= blocks
    return True


cdef void _gather(const Bundles *bundles, const Bundle *blocks, Nccl *nccl) noexcept nogil:
    cdef bint is_even = True
    cdef int rank
    for rank in range(bundles.size):
        is_even = is_even and blocks[rank].bytes == blocks[0].bytes
    if is_even:
        allgather(nccl, blocks[bundles.rank].input, blocks[0].output, blocks[0].bytes)
        return
    for rank in range(bundles.size):
        broadcast(nccl, blocks[rank].input, blocks[rank].output, blocks[rank].bytes, rank)


cdef void run_collectives(const Bundles *bundles, Nccl *nccl) noexcept nogil:
    cdef const tnt_transfer *whole = bundles.whole
    cdef const Bundle *bundle
    cdef size_t index
    begin_batch(nccl)
    if whole.collective == TNT_BARRIER:  # NCCL has none
        allreduce(nccl, bundles.scratch.memory, bundles.scratch.memory, 1, TNT_UINT8, TNT_SUM)
    for index in range(bundles.count):
        bundle = &bundles.all[index * bundles.blocks]
        if whole.collective == TNT_ALLREDUCE:
            allreduce(nccl, bundle.input, bundle.output, bundle.bytes, bundle.type, whole.op)
        elif whole.collective == TNT_BROADCAST:
            broadcast(nccl, bundle.input, bundle.output, bundle.bytes, whole.root)
        else:
            _gather(bundles, bundle, nccl)
    end_batch(nccl)


cdef void run_alone(const Bundles *bundles, Stream *stream) noexcept nogil:
    """In a group of one, only a logical op changes anything."""
    cdef bint is_logical = bundles.whole.collective == TNT_ALLREDUCE and bundles.whole.op >= TNT_AND
    cdef Bundle bundle
    cdef size_t index
    for index in range(bundles.count):
        bundle = bundles.all[index]
        if is_logical:
            launch_reduction(stream, tnt_pair(
                bundle.input, bundle.input, bundle.output, bundle.bytes, 1, 1, 1, bundle.type,
                bundles.whole.op,
            ))
        else:
            add_move(stream, bundle.output, TNT_OPAQUE, bundle.input, TNT_OPAQUE, bundle.bytes, 1)
    launch_moves(stream)


cdef void _divide_in_place(const Bundles *bundles, Stream *stream) noexcept nogil:
    cdef Bundle bundle
    cdef size_t index
    for index in range(bundles.count):
        bundle = bundles.all[index]
        if not bundle.is_packed:
            add_move(
                stream, bundle.output, bundle.type, bundle.output, bundle.type,
                bundle.bytes // tnt_type_bytes(bundle.type), bundles.size,
            )


cdef void unpack_bundles(Bundles *bundles, Stream *stream) noexcept nogil:
    if _sums_for_mean(bundles):
        _divide_in_place(bundles, stream)
    _visit_packed(bundles, stream, UNPACK)
    if bundles.scratch.bytes > KEPT_SCRATCH_BYTES:
        release(stream, &bundles.scratch)
