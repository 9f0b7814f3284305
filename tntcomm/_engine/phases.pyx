"""One collective from start to end, as a state machine that needs no Python.

Usually the agreement finds nothing amiss, and has moved the data or is followed by it. A flag in
the merged header adds phases, the same ones on every rank:

    AGREEING -+-------------------------------------+-> MOVING
              +- needs form: SIZING_FORM, SHARING_FORM, unless it came with the header;
              |              with leaves on a GPU, also SHARING_SPANS and AWAITING_GPU
              +- uneven:     MEASURING, twice in an alltoall with `out`
              +- large int:  CHECKING_INTEGERS
              '- mismatch:   LOCATING, SIZING_REPORTS, REPORTING, and no data moves

If any rank has a leaf on a GPU, ON_DEVICE takes the place of MOVING. It turns to HELPING_DEVICE
for each transfer that `_cuda` needs from the host.
"""

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset, strlen

from tntcomm._cuda.device cimport (
    advance_device, allocate_on_device, ask_for_gpu, begin_on_device, free_device, place_received,
)
from tntcomm._cuda.stream_sync cimport is_refused
from tntcomm._engine.agreement cimport (
    BETWEEN_HOSTS, FROM_LEADER, NOTE_BYTES, PIGGYBACK_BYTES, SURPLUS_BYTES, TO_LEADER, Agreement,
    Leg, Packet,
)
from tntcomm._engine.operation cimport (
    AGREEING, AWAITING_GPU, CHECKING_INTEGERS, HELPING_DEVICE, LOCATING, MEASURING, MOVING, NEW,
    ON_DEVICE, REPORTING, SHARING_FORM, SHARING_SPANS, SIZING_FORM, SIZING_REPORTS, FormSize, Phase,
    ReportSize, form_of_rows, result_rows, set_order,
)
from tntcomm._engine.paths cimport (
    BY_AGREEMENT, BY_ANY_WAITER, BY_CALLER, BY_DEVICE, BY_HIERARCHY, BY_OFFLOAD, BY_SCHEDULE,
    BY_SHARED, Note,
)
from tntcomm._engine.status cimport (
    GPU_FAILED, MISMATCHED, OUT_OF_MEMORY, OVERFLOWED, PENDING, REFUSED_ON_GPU, SUCCEEDED,
    TRANSPORT_FAILED, WRONG_LENGTH,
)
from tntcomm._transport.executor cimport (
    RECEIVE, REDUCE, SEND, Round, Route, Step, abandon_run, advance_run, begin_run, choose_program,
    reduce_step,
)
from tntcomm._transport.hierarchical cimport (
    Hosts, abandon_hierarchy, advance_hierarchy, begin_hierarchy, free_hierarchy,
)
from tntcomm._transport.leases cimport AGREEMENT_LANE, LANES
from tntcomm._transport.link cimport (
    Link, LinkRequest, abandon_memory, abandon_request, expect_unmatched, has_ended, start_receive,
    start_send,
)

include "agreement.pxi"
include "forms.pxi"
include "metadata.pxi"
include "paths.pxi"
include "piggyback.pxi"

cdef tnt_transfer nothing
nothing.collective = TNT_BARRIER


cdef Status _agree(Paths *paths, Operation *operation) noexcept nogil:
    """Unless there is a flag, the data may travel with the header."""
    cdef tnt_transfer *own = &operation.transfer
    cdef const tnt_collective_traits *traits = tnt_traits(own.collective)
    cdef bint has_flags = operation.header.flags
    operation.phase = AGREEING
    if traits.cuts and not traits.exchanges:
        if not tnt_cut_parts(own, operation.extents, operation.splits, paths.rank, paths.size):
            return OUT_OF_MEMORY
    elif traits.exchanges and not has_flags and guess_rows(paths, operation) != PENDING:
        return OUT_OF_MEMORY
    if paths.shared.segment == NULL:
        paths.active = BY_AGREEMENT
        begin_agreement(&paths.agreement, &paths.hierarchy.hosts, operation)
        return PENDING
    paths.active = BY_SHARED
    tnt_shared_begin(
        &paths.shared, own if operation.route.shared and not has_flags else &nothing,
        &operation.header,
    )
    if traits.from_root and operation.has_input and operation.route.shared:
        attach_note(paths, operation)
    return PENDING


cdef Status _after_agreement(Paths *paths, Operation *operation) noexcept nogil:
    if not operation.header.flags and (
        operation.route.shared
        or (paths.active == BY_AGREEMENT and unload_payload(&paths.agreement, operation))
    ):
        return SUCCEEDED
    if operation.header.flags & TNT_MISMATCH:
        return disagree(paths, operation, MISMATCHED)
    if operation.header.flags & TNT_MIXED_ORDERS:
        set_order(operation, TNT_ROWS_FIRST)
    if operation.header.flags & TNT_NEEDS_FORM:
        return learn_form(paths, operation)
    if tnt_traits(operation.transfer.collective).exchanges:
        return count_rows(paths, operation)
    if operation.header.flags & TNT_UNEVEN and tnt_traits(operation.transfer.collective).gathers:
        return measure(paths, operation, -1)
    if operation.header.flags & TNT_LARGE_INTEGER:
        return gather_integers(paths, operation)
    return begin_moving(paths, operation, &operation.transfer)


cdef Status _next_phase(Paths *paths, Operation *operation) noexcept nogil:
    if operation.phase == AGREEING:
        return _after_agreement(paths, operation)
    if operation.phase == LOCATING:
        return size_reports(paths, operation)
    if operation.phase == SIZING_REPORTS:
        return gather_reports(paths, operation)
    if operation.phase == REPORTING:
        return paths.verdict
    if operation.phase == SIZING_FORM:
        return share_form(paths, operation)
    if operation.phase == SHARING_FORM:
        return move_with_form(paths, operation)
    if operation.phase == SHARING_SPANS or operation.phase == AWAITING_GPU:
        return move_with_spans(paths, operation)
    if operation.phase == MEASURING and operation.peer_rows != NULL:
        return exchange(paths, operation)
    if operation.phase == MEASURING:
        return move_uneven(paths, operation)
    if operation.phase == CHECKING_INTEGERS:
        return move_if_integers_fit(paths, operation)
    if operation.phase == HELPING_DEVICE:
        operation.phase, paths.active = ON_DEVICE, BY_DEVICE
        return PENDING
    if operation.phase == ON_DEVICE and paths.device.for_host != NULL:
        return begin_phase(paths, operation, HELPING_DEVICE, paths.device.for_host)
    return REFUSED_ON_GPU if is_refused(&operation.sync) else SUCCEEDED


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
    elif paths.active == BY_ANY_WAITER:
        progress = TNT_WAITING if tnt_load(&paths.devices.is_wanted) else TNT_DONE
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
