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
from tntcomm._cuda.stream_sync cimport NO_OBSTACLE, drop_result, end_visit
from tntcomm._engine.agreement cimport abandon_agreement, advance_agreement, begin_agreement
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_ALLTOALL, TNT_BARRIER, TNT_BROADCAST, TNT_DONE, TNT_FAILED, TNT_MISMATCH,
    TNT_MOVED, TNT_NEEDS_FORM, TNT_NEEDS_NCCL, TNT_ON_GPU, TNT_SCATTER, TNT_UNEVEN, TNT_WAITING,
    tnt_allocate_result, tnt_append_span, tnt_collective, tnt_cut_parts, tnt_cuts,
    tnt_exchange_parts, tnt_gathers, tnt_has_result, tnt_join_parts, tnt_layout, tnt_load,
    tnt_longest, tnt_mix_words, tnt_new_parts, tnt_now, tnt_part, tnt_round_up, tnt_share_of_rows,
    tnt_shared_advance, tnt_shared_begin, tnt_store, tnt_total_length,
)
from tntcomm._transport.executor cimport abandon_run, advance_run, begin_run, choose_program
from tntcomm._transport.hierarchical cimport (
    Hosts, abandon_hierarchy, advance_hierarchy, begin_hierarchy, free_hierarchy,
)
from tntcomm._transport.leases cimport LANES
from tntcomm._transport.link cimport abandon_memory, expect_strays
from tntcomm._transport.mpi_collectives cimport abandon_library, advance_library, begin_in_library

cdef enum:
    # The thread that is to give a location may be busy with a signal handler that waits here too.
    LOCATING_NS = 1_000_000_000

cdef tnt_transfer nothing
nothing.collective = TNT_BARRIER


cdef Status _begin(
    Wires *wires, Operation *operation, Phase phase, const tnt_transfer *transfer
) noexcept nogil:
    # A route has schedules for its own collective alone.
    cdef const Route *route = operation.route
    cdef bint has_memory = True
    if phase == SIZING_REPORTS or phase == REPORTING or transfer == &wires.device.gathering:
        route = wires.report_route
    elif transfer.collective != operation.transfer.collective:
        route = wires.report_route if transfer.collective == TNT_ALLGATHER else operation.form_route
    operation.phase = phase
    if route.shared:
        wires.mover = BY_SHARED
        tnt_shared_begin(&wires.shared, transfer, NULL)
    elif route.across_hosts:
        wires.mover = BY_HIERARCHY
        has_memory = begin_hierarchy(&wires.hierarchy, route, transfer)
    elif route.by_library:
        wires.mover = BY_LIBRARY
        has_memory = begin_in_library(&wires.library, &wires.link, transfer, wires.size)
    else:
        wires.mover = BY_SCHEDULE
        has_memory = begin_run(
            &wires.run, choose_program(route, tnt_longest(transfer, wires.size)), transfer,
            wires.size,
        )
    return PENDING if has_memory else OUT_OF_MEMORY


cdef bint _are_placed_alike(const Wires *wires, const Operation *operation) noexcept nogil:
    cdef size_t index, count = operation.transfer.layout.count
    if operation.visit.gpu == NULL:
        return False
    if operation.phase != MEASURING:
        return not operation.header.flags & TNT_UNEVEN
    for index in range(count, wires.size * count):
        if operation.notices[index].extra != operation.notices[index - count].extra:
            return False
    return True


cdef Status _move(Wires *wires, Operation *operation, const tnt_transfer *transfer) noexcept nogil:
    if not operation.header.flags & TNT_ON_GPU:
        return _begin(wires, operation, MOVING, transfer)
    begin_on_device(
        &wires.device, &operation.visit, transfer, wires.rank, wires.size,
        _are_placed_alike(wires, operation), operation.header.flags & TNT_NEEDS_NCCL,
    )
    operation.phase, wires.mover = ON_DEVICE, BY_DEVICE
    return PENDING


cdef tnt_transfer *_errand(
    Wires *wires, tnt_collective collective, int root, const void *source, void *target,
    size_t length,
) noexcept nogil:
    wires.errand.collective = collective
    wires.errand.root = root
    wires.errand.is_borrowed = True
    free(wires.errand.parts)
    wires.errand.parts, wires.errand.longest = NULL, 0
    wires.errand.layout = tnt_layout(&wires.errand_span, 0, 0, 0)
    cdef tnt_span *span = tnt_append_span(&wires.errand.layout, length, 1)
    span.input = <const char *>source
    span.output = <char *>target
    return &wires.errand


cdef Status _gather_notices(
    Wires *wires, Operation *operation, Phase phase, tnt_notice *notices, size_t count
) noexcept nogil:
    """There is room for `count` from each rank, and this rank has filled in its own."""
    return _begin(wires, operation, phase, _errand(
        wires, TNT_ALLGATHER, 0, notices + wires.rank * count, notices, count * sizeof(tnt_notice)
    ))


cdef inline size_t _description_bytes(const Operation *operation) noexcept nogil:
    return operation.description.count * sizeof(uint64_t)


cdef Status _disagree(Wires *wires, Operation *operation, Status verdict) noexcept nogil:
    """End with `verdict` once all ranks know what each passed, and where."""
    operation.phase, wires.mover, wires.verdict = LOCATING, BY_CALLER, verdict
    wires.locate_by = tnt_now() + LOCATING_NS
    tnt_store(&operation.wants_location, operation.location == NULL)
    return PENDING


cdef Status _size_reports(Wires *wires, Operation *operation) noexcept nogil:
    cdef const char *location = b""
    if not tnt_load(&operation.wants_location):
        location = operation.location
    cdef size_t described = _description_bytes(operation)
    cdef size_t located = described + strlen(location) + 1
    cdef size_t length = located + (1 + operation.name_bytes if operation.name != NULL else 0)
    cdef size_t words = tnt_round_up(length, sizeof(uint64_t)) // sizeof(uint64_t)
    free(wires.report)
    wires.report = <char *>calloc(words, sizeof(uint64_t))
    operation.report_sizes = <tnt_notice *>malloc(wires.size * sizeof(tnt_notice))
    if wires.report == NULL or operation.report_sizes == NULL:
        return OUT_OF_MEMORY
    memcpy(wires.report, operation.description.words, described)
    memcpy(wires.report + described, location, located - described)
    if operation.name != NULL:
        wires.report[located] = b"="
        memcpy(wires.report + located + 1, operation.name, operation.name_bytes)
    operation.report_sizes[wires.rank] = tnt_notice(
        length, tnt_mix_words(length, <const uint64_t *>wires.report, words), described
    )
    return _gather_notices(wires, operation, SIZING_REPORTS, operation.report_sizes, 1)


cdef Status _report(Wires *wires, Operation *operation) noexcept nogil:
    """Gather the reports. Of ranks that have the same, only the first sends its own."""
    cdef tnt_notice *notices = operation.report_sizes
    cdef size_t total = 0
    cdef int rank, earlier
    for rank in range(wires.size):
        for earlier in range(rank):
            if notices[earlier].detail == notices[rank].detail:
                notices[rank].length = 0
                break
        total += notices[rank].length
    operation.descriptions = <char *>malloc(total)
    cdef tnt_transfer *errand = _errand(
        wires, TNT_ALLGATHER, 0, wires.report, operation.descriptions, notices[wires.rank].length
    )
    if operation.descriptions == NULL or not tnt_join_parts(errand, NULL, notices, wires.size):
        return OUT_OF_MEMORY
    return _begin(wires, operation, REPORTING, errand)


cdef Status _size_form(Wires *wires, Operation *operation) noexcept nogil:
    """Tell each rank the bytes of the description, of its own stream, and of the longest."""
    cdef const tnt_transfer *transfer = &operation.transfer
    cdef int rank, count = wires.size if transfer.collective == TNT_SCATTER else 1
    cdef tnt_notice *sizes = <tnt_notice *>malloc((1 + count) * sizeof(tnt_notice))
    cdef tnt_extent extent = tnt_extent(count, sizeof(tnt_notice), 1, 1, True, False)
    if sizes == NULL:
        return OUT_OF_MEMORY
    operation.notices = sizes
    for rank in range(count):
        sizes[1 + rank] = tnt_notice(
            _description_bytes(operation), tnt_part(transfer, rank).bytes, transfer.longest
        )
    cdef tnt_transfer *errand = _errand(
        wires, transfer.collective, transfer.root, sizes + 1, sizes, count * sizeof(tnt_notice)
    )
    if errand.collective == TNT_SCATTER and not tnt_cut_parts(errand, &extent, wires.rank, count):
        return OUT_OF_MEMORY
    return _begin(wires, operation, SIZING_FORM, errand)


cdef Status _share_form(Wires *wires, Operation *operation) noexcept nogil:
    operation.descriptions = <char *>malloc(operation.notices.length)
    if operation.descriptions == NULL:
        return OUT_OF_MEMORY
    return _begin(wires, operation, SHARING_FORM, _errand(
        wires, TNT_BROADCAST, operation.transfer.root, operation.description.words,
        operation.descriptions, operation.notices.length,
    ))


cdef Status _move_with_form(Wires *wires, Operation *operation) noexcept nogil:
    if not operation.learns_form:
        return _move(wires, operation, &operation.transfer)
    operation.received = tnt_allocate_result(operation.notices.detail)
    if operation.received == NULL:
        return OUT_OF_MEMORY
    cdef tnt_transfer *errand = _errand(
        wires, operation.transfer.collective, operation.transfer.root, NULL, operation.received,
        operation.notices.detail,
    )
    errand.is_borrowed = False
    if errand.collective == TNT_SCATTER:
        errand.parts, errand.longest = tnt_new_parts(wires.size, 0), operation.notices.extra
        if errand.parts == NULL:
            return OUT_OF_MEMORY
        errand.parts[wires.rank] = errand.layout
    return _move(wires, operation, errand)


cdef Status _measure(Wires *wires, Operation *operation) noexcept nogil:
    """Tell all ranks each leaf's rows, and how many its `out` demands in all."""
    cdef size_t leaf, count = operation.transfer.layout.count
    cdef tnt_extent *extent
    operation.notices = <tnt_notice *>malloc(wires.size * count * sizeof(tnt_notice))
    if operation.notices == NULL:
        return OUT_OF_MEMORY
    for leaf in range(count):
        extent = &operation.extents[leaf]
        operation.notices[wires.rank * count + leaf] = tnt_notice(
            extent.rows, extent.room if extent.fixed else -1,
            operation.transfer.layout.spans[leaf].on_gpu,
        )
    return _gather_notices(wires, operation, MEASURING, operation.notices, count)


cdef Status _make_room(
    Wires *wires, Operation *operation, size_t leaf, int64_t rows
) noexcept nogil:
    cdef tnt_extent *extent = &operation.extents[leaf]
    cdef tnt_span *span = &operation.transfer.layout.spans[leaf]
    if extent.room == rows:
        return PENDING
    if extent.allocated:
        free(span.output)
    extent.room, extent.allocated = rows, True
    if span.on_gpu:
        span.output = allocate_on_device(&wires.device, rows * extent.row_bytes)
    else:
        span.output = tnt_allocate_result(rows * extent.row_bytes)
    if span.output == NULL:
        return GPU_FAILED if span.on_gpu else OUT_OF_MEMORY
    return PENDING


cdef Status _move_uneven(Wires *wires, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef size_t leaf, count = transfer.layout.count
    cdef int64_t total, demanded
    cdef Status status
    cdef int rank
    for leaf in range(count):
        total = tnt_total_length(operation.notices + leaf, count, wires.size)
        for rank in range(wires.size):
            demanded = operation.notices[rank * count + leaf].detail
            if demanded >= 0 and demanded != total:
                return _disagree(wires, operation, WRONG_ROOM)
    for leaf in range(count if tnt_has_result(transfer, wires.rank) else 0):
        total = tnt_total_length(operation.notices + leaf, count, wires.size)
        if (status := _make_room(wires, operation, leaf, total)) != PENDING:
            return status
    if not tnt_join_parts(transfer, operation.extents, operation.notices, wires.size):
        return OUT_OF_MEMORY
    return _move(wires, operation, transfer)


cdef Status _count_rows(Wires *wires, Operation *operation) noexcept nogil:
    """Fill in an alltoall's notices. The extra says whether the writer's outputs are given."""
    cdef int rank, size = wires.size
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
            notices[size + rank] = tnt_notice(notices[wires.rank].length, most, False)
        return _exchange(wires, operation)

    cdef tnt_transfer *errand = _errand(
        wires, TNT_ALLTOALL, 0, notices, notices + size, size * sizeof(tnt_notice)
    )
    if not tnt_exchange_parts(errand, &extent, NULL, wires.rank, size):
        return OUT_OF_MEMORY
    return _begin(wires, operation, MEASURING, errand)


cdef Status _exchange(Wires *wires, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef const tnt_notice *incoming = operation.notices + wires.size
    cdef int64_t total = tnt_total_length(incoming, 1, wires.size)
    cdef Status status
    cdef size_t leaf
    cdef int rank
    for rank in range(wires.size):
        if incoming[rank].extra:
            return _disagree(wires, operation, WRONG_ROOM)
    for leaf in range(transfer.layout.count):
        if (status := _make_room(wires, operation, leaf, total)) != PENDING:
            return status
    if not tnt_exchange_parts(
        transfer, operation.extents, operation.notices, wires.rank, wires.size
    ):
        return OUT_OF_MEMORY
    return _move(wires, operation, transfer)


cdef inline bint _moves_as_agreed(const Operation *operation) noexcept nogil:
    """Whether its data may travel with the header."""
    return not operation.header.flags and operation.transfer.collective != TNT_ALLTOALL


cdef Status _agree(Wires *wires, Operation *operation) noexcept nogil:
    cdef tnt_transfer *own = &operation.transfer
    cdef const tnt_transfer *transfer = own if _moves_as_agreed(operation) else &nothing
    operation.phase = AGREEING
    if tnt_cuts(own.collective) and own.collective != TNT_ALLTOALL:
        if not tnt_cut_parts(own, operation.extents, wires.rank, wires.size):
            return OUT_OF_MEMORY
    if wires.shared.segment != NULL:
        wires.mover = BY_SHARED
        tnt_shared_begin(
            &wires.shared, transfer if operation.route.shared else &nothing, &operation.header
        )
    else:
        wires.mover = BY_AGREEMENT
        begin_agreement(
            &wires.agreement, &wires.hierarchy.hosts, &operation.header, transfer,
            operation.route.may_ride,
        )
    return PENDING


cdef Status _after_agreement(Wires *wires, Operation *operation) noexcept nogil:
    if _moves_as_agreed(operation) and (
        operation.route.shared or (wires.mover == BY_AGREEMENT and wires.agreement.rider != NULL)
    ):
        return SUCCEEDED
    if operation.header.flags & TNT_MISMATCH:
        return _disagree(wires, operation, MISMATCHED)
    if operation.header.flags & TNT_NEEDS_FORM:
        return _size_form(wires, operation)
    if operation.transfer.collective == TNT_ALLTOALL:
        return _count_rows(wires, operation)
    if operation.header.flags & TNT_UNEVEN and tnt_gathers(operation.transfer.collective):
        return _measure(wires, operation)
    return _move(wires, operation, &operation.transfer)


cdef Status _next_phase(Wires *wires, Operation *operation) noexcept nogil:
    if operation.phase == AGREEING:
        return _after_agreement(wires, operation)
    if operation.phase == LOCATING:
        return _size_reports(wires, operation)
    if operation.phase == SIZING_REPORTS:
        return _report(wires, operation)
    if operation.phase == REPORTING:
        return wires.verdict
    if operation.phase == SIZING_FORM:
        return _share_form(wires, operation)
    if operation.phase == SHARING_FORM:
        return _move_with_form(wires, operation)
    if operation.phase == MEASURING and operation.transfer.collective == TNT_ALLTOALL:
        return _exchange(wires, operation)
    if operation.phase == MEASURING:
        return _move_uneven(wires, operation)
    if operation.phase == HELPING_DEVICE:
        operation.phase, wires.mover = ON_DEVICE, BY_DEVICE
        return PENDING
    if operation.phase == ON_DEVICE and wires.device.for_host != NULL:
        return _begin(wires, operation, HELPING_DEVICE, wires.device.for_host)
    return SUCCEEDED if operation.visit.refusal.obstacle == NO_OBSTACLE else NO_NCCL


cdef tnt_progress advance_operation(
    Wires *wires, Operation *operation, Status *outcome
) noexcept nogil:
    """Do a bounded amount of work. `outcome` is set when the result is TNT_DONE."""
    cdef tnt_progress progress
    cdef bint is_out_of_memory = False
    if operation.phase == NEW and _agree(wires, operation) != PENDING:
        outcome[0] = OUT_OF_MEMORY
        return TNT_DONE
    if wires.mover == BY_SHARED:
        progress = tnt_shared_advance(&wires.shared)
    elif wires.mover == BY_AGREEMENT:
        progress = advance_agreement(&wires.agreement, &wires.hierarchy.hosts)
    elif wires.mover == BY_SCHEDULE:
        progress = advance_run(&wires.run, &wires.link)
    elif wires.mover == BY_HIERARCHY:
        progress = advance_hierarchy(&wires.hierarchy, &is_out_of_memory)
    elif wires.mover == BY_LIBRARY:
        progress = advance_library(&wires.library, &wires.link)
    elif wires.mover == BY_DEVICE:
        progress = advance_device(&wires.device)
    elif tnt_load(&operation.wants_location) and tnt_now() < wires.locate_by:
        progress = TNT_WAITING
    else:
        progress = TNT_DONE
    if is_out_of_memory:
        outcome[0] = OUT_OF_MEMORY
    elif progress == TNT_FAILED:
        wires.link.error = wires.link.error or wires.hierarchy.hosts.rail.error
        outcome[0] = GPU_FAILED if wires.mover == BY_DEVICE else MPI_FAILED
    elif progress == TNT_DONE:
        outcome[0] = _next_phase(wires, operation)
    else:
        return progress
    return TNT_MOVED if outcome[0] == PENDING else TNT_DONE


cdef void release_operation(Operation *operation) noexcept nogil:
    """Free what the operation allocated and nobody adopted."""
    cdef size_t leaf
    cdef const tnt_span *span
    if operation.visit.event != NULL:
        end_visit(&operation.visit)
    if not (operation.notices or operation.extents or operation.received or operation.report_sizes):
        return
    if is_left_on_gpu(operation):
        return
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        span = &operation.transfer.layout.spans[leaf]
        if operation.extents[leaf].allocated and span.on_gpu:
            drop_result(operation.visit.gpu, span.output)
        elif operation.extents[leaf].allocated:
            free(span.output)
    free(operation.notices)
    free(operation.report_sizes)
    free(operation.transfer.parts)
    free(operation.descriptions)
    free(operation.received)


cdef void _abandon_results(Link *link, Operation *operation) noexcept nogil:
    """MPI may be passing on data that lies in the engine's own results."""
    cdef size_t leaf
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        if operation.extents[leaf].allocated and not operation.transfer.layout.spans[leaf].on_gpu:
            operation.extents[leaf].allocated = False
            abandon_memory(link, operation.transfer.layout.spans[leaf].output)
    abandon_memory(link, operation.received)
    operation.received = NULL


cdef void abandon_wires(Wires *wires, Operation *head) noexcept nogil:
    """Leave what MPI may still use, or deliver, to the lease of a group that ends."""
    cdef Hosts *hosts = &wires.hierarchy.hosts
    cdef int peer
    if wires.shared.segment == NULL and hosts.shared.rank == 0:
        abandon_agreement(&wires.agreement, &hosts.rail)
    # No peer sends a collective's data before this rank has taken part in its agreement.
    if head == NULL or head.phase == NEW or head.route.shared:
        return
    for peer in range(wires.size):
        expect_strays(&wires.link, peer, 0, LANES)
    abandon_run(&wires.run, &wires.link)
    abandon_hierarchy(&wires.hierarchy)
    if head.route.by_library:
        abandon_library(&wires.library, &wires.link)
    _abandon_results(&wires.link, head)


cdef void release_wires(Wires *wires) noexcept nogil:
    free(wires.agreement.own)
    free(wires.report)
    free(wires.errand.parts)
    free(wires.run.memory)
    free_hierarchy(&wires.hierarchy)
    free_device(&wires.device)
