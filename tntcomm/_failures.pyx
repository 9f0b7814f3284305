"""Turns the status of an operation that did not succeed into an error."""

from tntcomm._cuda.device cimport explain_device
from tntcomm._cuda.visit cimport LACKS_NCCL, PLACED_APART, SHARES_GPU, Refusal
from tntcomm._operation cimport (
    GPU_FAILED, INTERRUPTED, MISMATCHED, MPI_FAILED, NO_NCCL, OUT_OF_MEMORY, PEER_LOST, TIMED_OUT,
    Notice,
)

from tntcomm import _messages
from tntcomm._errors import CUDA_EXTRA, CommError, CommTimeoutError, MismatchError, PeerLostError


cdef dict _reports(const Operation *operation, int size):
    cdef const char *text = operation.descriptions
    cdef Notice notice
    by_signature, reports = {}, {}
    for rank in range(size):
        notice = operation.notices[rank]
        if notice.length:
            by_signature[notice.detail] = reports[text[:notice.length]] = []
            text += notice.length
        by_signature[notice.detail].append(rank)
    return reports


cdef str _name_obstacle(Refusal refusal):
    both = f"ranks {refusal.rank} and {refusal.other}"
    if refusal.obstacle == PLACED_APART:
        return "the ranks do not all have the same leaves on a GPU"
    if refusal.obstacle == LACKS_NCCL:
        return f"rank {refusal.rank} cannot load NCCL ({CUDA_EXTRA})"
    if refusal.obstacle == SHARES_GPU:
        return f"{both} share a GPU, and NCCL needs one for each (see tntcomm.init)"
    return f"{both} have different versions of NCCL"


cdef object explain_failure(const Channel *channel, const Operation *operation, str place):
    cdef int status = operation.status
    if status == MISMATCHED:
        return MismatchError(_messages.mismatch(place, _reports(operation, channel.wires.size)))
    if status == NO_NCCL:
        return ValueError(
            f'algorithm="nccl" cannot run {place}: {_name_obstacle(operation.visit.refusal)}. '
            'No output was touched; "auto" would go through host memory.'
        )
    blamed = [rank for rank in range(channel.wires.size) if channel.blamed[rank]]
    who = _messages.name_ranks(blamed) if blamed else "some rank"
    ending = "The group refuses further calls."
    if status == PEER_LOST:
        return PeerLostError(f"{who} exited or left the group before {place}. {ending}")
    if status == TIMED_OUT:
        late = f"{who} did not arrive"
        if not blamed and channel.wires.device.stream.passed < channel.wires.device.stream.marked:
            late = "the GPU's work, which waits for every rank's stream, did not end"
        return CommTimeoutError(
            f"{late} within {channel.timeout / 1e9:g} s, so {place} failed. {ending} "
            "To wait longer, set TNTCOMM_TIMEOUT or the group's timeout."
        )
    if status == OUT_OF_MEMORY:
        cause = "this rank ran out of memory"
    elif status == MPI_FAILED:
        cause = f"MPI returned error code {channel.wires.link.error}"
    elif status == GPU_FAILED:
        cause = explain_device(&channel.wires.device)
    elif status == INTERRUPTED:
        cause = "an interrupt ended a collective"
    else:
        cause = "the group was closed"
    return CommError(f"{cause}, so {place} failed. {ending}")
