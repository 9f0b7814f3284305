"""One collective from start to end, as a state machine that needs no Python.

Usually the agreement finds nothing amiss, and has moved the data or is followed by it. A flag in
the merged header adds phases, the same ones on every rank:

    AGREEING -+-------------------------------------+-> MOVING
              +- needs form: SIZING_FORM, SHARING_FORM
              +- uneven:     MEASURING
              '- mismatch:   SIZING_REPORTS, REPORTING, and no data moves
"""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc
from posix.mman cimport MADV_HUGEPAGE, madvise
from posix.stdlib cimport posix_memalign
from posix.unistd cimport _SC_PAGESIZE, sysconf

from tntcomm._agreement cimport advance_agreement, begin_agreement
from tntcomm._interpreter cimport advance_run, begin_run
from tntcomm._native cimport (
    TNT_ALLGATHER, TNT_BARRIER, TNT_BROADCAST, TNT_DONE, TNT_FAILED, TNT_LINE, TNT_MISMATCH,
    TNT_MOVED, TNT_NEEDS_FORM, TNT_UNEVEN, tnt_append_span, tnt_collective, tnt_longest,
    tnt_mix_words, tnt_shared_advance, tnt_shared_begin,
)

cdef enum:
    HUGE_PAGE_BYTES = 4 * 1024 * 1024  # NumPy asks for huge pages from this size too

cdef tnt_transfer nothing
nothing.collective = TNT_BARRIER


cdef char *allocate_result(size_t length) noexcept nogil:
    """Aligned as TensorFlow requires of memory that it adopts."""
    cdef char *memory = NULL
    posix_memalign(<void **>&memory, TNT_LINE, max(length, 1u))
    cdef size_t to_page = -<uintptr_t>memory % <size_t>sysconf(_SC_PAGESIZE)
    if memory != NULL and length >= HUGE_PAGE_BYTES:
        madvise(memory + to_page, length - to_page, MADV_HUGEPAGE)
    return memory


cdef Status _begin(
    Wires *wires, Operation *operation, Phase phase, const tnt_transfer *transfer
) noexcept nogil:
    cdef bint reporting = phase == SIZING_REPORTS or phase == REPORTING
    cdef const Route *route = wires.report_route if reporting else operation.route
    cdef size_t longest = tnt_longest(transfer, wires.size)
    cdef int choice = 0
    operation.phase = phase
    if route.shared:
        wires.mover = BY_SHARED
        tnt_shared_begin(&wires.shared, transfer, NULL)
        return PENDING
    while longest > route.limits[choice]:
        choice += 1
    wires.mover = BY_SCHEDULE
    if not begin_run(&wires.run, route.programs[choice], transfer, wires.size):
        return OUT_OF_MEMORY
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
    cdef tnt_layout *parts = <tnt_layout *>calloc(
        wires.size, sizeof(tnt_layout) + count * sizeof(tnt_span)
    )
    cdef tnt_span *span
    cdef char *output
    cdef size_t leaf, row_bytes
    cdef int rank
    if parts == NULL:
        return False
    transfer.parts = operation.parts = parts
    for rank in range(wires.size):
        parts[rank].spans = <tnt_span *>(parts + wires.size) + rank * count
    for leaf in range(count):
        output = transfer.layout.spans[leaf].output
        row_bytes = extents[leaf].row_bytes if extents != NULL else 1
        for rank in range(wires.size):
            span = tnt_append_span(
                &parts[rank], operation.notices[rank * count + leaf].length * row_bytes, 1
            )
            span.input = transfer.layout.spans[leaf].input
            span.output = output
            output += span.bytes
    return True


cdef inline size_t _description_bytes(const Operation *operation) noexcept nogil:
    return operation.description.count * sizeof(uint64_t)


cdef Status _size_reports(Wires *wires, Operation *operation) noexcept nogil:
    cdef Notice *own = _own_notices(wires, operation, 1)
    if own == NULL:
        return OUT_OF_MEMORY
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
    sizes[0] = Notice(_description_bytes(operation), operation.transfer.layout.bytes)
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
        return _begin(wires, operation, MOVING, &operation.transfer)
    operation.received = allocate_result(operation.notices.detail)
    if operation.received == NULL:
        return OUT_OF_MEMORY
    return _begin(wires, operation, MOVING, _errand(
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
        own[leaf] = Notice(extent.rows, extent.room if extent.fixed else -1)
    return _gather_notices(wires, operation, MEASURING, count)


cdef Status _move_uneven(Wires *wires, Operation *operation) noexcept nogil:
    cdef tnt_transfer *transfer = &operation.transfer
    cdef size_t leaf, count = transfer.layout.count
    cdef int64_t total, demanded
    cdef tnt_extent *extent
    cdef int rank
    for leaf in range(count):
        total = 0
        for rank in range(wires.size):
            total += operation.notices[rank * count + leaf].length
        for rank in range(wires.size):
            demanded = operation.notices[rank * count + leaf].detail
            if demanded >= 0 and demanded != total:
                return WRONG_ROOM
        extent = &operation.extents[leaf]
        if extent.room != total:
            if extent.allocated:
                free(transfer.layout.spans[leaf].output)
            extent.room = total
            extent.allocated = True
            transfer.layout.spans[leaf].output = allocate_result(total * extent.row_bytes)
            if transfer.layout.spans[leaf].output == NULL:
                return OUT_OF_MEMORY
    if not _lay_out_parts(wires, operation, transfer, operation.extents):
        return OUT_OF_MEMORY
    return _begin(wires, operation, MOVING, transfer)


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
    if operation.header.flags & TNT_UNEVEN:
        return _measure(wires, operation)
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
    return SUCCEEDED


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
    else:
        progress = advance_run(&wires.run, &wires.link)
    if progress != TNT_DONE and progress != TNT_FAILED:
        return progress
    outcome[0] = MPI_FAILED if progress == TNT_FAILED else _next_phase(wires, operation)
    return TNT_MOVED if outcome[0] == PENDING else TNT_DONE


cdef void release_operation(Operation *operation) noexcept nogil:
    """Free what the operation allocated and nobody adopted."""
    cdef size_t leaf
    if (operation.notices == NULL and operation.extents == NULL) or is_abandoned(operation):
        return
    for leaf in range(operation.transfer.layout.count if operation.extents != NULL else 0):
        if operation.extents[leaf].allocated:
            free(operation.transfer.layout.spans[leaf].output)
    free(operation.notices)
    free(operation.parts)
    free(operation.descriptions)
    free(operation.received)
