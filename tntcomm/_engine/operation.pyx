"""One collective from start to end, as a state machine that needs no Python.

Usually the agreement finds nothing amiss, and has moved the data or is followed by it. A flag in
the merged header adds phases, the same ones on every rank:

    AGREEING -+-------------------------------------+-> MOVING
              +- needs form: SIZING_FORM, SHARING_FORM
              +- uneven:     MEASURING
              '- mismatch:   LOCATING, SIZING_REPORTS, REPORTING, and no data moves

A rank's *report* is its description, then its location and a zero byte, then "=" and the call's
name if it has one.

If any rank has a leaf on a GPU, ON_DEVICE takes the place of MOVING. It turns to HELPING_DEVICE for
each transfer that `_cuda` needs from the host.
"""

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, strlen

from tntcomm._cuda.device cimport advance_device, allocate_on_device, begin_on_device, free_device
from tntcomm._cuda.stream_sync cimport NO_OBSTACLE, drop_result, end_sync
from tntcomm._engine.agreement cimport abandon_agreement, advance_agreement, begin_agreement
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLTOALL, TNT_BARRIER, TNT_BROADCAST, TNT_DONE, TNT_FAILED, TNT_MISMATCH,
    TNT_MOVED, TNT_NEEDS_FORM, TNT_NEEDS_NCCL, TNT_ON_GPU, TNT_SCATTER, TNT_UNEVEN, TNT_WAITING,
    tnt_allocate_result, tnt_append_span, tnt_collective, tnt_cut_parts, tnt_exchange_parts,
    tnt_has_result, tnt_join_parts, tnt_layout, tnt_load, tnt_longest, tnt_mix_words, tnt_new_parts,
    tnt_now, tnt_part, tnt_round_up, tnt_share_of_rows, tnt_shared_advance, tnt_shared_begin,
    tnt_store, tnt_total_length, tnt_traits,
)
from tntcomm._transport.executor cimport abandon_run, advance_run, begin_run, choose_program
from tntcomm._transport.hierarchical cimport (
    Hosts, abandon_hierarchy, advance_hierarchy, begin_hierarchy, free_hierarchy,
)
from tntcomm._transport.leases cimport LANES
from tntcomm._transport.link cimport abandon_memory, expect_unmatched
from tntcomm._transport.status cimport (
    GPU_FAILED, MISMATCHED, NO_NCCL, OUT_OF_MEMORY, PENDING, SUCCEEDED, TRANSPORT_FAILED,
    WRONG_LENGTH,
)

cdef enum:
    # The thread that is to give a location may be busy with a signal handler that waits here too.
    LOCATING_NS = 1_000_000_000

cdef tnt_transfer nothing
nothing.collective = TNT_BARRIER


cdef Status _begin(
    Paths *paths, Operation *operation, Phase phase, const tnt_transfer *transfer
) noexcept nogil:
    # A route has schedules for its own collective alone.
    cdef const Route *route = operation.route
    cdef bint has_memory = True
    if phase == SIZING_REPORTS or phase == REPORTING or transfer == &paths.device.gathering:
        route = paths.report_route
    elif transfer.collective != operation.transfer.collective:
        route = paths.report_route if transfer.collective == TNT_ALLGATHER else operation.form_route
    operation.phase = phase
    if route.shared:
        paths.active = BY_SHARED
        tnt_shared_begin(&paths.shared, transfer, NULL)
    elif route.across_hosts:
        paths.active = BY_HIERARCHY
        has_memory = begin_hierarchy(&paths.hierarchy, route, transfer)
    elif route.offloaded:
        paths.active = BY_OFFLOAD
        has_memory = paths.offload.begin(paths.offload, &paths.link, transfer, paths.size)
    else:
        paths.active = BY_SCHEDULE
        has_memory = begin_run(
            &paths.run, choose_program(route, tnt_longest(transfer, paths.size)), transfer,
            paths.size,
        )
    return PENDING if has_memory else OUT_OF_MEMORY


cdef bint _are_placed_alike(const Paths *paths, const Operation *operation) noexcept nogil:
    cdef size_t index, count = operation.transfer.layout.count
    if operation.sync.gpu == NULL:
        return False
    if operation.phase != MEASURING:
        return not operation.header.flags & TNT_UNEVEN
    for index in range(count, paths.size * count):
        if operation.notices[index].extra != operation.notices[index - count].extra:
            return False
    return True


cdef Status _move(Paths *paths, Operation *operation, const tnt_transfer *transfer) noexcept nogil:
    if not operation.header.flags & TNT_ON_GPU:
        return _begin(paths, operation, MOVING, transfer)
    begin_on_device(
        &paths.device, &operation.sync, transfer, paths.rank, paths.size,
        _are_placed_alike(paths, operation), operation.header.flags & TNT_NEEDS_NCCL,
    )
    operation.phase, paths.active = ON_DEVICE, BY_DEVICE
    return PENDING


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


cdef Status _gather_notices(
    Paths *paths, Operation *operation, Phase phase, tnt_notice *notices, size_t count
) noexcept nogil:
    """There is room for `count` from each rank, and this rank has filled in its own."""
    return _begin(paths, operation, phase, _meta_transfer(
        paths, TNT_ALLGATHER, 0, notices + paths.rank * count, notices, count * sizeof(tnt_notice)
    ))


cdef inline size_t _description_bytes(const Operation *operation) noexcept nogil:
    return operation.description.count * sizeof(uint64_t)


cdef Status _disagree(Paths *paths, Operation *operation, Status verdict) noexcept nogil:
    """End with `verdict` once all ranks know what each passed, and where."""
    operation.phase, paths.active, paths.verdict = LOCATING, BY_CALLER, verdict
    paths.locate_by = tnt_now() + LOCATING_NS
    tnt_store(&operation.wants_location, operation.location == NULL)
    return PENDING


cdef Status _size_reports(Paths *paths, Operation *operation) noexcept nogil:
    cdef const char *location = b""
    if not tnt_load(&operation.wants_location):
        location = operation.location
    cdef size_t described = _description_bytes(operation)
    cdef size_t located = described + strlen(location) + 1
    cdef size_t length = located + (1 + operation.name_bytes if operation.name != NULL else 0)
    cdef size_t words = tnt_round_up(length, sizeof(uint64_t)) // sizeof(uint64_t)
    free(paths.report)
    paths.report = <char *>calloc(words, sizeof(uint64_t))
    operation.report_sizes = <tnt_notice *>malloc(paths.size * sizeof(tnt_notice))
    if paths.report == NULL or operation.report_sizes == NULL:
        return OUT_OF_MEMORY
    memcpy(paths.report, operation.description.words, described)
    memcpy(paths.report + described, location, located - described)
    if operation.name != NULL:
        paths.report[located] = b"="
        memcpy(paths.report + located + 1, operation.name, operation.name_bytes)
    operation.report_sizes[paths.rank] = tnt_notice(
        length, tnt_mix_words(length, <const uint64_t *>paths.report, words), described
    )
    return _gather_notices(paths, operation, SIZING_REPORTS, operation.report_sizes, 1)


cdef Status _report(Paths *paths, Operation *operation) noexcept nogil:
    """Gather the reports. Of ranks that have the same, only the first sends its own."""
    cdef tnt_notice *notices = operation.report_sizes
    cdef size_t total = 0
    cdef int rank, earlier
    for rank in range(paths.size):
        for earlier in range(rank):
            if notices[earlier].detail == notices[rank].detail:
                notices[rank].length = 0
                break
        total += notices[rank].length
    operation.descriptions = <char *>malloc(total)
    cdef tnt_transfer *meta = _meta_transfer(
        paths, TNT_ALLGATHER, 0, paths.report, operation.descriptions, notices[paths.rank].length
    )
    if operation.descriptions == NULL or not tnt_join_parts(meta, NULL, notices, paths.size):
        return OUT_OF_MEMORY
    return _begin(paths, operation, REPORTING, meta)


cdef Status _size_form(Paths *paths, Operation *operation) noexcept nogil:
    """Tell each rank the bytes of the description, of its own packed buffer, and of the longest."""
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef int rank, count = paths.size if transfer.collective == TNT_SCATTER else 1
    cdef tnt_notice *sizes = <tnt_notice *>malloc((1 + count) * sizeof(tnt_notice))
    cdef tnt_extent extent = tnt_extent(count, sizeof(tnt_notice), 1, 1, True, False)
    if sizes == NULL:
        return OUT_OF_MEMORY
    operation.notices = sizes
    for rank in range(count):
        sizes[1 + rank] = tnt_notice(
            _description_bytes(operation), tnt_part(transfer, rank).bytes, transfer.longest
        )
    cdef tnt_transfer *meta = _meta_transfer(
        paths, transfer.collective, transfer.root, sizes + 1, sizes, count * sizeof(tnt_notice)
    )
    if meta.collective == TNT_SCATTER and not tnt_cut_parts(meta, &extent, paths.rank, count):
        return OUT_OF_MEMORY
    return _begin(paths, operation, SIZING_FORM, meta)


cdef Status _share_form(Paths *paths, Operation *operation) noexcept nogil:
    operation.descriptions = <char *>malloc(operation.notices.length)
    if operation.descriptions == NULL:
        return OUT_OF_MEMORY
    return _begin(paths, operation, SHARING_FORM, _meta_transfer(
        paths, TNT_BROADCAST, operation.transfer.root, operation.description.words,
        operation.descriptions, operation.notices.length,
    ))


cdef Status _move_with_form(Paths *paths, Operation *operation) noexcept nogil:
    if not operation.learns_form:
        return _move(paths, operation, &operation.transfer)
    operation.received = tnt_allocate_result(operation.notices.detail)
    if operation.received == NULL:
        return OUT_OF_MEMORY
    cdef tnt_transfer *meta = _meta_transfer(
        paths, operation.transfer.collective, operation.transfer.root, NULL, operation.received,
        operation.notices.detail,
    )
    meta.is_borrowed = False
    if meta.collective == TNT_SCATTER:
        meta.parts, meta.longest = tnt_new_parts(paths.size, 0), operation.notices.extra
        if meta.parts == NULL:
            return OUT_OF_MEMORY
        meta.parts[paths.rank] = meta.layout
    return _move(paths, operation, meta)


cdef Status _measure(Paths *paths, Operation *operation) noexcept nogil:
    """Tell all ranks each leaf's rows, and how many its `out` demands in all."""
    cdef size_t leaf, count = operation.transfer.layout.count
    cdef tnt_extent *extent
    operation.notices = <tnt_notice *>malloc(paths.size * count * sizeof(tnt_notice))
    if operation.notices == NULL:
        return OUT_OF_MEMORY
    for leaf in range(count):
        extent = &operation.extents[leaf]
        operation.notices[paths.rank * count + leaf] = tnt_notice(
            extent.rows, extent.capacity if extent.fixed else -1,
            operation.transfer.layout.spans[leaf].on_gpu,
        )
    return _gather_notices(paths, operation, MEASURING, operation.notices, count)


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
    if span.on_gpu:
        span.output = allocate_on_device(&paths.device, rows * extent.row_bytes)
    else:
        span.output = tnt_allocate_result(rows * extent.row_bytes)
    if span.output == NULL:
        return GPU_FAILED if span.on_gpu else OUT_OF_MEMORY
    return PENDING


cdef Status _move_uneven(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef size_t leaf, count = transfer.layout.count
    cdef int64_t total, demanded
    cdef Status status
    cdef int rank
    for leaf in range(count):
        total = tnt_total_length(operation.notices + leaf, count, paths.size)
        for rank in range(paths.size):
            demanded = operation.notices[rank * count + leaf].detail
            if demanded >= 0 and demanded != total:
                return _disagree(paths, operation, WRONG_LENGTH)
    for leaf in range(count if tnt_has_result(transfer, paths.rank) else 0):
        total = tnt_total_length(operation.notices + leaf, count, paths.size)
        if (status := _allocate_output(paths, operation, leaf, total)) != PENDING:
            return status
    if not tnt_join_parts(transfer, operation.extents, operation.notices, paths.size):
        return OUT_OF_MEMORY
    return _move(paths, operation, transfer)


cdef Status _count_rows(Paths *paths, Operation *operation) noexcept nogil:
    """Fill in an alltoall's notices. The extra says whether the writer's outputs are given."""
    cdef int rank, size = paths.size
    cdef bint has_leaves = operation.transfer.layout.count > 0
    cdef int64_t most = 0, rows = operation.extents.rows if has_leaves else 0
    cdef tnt_notice *notices = <tnt_notice *>malloc(2 * size * sizeof(tnt_notice))
    cdef tnt_extent extent = tnt_extent(size, sizeof(tnt_notice), size, 1, True, False)
    if notices == NULL:
        return OUT_OF_MEMORY
    operation.notices = notices
    for rank in range(size):
        notices[rank].length = (
            tnt_share_of_rows(rows, size, rank) if operation.splits == NULL
            else operation.splits[rank]
        )
        most = max(most, notices[rank].length)
    for rank in range(size):
        notices[rank].detail, notices[rank].extra = most, has_leaves and operation.extents.fixed
    if not operation.header.flags & TNT_UNEVEN:  # so every rank has written the same
        for rank in range(size):
            notices[size + rank] = tnt_notice(notices[paths.rank].length, most, False)
        return _exchange(paths, operation)

    cdef tnt_transfer *meta = _meta_transfer(
        paths, TNT_ALLTOALL, 0, notices, notices + size, size * sizeof(tnt_notice)
    )
    if not tnt_exchange_parts(meta, &extent, NULL, paths.rank, size):
        return OUT_OF_MEMORY
    return _begin(paths, operation, MEASURING, meta)


cdef Status _exchange(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef const tnt_notice *incoming = operation.notices + paths.size
    cdef int64_t total = tnt_total_length(incoming, 1, paths.size)
    cdef Status status
    cdef size_t leaf
    cdef int rank
    for rank in range(paths.size):
        if incoming[rank].extra:
            return _disagree(paths, operation, WRONG_LENGTH)
    for leaf in range(transfer.layout.count):
        if (status := _allocate_output(paths, operation, leaf, total)) != PENDING:
            return status
    if not tnt_exchange_parts(
        transfer, operation.extents, operation.notices, paths.rank, paths.size
    ):
        return OUT_OF_MEMORY
    return _move(paths, operation, transfer)


cdef inline bint _moves_as_agreed(const Operation *operation) noexcept nogil:
    """Whether its data may travel with the header."""
    return not operation.header.flags and operation.transfer.collective != TNT_ALLTOALL


cdef Status _agree(Paths *paths, Operation *operation) noexcept nogil:
    cdef tnt_transfer *own = &operation.transfer
    cdef const tnt_transfer *transfer = own if _moves_as_agreed(operation) else &nothing
    operation.phase = AGREEING
    if tnt_traits(own.collective).cuts and own.collective != TNT_ALLTOALL:
        if not tnt_cut_parts(own, operation.extents, paths.rank, paths.size):
            return OUT_OF_MEMORY
    if paths.shared.segment != NULL:
        paths.active = BY_SHARED
        tnt_shared_begin(
            &paths.shared, transfer if operation.route.shared else &nothing, &operation.header
        )
    else:
        paths.active = BY_AGREEMENT
        begin_agreement(
            &paths.agreement, &paths.hierarchy.hosts, &operation.header, transfer,
            operation.route.may_piggyback,
        )
    return PENDING


cdef Status _after_agreement(Paths *paths, Operation *operation) noexcept nogil:
    if _moves_as_agreed(operation) and (
        operation.route.shared
        or (paths.active == BY_AGREEMENT and paths.agreement.piggybacked != NULL)
    ):
        return SUCCEEDED
    if operation.header.flags & TNT_MISMATCH:
        return _disagree(paths, operation, MISMATCHED)
    if operation.header.flags & TNT_NEEDS_FORM:
        return _size_form(paths, operation)
    if operation.transfer.collective == TNT_ALLTOALL:
        return _count_rows(paths, operation)
    if operation.header.flags & TNT_UNEVEN and tnt_traits(operation.transfer.collective).gathers:
        return _measure(paths, operation)
    return _move(paths, operation, &operation.transfer)


cdef Status _next_phase(Paths *paths, Operation *operation) noexcept nogil:
    if operation.phase == AGREEING:
        return _after_agreement(paths, operation)
    if operation.phase == LOCATING:
        return _size_reports(paths, operation)
    if operation.phase == SIZING_REPORTS:
        return _report(paths, operation)
    if operation.phase == REPORTING:
        return paths.verdict
    if operation.phase == SIZING_FORM:
        return _share_form(paths, operation)
    if operation.phase == SHARING_FORM:
        return _move_with_form(paths, operation)
    if operation.phase == MEASURING and operation.transfer.collective == TNT_ALLTOALL:
        return _exchange(paths, operation)
    if operation.phase == MEASURING:
        return _move_uneven(paths, operation)
    if operation.phase == HELPING_DEVICE:
        operation.phase, paths.active = ON_DEVICE, BY_DEVICE
        return PENDING
    if operation.phase == ON_DEVICE and paths.device.for_host != NULL:
        return _begin(paths, operation, HELPING_DEVICE, paths.device.for_host)
    return SUCCEEDED if operation.sync.nccl_check.obstacle == NO_OBSTACLE else NO_NCCL


cdef tnt_progress advance_operation(
    Paths *paths, Operation *operation, Status *outcome
) noexcept nogil:
    """Do a bounded amount of work. `outcome` is set when the result is TNT_DONE."""
    cdef tnt_progress progress
    cdef bint is_out_of_memory = False
    if operation.phase == NEW and _agree(paths, operation) != PENDING:
        outcome[0] = OUT_OF_MEMORY
        return TNT_DONE
    if paths.active == BY_SHARED:
        progress = tnt_shared_advance(&paths.shared)
    elif paths.active == BY_AGREEMENT:
        progress = advance_agreement(&paths.agreement, &paths.hierarchy.hosts)
    elif paths.active == BY_SCHEDULE:
        progress = advance_run(&paths.run, &paths.link)
    elif paths.active == BY_HIERARCHY:
        progress = advance_hierarchy(&paths.hierarchy, &is_out_of_memory)
    elif paths.active == BY_OFFLOAD:
        progress = paths.offload.advance(paths.offload, &paths.link)
    elif paths.active == BY_DEVICE:
        progress = advance_device(&paths.device)
    elif tnt_load(&operation.wants_location) and tnt_now() < paths.locate_by:
        progress = TNT_WAITING
    else:
        progress = TNT_DONE
    if is_out_of_memory:
        outcome[0] = OUT_OF_MEMORY
    elif progress == TNT_FAILED:
        paths.link.error = paths.link.error or paths.hierarchy.hosts.rail.error
        outcome[0] = GPU_FAILED if paths.active == BY_DEVICE else TRANSPORT_FAILED
    elif progress == TNT_DONE:
        outcome[0] = _next_phase(paths, operation)
    else:
        return progress
    return TNT_MOVED if outcome[0] == PENDING else TNT_DONE


cdef void release_operation(Operation *operation) noexcept nogil:
    """Free what the operation allocated and nobody adopted."""
    cdef size_t leaf
    cdef const tnt_span *span
    if operation.sync.event != NULL:
        end_sync(&operation.sync)
    if not (operation.notices or operation.extents or operation.received or operation.report_sizes):
        return
    if is_left_on_gpu(operation):
        return
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        span = &operation.transfer.layout.spans[leaf]
        if operation.extents[leaf].allocated and span.on_gpu:
            drop_result(operation.sync.gpu, span.output)
        elif operation.extents[leaf].allocated:
            free(span.output)
    free(operation.notices)
    free(operation.report_sizes)
    free(operation.transfer.parts)
    free(operation.descriptions)
    free(operation.received)


cdef void _abandon_results(Link *link, Operation *operation) noexcept nogil:
    """The transport may be passing on data that lies in the engine's own results."""
    cdef size_t leaf
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        if operation.extents[leaf].allocated and not operation.transfer.layout.spans[leaf].on_gpu:
            operation.extents[leaf].allocated = False
            abandon_memory(link, operation.transfer.layout.spans[leaf].output)
    abandon_memory(link, operation.received)
    operation.received = NULL


cdef void abandon_paths(Paths *paths, Operation *head) noexcept nogil:
    """Leave what the transport may still use, or deliver, to the lease of a group that ends."""
    cdef Hosts *hosts = &paths.hierarchy.hosts
    cdef int peer
    if paths.shared.segment == NULL and hosts.shared.rank == 0:
        abandon_agreement(&paths.agreement, &hosts.rail)
    # No peer sends a collective's data before this rank has taken part in its agreement.
    if head == NULL or head.phase == NEW or head.route.shared:
        return
    for peer in range(paths.size):
        expect_unmatched(&paths.link, peer, 0, LANES)
    abandon_run(&paths.run, &paths.link)
    abandon_hierarchy(&paths.hierarchy)
    if head.route.offloaded:
        paths.offload.abandon(paths.offload, &paths.link)
    _abandon_results(&paths.link, head)


cdef void release_paths(Paths *paths) noexcept nogil:
    free(paths.agreement.own)
    free(paths.report)
    free(paths.meta.parts)
    free(paths.run.memory)
    free_hierarchy(&paths.hierarchy)
    free_device(&paths.device)
