"""Moves a value that has leaves on a GPU, on any rank, once the ranks have agreed on the call.

    STARTING -> COMPARING -> SURVEYING -> ON_PATH -> LEAVING_PATH -> MEASURING_HOST -> ENDING

The ranks find out whether they have the same leaves on a GPU, and the first time also which GPUs
those are. All then choose the same *path* from the same facts. The leaves in host memory follow,
unless the path has taken them along. The operation ends when its work is on the stream. That work
is then *in flight*, and is watched until it completes.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdlib cimport calloc, free, malloc
from posix.unistd cimport _exit

from tntcomm._cuda.driver cimport (
    TNT_CU_EVENT_DISABLE_TIMING, TNT_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
    TNT_CU_MEMHOSTALLOC_DEVICEMAP, TNT_CUDA_ERROR_OUT_OF_MEMORY, cu, explain_cuda, open_gpu,
    pop_context, push_context,
)
from tntcomm._cuda.nccl cimport (
    NCCL_ALLGATHER, NCCL_ALLREDUCE, NCCL_BROADCAST, NCCL_RECEIVE, NCCL_REDUCE, NCCL_REDUCE_SCATTER,
    NCCL_SEND, abort, add_reduction, add_transfer, connect, destroy, explain_nccl, hash_connections,
    is_ready, make_id, nccl_reduces, nccl_version, run_batch,
)
from tntcomm._cuda.stream cimport (
    Reduction, add_copy, add_move, add_spoiled, can_mark, catch_up, close_stream, has_passed,
    launch_moves, launch_reduction, launch_spoiler, mark, note, open_stream, release, reserve,
)
from tntcomm._cuda.stream_sync cimport (
    BY_NCCL, BY_QUICKEST, BY_ROUNDS, BY_STAGING, LACKS_NCCL, NO_OBSTACLE, OTHER_NCCL, PLACED_APART,
    SHARES_GPU,
)
from tntcomm._transport.executor cimport (
    COPY, FOLD, RECEIVE, REDUCE, SEND, Round, Step, choose_program,
)

from tntcomm._errors import CommTimeoutError

cdef extern from "<stdio.h>" nogil:
    int dprintf(int descriptor, const char *format, ...)

include "buckets.pxi"
include "group.pxi"
include "ipc.pxi"
include "ipc_buffers.pxi"
include "nccl_collectives.pxi"
include "nccl_lock.pxi"
include "nccl_paths.pxi"
include "nccl_threads.pxi"
include "ordering.pxi"
include "rounds.pxi"
include "spans.pxi"
include "staging.pxi"
include "survey.pxi"
include "teardown.pxi"

cdef GpuPath ALONE = GpuPath(pack_for_kernels, run_alone, False)
cdef GpuPath STAGING = GpuPath(begin_staging, advance_staging, False)
cdef GpuPath IPC = GpuPath(begin_ipc, advance_ipc, False)
cdef GpuPath NCCLS_OWN = GpuPath(begin_nccl, advance_nccl, True)
cdef GpuPath ROUNDS = GpuPath(begin_rounds, advance_nccl, True)


cdef inline bint has_failed(const Device *device) noexcept nogil:
    return device.stream.error or device.launch.nccl.error


cdef Stream *open_device(Device *device) noexcept nogil:
    """Call within the GPU's context."""
    if device.stream.gpu == NULL:
        open_stream(&device.stream, device.group.gpu)
        device.launch.nccl.stream = device.stream.handle
    return &device.stream


cdef bint reserve_pinned_words(Device *device) noexcept nogil:
    if device.pinned_words == NULL:
        note(&device.stream, cu.MemHostAlloc(
            <char **>&device.pinned_words, (device.size + 1) * sizeof(uint64_t),
            TNT_CU_MEMHOSTALLOC_DEVICEMAP,
        ))
        if not device.stream.error:
            device.pinned_words[device.size] = False
    return not device.stream.error


cdef char *allocate_on_device(Device *device, size_t length) noexcept nogil:
    cdef Buffer buffer = Buffer(NULL, 0)
    cdef int mode = push_context(device.group.gpu)
    reserve(open_device(device), &buffer, max(length, 1u))
    pop_context(device.group.gpu, mode)
    return buffer.memory


cdef bint place_received(
    Device *device, StreamSync *sync, tnt_layout *layout, char *on_host
) noexcept nogil:
    """Give the sender's spans outputs on a receiver that has no value. False means a CUDA error.

    `on_host` has room for the packed buffer. If the group has a GPU, the leaves that the sender has
    on one lie side by side in `sync.received` instead.
    """
    cdef bint has_gpu = tnt_load(&device.group.attached) and has_leaf_on_gpu(layout)
    cdef size_t leaf, end = 0
    cdef tnt_span *span
    for leaf in range(layout.count if has_gpu else 0):
        if layout.spans[leaf].on_gpu:
            sync.received_bytes += tnt_round_up(layout.spans[leaf].bytes, TNT_GPU_ALIGNMENT)
    if has_gpu:
        sync.gpu, sync.received = device.group.gpu, allocate_on_device(device, sync.received_bytes)
    for leaf in range(layout.count):
        span = &layout.spans[leaf]
        span.input, span.on_gpu = NULL, span.on_gpu and has_gpu
        span.views[0] = span.views[1] = NULL
        span.output = sync.received + end if span.on_gpu else on_host + span.offset
        end += tnt_round_up(span.bytes, TNT_GPU_ALIGNMENT) if span.on_gpu else 0
    return not has_failed(device)


cdef void begin_on_device(
    Device *device, StreamSync *sync, const tnt_transfer *transfer, bint may_differ, bint insists
) noexcept nogil:
    """Unless they `may_differ`, the ranks have the same leaves on a GPU.

    With `insists`, a value that NCCL cannot take is refused.
    """
    device.sync, device.transfer, device.stage, device.path = sync, transfer, STARTING, NULL
    device.may_differ, device.insists = may_differ, insists


cdef tnt_progress gather_on_host(Device *device, void *items, size_t item_bytes) noexcept nogil:
    """This rank's item is in its place already."""
    device.gathering.collective, device.gathering.is_borrowed = TNT_ALLGATHER, True
    device.gathering.layout = tnt_layout(&device.gathered, 0, 0, 0)
    tnt_append_span(&device.gathering.layout, item_bytes, 1)
    device.gathered.input = <char *>items + device.rank * item_bytes
    device.gathered.output = <char *>items
    device.for_host = &device.gathering
    return TNT_MOVED


cdef tnt_progress gather_word(Device *device, uint64_t word) noexcept nogil:
    device.words[device.rank] = word
    return gather_on_host(device, device.words, sizeof(uint64_t))


cdef uint64_t largest_word(const Device *device) noexcept nogil:
    cdef uint64_t largest = 0
    cdef int rank
    for rank in range(device.size):
        largest = max(largest, device.words[rank])
    return largest


cdef tnt_progress take_path(Device *device, const GpuPath *path) noexcept nogil:
    device.stage, device.path, device.buckets.has_host_leaves = ON_PATH, path, False
    return TNT_MOVED if path.begin(device) else TNT_FAILED


cdef tnt_progress _start(Device *device) noexcept nogil:
    cdef const tnt_layout *layout = &device.transfer.layout
    cdef uint64_t placement = tnt_mix(0, device.sync.gpu != NULL)
    cdef size_t leaf
    if device.words == NULL:
        device.words = <uint64_t *>calloc(device.size, sizeof(uint64_t))
        device.operands = <const char **>calloc(device.size, sizeof(char *))
    if device.words == NULL or device.operands == NULL:
        return TNT_FAILED
    device.stage = COMPARING
    if not device.may_differ:
        return TNT_MOVED
    for leaf in range(layout.count):
        placement = tnt_mix(placement, layout.spans[leaf].on_gpu)
    return gather_word(device, placement)


cdef bint _are_placed_alike(const Device *device) noexcept nogil:
    cdef int rank
    for rank in range(device.size if device.may_differ else 0):
        if device.words[rank] != device.words[0]:
            return False
    return device.sync.gpu != NULL


cdef const GpuPath *_choose(const Device *device) noexcept nogil:
    """For ranks that have the same leaves on a GPU, and have been surveyed."""
    if device.survey.nccl_check.obstacle == NO_OBSTACLE:
        return &NCCLS_OWN if suits_nccls_own(device) else &ROUNDS
    return &IPC if suits_ipc(device) else &STAGING


cdef tnt_progress _set_out(Device *device, const GpuPath *path, NcclCheck check) noexcept nogil:
    if device.insists and check.obstacle != NO_OBSTACLE:
        device.sync.refusal, device.stage = check, IDLE
        return TNT_DONE
    if device.sync.event != NULL:
        note(&device.stream, cu.StreamWaitEvent(device.stream.handle, device.sync.event, 0))
    return take_path(device, path)


cdef tnt_progress _compare(Device *device) noexcept nogil:
    if not _are_placed_alike(device):
        return _set_out(device, &STAGING, NcclCheck(PLACED_APART, 0, 0))
    if device.size == 1 or device.sync.method == BY_STAGING:
        return _set_out(
            device, &ALONE if device.size == 1 else &STAGING, NcclCheck(NO_OBSTACLE, 0, 0)
        )
    device.stage = SURVEYING
    return TNT_MOVED


cdef tnt_progress _move_host_leaves(Device *device) noexcept nogil:
    """Where the input is cut, no rank knows all parts, so they first find the longest."""
    cdef Buckets *buckets = &device.buckets
    if not buckets.has_host_leaves:
        device.stage = ENDING
        return TNT_MOVED
    if device.stage == MEASURING_HOST:
        buckets.on_host.longest = largest_word(device)
    elif not list_host_leaves(buckets):
        return TNT_FAILED
    elif tnt_traits(device.transfer.collective).cuts:
        device.stage = MEASURING_HOST
        return gather_word(device, tnt_longest(&buckets.on_host, device.size))
    if tnt_longest(&buckets.on_host, device.size):
        device.for_host = &buckets.on_host
    device.stage = ENDING
    return TNT_MOVED


cdef tnt_progress _end(Device *device) noexcept nogil:
    cdef StreamSync *sync = device.sync
    if sync.event != NULL:
        note(&device.stream, cu.EventRecord(sync.event, device.stream.handle))
    if sync.gpu != NULL:
        sync.completed, sync.mark = &device.completed, mark(&device.stream)
    device.stage = IDLE
    return TNT_DONE


cdef tnt_progress _step(Device *device) noexcept nogil:
    cdef tnt_progress progress
    if device.stage == STARTING:
        return _start(device)
    if device.stage == COMPARING:
        return _compare(device)
    if device.stage == SURVEYING:
        if (progress := advance_survey(device)) != TNT_DONE:
            return progress
        return _set_out(device, _choose(device), device.survey.nccl_check)
    if device.stage == ON_PATH:
        if (progress := device.path.advance(device)) != TNT_DONE:
            return progress
        device.stage = LEAVING_PATH
    return _end(device) if device.stage == ENDING else _move_host_leaves(device)


cdef tnt_progress advance_device(Device *device) noexcept nogil:
    """If TNT_DONE comes with a transfer in `for_host`, run that and call again."""
    cdef const Gpu *gpu = device.sync.gpu
    cdef tnt_progress progress = TNT_MOVED
    cdef int steps = 0, mode = push_context(gpu)
    device.for_host = NULL
    if gpu != NULL and not can_mark(open_device(device)):
        watch_device(device)
    while progress == TNT_MOVED and device.for_host == NULL and not has_failed(device):
        progress = _step(device) if gpu == NULL or can_mark(&device.stream) else TNT_WAITING
        steps += progress == TNT_MOVED
    pop_context(gpu, mode)
    if has_failed(device) or progress == TNT_FAILED:
        return TNT_FAILED
    if device.for_host != NULL or progress == TNT_DONE:
        return TNT_DONE
    return TNT_MOVED if steps else TNT_WAITING


cdef void free_device(Device *device) noexcept nogil:
    free(device.survey.infos)
    free(device.words)
    free(device.operands)
    free(device.launch.nccl.calls)
    free(device.staging.parts)
    free(device.ipc.offers)
    free(device.ipc.buffers)
    free(device.buckets.all)
    free(device.buckets.host_parts)
