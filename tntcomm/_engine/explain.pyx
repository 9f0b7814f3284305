"""Puts into words why an operation stalls, or did not succeed."""

from tntcomm._arrays.nest cimport as_bytes
from tntcomm._cuda.device cimport explain_devices, has_unfinished_work
from tntcomm._cuda.stream_sync cimport LACKS_NCCL, PLACED_APART, SHARES_GPU, NcclCheck
from tntcomm._engine.detector cimport Detector, Diagnosis
from tntcomm._engine.matching cimport ANY_SOURCE, has_left, is_held, sent_words
from tntcomm._engine.operation cimport ReportSize, result_rows
from tntcomm._engine.status cimport (
    DIED, GPU_FAILED, INTERRUPTED, MISMATCHED, OUT_OF_MEMORY, OVERFLOWED, PEER_LOST, RAISED,
    REFUSED_ON_GPU, SHRUNK, TIMED_OUT, TRANSPORT_FAILED, WRONG_LENGTH, WRONG_THREAD,
)
from tntcomm._engine.work_queue cimport is_warning_due
from tntcomm._native cimport *
from tntcomm._transport.link cimport Link

import logging

from tntcomm._arrays.description import read_call
from tntcomm._diagnostics import wording
from tntcomm._errors import (
    CUDA_EXTRA, CommError, CommTimeoutError, MismatchError, PeerLostError, with_ranks,
)

cdef object log = logging.getLogger("tntcomm")
cdef dict DEPARTURES = {
    TIMED_OUT: ", on a timeout,",
    RAISED: ", on an uncaught exception,",
    INTERRUPTED: ", on an interrupt,",
    TRANSPORT_FAILED: ", on an error of {},",
    GPU_FAILED: ", on an error of its GPU,",
    OUT_OF_MEMORY: ", out of memory,",
    WRONG_THREAD: ", on a call from a thread that may not use {},",
}


cdef list _reports(const Operation *operation):
    cdef const char *text = operation.descriptions
    cdef ReportSize sized
    by_signature = {}
    for rank in range(operation.size):
        sized = operation.report_sizes[rank]
        if sized.bytes:
            location, _, name = text[sized.description_bytes:sized.bytes].partition(b"\0")
            by_signature[sized.signature] = wording.Report(
                text[:sized.description_bytes], name[1:].decode() if name else None,
                location.decode(), [],
            )
            text += sized.bytes
        by_signature[sized.signature].ranks.append(rank)
    return list(by_signature.values())


cdef str _format_callers(const Operation *operation):
    return wording.format_callers(
        {rank: report.location for report in _reports(operation) for rank in report.ranks}
    )


cdef str _format_obstacle(NcclCheck nccl_check):
    both = f"ranks {nccl_check.rank} and {nccl_check.other}"
    if nccl_check.obstacle == PLACED_APART:
        return "the ranks do not all have the same leaves on a GPU"
    if nccl_check.obstacle == LACKS_NCCL:
        return f"rank {nccl_check.rank} cannot load NCCL ({CUDA_EXTRA})"
    if nccl_check.obstacle == SHARES_GPU:
        return f"{both} share a GPU, and NCCL needs one for each (see tntcomm.init)"
    return f"{both} have different versions of NCCL"


cdef str _format_number(const WorkQueue *queue, str name, int64_t sequence):
    return name if queue.detector.is_setup else f"collective {sequence} of {name}"


cdef str format_place(const WorkQueue *queue, str name, const Operation *operation):
    return _format_number(queue, name, operation.sequence)


cdef str _format_members(const WorkQueue *queue, list members, int unnamed):
    in_job = [queue.paths.link.peers[member].rank for member in members]
    if queue.detector.is_setup or in_job == members:
        named = wording.format_ranks(in_job)
    else:
        named = f"{wording.format_ranks(members)} ({wording.format_ranks(in_job)} of the job)"
    return f"{named} and {unnamed} more" if unnamed else named


cdef list _suspected(const WorkQueue *queue):
    return [rank for rank in range(queue.paths.size) if queue.detector.diagnosis.suspected[rank]]


cdef str _format_lateness(const WorkQueue *queue):
    cdef const Diagnosis *diagnosis = &queue.detector.diagnosis
    suspected, seconds = _suspected(queue), f"{diagnosis.waited / 1e9:g} s"
    if suspected:
        who = _format_members(queue, suspected, diagnosis.unnamed)
        if diagnosis.has_agreed:
            return f"{who} arrived, but then took no part for {seconds}"
        return f"{who} did not arrive within {seconds}"
    if has_unfinished_work(&queue.paths.devices):
        return f"the GPU's work, which waits for every rank's stream, did not end within {seconds}"
    return f"every rank arrived, but no data moved for {seconds}"


cdef str _format_call(const WorkQueue *queue):
    if queue.detector.is_setup:
        return "the opening"
    return wording.format_call(read_call(queue.detector.diagnosis.call))


cdef int warn_of_stall(WorkQueue *queue, str name) except -1:
    cdef Detector *detector = &queue.detector
    if not is_warning_due(queue):
        return 0
    tnt_store(&detector.warning_is_due, False)
    waiting = sorted(set(range(queue.paths.size)).difference(_suspected(queue)))
    log.warning(
        "tntcomm: %s at %s. Waiting in %s%s: %s. %s", _format_lateness(queue),
        _format_number(queue, name, detector.diagnosis.sequence), _format_call(queue),
        wording.source_line(), _format_members(queue, waiting, 0),
        wording.format_deadline(detector.timeout / 1e9),
    )
    return 0


cdef object explain_uneven(const Operation *operation, str place):
    """For WRONG_LENGTH where a compiler has fixed the result's length on some rank."""
    return MismatchError(wording.uneven_under_xla(place) + _format_callers(operation))


cdef object _explain_length(const WorkQueue *queue, const Operation *operation, place, Nest value):
    cdef size_t leaf = 0, count = operation.transfer.layout.count, size = operation.size, peer
    if operation.leaf_rows == NULL:
        return explain_uneven(operation, place)
    for leaf in range(count):
        needed = [result_rows(operation, leaf, peer) for peer in range(size)]
        given = [operation.leaf_rows[peer * count + leaf].out_rows for peer in range(size)]
        if wrong := [rank for rank, rows in enumerate(given) if rows not in (-1, needed[rank])]:
            break
    name = "out" if value is None else "out" + value.name_of(value.leaves[leaf]).removeprefix("x")
    if operation.rank in wrong:
        own, total = given[operation.rank], needed[operation.rank]
        return ValueError(f"{name} has length {own} on the axis, but the result has {total}")
    total = needed[wrong[0]]
    wrong = [rank for rank in wrong if needed[rank] == total]
    error = MismatchError(
        f"{wording.format_ranks(wrong)} refused {place}: there {name} does not have the result's "
        f"length, {total}. No output was touched.{_format_callers(operation)}"
    )
    return _about(error, queue, wrong)


cdef object _explain_overflow(const Operation *operation, str place, Nest value):
    cdef size_t leaf = 0
    while operation.transfer.layout.spans[leaf].integer != TNT_OVERFLOWED:
        leaf += 1
    name = "x" if value is None else value.name_of(value.leaves[leaf])
    return OverflowError(wording.overflow(name, read_call(operation.call).op, place))


cdef str _transport_name(const WorkQueue *queue):
    return "" if queue.paths.link.transport == NULL else queue.paths.link.transport.name.decode()


cdef str _format_cause(const WorkQueue *queue, int status):
    if status == OUT_OF_MEMORY:
        return "this rank ran out of memory"
    if status == TRANSPORT_FAILED:
        return f"{_transport_name(queue)} returned error code {queue.paths.link.error}"
    if status == WRONG_THREAD:
        return (
            f"{_transport_name(queue)} was started at thread level single or funneled, but a "
            "thread other than the main one needed it"
        )
    if status == GPU_FAILED:
        return explain_devices(&queue.paths.devices)
    if status == RAISED:
        return "this rank is ending on an uncaught exception"
    return "an interrupt ended a call" if status == INTERRUPTED else "the group was closed"


cdef object _about(error, const WorkQueue *queue, list members):
    cdef const Link *link = &queue.paths.link
    return with_ranks(error, [link.peers[member].rank for member in members if member != link.rank])


cdef int peers_departure(const WorkQueue *queue) noexcept:
    """Return why the peer left whose loss has failed the queue, as a Status; or else 0."""
    return queue.detector.diagnosis.cause if queue.failure == PEER_LOST else 0


cdef object explain_failure(
    const WorkQueue *queue, const Operation *operation, str name, Nest value, const P2pOp *p2p
):
    """`value` is None for a lone array or a framework's op. `p2p` is NULL for a collective."""
    cdef const Diagnosis *diagnosis = &queue.detector.diagnosis
    cdef int status = operation.status
    place = format_place(queue, name, operation) if p2p == NULL else _format_p2p(name, p2p)
    if status == WRONG_LENGTH:
        return _explain_length(queue, operation, place, value)
    if status == OVERFLOWED:
        return _explain_overflow(operation, place, value)
    if status == MISMATCHED and p2p != NULL:
        return ValueError(format_other_form(p2p))
    if status == MISMATCHED:
        reports = _reports(operation)
        others = [report.ranks for report in reports if operation.rank not in report.ranks]
        return _about(MismatchError(wording.mismatch(place, reports)), queue, sum(others, []))
    if status == REFUSED_ON_GPU:
        return ValueError(
            f'algorithm="nccl" cannot run {place}: {_format_obstacle(operation.sync.refusal)}. '
            'No output was touched; use "auto".'
        )
    ending = "" if queue.detector.is_setup else " The group refuses further calls."
    if status == SHRUNK:
        return PeerLostError(f"this rank has shrunk the group, so {place} failed.")
    if status != PEER_LOST and status != TIMED_OUT:
        return CommError(f"{_format_cause(queue, status)}, so {place} failed.{ending}")
    if p2p != NULL and not diagnosis.sequence:
        place += wording.source_line()
    elif diagnosis.sequence == <int64_t>operation.sequence:
        ending = f" This rank waited in {_format_call(queue)}{wording.source_line()}.{ending}"
    elif diagnosis.sequence:  # this is a later call
        place = _format_number(queue, name, diagnosis.sequence)
    suspected = _suspected(queue)
    who = _format_members(queue, suspected, diagnosis.unnamed)
    if status == TIMED_OUT:
        if p2p != NULL and not diagnosis.sequence:
            ending += _format_why_it_waits(queue, p2p) or (
                " Check that the tags match, and that two ranks do not both send first."
            )
        error = CommTimeoutError(
            f"{_format_lateness(queue)}, so {place} failed.{ending} "
            "To wait longer, set TNTCOMM_TIMEOUT or the group's timeout."
        )
    elif diagnosis.cause == SHRUNK:
        why = f", having given up on {who}," if suspected else ""
        error = PeerLostError(
            f"a member has begun to shrink the group{why} before {place}.{ending}"
        )
    elif diagnosis.cause == DIED:
        error = PeerLostError(
            f"{who} died, or ended without leaving the job, before {place}.{ending}"
        )
    else:
        why = DEPARTURES.get(diagnosis.cause, "").format(_transport_name(queue))
        error = PeerLostError(f"{who} exited or left the group{why} before {place}.{ending}")
    return _about(error, queue, suspected)


cdef str _format_p2p(str group, const P2pOp *p2p):
    if p2p.peer == ANY_SOURCE:
        return f"recv_any(tag={p2p.tag}) of {group}"
    call = "send(dest" if p2p.sends else "recv(source"
    return f"{call}={p2p.peer}, tag={p2p.tag}) of {group}"


cdef str _format_why_it_waits(const WorkQueue *queue, const P2pOp *p2p):
    """Return a sentence to append, or "" if no reason is known."""
    others = range(queue.paths.size if p2p.peer == ANY_SOURCE and not queue.has_ended else 0)
    if left := [rank for rank in others if has_left(&queue.matcher, rank)]:
        return f" It may be waiting for {_format_members(queue, left, 0)}, which left the group."
    if not is_held(p2p):
        return ""
    return (
        f" The send waits because {_format_members(queue, [p2p.peer], 0)} has yet to receive "
        f"{queue.matcher.allowance / 2**20:.3g} MiB of this rank's small messages, which is the "
        "limit. Receive them sooner, or send fewer ahead."
    )


cdef int warn_of_p2p(WorkQueue *queue, str group, P2pOp *p2p) except -1:
    if p2p.next_warning and tnt_load_long(&p2p.stalled_for) > p2p.next_warning:
        log.warning(
            "tntcomm: %s has waited %g s in %s%s.%s %s",
            _format_members(queue, [queue.paths.rank], 0), p2p.next_warning / 1e9,
            _format_p2p(group, p2p), wording.source_line(), _format_why_it_waits(queue, p2p),
            wording.format_deadline(queue.detector.timeout / 1e9),
        )
        p2p.next_warning *= 2
    return 0


cdef str format_other_form(const P2pOp *p2p):
    cdef size_t length
    cdef const char *sent = sent_words(p2p, &length)
    return wording.different_message(as_bytes(p2p.operation.description), sent[:length], p2p.peer)
