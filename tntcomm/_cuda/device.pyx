"""Moves a value that has leaves on a GPU, on any rank, once the ranks have agreed on the call.

    CHOOSING <-> INITIALIZING, the first time
     |   '-> OPENING_WINDOW <-> CLOSING_WINDOW ---------------------------------------> ENDING
     '-> PROPOSING -> DECIDING -> QUEUEING -> CONNECTING -> POSTING <-> SETTLING -> UNPACKING -'

All ranks choose from the same facts, so they take the same way. The operation ends when its work
is on the stream. That work is then *in flight*, and is watched until it completes.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdlib cimport calloc, free, malloc

from tntcomm._cuda.driver cimport (
    TNT_CU_MEMHOSTALLOC_DEVICEMAP, Gpu, check, cu, explain_cuda, open_gpu, pop_context,
    push_context,
)
from tntcomm._cuda.nccl cimport (
    abort, allgather, allreduce, begin_batch, broadcast, connect, destroy, end_batch, explain_nccl,
    is_ready, make_id, nccl_reduces, nccl_version, receive, send,
)
from tntcomm._cuda.stream cimport (
    add_move, can_mark, catch_up, close_stream, launch_moves, launch_reduction, mark, note,
    open_stream, release, reserve, tnt_pair,
)
from tntcomm._cuda.stream_sync cimport (
    BY_NCCL, BY_ROUNDS, BY_STAGING, LACKS_NCCL, NO_OBSTACLE, OTHER_NCCL, PLACED_APART, SHARES_GPU,
)
from tntcomm._transport.executor cimport COPY, RECEIVE, REDUCE, SEND, Round, Step, choose_program

from tntcomm._errors import CommTimeoutError

include "buckets.pxi"
include "executor.pxi"
include "nccl_init.pxi"
include "nccl_lock.pxi"
include "ordering.pxi"
include "spans.pxi"
include "staging.pxi"
include "teardown.pxi"

cdef enum:
    WIND_DOWN_NS = 2_000_000_000
    NAP_NS = 100_000


cdef int attach(Device *device, int ordinal, int size, str name) except -1:
    """Give the group its GPU, unless it has it already."""
    cdef const Gpu *gpu = device.stream.gpu
    if gpu == NULL:
        from tntcomm._cuda import libraries

        gpu = open_gpu(ordinal)
        if size > 1:
            libraries.load_nccl()
    if device.stream.gpu == NULL:  # another thread may have been quicker
        push_context(gpu)
        open_stream(&device.stream, gpu)
        pop_context(gpu)
        check(device.stream.error)
        device.nccl.stream = device.stream.handle
        tnt_store(&device.attached, True)
    if device.stream.gpu.ordinal != ordinal:
        raise ValueError(
            f"x is on GPU {ordinal}, but this rank has used GPU {device.stream.gpu.ordinal} for "
            f"{name}; a rank has one GPU"
        )
    return 0


cdef str explain_device(const Device *device):
    if device.nccl.error:
        return explain_nccl(&device.nccl)
    if device.stream.error:
        return explain_cuda(device.stream.error)
    return "the host ran out of memory"


cdef void begin_on_device(
    Device *device, StreamSync *sync, const tnt_transfer *transfer, int rank, int size,
    bint placed_alike, bint insists,
) noexcept nogil:
    """With `insists`, a value that NCCL cannot take is refused and not staged."""
    device.sync, device.transfer, device.rank, device.size = sync, transfer, rank, size
    device.placed_alike, device.insists, device.task = placed_alike, insists, CHOOSING


cdef inline Stream *_stream(Device *device) noexcept nogil:
    return &device.stream if device.sync.gpu != NULL else NULL


cdef inline bint _has_failed(const Device *device) noexcept nogil:
    return device.stream.error or device.nccl.error


cdef bint _keeps_our_rules(const tnt_span *span, tnt_op op) noexcept nogil:
    """NCCL's min and max drop NaN, and its float16 sum has less range than a running mean."""
    if op == TNT_MIN or op == TNT_MAX:
        return tnt_is_integer(<tnt_type>span.wire_type)
    return op != TNT_MEAN or span.input_type != TNT_FLOAT16


cdef bint _takes_nccls_own(const Device *device) noexcept nogil:
    cdef const tnt_transfer *transfer = device.transfer
    cdef const tnt_span *span
    cdef size_t leaf
    if device.size == 1 or device.sync.method == BY_ROUNDS:
        return False
    for leaf in range(transfer.layout.count if transfer.collective == TNT_ALLREDUCE else 0):
        span = &transfer.layout.spans[leaf]
        if span.on_gpu and not (
            nccl_reduces(<tnt_type>span.wire_type, transfer.op)
            and (device.sync.method == BY_NCCL or _keeps_our_rules(span, transfer.op))
        ):
            return False
    return True


cdef tnt_progress _begin_buckets(Device *device) noexcept nogil:
    cdef bint by_nccl = _takes_nccls_own(device)
    if not pack_buckets(
        &device.buckets, &device.stream, device.transfer, device.rank, device.size, by_nccl
    ):
        return TNT_FAILED
    device.task = PROPOSING
    if device.size == 1:
        run_alone(&device.buckets, &device.stream)
        device.task = UNPACKING
    elif not by_nccl:
        begin_rounds(
            &device.rounds,
            choose_program(device.sync.schedules, tnt_longest(device.transfer, device.size)),
            &device.buckets,
        )
    return TNT_MOVED


cdef tnt_progress _choose(Device *device) noexcept nogil:
    cdef StreamSync *sync = device.sync
    cdef NcclCheck nccl_check = device.init.nccl_check
    cdef bint staged = not device.placed_alike or (sync.method == BY_STAGING and device.size > 1)
    if not staged and device.size > 1 and device.init.stage != DECIDED:
        device.task = INITIALIZING
        return TNT_MOVED
    if not device.placed_alike:
        nccl_check.obstacle = PLACED_APART
    if device.insists and nccl_check.obstacle != NO_OBSTACLE:
        sync.nccl_check, device.task = nccl_check, IDLE
        return TNT_DONE
    if sync.event != NULL:
        note(&device.stream, cu.StreamWaitEvent(device.stream.handle, sync.event, 0))
    if not staged and nccl_check.obstacle == NO_OBSTACLE:
        return _begin_buckets(device)
    device.task = OPENING_WINDOW
    if not begin_staging(
        &device.staging, _stream(device), device.transfer, device.rank, device.size
    ):
        return TNT_FAILED
    return TNT_MOVED


cdef void _gather_on_host(Device *device, void *items, size_t item_bytes) noexcept nogil:
    """This rank's item is in its place already."""
    device.gathering.collective, device.gathering.is_borrowed = TNT_ALLGATHER, True
    device.gathering.layout = tnt_layout(&device.gathered, 0, 0, 0)
    tnt_append_span(&device.gathering.layout, item_bytes, 1)
    device.gathered.input = <char *>items + device.rank * item_bytes
    device.gathered.output = <char *>items
    device.for_host = &device.gathering


cdef tnt_progress _join(Device *device) noexcept nogil:
    cdef tnt_progress progress = advance_nccl_init(
        &device.init, &device.nccl, device.stream.gpu, device.rank, device.size
    )
    if progress == TNT_MOVED:
        _gather_on_host(device, device.init.infos, sizeof(RankInfo))
    if progress != TNT_DONE:
        return progress
    device.task = CHOOSING
    return TNT_MOVED


cdef tnt_progress _stage(Device *device) noexcept nogil:
    if device.task == CLOSING_WINDOW:
        close_window(&device.staging, _stream(device))
        device.task = OPENING_WINDOW
    elif device.staging.current == device.staging.windows:
        device.task = ENDING
    else:
        device.for_host = open_window(&device.staging, _stream(device))
        if device.for_host == NULL:
            return TNT_WAITING
        device.task = CLOSING_WINDOW
    return TNT_MOVED


cdef tnt_progress _propose(Device *device) noexcept nogil:
    cdef uint64_t key = tnt_mix_words(
        0, <uint64_t *>&device.init.id, sizeof(device.init.id) // sizeof(uint64_t)
    )
    if device.proposals == NULL:
        device.proposals = <uint64_t *>calloc(device.size, sizeof(uint64_t))
    if device.proposals == NULL:
        return TNT_FAILED
    device.proposals[device.rank] = propose(&device.launch, key)
    _gather_on_host(device, device.proposals, sizeof(uint64_t))
    device.task = DECIDING
    return TNT_MOVED


cdef tnt_progress _queue(Device *device) noexcept nogil:
    if device.task == DECIDING:
        decide(&device.launch, device.proposals, device.size)
        device.task = QUEUEING
    if not is_first(&device.launch):
        return TNT_WAITING
    # The groups' streams could otherwise run their kernels in another order than the host's.
    note(&device.stream, cu.StreamWaitEvent(device.stream.handle, device.stream.gpu.launched, 0))
    device.task = CONNECTING if device.nccl.comm == NULL else POSTING
    return TNT_MOVED


cdef tnt_progress _connect(Device *device) noexcept nogil:
    if device.nccl.comm == NULL:
        connect(&device.nccl, &device.init.id, device.rank, device.size)
    if not is_ready(&device.nccl):
        return TNT_WAITING
    device.task = POSTING
    return TNT_MOVED


cdef tnt_progress _exchange(Device *device) noexcept nogil:
    cdef bint by_nccl = device.buckets.by_nccl
    if device.task == POSTING:
        if by_nccl:
            run_collectives(&device.buckets, &device.nccl)
        else:
            post_round(&device.rounds, &device.stream, &device.nccl)
        device.task = SETTLING
        return TNT_MOVED
    if not is_ready(&device.nccl):
        return TNT_WAITING
    if not by_nccl:
        finish_round(&device.rounds, &device.stream)
        mark(&device.stream)
        if has_rounds(&device.rounds):
            device.task = POSTING
            return TNT_MOVED
    note(&device.stream, cu.EventRecord(device.stream.gpu.launched, device.stream.handle))
    withdraw(&device.launch)
    device.task = UNPACKING
    return TNT_MOVED


cdef tnt_progress _call_nccl(Device *device) noexcept nogil:
    cdef tnt_progress progress
    if not try_lock_nccl():
        return TNT_WAITING
    if device.task == INITIALIZING:
        progress = _join(device)
    elif device.task == CONNECTING:
        progress = _connect(device)
    else:
        progress = _exchange(device)
    unlock_nccl()
    return progress


cdef tnt_progress _advance_task(Device *device) noexcept nogil:
    if device.task == CHOOSING:
        return _choose(device)
    if device.task == OPENING_WINDOW or device.task == CLOSING_WINDOW:
        return _stage(device)
    if device.task == PROPOSING:
        return _propose(device)
    if device.task == DECIDING or device.task == QUEUEING:
        return _queue(device)
    if device.task in (INITIALIZING, CONNECTING, POSTING, SETTLING):
        return _call_nccl(device)
    if device.task == UNPACKING:
        unpack_buckets(&device.buckets, &device.stream)
        if tnt_longest(&device.buckets.on_host, device.size):
            device.for_host = &device.buckets.on_host
        device.task = ENDING
        return TNT_MOVED
    if device.sync.event != NULL:
        note(&device.stream, cu.EventRecord(device.sync.event, device.stream.handle))
    if device.sync.gpu != NULL:
        device.sync.mark = mark(&device.stream)
    device.task = IDLE
    return TNT_DONE


cdef tnt_progress advance_device(Device *device) noexcept nogil:
    """If TNT_DONE comes with a transfer in `for_host`, run that and call again."""
    cdef const Gpu *gpu = device.sync.gpu
    cdef tnt_progress progress = TNT_WAITING
    device.for_host = NULL
    if gpu != NULL and (device.task == OPENING_WINDOW or not can_mark(&device.stream)):
        watch(device)
    push_context(gpu)
    if not _has_failed(device) and (gpu == NULL or can_mark(&device.stream)):
        progress = _advance_task(device)
    pop_context(gpu)
    if _has_failed(device) or progress == TNT_FAILED:
        return TNT_FAILED
    return TNT_DONE if device.for_host != NULL else progress


cdef char *allocate_on_device(Device *device, size_t length) noexcept nogil:
    cdef Buffer buffer = Buffer(NULL, 0)
    push_context(device.stream.gpu)
    reserve(&device.stream, &buffer, max(length, 1u))
    pop_context(device.stream.gpu)
    return buffer.memory


cdef bint watch(Device *device) noexcept nogil:
    """Learn what the GPU has passed. Return False after an error, when nothing more counts."""
    push_context(device.stream.gpu)
    catch_up(&device.stream)
    if device.nccl.comm == NULL:
        device.checked = device.stream.passed
    elif try_lock_nccl():
        is_ready(&device.nccl)
        unlock_nccl()
        if not device.nccl.error:
            device.checked = device.stream.passed
    pop_context(device.stream.gpu)
    return not _has_failed(device)


cdef bint wind_down(Device *device) noexcept nogil:
    """Give work that the peers have finished a while to end here too. Return whether it has."""
    cdef int64_t deadline = tnt_now() + WIND_DOWN_NS
    while watch(device) and device.checked < device.stream.marked:
        if device.stream.passed < device.stream.marked and tnt_now() > deadline:
            break
        tnt_nap(NAP_NS)
    return device.checked == device.stream.marked


cdef void close_device(Device *device, bint must_abort) noexcept nogil:
    """Stop NCCL's kernels, so that no stream waits for a peer any longer.

    Pass `must_abort` if a peer may never close its end, for which a destroy would wait.
    """
    if not tnt_load(&device.attached):
        return
    tnt_store(&device.attached, False)
    # Otherwise the transport or the GPU may still be using the memory.
    cdef bint is_idle = device.completed == device.stream.marked and device.task == IDLE
    if is_idle:
        push_context(device.stream.gpu)
        release(&device.stream, &device.buckets.scratch)
        release(&device.stream, &device.rounds.incoming)
        close_stream(&device.stream)
        pop_context(device.stream.gpu)
    tear_down(
        device.stream.gpu, device.nccl.comm, device.staging.pinned if is_idle else NULL,
        is_idle and not (must_abort or _has_failed(device)),
    )
    withdraw(&device.launch)  # last, as the next launch must wait for an abort


cdef void free_device(Device *device) noexcept nogil:
    free(device.init.infos)
    free(device.proposals)
    free(device.staging.parts)
    free(device.buckets.all)
    free(device.buckets.host_parts)
