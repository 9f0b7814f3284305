# Exchanges reports after a mismatch, the ranks' large integers, or their numbers of rows.
# Each function begins the next phase and returns PENDING, or returns why the operation failed.
#
# A rank's *report* is its description, then its location and a zero byte, then "=" and the call's
# name if it has one.

cdef enum:
    # The thread that is to give a location may be busy with a signal handler that waits here too.
    LOCATING_NS = 1_000_000_000


cdef tnt_transfer *_meta_transfer(
    Paths *paths, tnt_collective collective, int root, const void *source, void *target,
    size_t length,
) noexcept nogil:
    paths.meta.collective = collective
    paths.meta.root = root
    paths.meta.is_borrowed = True
    free(paths.meta.parts)
    paths.meta.parts, paths.meta.longest = NULL, 0
    paths.meta.layout = tnt_layout(&paths.meta_span, 0, 0, 0)
    cdef tnt_span *span = tnt_append_span(&paths.meta.layout, length, 1)
    span.input = <const char *>source
    span.output = <char *>target
    return &paths.meta


cdef Status _gather(
    Paths *paths, Operation *operation, Phase phase, void *items, size_t item_bytes
) noexcept nogil:
    """Each rank has an item, and this rank has filled in its own."""
    return begin_phase(paths, operation, phase, _meta_transfer(
        paths, TNT_ALLGATHER, 0, <char *>items + paths.rank * item_bytes, items, item_bytes
    ))


cdef inline size_t _description_bytes(const Operation *operation) noexcept nogil:
    return operation.description.count * sizeof(uint64_t)


cdef Status disagree(Paths *paths, Operation *operation, Status verdict) noexcept nogil:
    """End with `verdict` once all ranks know what each passed, and where."""
    operation.phase, paths.active, paths.verdict = LOCATING, BY_CALLER, verdict
    paths.locate_by = tnt_now() + LOCATING_NS
    tnt_store(&operation.wants_location, operation.location == NULL)
    return PENDING


cdef Status size_reports(Paths *paths, Operation *operation) noexcept nogil:
    cdef const char *location = b""
    if not tnt_load(&operation.wants_location):
        location = operation.location
    cdef size_t described = _description_bytes(operation)
    cdef size_t located = described + strlen(location) + 1
    cdef size_t length = located + (1 + operation.name_bytes if operation.name != NULL else 0)
    cdef size_t words = tnt_round_up(length, sizeof(uint64_t)) // sizeof(uint64_t)
    free(paths.report)
    paths.report = <char *>calloc(words, sizeof(uint64_t))
    operation.report_sizes = <ReportSize *>malloc(paths.size * sizeof(ReportSize))
    if paths.report == NULL or operation.report_sizes == NULL:
        return OUT_OF_MEMORY
    memcpy(paths.report, operation.description.words, described)
    memcpy(paths.report + described, location, located - described)
    if operation.name != NULL:
        paths.report[located] = b"="
        memcpy(paths.report + located + 1, operation.name, operation.name_bytes)
    operation.report_sizes[paths.rank] = ReportSize(
        length, described, tnt_mix_words(length, <const uint64_t *>paths.report, words)
    )
    return _gather(paths, operation, SIZING_REPORTS, operation.report_sizes, sizeof(ReportSize))


cdef Status gather_reports(Paths *paths, Operation *operation) noexcept nogil:
    """Of ranks that have the same report, only the first sends its own."""
    cdef ReportSize *sizes = operation.report_sizes
    cdef size_t total = 0
    cdef int rank, earlier
    for rank in range(paths.size):
        for earlier in range(rank):
            if sizes[earlier].signature == sizes[rank].signature:
                sizes[rank].bytes = 0
                break
        total += sizes[rank].bytes
    cdef char *place = <char *>malloc(total)
    cdef tnt_transfer *meta = _meta_transfer(
        paths, TNT_ALLGATHER, 0, paths.report, place, sizes[paths.rank].bytes
    )
    operation.descriptions, meta.parts = place, tnt_new_parts(paths.size, 1)
    if place == NULL or meta.parts == NULL:
        return OUT_OF_MEMORY
    for rank in range(paths.size):
        tnt_append_span(&meta.parts[rank], sizes[rank].bytes, 1).output = place
        meta.parts[rank].spans.input, place = paths.report, place + sizes[rank].bytes
    return begin_phase(paths, operation, REPORTING, meta)


cdef size_t _count_integers(const tnt_layout *layout) noexcept nogil:
    cdef size_t leaf, count = 0
    for leaf in range(layout.count):
        count += layout.spans[leaf].integer != TNT_UNWATCHED
    return count


cdef Status gather_integers(Paths *paths, Operation *operation) noexcept nogil:
    cdef const tnt_layout *layout = &operation.transfer.layout
    cdef size_t leaf, count = _count_integers(layout)
    free(paths.integers)
    paths.integers = <tnt_integer *>malloc(paths.size * count * sizeof(tnt_integer))
    if paths.integers == NULL:
        return OUT_OF_MEMORY
    cdef tnt_integer *own = paths.integers + paths.rank * count
    for leaf in range(layout.count):
        if layout.spans[leaf].integer != TNT_UNWATCHED:
            own[0] = tnt_read_integer(&layout.spans[leaf], operation.transfer.op)
            own += 1
    return _gather(paths, operation, CHECKING_INTEGERS, paths.integers, count * sizeof(tnt_integer))


cdef Status move_if_integers_fit(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef size_t leaf, count = _count_integers(&transfer.layout)
    cdef const tnt_integer *integers = paths.integers
    for leaf in range(transfer.layout.count):
        if transfer.layout.spans[leaf].integer == TNT_UNWATCHED:
            continue
        if tnt_overflows(transfer, integers, count, paths.size):
            transfer.layout.spans[leaf].integer = TNT_OVERFLOWED
            return OVERFLOWED
        integers += 1
    return begin_moving(paths, operation, transfer)


cdef Status measure(Paths *paths, Operation *operation, int64_t incoming) noexcept nogil:
    """`incoming` is the number of rows that an alltoall brings this rank, and -1 in a gather."""
    cdef size_t leaf, count = operation.transfer.layout.count
    cdef const tnt_extent *extent
    operation.leaf_rows = <tnt_leaf_rows *>malloc(paths.size * count * sizeof(tnt_leaf_rows))
    if operation.leaf_rows == NULL:
        return OUT_OF_MEMORY
    for leaf in range(count):
        extent = &operation.extents[leaf]
        operation.leaf_rows[paths.rank * count + leaf] = tnt_leaf_rows(
            extent.rows if incoming < 0 else incoming, extent.capacity if extent.fixed else -1
        )
    return _gather(paths, operation, MEASURING, operation.leaf_rows, count * sizeof(tnt_leaf_rows))


cdef Status _allocate_output(
    Paths *paths, Operation *operation, size_t leaf, int64_t rows
) noexcept nogil:
    cdef tnt_extent *extent = &operation.extents[leaf]
    cdef tnt_span *span = &operation.transfer.layout.spans[leaf]
    if extent.capacity == rows:
        return PENDING
    if extent.allocated:
        free(span.output)
    extent.capacity, extent.allocated = rows, True
    if span.views[<int>TNT_OUTPUT] != NULL:
        tnt_make_dense(span.views[<int>TNT_OUTPUT], rows)
    if span.on_gpu:
        span.output = allocate_on_device(&paths.device, rows * extent.row_bytes)
    else:
        span.output = tnt_allocate_result(rows * extent.row_bytes)
    if span.output == NULL:
        return GPU_FAILED if span.on_gpu else OUT_OF_MEMORY
    return PENDING


cdef bint _do_outputs_fit(const Operation *operation) noexcept nogil:
    """Every rank has the same `leaf_rows`, and so finds the same answer."""
    cdef size_t leaf, count = operation.transfer.layout.count
    cdef int64_t given, needed = 0
    cdef int rank
    for leaf in range(count):
        for rank in range(operation.size):
            if rank == 0 or operation.peer_rows != NULL:  # a gather's results are all alike
                needed = result_rows(operation, leaf, rank)
            given = operation.leaf_rows[rank * count + leaf].out_rows
            if given >= 0 and given != needed:
                return False
    return True


cdef Status move_uneven(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef size_t leaf, count = transfer.layout.count
    cdef int64_t total
    cdef Status status
    if not _do_outputs_fit(operation):
        return disagree(paths, operation, WRONG_LENGTH)
    for leaf in range(count if operation.has_result else 0):
        total = result_rows(operation, leaf, paths.rank)
        if (status := _allocate_output(paths, operation, leaf, total)) != PENDING:
            return status
    if not tnt_join_parts(transfer, operation.extents, operation.leaf_rows, paths.size):
        return OUT_OF_MEMORY
    return begin_moving(paths, operation, transfer)


cdef bint _list_rows(Paths *paths, Operation *operation) noexcept nogil:
    """Fill in what this rank tells each peer, and what it hears if all are alike."""
    cdef int rank, size = paths.size
    cdef size_t leaf, count = operation.transfer.layout.count
    cdef bint has_out = False
    cdef int64_t most = 0, rows = operation.extents.rows if count else 0
    cdef int64_t shared = rows if operation.splits == NULL else -1
    cdef tnt_peer_rows *told = <tnt_peer_rows *>malloc(2 * size * sizeof(tnt_peer_rows))
    if told == NULL:
        return False
    operation.peer_rows = told
    for rank in range(size):
        told[rank].rows = (
            tnt_share_of_rows(rows, size, rank) if operation.splits == NULL
            else operation.splits[rank]
        )
        most = max(most, told[rank].rows)
    for leaf in range(count):
        has_out |= operation.extents[leaf].fixed
    for rank in range(size):
        told[rank] = tnt_peer_rows(told[rank].rows, most, shared, has_out, operation.requires_even)
    for rank in range(size):
        told[size + rank] = tnt_peer_rows(told[paths.rank].rows, most, shared, False, False)
    return True


cdef Status _cut_for_exchange(Paths *paths, Operation *operation, int64_t incoming) noexcept nogil:
    """This begins no phase."""
    cdef tnt_transfer *transfer = &operation.transfer
    cdef Status status
    cdef size_t leaf
    for leaf in range(transfer.layout.count):
        if (status := _allocate_output(paths, operation, leaf, incoming)) != PENDING:
            return status
    free(transfer.parts)
    if tnt_exchange_parts(transfer, operation.extents, operation.peer_rows, paths.rank, paths.size):
        return PENDING
    return OUT_OF_MEMORY


cdef Status guess_rows(Paths *paths, Operation *operation) noexcept nogil:
    """Lay an alltoall out as if all ranks had this one's rows. This begins no phase."""
    if not _list_rows(paths, operation):
        return OUT_OF_MEMORY
    return _cut_for_exchange(paths, operation, operation.peer_rows[paths.rank].rows * paths.size)


cdef Status count_rows(Paths *paths, Operation *operation) noexcept nogil:
    cdef int size = paths.size
    cdef tnt_extent extent = tnt_extent(size, sizeof(tnt_peer_rows), size, 1, True, False)
    if operation.peer_rows == NULL and not _list_rows(paths, operation):
        return OUT_OF_MEMORY
    if not operation.header.flags & TNT_UNEVEN:
        return exchange(paths, operation)
    cdef tnt_peer_rows *told = operation.peer_rows
    cdef tnt_transfer *meta = _meta_transfer(
        paths, TNT_ALLTOALL, 0, told, told + size, size * sizeof(tnt_peer_rows)
    )
    if not tnt_exchange_parts(meta, &extent, NULL, paths.rank, size):
        return OUT_OF_MEMORY
    return begin_phase(paths, operation, MEASURING, meta)


cdef Status exchange(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef const tnt_peer_rows *incoming = operation.peer_rows + paths.size
    cdef int64_t total = 0
    cdef bint any_has_out = False, any_requires_even = False, is_even = incoming.shared_rows >= 0
    cdef int rank
    for rank in range(paths.size):
        total += incoming[rank].rows
        any_has_out |= incoming[rank].has_out
        any_requires_even |= incoming[rank].requires_even
        is_even &= incoming[rank].shared_rows == incoming.shared_rows
    # The header's flag does not tell, as ranks that differ in what they have on a GPU set it too.
    if any_requires_even and not is_even:
        return disagree(paths, operation, WRONG_LENGTH)
    # Only a receiver knows whether its `out` fits, and no rank may write before all know.
    if any_has_out and operation.leaf_rows == NULL:
        return measure(paths, operation, total)
    if any_has_out and not _do_outputs_fit(operation):
        return disagree(paths, operation, WRONG_LENGTH)
    return _cut_for_exchange(paths, operation, total) or begin_moving(paths, operation, transfer)
