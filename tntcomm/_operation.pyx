"""One collective from start to end, as a state machine that needs no Python.

Usually the agreement finds nothing amiss, and has moved the data or is followed by it. A flag in
the merged header adds phases, the same ones on every rank:

    AGREEING -+-------------------------------------+-> MOVING
              +- needs form: SIZING_FORM, SHARING_FORM
              +- uneven:     MEASURING
              '- mismatch:   SIZING_REPORTS, REPORTING, and no data moves

If any rank has a leaf on a GPU, ON_DEVICE takes the place of MOVING. It turns to HELPING_DEVICE for
each transfer that `_cuda` needs from the host.
"""

from libc.stdlib cimport free, malloc

from tntcomm._agreement cimport advance_agreement, begin_agreement
from tntcomm._cuda.device cimport advance_device, allocate_on_device, begin_on_device
from tntcomm._cuda.visit cimport NO_OBSTACLE, drop_result, end_visit
from tntcomm._interpreter cimport advance_run, begin_run, choose_program
from tntcomm._memory cimport allocate_result
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_BARRIER, TNT_BROADCAST, TNT_DONE, TNT_FAILED, TNT_MISMATCH,
    TNT_MOVED, TNT_NEEDS_FORM, TNT_NEEDS_NCCL, TNT_ON_GPU, TNT_UNEVEN, tnt_append_span,
    tnt_collective, tnt_longest, tnt_mix_words, tnt_new_parts, tnt_shared_advance,
    tnt_shared_begin,
)

cdef tnt_transfer nothing
nothing.collective = TNT_BARRIER


cdef Status _begin(
    Wires *wires, Operation *operation, Phase phase, const tnt_transfer *transfer
) noexcept nogil:
    # A route has schedules for its own collective alone.
    cdef bint reporting = phase == SIZING_REPORTS or phase == REPORTING or (
        transfer == &wires.device.joining.gathering
    )
    cdef const Route *route = wires.report_route if reporting else operation.route
    operation.phase = phase
    if route.shared:
        wires.mover = BY_SHARED
        tnt_shared_begin(&wires.shared, transfer, NULL)
        return PENDING
    wires.mover = BY_SCHEDULE
    if not begin_run(
        &wires.run, choose_program(route, tnt_longest(transfer, wires.size)), transfer, wires.size
    ):
        return OUT_OF_MEMORY
    return PENDING


cdef bint _are_placed_alike(const Wires *wires, const Operation *operation) noexcept nogil:
    cdef size_t index, count = operation.transfer.layout.count
    if operation.visit.gpu == NULL:
        return False
    if operation.phase != MEASURING:
        return not operation.header.flags & TNT_UNEVEN
    for index in range(count, wires.size * count):
        if operation.notices[index].on_gpu != operation.notices[index - count].on_gpu:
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
    wires.errand.parts = NULL
    wires.errand.layout = tnt_layout(&wires.errand_span, 0, 0, 0)
    cdef tnt_span *span = tnt_append_span(&wires.errand.layout, length, 1)
    span.input = <const char *>source
    span.output = <char *>target
    return &wires.errand


cdef Notice *_own_notices(Wires *wires, Operation *operation, size_t count) noexcept nogil:
    """Make room for `count` notices from each rank."""
    operation.notices = <Notice *>malloc(wires.size * count * sizeof(Notice))
    return operation.notices + wires.rank * count if operation.notices != NULL else NULL


cdef Status _gather_notices(
    Wires *wires, Operation *operation, Phase phase, size_t count
) noexcept nogil:
    cdef Notice *own = operation.notices + wires.rank * count
    return _begin(wires, operation, phase, _errand(
        wires, TNT_ALLGATHER, 0, own, operation.notices, count * sizeof(Notice)
    ))


cdef bint _lay_out_parts(
    Wires *wires, Operation *operation, tnt_transfer *transfer, const tnt_extent *extents
) noexcept nogil:
    """Give each rank the lengths in its notices, one after another in each output."""
    cdef size_t count = transfer.layout.count
    cdef tnt_layout *parts = tnt_new_parts(wires.size, count)
    cdef tnt_span *span
    cdef char *output
    cdef size_t leaf, row_bytes
    cdef int rank
    if parts == NULL:
        return False
    transfer.parts = operation.parts = parts
    for leaf in range(count):
        output = transfer.layout.spans[leaf].output
        row_bytes = extents[leaf].row_bytes if extents != NULL else 1
        for rank in range(wires.size):
            span = tnt_append_span(
                &parts[rank], operation.notices[rank * count + leaf].length * row_bytes, 1
            )
            span.input = transfer.layout.spans[leaf].input
            span.on_gpu = transfer.layout.spans[leaf].on_gpu
            span.output = output
            output += span.bytes
    return True


cdef inline size_t _description_bytes(const Operation *operation) noexcept nogil:
    return operation.description.count * sizeof(uint64_t)


cdef Status _size_reports(Wires *wires, Operation *operation) noexcept nogil:
    cdef Notice *own = _own_notices(wires, operation, 1)
    if own == NULL:
        return OUT_OF_MEMORY
    own.on_gpu = False
    own.length = _description_bytes(operation)
    own.detail = tnt_mix_words(0, operation.description.words, operation.description.count)
    return _gather_notices(wires, operation, SIZING_REPORTS, 1)


cdef Status _report(Wires *wires, Operation *operation) noexcept nogil:
    """Gather the descriptions. Of ranks that passed the same, only the first sends its own."""
    cdef Notice *notices = operation.notices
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
        wires, TNT_ALLGATHER, 0, operation.description.words, operation.descriptions,
        notices[wires.rank].length,
    )
    if operation.descriptions == NULL or not _lay_out_parts(wires, operation, errand, NULL):
        return OUT_OF_MEMORY
    return _begin(wires, operation, REPORTING, errand)


cdef Status _size_form(Wires *wires, Operation *operation) noexcept nogil:
    cdef Notice *sizes = <Notice *>malloc(sizeof(Notice))
    if sizes == NULL:
        return OUT_OF_MEMORY
    operation.notices = sizes
    sizes[0] = Notice(_description_bytes(operation), operation.transfer.layout.bytes, False)
    return _begin(wires, operation, SIZING_FORM, _errand(
        wires, TNT_BROADCAST, operation.transfer.root, sizes, sizes, sizeof(Notice)
    ))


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
    operation.received = allocate_result(operation.notices.detail)
    if operation.received == NULL:
        return OUT_OF_MEMORY
    return _move(wires, operation, _errand(
        wires, TNT_BROADCAST, operation.transfer.root, NULL, operation.received,
        operation.notices.detail,
    ))


cdef Status _measure(Wires *wires, Operation *operation) noexcept nogil:
    """Tell all ranks each leaf's rows, and how many its `out` demands in all."""
    cdef size_t leaf, count = operation.transfer.layout.count
    cdef Notice *own = _own_notices(wires, operation, count)
    cdef tnt_extent *extent
    if own == NULL:
        return OUT_OF_MEMORY
    for leaf in range(count):
        extent = &operation.extents[leaf]
        own[leaf] = Notice(
            extent.rows, extent.room if extent.fixed else -1,
            operation.transfer.layout.spans[leaf].on_gpu,
        )
    return _gather_notices(wires, operation, MEASURING, count)


cdef int64_t _total_rows(
    const Wires *wires, const Operation *operation, size_t leaf
) noexcept nogil:
    cdef int64_t total = 0
    cdef int rank
    for rank in range(wires.size):
        total += operation.notices[rank * operation.transfer.layout.count + leaf].length
    return total


cdef Status _move_uneven(Wires *wires, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef size_t leaf, count = transfer.layout.count
    cdef int64_t total, demanded
    cdef tnt_extent *extent
    cdef tnt_span *span
    cdef int rank
    for leaf in range(count):
        total = _total_rows(wires, operation, leaf)
        for rank in range(wires.size):
            demanded = operation.notices[rank * count + leaf].detail
            if demanded >= 0 and demanded != total:
                return WRONG_ROOM
    for leaf in range(count):
        extent, span = &operation.extents[leaf], &transfer.layout.spans[leaf]
        total = _total_rows(wires, operation, leaf)
        if extent.room == total:
            continue
        if extent.allocated:
            free(span.output)
        extent.room, extent.allocated = total, True
        if span.on_gpu:
            span.output = allocate_on_device(&wires.device, total * extent.row_bytes)
        else:
            span.output = allocate_result(total * extent.row_bytes)
        if span.output == NULL:
            return GPU_FAILED if span.on_gpu else OUT_OF_MEMORY
    if not _lay_out_parts(wires, operation, transfer, operation.extents):
        return OUT_OF_MEMORY
    return _move(wires, operation, transfer)


cdef void _agree(Wires *wires, Operation *operation) noexcept nogil:
    cdef const tnt_transfer *transfer = &nothing if operation.header.flags else &operation.transfer
    operation.phase = AGREEING
    if wires.shared.segment != NULL:
        wires.mover = BY_SHARED
        tnt_shared_begin(
            &wires.shared, transfer if operation.route.shared else &nothing, &operation.header
        )
    else:
        wires.mover = BY_AGREEMENT
        begin_agreement(
            &wires.agreement, &operation.header, transfer, operation.route.may_ride, wires.rank
        )


cdef Status _after_agreement(Wires *wires, Operation *operation) noexcept nogil:
    if operation.header.flags & TNT_MISMATCH:
        return _size_reports(wires, operation)
    if operation.header.flags & TNT_NEEDS_FORM:
        return _size_form(wires, operation)
    if operation.header.flags & TNT_UNEVEN and operation.transfer.collective == TNT_ALLGATHER:
        return _measure(wires, operation)
    if operation.header.flags:
        return _move(wires, operation, &operation.transfer)
    if operation.route.shared or (wires.mover == BY_AGREEMENT and wires.agreement.rider != NULL):
        return SUCCEEDED
    return _begin(wires, operation, MOVING, &operation.transfer)


cdef Status _next_phase(Wires *wires, Operation *operation) noexcept nogil:
    if operation.phase == AGREEING:
        return _after_agreement(wires, operation)
    if operation.phase == SIZING_REPORTS:
        return _report(wires, operation)
    if operation.phase == REPORTING:
        return MISMATCHED
    if operation.phase == SIZING_FORM:
        return _share_form(wires, operation)
    if operation.phase == SHARING_FORM:
        return _move_with_form(wires, operation)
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
    if operation.phase == NEW:
        _agree(wires, operation)
    if wires.mover == BY_SHARED:
        progress = tnt_shared_advance(&wires.shared)
    elif wires.mover == BY_AGREEMENT:
        progress = advance_agreement(&wires.agreement, &wires.link)
    elif wires.mover == BY_SCHEDULE:
        progress = advance_run(&wires.run, &wires.link)
    else:
        progress = advance_device(&wires.device)
    if progress == TNT_FAILED:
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
    if (operation.notices == NULL and operation.extents == NULL) or is_abandoned(operation):
        return
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        span = &operation.transfer.layout.spans[leaf]
        if operation.extents[leaf].allocated and span.on_gpu:
            drop_result(operation.visit.gpu, span.output)
        elif operation.extents[leaf].allocated:
            free(span.output)
    free(operation.notices)
    free(operation.parts)
    free(operation.descriptions)
    free(operation.received)
