"""Puts into words why an operation stalls, or did not succeed."""

from tntcomm._arrays.nest cimport as_bytes
from tntcomm._cuda.device cimport explain_device
from tntcomm._cuda.stream cimport Stream
from tntcomm._cuda.stream_sync cimport LACKS_NCCL, PLACED_APART, SHARES_GPU, Refusal
from tntcomm._engine.detector cimport Finding, Roll
from tntcomm._engine.matching cimport ANYONE
from tntcomm._engine.operation cimport (
    GPU_FAILED, INTERRUPTED, MISMATCHED, MPI_FAILED, NO_NCCL, OUT_OF_MEMORY, PEER_LOST, TIMED_OUT,
)
from tntcomm._native cimport tnt_load_long, tnt_notice
from tntcomm._transport.control cimport enclosed

import logging

from tntcomm._arrays.description import read_call
from tntcomm._diagnostics import wording
from tntcomm._errors import CUDA_EXTRA, CommError, CommTimeoutError, MismatchError, PeerLostError

cdef dict DEPARTURES = {
    TIMED_OUT: ", on a timeout,",
    INTERRUPTED: ", on an interrupt,",
    MPI_FAILED: ", on an error of MPI,",
    GPU_FAILED: ", on an error of its GPU,",
    OUT_OF_MEMORY: ", out of memory,",
}


cdef list _reports(const Operation *operation, int size):
    cdef const char *text = operation.descriptions
    cdef tnt_notice notice
    by_signature = {}
    for rank in range(size):
        notice = operation.report_sizes[rank]
        if notice.length:
            location, _, name = text[notice.extra:notice.length].partition(b"\0")
            by_signature[notice.detail] = wording.Report(
                text[:notice.extra], name[1:].decode() if name else None, location.decode(), []
            )
            text += notice.length
        by_signature[notice.detail].ranks.append(rank)
    return list(by_signature.values())


cdef str name_callers(const Operation *operation, int size):
    """For an operation that ended in WRONG_ROOM."""
    return wording.name_callers(
        {rank: report.location for report in _reports(operation, size) for rank in report.ranks}
    )


cdef str _name_obstacle(Refusal refusal):
    both = f"ranks {refusal.rank} and {refusal.other}"
    if refusal.obstacle == PLACED_APART:
        return "the ranks do not all have the same leaves on a GPU"
    if refusal.obstacle == LACKS_NCCL:
        return f"rank {refusal.rank} cannot load NCCL ({CUDA_EXTRA})"
    if refusal.obstacle == SHARES_GPU:
        return f"{both} share a GPU, and NCCL needs one for each (see tntcomm.init)"
    return f"{both} have different versions of NCCL"


cdef str name_place(const Channel *channel, str name, int64_t sequence):
    return name if channel.roll.is_meeting else f"collective {sequence} of {name}"


cdef str name_members(const Channel *channel, list members, int unnamed):
    in_job = [channel.wires.link.peers[member].rank for member in members]
    if channel.roll.is_meeting or in_job == members:
        named = wording.name_ranks(in_job)
    else:
        named = f"{wording.name_ranks(members)} ({wording.name_ranks(in_job)} of the job)"
    return f"{named} and {unnamed} more" if unnamed else named


cdef list _blamed(const Channel *channel):
    return [rank for rank in range(channel.wires.size) if channel.roll.finding.blamed[rank]]


cdef str _name_lateness(const Channel *channel):
    cdef const Finding *finding = &channel.roll.finding
    cdef const Stream *stream = &channel.wires.device.stream
    blamed, seconds = _blamed(channel), f"{finding.waited / 1e9:g} s"
    if blamed:
        who = name_members(channel, blamed, finding.unnamed)
        if finding.has_agreed:
            return f"{who} arrived, but then took no part for {seconds}"
        return f"{who} did not arrive within {seconds}"
    if stream.passed < stream.marked:
        return f"the GPU's work, which waits for every rank's stream, did not end within {seconds}"
    return f"every rank arrived, but no data moved for {seconds}"


cdef str _name_call(const Channel *channel):
    if channel.roll.is_meeting:
        return "the opening"
    return wording.name_call(read_call(channel.roll.finding.call))


cdef str explain_stall(const Channel *channel, str name):
    cdef const Roll *roll = &channel.roll
    waiting = sorted(set(range(channel.wires.size)).difference(_blamed(channel)))
    return (
        f"{_name_lateness(channel)} at {name_place(channel, name, roll.finding.sequence)}. "
        f"Waiting in {_name_call(channel)}{wording.source_line()}: "
        f"{name_members(channel, waiting, 0)}. {wording.name_deadline(roll.timeout / 1e9)}"
    )


cdef str _name_cause(const Channel *channel, int status):
    if status == OUT_OF_MEMORY:
        return "this rank ran out of memory"
    if status == MPI_FAILED:
        return f"MPI returned error code {channel.wires.link.error}"
    if status == GPU_FAILED:
        return explain_device(&channel.wires.device)
    return "an interrupt ended a call" if status == INTERRUPTED else "the group was closed"


cdef object explain_failure(
    const Channel *channel, const Operation *operation, str name, str parcel
):
    """`parcel` names the call if it is a send or receive, and is None otherwise."""
    cdef const Finding *finding = &channel.roll.finding
    cdef int status = operation.status
    place = parcel or name_place(channel, name, operation.sequence)
    if status == MISMATCHED:
        return MismatchError(wording.mismatch(place, _reports(operation, channel.wires.size)))
    if status == NO_NCCL:
        return ValueError(
            f'algorithm="nccl" cannot run {place}: {_name_obstacle(operation.visit.refusal)}. '
            'No output was touched; "auto" would go through host memory.'
        )
    ending = "" if channel.roll.is_meeting else " The group refuses further calls."
    if status != PEER_LOST and status != TIMED_OUT:
        return CommError(f"{_name_cause(channel, status)}, so {place} failed.{ending}")
    if parcel and not finding.sequence:
        place += wording.source_line()
    elif finding.sequence == <int64_t>operation.sequence:
        ending = f" This rank waited in {_name_call(channel)}{wording.source_line()}.{ending}"
    elif finding.sequence:  # this is a later call
        place = name_place(channel, name, finding.sequence)
    if status == TIMED_OUT:
        return CommTimeoutError(
            f"{_name_lateness(channel)}, so {place} failed.{ending} "
            "To wait longer, set TNTCOMM_TIMEOUT or the group's timeout."
        )
    who = name_members(channel, _blamed(channel), finding.unnamed)
    why = DEPARTURES.get(finding.cause, "")
    return PeerLostError(f"{who} exited or left the group{why} before {place}.{ending}")


cdef str name_parcel(str group, const Parcel *parcel):
    if parcel.peer == ANYONE:
        return f"recv_any(tag={parcel.tag}) of {group}"
    call = "send(dest" if parcel.sends else "recv(source"
    return f"{call}={parcel.peer}, tag={parcel.tag}) of {group}"


cdef int warn_of_parcel(Channel *channel, str group, Parcel *parcel, int64_t *due) except -1:
    """Warn once it has stalled for `due`, which then doubles."""
    if due[0] and tnt_load_long(&parcel.stalled_for) > due[0]:
        logging.getLogger("tntcomm").warning(
            "tntcomm: %s has waited %g s in %s%s. %s",
            name_members(channel, [channel.wires.rank], 0), due[0] / 1e9,
            name_parcel(group, parcel), wording.source_line(),
            wording.name_deadline(channel.roll.timeout / 1e9),
        )
        due[0] *= 2
    return 0


cdef bytes offered(const Parcel *parcel):
    """The description of the message that a receive took or refused."""
    return enclosed(parcel.offer)[:parcel.offer.label.description_bytes]


cdef str name_other_form(const Parcel *parcel):
    own = as_bytes(parcel.operation.description)
    return wording.different_message(own, offered(parcel), parcel.peer)
